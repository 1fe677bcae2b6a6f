// Decode kernels: a few tokens straight from the tiles.
//
// They take a quad at a time. In its vectors the 32-bit lanes belong to rows g and g + 8 in turn, so the activations
// are prepared with every four bytes twice, and lanes are summed only when the row ends.
#include "activations.h"

enum { TOGETHER = 4 }; // tokens that share one unpacking

typedef __m256 quad_sums[TOGETHER][QUADS];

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
                sums[t][g] = _mm256_setzero_ps();
        }
        WITH_CONSTANT(TOKENS, tokens, TOGETHER, accumulate(TOKENS, group, x, sums));
        for (int t = 0; t < tokens; t++, out += MX_GROUP_ROWS) {
            f32x8 *lanes = sums[t];
            transpose(lanes);
            store(out, (lanes[0] + lanes[2]) + (lanes[4] + lanes[6]));
            store(out + QUADS, (lanes[1] + lanes[3]) + (lanes[5] + lanes[7]));
        }
    }
}

// MXFP6: magnitudes times activations that take the weights' signs.

typedef struct {
    __m256i codes[2][2]; // [fragment][which two lanes of a quad]
    float steps[2];
} mxfp6_input;

static void prepare_mxfp6(const float *from, int columns, void *to) {
    for (int block = 0; block < columns / MX_BLOCK; block++, from += MX_BLOCK) {
        mxfp6_input *input = (mxfp6_input *)to + block / 2;
        float step = rounding_step(from, MX_BLOCK, INT8_MAX);
        __m256i codes = round_activations(from, step, step);
        input->codes[block % 2][0] = _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 0, 4, 4, 1, 1, 5, 5));
        input->codes[block % 2][1] = _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(2, 2, 6, 6, 3, 3, 7, 7));
        input->steps[block % 2] = step / E2M3_UNITS;
    }
}

// A tile is 32 vectors of codes, taken quad by quad: two from its first fragment, then two from its second.
enum { VECTORS = 32, STEPS = 6 };
INLINE bool is_vector(int v) { return v >= 0 && v < VECTORS; }
INLINE int fragment_of(int v) { return v / 2 % 2; }

