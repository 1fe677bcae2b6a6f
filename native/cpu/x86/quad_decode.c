// Decode kernels for 256-bit vectors: a few tokens straight from the tiles.
//
// They process one quad (four GPU lanes' data) at a time. In its vectors the 32-bit lanes alternate between rows g and
// g + 8, so the activations are prepared with every four bytes repeated.
#include "cpu/tuned/activations.h"
#include "cpu/tuned/tuned.h"
#include "cpu/tuned/unpack.h"

enum { TOGETHER = 4 }; // tokens that share one unpacking
_Static_assert(TOGETHER >= (int)MX_MOST_STREAMS, "streams take the tokens' totals");

// MXFP6: magnitudes times activations that take the weights' signs.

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

// NVFP4 and MXFP4: biased weights, with the bias taken out by each sum's starting value. The 32-bit lanes are the
// tile's 16-column blocks 0, 0, 2, 2 | 1, 1, 3, 3, so activations get a step per 16 columns for nothing.

typedef struct {
    words codes[2][2]; // [a quad's lanes 0 | 3, or 1 | 2][nibble]
    words start;
    floats steps;
} fp4_input;

static void prepare_fp4(const float *from, int columns, void *to) {
    for (fp4_input *input = to; columns; columns -= TILE_COLUMNS, from += TILE_COLUMNS, input++) {
        float steps[4];
        UNROLL
        for (int i = 0; i < 4; i++)
            steps[i] = rounding_step(from + i * NVFP4_BLOCK, NVFP4_BLOCK, INT8_MAX);
        words left = (words)round_activations(from, steps[0], steps[1]);
        words right = (words)round_activations(from + MX_BLOCK, steps[2], steps[3]);
        words lanes[2] = {__builtin_shufflevector(left, right, 0, 1, 8, 9, 6, 7, 14, 15),
                          __builtin_shufflevector(left, right, 2, 3, 10, 11, 4, 5, 12, 13)};
        words start = {0};
        UNROLL
        for (int i = 0; i < 4; i++) {
            const byte_table evens_twice = {0, 2, 4, 6, 0, 2, 4, 6, 8, 10, 12, 14, 8, 10, 12, 14};
            words codes = BINARY(shuffle_epi8, lanes[i / 2], in_every_piece(evens_twice + (uint8_t)(i % 2)));
            input->codes[i / 2][i % 2] = codes;
            start = add_dot(start, (words)((bytes){0} + (uint8_t)BIAS), (words) - (bytes)codes);
        }
        input->start = start;
        input->steps = (floats){steps[0], steps[0], steps[2], steps[2], steps[1], steps[1], steps[3], steps[3]} *
                       (1.0f / E2M1_UNITS);
    }
}

// Each lane gets the byte that `order` names in its piece.
INLINE words bytes_in_words(words from, byte_table order) { return BINARY(shuffle_epi8, from, in_every_piece(order)); }
#define WORD_OF(byte) byte, 0xff, 0xff, 0xff

INLINE floats fp4_scales(mx_storage storage, const uint8_t *tile, int g) {
    const uint8_t *scales = tile + FRAGMENT_BYTES;
    if (is_nvfp4(storage)) {
        const __m128i order = _mm_setr_epi8(-1, 0, -1, 4, -1, 2, -1, 6, -1, 1, -1, 5, -1, 3, -1, 7);
        return e4m3_as_halves((halves)_mm_shuffle_epi8(_mm_loadl_epi64((const void *)(scales + 8 * g)), order));
    }
    const byte_table order = {WORD_OF(0), WORD_OF(2), WORD_OF(1), WORD_OF(3)};
    return e8m0_values(bytes_in_words(broadcast_word(scales + 4 * g), order));
}

