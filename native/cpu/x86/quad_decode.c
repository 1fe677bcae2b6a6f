// The decode kernel for MXFP6 tiles on 256-bit vectors. It gives the same bits as tuned/decode.c.
//
// It processes one quad (four GPU lanes' data) at a time. In its vectors the 32-bit lanes alternate between rows g and
// g + 8, so the activations are prepared with every four bytes repeated.
#include "cpu/tuned/activations.h"
#include "cpu/tuned/tuned.h"
#include "cpu/tuned/unpack.h"

enum { TOGETHER = 4 }; // tokens that share one unpacking
_Static_assert(TOGETHER >= (int)MX_MOST_STREAMS, "streams take the tokens' totals");

// The magnitudes are multiplied by activations that take the weights' signs.
typedef struct {
    words codes[2][2]; // [fragment][which two lanes of a quad]
    float steps[2];
} mxfp6_input;

static void prepare_mxfp6(const float *from, int columns, void *to) {
    for (int block = 0; block < columns / MX_BLOCK; block++, from += MX_BLOCK) {
        mxfp6_input *input = (mxfp6_input *)to + block / 2;
        float step = e2m3_step(from);
        words codes = (words)round_activations(from, step, step);
        input->codes[block % 2][0] = __builtin_shufflevector(codes, codes, 0, 0, 4, 4, 1, 1, 5, 5);
        input->codes[block % 2][1] = __builtin_shufflevector(codes, codes, 2, 2, 6, 6, 3, 3, 7, 7);
        input->steps[block % 2] = step / E2M3_UNITS;
    }
}

// The 32 codes in the last 12 bytes of the low half and the first 12 of the high half, as a load from four bytes before
// a lane has them.
static const bytes TWO_LANES = {PAIRS_AT(4), PAIRS_AT(7), PAIRS_AT(10), PAIRS_AT(13),
                                PAIRS_AT(0), PAIRS_AT(3), PAIRS_AT(6),  PAIRS_AT(9)};

// Constants that an instruction can take from memory. Left to itself, the compiler keeps these in registers, and
// reloads the ones that it cannot.
typedef struct {
    e2m3_constants e2m3;
    words order;
} stored_constants;

// A tile is 32 vectors of codes: two for each quad of its first fragment, then of its second.
enum { VECTORS = 32, FRAGMENT_VECTORS = 16, STEPS = 7 };
INLINE bool is_vector(int v) { return v >= 0 && v < VECTORS; }

// The total of a's halves, then that of b's. Early Zen CPUs take eight operations for one shuffle across halves.
INLINE words add_halves(words a, words b) {
    piece high = __builtin_shufflevector(a, a, 4, 5, 6, 7), low = __builtin_shufflevector(b, b, 0, 1, 2, 3);
    __asm__("" : IN_REGISTER(high));
    return add_sums(__builtin_shufflevector(a, b, 0, 1, 2, 3, 12, 13, 14, 15),
                    __builtin_shufflevector(high, low, 0, 1, 2, 3, 4, 5, 6, 7));
}

