// Decode kernels for 256-bit vectors: a few tokens straight from the tiles.
//
// They take a quad at a time. In its vectors the 32-bit lanes belong to rows g and g + 8 in turn, so the activations
// are prepared with every four bytes twice, and lanes are summed only when the row ends.
#include "cpu/tuned/activations.h"
#include "cpu/tuned/tuned.h"

enum { TOGETHER = 4 }; // tokens that share one unpacking

typedef floats quad_sums[TOGETHER][QUADS];

// Rows 0-7 from the even lanes of the quads' sums, then rows 8-15 from the odd ones.
INLINE void store_rows(const floats sums[QUADS], float *out) {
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
    store(out, __builtin_shufflevector(fours[0], fours[1], 0, 2, 4, 6, 8, 10, 12, 14));
    store(out + QUADS, __builtin_shufflevector(fours[0], fours[1], 1, 3, 5, 7, 9, 11, 13, 15));
}

typedef void accumulate_tokens(int tokens, const mx_group *group, const void *const *x, quad_sums sums);

INLINE void multiply(accumulate_tokens *accumulate, const mx_group *group, const mx_inputs *inputs, float *out) {
    for (int first = 0; first < inputs->count; first += TOGETHER) {
        int tokens = min_int(TOGETHER, inputs->count - first);
        const void *x[TOGETHER];
        input_rows(inputs, first, tokens, x);
        quad_sums sums;
        for (int t = 0; t < tokens; t++) {
            UNROLL
            for (int g = 0; g < QUADS; g++)
                sums[t][g] = splat(0);
        }
        WITH_CONSTANT(TOKENS, tokens, TOGETHER, accumulate(TOKENS, group, x, sums));
        for (int t = 0; t < tokens; t++, out += MX_GROUP_ROWS)
            store_rows(sums[t], out);
    }
}

// MXFP6: magnitudes times activations that take the weights' signs.

typedef struct {
    words codes[2][2]; // [fragment][which two lanes of a quad]
    float steps[2];
} mxfp6_input;

