// Prefill kernels: a panel of 16 rows is unpacked into L1 once, then multiplied by every token.
//
// In a panel each 32-bit lane holds four weights of one row, and a token's four activations are broadcast. A whole
// block of 32 columns is summed in 16-bit halves of those lanes before anything is widened, which is what makes these
// formats cheap. The weights are biased to be unsigned. The sums may wrap on the way: a starting value takes the bias
// out, and the true totals fit.
#include "avx2.h"

enum {
    TOGETHER = 6, // tokens: 12 sums, two vectors of weights and two spare registers
    STEPS = MX_BLOCK / 4,
    PANEL_BLOCKS = 32,
    BIAS = 64,
    // 16 activations share a 16-bit sum. E2M1 weights cannot overflow it; E2M3 ones cannot if the activations'
    // magnitudes add up to at most this before rounding, which adds up to a half to each.
    E2M3_ACTIVATION_TOTAL = INT16_MAX / 60 - 16 / 2,
};

// The first vector of each pair has rows 0, 8, 1, 9 ... 3, 11, and the second those plus 4.
typedef struct {
    __m256i weights[STEPS][2];
    __m256i factors[2]; // what widening multiplies each 16-bit sum by
    __m256 scales[2];
} panel_block;
_Static_assert(PANEL_BLOCKS * sizeof(panel_block) <= MX_KERNEL_SCRATCH_BYTES, "the panel must fit");

typedef struct {
    int8_t codes[STEPS][4];
    int16_t start[2];
    float step;
} input_block;

INLINE void finish_input(input_block *input, __m256i codes, float step) {
    __m256i biases = _mm256_maddubs_epi16(_mm256_set1_epi8(BIAS), codes);
    __m128i total = _mm_add_epi16(_mm256_castsi256_si128(biases), _mm256_extracti128_si256(biases, 1));
    total = _mm_add_epi16(total, _mm_shuffle_epi32(total, _MM_SHUFFLE(1, 0, 3, 2)));
    total = _mm_add_epi16(total, _mm_shuffle_epi32(total, _MM_SHUFFLE(2, 3, 0, 1)));
    _mm256_storeu_si256((void *)input->codes, codes);
    _mm_storeu_si32(input->start, _mm_sub_epi16(_mm_setzero_si128(), total));
    input->step = step;
}

// Step s is columns 4s to 4s + 3.
static void prepare_mxfp6(const float *from, int columns, void *to) {
    for (input_block *input = to; columns; columns -= MX_BLOCK, from += MX_BLOCK, input++) {
        f32x8 sizes = (magnitudes(load(from)) + magnitudes(load(from + LANES))) +
                      (magnitudes(load(from + 2 * LANES)) + magnitudes(load(from + 3 * LANES)));
        float first = (sizes[0] + sizes[4]) + (sizes[1] + sizes[5]),
              second = (sizes[2] + sizes[6]) + (sizes[3] + sizes[7]);
        float step = rounding_step(from, MX_BLOCK),
              safe = (first > second ? first : second) * (1.0f / E2M3_ACTIVATION_TOTAL);
        step = safe > step ? safe : step;
        finish_input(input, round_activations(from, step, step), step / E2M3_UNITS);
    }
}

// Step s is columns c, c + 2, c + 16 and c + 18, with c = 4 (s / 2) + s % 2: each 16-bit sum keeps to one NVFP4 block.
static void prepare_fp4(const float *from, int columns, void *to) {
    for (input_block *input = to; columns; columns -= MX_BLOCK, from += MX_BLOCK, input++) {
        float step = rounding_step(from, MX_BLOCK);
        __m256i quarters = _mm256_permute4x64_epi64(round_activations(from, step, step), _MM_SHUFFLE(3, 1, 2, 0));
        const __m256i order = BOTH_HALVES(0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15);
        finish_input(input, _mm256_shuffle_epi8(quarters, order), step / E2M1_UNITS);
    }
}

// Fills two blocks from one tile.
typedef void unpack_tile(const uint8_t *tile, panel_block *blocks);

// The same lane of quads g and g + 2, as whole numbers.
INLINE __m256i mxfp6_lanes(const uint8_t *fragment, int g, int t) {
    const uint8_t *lane = fragment + (4 * g + t) * MXFP6_LANE_BYTES;
    __m256i spread = e2m3_spread(load_halves(lane - 4, lane + 2 * 4 * MXFP6_LANE_BYTES));
    return _mm256_add_epi8(_mm256_sign_epi8(e2m3_magnitudes(spread), spread), _mm256_set1_epi8(BIAS));
}

