// MXFP8 kernels. E4M3 spans more than 16-bit integers do, so codes become floats, by way of F16.
//
// In both layouts eight bytes are four columns of a pair of rows: g and g + 8 in a tile, 2p and 2p + 1 otherwise.
#include "avx2.h"

enum { TOGETHER = 4, PAIRS = MX_GROUP_ROWS / 2, QUARTETS = MX_BLOCK / 4 };

INLINE int row_of(bool is_tile, int pair, int which) { return is_tile ? pair + which * QUADS : 2 * pair + which; }

INLINE const uint8_t *block_codes(const mx_group *group, size_t block) {
    return group->bytes + block / 2 * MXFP8_TILE_BYTES + block % 2 * FRAGMENT_BYTES;
}

// Columns 4q to 4q + 3 of a pair of rows, over E4M3_AS_HALF.
INLINE __m256 quartet(bool is_tile, const uint8_t *codes, int pair, int q) {
    const uint8_t *at = codes + (is_tile ? (4 * pair + q % 4) * LANE_BYTES + q / 4 * 8 : q * PLANE_BYTES + pair * 8);
    // Widening repeats the sign, and after the shift one copy too many sits at the top of the exponent.
    __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)at)), 7);
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted));
}

// A pair's scales, each four times.
INLINE __m256 pair_scales(bool is_tile, const mx_group *group, size_t block, int pair) {
    const uint8_t *scales = group->bytes + block / 2 * MXFP8_TILE_BYTES + 2 * FRAGMENT_BYTES;
    __m256i word =
        is_tile ? broadcast_word(scales + 4 * pair) : broadcast_word(scales + block % 2 * MX_GROUP_ROWS + pair / 2 * 4);
    int first = is_tile ? block % 2 * 8 : pair % 2 * 16, second = first + (is_tile ? 16 : 8);
    u32x8 shifts = {first, first, first, first, second, second, second, second};
    return e8m0_values((__m256i)((u32x8)word >> shifts & 0xff));
}

INLINE void multiply_together(bool is_tile, int tokens, const mx_group *group, const void *const *x, float *out) {
    __m256 totals[TOGETHER][PAIRS] = {0};
    for (size_t block = 0; block < (size_t)group->columns / MX_BLOCK; block++) {
        const uint8_t *codes = block_codes(group, block);
        prefetch_past(codes, MX_PREFETCH_BYTES + FRAGMENT_BYTES);
        _Pragma("clang loop unroll(disable)") for (int pair = 0; pair < PAIRS; pair++) {
            prefetch_past(codes, MX_PREFETCH_BYTES + pair * CACHE_LINE);
            __m256 sums[TOGETHER][2] = {0}, scales = pair_scales(is_tile, group, block, pair);
    UNROLL for (int q = 0; q < QUARTETS; q++) {
                __m256 weights = quartet(is_tile, codes, pair, q);
                UNROLL for (int t = 0; t < tokens; t++) {
                    __m128 four = _mm_loadu_ps((const float *)x[t] + block * MX_BLOCK + 4 * q);
                    sums[t][q % 2] = _mm256_fmadd_ps(weights, _mm256_set_m128(four, four), sums[t][q % 2]);
                }
            }
            UNROLL for (int t = 0; t < tokens; t++)
                totals[t][pair] = _mm256_fmadd_ps(sums[t][0] + sums[t][1], scales, totals[t][pair]);
        }
    }
    for (int t = 0; t < tokens; t++) {
        for (int i = 0; i < MX_GROUP_ROWS; i++) {
            const float *lanes = (const float *)totals[t] + 4 * i;
            float total = (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
            out[t * MX_GROUP_ROWS + row_of(is_tile, i / 2, i % 2)] = total * E4M3_AS_HALF;
        }
    }
}

static void multiply_directly(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    (void)scratch;
    for (int first = 0; first < inputs->count; first += TOGETHER, out += TOGETHER * MX_GROUP_ROWS) {
        const void *x[TOGETHER];
        input_rows(inputs, first, TOGETHER, x);
        if (group->storage == MX_MXFP8_TILE) {
            WITH_CONSTANT(TOKENS, inputs->count - first, TOGETHER, multiply_together(true, TOKENS, group, x, out));
        } else {
            WITH_CONSTANT(TOKENS, inputs->count - first, TOGETHER, multiply_together(false, TOKENS, group, x, out));
        }
    }
}

static void decode_rows(const mx_group *group, int first, int count, float *rows) {
    bool is_tile = group->storage == MX_MXFP8_TILE;
    for (int block = first / MX_BLOCK; block < (first + count) / MX_BLOCK; block++, rows += MX_BLOCK) {
        for (int pair = 0; pair < PAIRS; pair++) {
            prefetch_past(block_codes(group, block), MX_PREFETCH_BYTES + pair * CACHE_LINE);
            __m256 scales = pair_scales(is_tile, group, block, pair);
            UNROLL for (int q = 0; q < QUARTETS; q++) {
                __m256 weights = quartet(is_tile, block_codes(group, block), pair, q) * (float)E4M3_AS_HALF * scales;
                _mm256_storeu2_m128(rows + row_of(is_tile, pair, 1) * MX_PANEL_COLUMNS + 4 * q,
                                    rows + row_of(is_tile, pair, 0) * MX_PANEL_COLUMNS + 4 * q, weights);
            }
        }
    }
}

static void multiply_by_panels(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    mx_multiply_by_panels(decode_rows, group, inputs, out, scratch);
}

const mx_kernel mx_mxfp8_decode = {.multiply = multiply_directly};
const mx_kernel mx_mxfp8_prefill = {.multiply = multiply_by_panels};