// From load to sum is a dependency chain of some 30 cycles, more than a CPU's scheduler looks past. So each turn takes
// one step for each of several vectors. The last steps add up two vectors, then two quads, then four.
INLINE void add_mxfp6_tile(e2m3_constants k, const stored_constants *stored, int tokens, const mx_group *tile,
                           const mxfp6_input *const *x, floats (*totals)[PARTS]) {
    const int lag = tokens == 1; // More tokens give a turn enough to do, and need the registers.
    words pairs[VECTORS], signs[VECTORS], sizes[VECTORS], sums[TOGETHER][VECTORS], lone_codes[2];
    UNROLL
    for (int turn = 0; turn < VECTORS + STEPS; turn++) {
        __asm__ volatile("" : : : "memory");
        k.shifts = stored->e2m3.shifts;
        k.five_bits = stored->e2m3.five_bits;
        k.sixteen = stored->e2m3.sixteen;
        int v = turn;
        if (is_vector(v)) {
            prefetch_share(tile, false, 0, 2 * MXFP6_FRAGMENT_BYTES, v, VECTORS);
            const uint8_t *fragment = tile->bytes + v / FRAGMENT_VECTORS * MXFP6_FRAGMENT_BYTES;
            words packed = LOAD(words, fragment + v % FRAGMENT_VECTORS * 2 * MXFP6_LANE_BYTES - 4);
            pairs[v] = in_turn(e2m3_pairs(k, packed, stored->order));
        }
        if (is_vector(v -= 1))
            signs[v] = in_turn(e2m3_spread(k, pairs[v]));
        if (is_vector(v -= 1))
            sizes[v] = in_turn(e2m3_magnitudes(k, signs[v]));
        if (is_vector(v -= lag)) {
            if (v % FRAGMENT_VECTORS < 2)
                lone_codes[v % 2] = x[0]->codes[v / FRAGMENT_VECTORS][v % 2];
            UNROLL
            for (int t = 0; t < tokens; t++) {
                words codes = tokens == 1 ? lone_codes[v % 2] : x[t]->codes[v / FRAGMENT_VECTORS][v % 2];
                words before = v % 2 ? sums[t][v - 1] : (words){0};
                sums[t][v] = in_turn(add_dot(before, sizes[v], BINARY(sign_epi8, codes, signs[v])));
            }
        }
        if (is_vector(v -= lag) && v % 4 == 3) {
            UNROLL
            for (int t = 0; t < tokens; t++) {
                words first = sums[t][v - 2], second = sums[t][v];
                sums[t][v] = in_turn(add_sums(zip_pairs(first, second, 0), zip_pairs(first, second, 1)));
            }
        }
        if (is_vector(v -= lag) && v % 8 == 7) {
            UNROLL
            for (int t = 0; t < tokens; t++)
                sums[t][v] = in_turn(widened(add_halves(sums[t][v - 4], sums[t][v])));
        }
        if (is_vector(v -= lag) && v % 8 == 7) {
            int fragment = v / FRAGMENT_VECTORS, part = v / 8 % PARTS;
            floats scales = read_e8m0(MX_MXFP6_TILE, tile, fragment, part);
            UNROLL
            for (int t = 0; t < tokens; t++) {
                floats total = add_scaled(totals[t][part], sums[t][v], scales * x[t]->steps[fragment]);
                totals[t][part] = (floats)in_turn((words)total);
            }
        }
    }
}

INLINE void multiply_mxfp6(int tokens, mx_group tile, const void *const *x, float *out) {
    const e2m3_constants k = make_e2m3_constants();
    const stored_constants stored = {k, (words)TWO_LANES}, *unknown = &stored;
    const int streams = tokens == 1 ? tile.streams : 1;
    floats totals[TOGETHER][PARTS] = {0};
    __asm__("" : "+r"(unknown) : "r"(totals) : "memory");
    for (int index = 0; index < tile.columns / TILE_COLUMNS; index++, tile.bytes += 2 * MXFP6_FRAGMENT_BYTES) {
        const mxfp6_input *inputs[TOGETHER];
        UNROLL
        for (int t = 0; t < tokens; t++)
            inputs[t] = (const mxfp6_input *)x[t] + index;
        mx_group own = tile;
        ROLLED
        for (int stream = 0; stream < streams; stream++, own.bytes += tile.gap)
            add_mxfp6_tile(k, unknown, tokens, &own, inputs, totals + stream);
    }
    memcpy(out, totals, streams * tokens * sizeof *totals);
}

static void multiply(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    (void)scratch;
    for (int first = 0; first < inputs->count; first += TOGETHER, out += TOGETHER * MX_GROUP_ROWS) {
        const void *x[TOGETHER];
        input_rows(inputs, first, TOGETHER, x);
        WITH_CONSTANT(TOKENS, inputs->count - first, TOGETHER, multiply_mxfp6(TOKENS, *group, x, out));
    }
}

mx_kernel mx_quad_decode(void) {
    if (!HAS_STORAGE(MX_MXFP6_TILE))
        return (mx_kernel){0};
    return (mx_kernel){prepare_mxfp6, sizeof(mxfp6_input), .multiply = multiply, .in_tile_order = true,
                       .streams = MX_MOST_STREAMS};
}