static void unpack_mxfp6(const uint8_t *tile, panel_block *blocks) {
    for (panel_block *block = blocks; block < blocks + 2; block++, tile += MXFP6_FRAGMENT_BYTES) {
        __m256 scales[2];
        mxfp6_scales(tile, scales);
        block->scales[0] = _mm256_permute2f128_ps(scales[0], scales[1], 0x20);
        block->scales[1] = _mm256_permute2f128_ps(scales[0], scales[1], 0x31);
        for (int half = 0; half < 2; half++) {
            block->factors[half] = _mm256_set1_epi16(1);
    UNROLL for (int t = 0; t < 4; t++) {
                __m256i even = mxfp6_lanes(tile, 4 * half, t), odd = mxfp6_lanes(tile, 4 * half + 1, t);
                block->weights[t][half] = _mm256_unpacklo_epi64(even, odd);
                block->weights[t + 4][half] = _mm256_unpackhi_epi64(even, odd);
            }
        }
    }
}

INLINE void unpack_fp4_codes(const uint8_t *tile, int half, panel_block *blocks) {
    __m256i eights[2][4]; // [block][t]: columns 8t to 8t + 7 of eight rows
    UNROLL for (int t = 0; t < 4; t++) {
        const uint8_t *lane = tile + (16 * half + t) * LANE_BYTES;
        __m256i even = load_halves(lane, lane + 8 * LANE_BYTES);
        __m256i odd = load_halves(lane + 4 * LANE_BYTES, lane + 12 * LANE_BYTES);
        eights[0][t] = _mm256_unpacklo_epi64(even, odd);
        eights[1][t] = _mm256_unpackhi_epi64(even, odd);
    }
    UNROLL for (int b = 0; b < 2; b++) {
        UNROLL for (int t = 0; t < 2; t++) {
            __m256i near = eights[b][t], far = eights[b][t + 2];
            __m256i fours[2] = {_mm256_blend_epi16(near, _mm256_slli_epi32(far, 16), 0xaa),
                                _mm256_blend_epi16(_mm256_srli_epi32(near, 16), far, 0xaa)};
            UNROLL for (int i = 0; i < 4; i++) blocks[b].weights[4 * t + i][half] = e2m1_biased(fours[i / 2], i % 2, BIAS);
        }
    }
}

// Two neighbouring E4M3 scales become 15-bit factors and one power of two. That is exact unless one is over 2^11 times
// the other; then the smaller is off by at most 2^-15 of the larger, far below the activations' rounding.
static void unpack_nvfp4(const uint8_t *tile, panel_block *blocks) {
    for (int half = 0; half < 2; half++) {
        unpack_fp4_codes(tile, half, blocks);
        __m256i codes = load_bytes(tile + FRAGMENT_BYTES + half * sizeof(__m256i));
        UNROLL for (int b = 0; b < 2; b++) {
            const __m256i order = BOTH_HALVES(-4, 0, -4, 4, -4, 8, -4, 12, -4, 1, -4, 5, -4, 9, -4, 13);
            __m256i high_bytes = _mm256_shuffle_epi8(codes, _mm256_add_epi8(order, _mm256_set1_epi8(2 * b)));
            high_bytes = _mm256_permute4x64_epi64(high_bytes, _MM_SHUFFLE(3, 1, 2, 0));
            __m256 first = e4m3_as_halves(_mm256_castsi256_si128(high_bytes));
            __m256 second = e4m3_as_halves(_mm256_extracti128_si256(high_bytes, 1));
            __m256 most = _mm256_max_ps(_mm256_max_ps(first, second), _mm256_set1_ps(0x1p-24f));
            u32x8 exponent = (u32x8)most & 0x7f800000;
            f32x8 to_factor = (f32x8)(((2 * 127 + 14u) << 23) - exponent); // 2^14 over that power of two
            blocks[b].factors[half] = _mm256_or_si256(_mm256_cvtps_epi32(first * to_factor),
                                                      _mm256_slli_epi32(_mm256_cvtps_epi32(second * to_factor), 16));
            blocks[b].scales[half] = (f32x8)exponent * (E4M3_AS_HALF * 0x1p-14f);
        }
    }
}