// Rows 0-7 from the even lanes of the quads' sums, then rows 8-15 from the odd ones.
INLINE void store_rows(const floats sums[QUADS], float scale, float *out) {
    floats fours[2];
    UNROLL
    for (int i = 0; i < 2; i++) {
        floats twos[2];
        UNROLL
        for (int j = 0; j < 2; j++) {
            words a = (words)sums[4 * i + 2 * j], b = (words)sums[4 * i + 2 * j + 1];
            twos[j] = (floats)zip_pairs(a, b, 0) + (floats)zip_pairs(a, b, 1);
        }
        fours[i] = __builtin_shufflevector(twos[0], twos[1], 0, 1, 2, 3, 8, 9, 10, 11) +
                   __builtin_shufflevector(twos[0], twos[1], 4, 5, 6, 7, 12, 13, 14, 15);
    }
    store(out, __builtin_shufflevector(fours[0], fours[1], 0, 2, 4, 6, 8, 10, 12, 14) * scale);
    store(out + QUADS, __builtin_shufflevector(fours[0], fours[1], 1, 3, 5, 7, 9, 11, 13, 15) * scale);
}

INLINE void add_fp4_tile(mx_storage storage, int tokens, const uint8_t *tile, size_t prefetch, const void *const *x,
                         int index, floats (*sums)[QUADS]) {
    prefetch_past(tile, prefetch + FRAGMENT_BYTES);
    UNROLL
    for (int g = 0; g < QUADS; g++) {
        const uint8_t *quad = tile + g * 4 * LANE_BYTES;
        prefetch_past(quad, prefetch);
        words packed[2] = {load_pieces((const uint8_t *[]){quad, quad + 3 * LANE_BYTES}),
                           LOAD(words, quad + LANE_BYTES)},
              weights[4];
        UNROLL
        for (int i = 0; i < 4; i++)
            weights[i] = e2m1_weights(packed[i / 2], i % 2);
        floats scales = fp4_scales(storage, tile, g);
        UNROLL
        for (int t = 0; t < tokens; t++) {
            const fp4_input *input = (const fp4_input *)x[t] + index;
            words pairs = input->start;
            UNROLL
            for (int i = 0; i < 4; i++)
                pairs = add_dot(pairs, weights[i], input->codes[i / 2][i % 2]);
            sums[t][g] = add_scaled(sums[t][g], widened(pairs), scales * input->steps);
        }
    }
}

INLINE void multiply_fp4(mx_storage storage, int tokens, const mx_group group, const void *const *x, float *out) {
    const int streams = tokens == 1 ? group.streams : 1;
    floats sums[TOGETHER][QUADS];
    memset(sums, 0, streams * tokens * sizeof *sums);
    for (int index = 0; index < group.columns / TILE_COLUMNS; index++) {
        __asm__("" : : "r"(sums) : "memory"); // The sums stay in memory, leaving the registers to the activations.
        const uint8_t *tile = group.bytes + index * unit_bytes(storage);
        ROLLED
        for (int stream = 0; stream < streams; stream++, tile += group.gap)
            add_fp4_tile(storage, tokens, tile, group.prefetch, x, index, sums + stream);
    }
    for (int i = 0; i < streams * tokens; i++)
        store_rows(sums[i], scale_shortfall(storage), out + i * MX_GROUP_ROWS);
}

INLINE void multiply_together(mx_storage storage, int tokens, const mx_group *group, const void *const *x, float *out) {
    if (is_mxfp6(storage))
        multiply_mxfp6(tokens, *group, x, out);
    else
        multiply_fp4(storage, tokens, *group, x, out);
}

#define MULTIPLY(name, storage)                                                                                        \
    static void name(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {                      \
        (void)scratch;                                                                                                 \
        for (int first = 0; first < inputs->count; first += TOGETHER, out += TOGETHER * MX_GROUP_ROWS) {               \
            const void *x[TOGETHER];                                                                                   \
            input_rows(inputs, first, TOGETHER, x);                                                                    \
            WITH_CONSTANT(TOKENS, inputs->count - first, TOGETHER, multiply_together(storage, TOKENS, group, x, out)); \
        }                                                                                                              \
    }

MULTIPLY(mxfp6, MX_MXFP6_TILE)
MULTIPLY(nvfp4, MX_NVFP4_TILE)
MULTIPLY(mxfp4, MX_MXFP4_TILE)

mx_kernel mx_quad_decode(mx_storage storage) {
    if (is_mxfp6(storage))
        return (mx_kernel){prepare_mxfp6, sizeof(mxfp6_input), .multiply = mxfp6, .in_tile_order = true,
                           .takes_streams = true};
    return (mx_kernel){prepare_fp4, sizeof(fp4_input), .multiply = is_nvfp4(storage) ? nvfp4 : mxfp4,
                       .takes_streams = true};
}