// A vector's way from load to sum is a chain of some 30 cycles, more than a CPU's scheduler looks past. So each turn
// takes one step for each of several vectors.
INLINE void add_mxfp6_tile(e2m3_constants k, int tokens, const uint8_t *tile, const mxfp6_input *const *x,
                           const __m256 (*scales)[2][2], quad_sums sums) {
    const int lag = tokens == 1; // More tokens give a turn enough to do, and need the registers.
    __m256i pairs[VECTORS], signs[VECTORS], sizes[VECTORS], products[TOGETHER][VECTORS], wholes[TOGETHER][VECTORS];
    __m256 latest[TOGETHER]; // a quad's sums, between its two fragments
    UNROLL
    for (int turn = 0; turn < VECTORS + STEPS; turn++) {
        int v = turn;
        if (v % 2 == 0 && v / 2 * CACHE_LINE < 2 * MXFP6_FRAGMENT_BYTES)
            prefetch_past(tile, MX_PREFETCH_BYTES + v / 2 * CACHE_LINE);
        if (is_vector(v)) {
            const uint8_t *lane =
                tile + fragment_of(v) * MXFP6_FRAGMENT_BYTES + (v / 4 * 4 + v % 2 * 2) * MXFP6_LANE_BYTES;
            pairs[v] = in_turn(e2m3_pairs(k, load_bytes(lane - 4)));
        }
        if (is_vector(v -= 1))
            signs[v] = in_turn(e2m3_spread(k, pairs[v]));
        if (is_vector(v -= 1))
            sizes[v] = in_turn(e2m3_magnitudes(signs[v]));
        if (is_vector(v -= lag)) {
            UNROLL
            for (int t = 0; t < tokens; t++) {
                __m256i signed_x = _mm256_sign_epi8(x[t]->codes[fragment_of(v)][v % 2], signs[v]);
                products[t][v] = in_turn(_mm256_maddubs_epi16(sizes[v], signed_x));
            }
        }
        if (is_vector(v -= lag) && v % 2) { // Four products of at most 60 x 127 fit in 16 bits.
            UNROLL
            for (int t = 0; t < tokens; t++)
                wholes[t][v] = in_turn(widened(_mm256_add_epi16(products[t][v - 1], products[t][v])));
        }
        if (is_vector(v -= lag) && v % 2) {
            int g = v / 4;
            UNROLL
            for (int t = 0; t < tokens; t++) {
                double both;
                memcpy(&both, (const double *)&scales[t][fragment_of(v)][g / 2 % 2] + g / 4 * 2 + g % 2, sizeof both);
                __m256 before = fragment_of(v) ? latest[t] : sums[t][g];
                latest[t] = (__m256)in_turn((__m256i)add_scaled(before, wholes[t][v], (__m256)_mm256_set1_pd(both)));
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
        __m256 scales[TOGETHER][2][2];
        UNROLL
        for (int fragment = 0; fragment < 2; fragment++) {
            __m256 stored[2];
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
        add_mxfp6_tile(k, tokens, tile, inputs, scales, sums);
    }
}

static void multiply_mxfp6(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    (void)scratch;
    multiply(accumulate_mxfp6, group, inputs, out);
}

// NVFP4 and MXFP4: biased weights, with the bias taken out by each sum's starting value. The 32-bit lanes are the
// tile's 16-column blocks 0, 0, 2, 2 | 1, 1, 3, 3, so activations get a step per 16 columns for nothing.

typedef struct {
    __m256i codes[2][2]; // [a quad's lanes 0 | 3, or 1 | 2][nibble]
    __m256i start;
    __m256 steps;
} fp4_input;

static void prepare_fp4(const float *from, int columns, void *to) {
    for (fp4_input *input = to; columns; columns -= TILE_COLUMNS, from += TILE_COLUMNS, input++) {
        float steps[4];
        UNROLL
        for (int i = 0; i < 4; i++)
            steps[i] = rounding_step(from + i * NVFP4_BLOCK, NVFP4_BLOCK, INT8_MAX);
        __m256i left = round_activations(from, steps[0], steps[1]);
        __m256i right = round_activations(from + MX_BLOCK, steps[2], steps[3]);
        __m256i first = _mm256_unpacklo_epi64(left, right), second = _mm256_unpackhi_epi64(left, right);
        __m256i lanes[2] = {_mm256_blend_epi32(first, second, 0xf0), _mm256_blend_epi32(second, first, 0xf0)};
        __m256i start = _mm256_setzero_si256();
        UNROLL
        for (int i = 0; i < 4; i++) {
            const __m256i evens_twice = BOTH_HALVES(0, 2, 4, 6, 0, 2, 4, 6, 8, 10, 12, 14, 8, 10, 12, 14);
            __m256i codes = _mm256_shuffle_epi8(lanes[i / 2], _mm256_add_epi8(evens_twice, _mm256_set1_epi8(i % 2)));
            input->codes[i / 2][i % 2] = codes;
            start = _mm256_sub_epi16(start, _mm256_maddubs_epi16(_mm256_set1_epi8(BIAS), codes));
        }
        input->start = start;
        input->steps = (f32x8){steps[0], steps[0], steps[2], steps[2], steps[1], steps[1], steps[3], steps[3]} *
                       (1.0f / E2M1_UNITS);
    }
}

INLINE __m256 fp4_scales(const uint8_t *tile, int g, bool is_nvfp4) {
    const uint8_t *scales = tile + FRAGMENT_BYTES;
    if (is_nvfp4) {
        const __m128i order = _mm_setr_epi8(-1, 0, -1, 4, -1, 2, -1, 6, -1, 1, -1, 5, -1, 3, -1, 7);
        return e4m3_as_halves(_mm_shuffle_epi8(_mm_loadl_epi64((const void *)(scales + 8 * g)), order));
    }
    const __m256i order = BOTH_HALVES(0, -1, -1, -1, 2, -1, -1, -1, 1, -1, -1, -1, 3, -1, -1, -1);
    return e8m0_values(_mm256_shuffle_epi8(broadcast_word(scales + 4 * g), order));
}

INLINE void accumulate_fp4(bool is_nvfp4, int tokens, const mx_group *group, const void *const *x, quad_sums sums) {
    const uint8_t *tile = group->bytes;
    for (int index = 0; index < group->columns / TILE_COLUMNS; index++) {
        __asm__("" : : "r"(sums) : "memory"); // The sums stay in memory, leaving the registers to the activations.
        prefetch_past(tile, MX_PREFETCH_BYTES + FRAGMENT_BYTES);
        UNROLL
        for (int g = 0; g < QUADS; g++) {
            const uint8_t *quad = tile + g * 4 * LANE_BYTES;
            prefetch_past(quad, MX_PREFETCH_BYTES);
            __m256i packed[2] = {load_halves(quad, quad + 3 * LANE_BYTES), load_bytes(quad + LANE_BYTES)}, weights[4];
            UNROLL
            for (int i = 0; i < 4; i++)
                weights[i] = e2m1_biased(packed[i / 2], i % 2, BIAS);
            __m256 scales = fp4_scales(tile, g, is_nvfp4);
            UNROLL
            for (int t = 0; t < tokens; t++) {
                const fp4_input *input = (const fp4_input *)x[t] + index;
                __m256i pairs = input->start;
                UNROLL
                for (int i = 0; i < 4; i++)
                    pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(weights[i], input->codes[i / 2][i % 2]));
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

const mx_kernel mx_mxfp6_tile_decode = {prepare_mxfp6, sizeof(mxfp6_input), multiply_mxfp6};
const mx_kernel mx_nvfp4_tile_decode = {prepare_fp4, sizeof(fp4_input), multiply_nvfp4};
const mx_kernel mx_mxfp4_tile_decode = {prepare_fp4, sizeof(fp4_input), multiply_mxfp4};