static void unpack_mxfp4(const uint8_t *tile, panel_block *blocks) {
    for (int half = 0; half < 2; half++) {
        unpack_fp4_codes(tile, half, blocks);
        u32x8 pairs = load_widened(tile + FRAGMENT_BYTES + half * sizeof(u16x8));
        UNROLL for (int b = 0; b < 2; b++) {
            blocks[b].factors[half] = _mm256_set1_epi16(1);
            blocks[b].scales[half] = e8m0_values((__m256i)(pairs >> 8 * b & 0xff));
        }
    }
}

INLINE void multiply_panel(int tokens, const panel_block *panel, int blocks, const input_block *const *x,
                           const input_block *const *next, __m256 (*totals)[2]) {
    for (int b = 0; b < blocks; b++) {
        const panel_block *block = &panel[b];
        __m256i sums[TOGETHER][2];
        UNROLL for (int t = 0; t < tokens; t++) {
            sums[t][0] = sums[t][1] = broadcast_word(x[t][b].start);
            __builtin_prefetch(&next[t][b]);
        }
        UNROLL for (int s = 0; s < STEPS; s++) {
            __m256i weights[2] = {block->weights[s][0], block->weights[s][1]};
            UNROLL for (int t = 0; t < tokens; t++) {
                __m256i four = broadcast_word(x[t][b].codes[s]);
                UNROLL for (int h = 0; h < 2; h++)
                    sums[t][h] = opaque(_mm256_add_epi16(sums[t][h], _mm256_maddubs_epi16(weights[h], four)));
            }
        }
        __asm__("" : : : "memory"); // The totals stay in memory: there are no registers left for them.
        UNROLL for (int h = 0; h < 2; h++) {
            __m256i factors = block->factors[h];
            __m256 scales = block->scales[h];
            UNROLL for (int t = 0; t < tokens; t++) {
                __m256 whole = _mm256_cvtepi32_ps(_mm256_madd_epi16(sums[t][h], factors));
                totals[t][h] = _mm256_fmadd_ps(whole, scales * x[t][b].step, totals[t][h]);
            }
        }
    }
}

static void multiply(unpack_tile *unpack, size_t tile_bytes, const mx_group *group, const mx_inputs *inputs, float *out,
                     panel_block *panel) {
    __m256(*totals)[2] = (void *)out;
    memset(totals, 0, inputs->count * sizeof *totals);
    const uint8_t *tile = group->bytes;
    for (int first = 0; first < group->columns / MX_BLOCK; first += PANEL_BLOCKS) {
        int blocks = min_int(PANEL_BLOCKS, group->columns / MX_BLOCK - first);
        for (int b = 0; b < blocks; b += 2, tile += tile_bytes) {
            for (size_t at = 0; at < tile_bytes; at += CACHE_LINE)
                prefetch_past(tile, MX_PREFETCH_BYTES + at);
            unpack(tile, panel + b);
        }
        for (int token = 0; token < inputs->count; token += TOGETHER) {
            const input_block *x[2 * TOGETHER];
            for (int t = 0; t < 2 * TOGETHER; t++)
                x[t] = (const input_block *)input_row(inputs, min_int(token + t, inputs->count - 1)) + first;
            WITH_CONSTANT(TOKENS, inputs->count - token, TOGETHER,
                          multiply_panel(TOKENS, panel, blocks, x, x + TOGETHER, totals + token));
        }
    }
    for (int token = 0; token < inputs->count; token++) {
        f32x8 first = totals[token][0], second = totals[token][1];
        totals[token][0] = __builtin_shufflevector(first, second, 0, 2, 4, 6, 8, 10, 12, 14);
        totals[token][1] = __builtin_shufflevector(first, second, 1, 3, 5, 7, 9, 11, 13, 15);
    }
}

static void multiply_mxfp6(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    multiply(unpack_mxfp6, 2 * MXFP6_FRAGMENT_BYTES, group, inputs, out, scratch);
}

static void multiply_nvfp4(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    multiply(unpack_nvfp4, NVFP4_TILE_BYTES, group, inputs, out, scratch);
}

static void multiply_mxfp4(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    multiply(unpack_mxfp4, MXFP4_TILE_BYTES, group, inputs, out, scratch);
}

const mx_kernel mx_mxfp6_prefill = {prepare_mxfp6, 2 * sizeof(input_block), multiply_mxfp6};
const mx_kernel mx_nvfp4_prefill = {prepare_fp4, 2 * sizeof(input_block), multiply_nvfp4};
const mx_kernel mx_mxfp4_prefill = {prepare_fp4, 2 * sizeof(input_block), multiply_mxfp4};