static void prepare_mxfp6(const float *from, int columns, void *to) {
    for (int block = 0; block < columns / MX_BLOCK; block++, from += MX_BLOCK) {
        mxfp6_input *input = (mxfp6_input *)to + block / 2;
        float step = rounding_step(from, MX_BLOCK, INT8_MAX);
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

// Each lane gets the byte that `order` names in its piece.
INLINE words bytes_in_words(words from, byte_table order) { return BINARY(shuffle_epi8, from, in_every_piece(order)); }
#define WORD_OF(byte) byte, 0xff, 0xff, 0xff

// A fragment's 16 scales: rows 0, 8, 1, 9 | 4, 12, 5, 13 in the first vector, and those plus 2 in the second.
INLINE void mxfp6_scales(const uint8_t *fragment, floats scales[2]) {
    words codes = LOAD(words, fragment + MXFP6_CODE_BYTES);
    scales[0] = e8m0_values(bytes_in_words(codes, (byte_table){WORD_OF(0), WORD_OF(1), WORD_OF(4), WORD_OF(5)}));
    scales[1] = e8m0_values(bytes_in_words(codes, (byte_table){WORD_OF(8), WORD_OF(9), WORD_OF(12), WORD_OF(13)}));
}

// A tile is 32 vectors of codes, taken quad by quad: two from its first fragment, then two from its second.
enum { VECTORS = 32, STEPS = 6 };
INLINE bool is_vector(int v) { return v >= 0 && v < VECTORS; }
INLINE int fragment_of(int v) { return v / 2 % 2; }

// A vector's way from load to sum is a chain of some 30 cycles, more than a CPU's scheduler looks past. So each turn
// takes one step for each of several vectors.
INLINE void add_mxfp6_tile(e2m3_constants k, int tokens, const uint8_t *tile, size_t prefetch,
                           const mxfp6_input *const *x, const floats (*scales)[2][2], quad_sums sums) {
    const int lag = tokens == 1; // More tokens give a turn enough to do, and need the registers.
    words pairs[VECTORS], signs[VECTORS], sizes[VECTORS], products[TOGETHER][VECTORS], wholes[TOGETHER][VECTORS];
    floats latest[TOGETHER]; // a quad's sums, between its two fragments
    UNROLL
    for (int turn = 0; turn < VECTORS + STEPS; turn++) {
        int v = turn;
        if (v % 2 == 0 && v / 2 * CACHE_LINE < 2 * MXFP6_FRAGMENT_BYTES)
            prefetch_past(tile, prefetch + v / 2 * CACHE_LINE);
        if (is_vector(v)) {
            const uint8_t *lane =
                tile + fragment_of(v) * MXFP6_FRAGMENT_BYTES + (v / 4 * 4 + v % 2 * 2) * MXFP6_LANE_BYTES;
            pairs[v] = in_turn(e2m3_pairs(k, LOAD(words, lane - 4), (words)TWO_LANES));
        }
        if (is_vector(v -= 1))
            signs[v] = in_turn(e2m3_spread(k, pairs[v]));
        if (is_vector(v -= 1))
            sizes[v] = in_turn(e2m3_magnitudes(signs[v]));
        if (is_vector(v -= lag)) {
            UNROLL
            for (int t = 0; t < tokens; t++) {
                words signed_x = BINARY(sign_epi8, x[t]->codes[fragment_of(v)][v % 2], signs[v]);
                products[t][v] = in_turn(add_dot(v % 2 ? products[t][v - 1] : (words){0}, sizes[v], signed_x));
            }
        }
        if (is_vector(v -= lag) && v % 2) { // Four products of at most 60 x 127 fit in 16 bits.
            UNROLL
            for (int t = 0; t < tokens; t++)
                wholes[t][v] = in_turn(widened(products[t][v]));
        }
        if (is_vector(v -= lag) && v % 2) {
            int g = v / 4;
            UNROLL
            for (int t = 0; t < tokens; t++) {
                double both;
                memcpy(&both, (const double *)&scales[t][fragment_of(v)][g / 2 % 2] + g / 4 * 2 + g % 2, sizeof both);
                floats before = fragment_of(v) ? latest[t] : sums[t][g];
                latest[t] = (floats)in_turn((words)add_scaled(before, wholes[t][v], (floats)_mm256_set1_pd(both)));
                if (fragment_of(v))
                    sums[t][g] = latest[t];
            }
        }
    }
}

INLINE void accumulate_mxfp6(int tokens, const mx_group *group, const void *const *x, quad_sums sums) {
    const uint8_t *tile = group->bytes;
    const e2m3_constants k = make_e2m3_constants();
    for (int index = 0, tiles = group->columns / TILE_COLUMNS; index < tiles;
         index++, tile += 2 * MXFP6_FRAGMENT_BYTES) {
        const mxfp6_input *inputs[TOGETHER];
        floats scales[TOGETHER][2][2];
        UNROLL
        for (int fragment = 0; fragment < 2; fragment++) {
            floats stored[2];
            mxfp6_scales(tile + fragment * MXFP6_FRAGMENT_BYTES, stored);
            UNROLL
            for (int t = 0; t < tokens; t++) {
                inputs[t] = (const mxfp6_input *)x[t] + index;
                UNROLL
                for (int i = 0; i < 2; i++)
                    scales[t][fragment][i] = stored[i] * inputs[t]->steps[fragment];
            }
        }
        // Through memory, a quad's two scales are broadcast by the load unit and cost no shuffle.
        __asm__("" : : "r"(scales), "r"(sums) : "memory");
        add_mxfp6_tile(k, tokens, tile, group->prefetch, inputs, scales, sums);
    }
}

static void multiply_mxfp6(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    (void)scratch;
    multiply(accumulate_mxfp6, group, inputs, out);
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

INLINE floats fp4_scales(const uint8_t *tile, int g, bool is_nvfp4) {
    const uint8_t *scales = tile + FRAGMENT_BYTES;
    if (is_nvfp4) {
        const __m128i order = _mm_setr_epi8(-1, 0, -1, 4, -1, 2, -1, 6, -1, 1, -1, 5, -1, 3, -1, 7);
        return e4m3_as_halves((halves)_mm_shuffle_epi8(_mm_loadl_epi64((const void *)(scales + 8 * g)), order));
    }
    const byte_table order = {WORD_OF(0), WORD_OF(2), WORD_OF(1), WORD_OF(3)};
    return e8m0_values(bytes_in_words(broadcast_word(scales + 4 * g), order));
}

INLINE void accumulate_fp4(bool is_nvfp4, int tokens, const mx_group *group, const void *const *x, quad_sums sums) {
    const uint8_t *tile = group->bytes;
    const size_t prefetch = group->prefetch;
    for (int index = 0; index < group->columns / TILE_COLUMNS; index++) {
        __asm__("" : : "r"(sums) : "memory"); // The sums stay in memory, leaving the registers to the activations.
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
            floats scales = fp4_scales(tile, g, is_nvfp4);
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
        tile += is_nvfp4 ? NVFP4_TILE_BYTES : MXFP4_TILE_BYTES;
    }
}

INLINE void accumulate_nvfp4(int tokens, const mx_group *group, const void *const *x, quad_sums sums) {
    accumulate_fp4(true, tokens, group, x, sums);
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int g = 0; g < QUADS; g++)
            sums[t][g] *= (float)E4M3_AS_HALF;
    }
}

INLINE void accumulate_mxfp4(int tokens, const mx_group *group, const void *const *x, quad_sums sums) {
    accumulate_fp4(false, tokens, group, x, sums);
}

static void multiply_nvfp4(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    (void)scratch;
    multiply(accumulate_nvfp4, group, inputs, out);
}

static void multiply_mxfp4(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    (void)scratch;
    multiply(accumulate_mxfp4, group, inputs, out);
}

mx_kernel mx_quad_decode(mx_storage storage) {
    if (storage == MX_MXFP6_TILE)
        return (mx_kernel){prepare_mxfp6, sizeof(mxfp6_input), .multiply = multiply_mxfp6};
    return (mx_kernel){prepare_fp4, sizeof(fp4_input),
                       .multiply = storage == MX_NVFP4_TILE ? multiply_nvfp4 : multiply_mxfp4};
}
