// Rounding activations to whole numbers, and putting them in the order that a kernel meets its weights in.
#pragma once
#include "avx2.h"

#include <float.h>

INLINE __m256 magnitudes(__m256 v) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), v); }

// The step that makes the largest magnitude `largest`. Comparing bits, not numbers, lets a NaN through to the result.
INLINE float rounding_step(const float *x, int count, int largest) {
    __m256i most = _mm256_setzero_si256();
    UNROLL
    for (int i = 0; i < count; i += LANES)
        most = _mm256_max_epi32(most, (__m256i)magnitudes(load(x + i)));
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128(most), _mm256_extracti128_si256(most, 1));
    half = _mm_max_epi32(half, _mm_shuffle_epi32(half, _MM_SHUFFLE(1, 0, 3, 2)));
    half = _mm_max_epi32(half, _mm_shuffle_epi32(half, _MM_SHUFFLE(2, 3, 0, 1)));
    float step = _mm_cvtss_f32((__m128)half) * (1.0f / largest);
    return step < FLT_MIN ? FLT_MIN : step;
}

// 32 activations as signed bytes in their own order, the first and the last 16 each in their own steps.
INLINE __m256i round_activations(const float *x, float low_step, float high_step) {
    __m256i whole[4];
    UNROLL
    for (int i = 0; i < 4; i++)
        whole[i] = _mm256_cvtps_epi32(load(x + i * LANES) * (1 / (i < 2 ? low_step : high_step)));
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

// Byte i of the result is byte order[i].
INLINE __m256i reorder(__m256i bytes, const uint8_t order[32]) {
    __m256i index = load_bytes(order);
    __m256i low = _mm256_shuffle_epi8(_mm256_permute2x128_si256(bytes, bytes, 0x00), index);
    __m256i high = _mm256_shuffle_epi8(_mm256_permute2x128_si256(bytes, bytes, 0x11), index);
    return _mm256_blendv_epi8(low, high, _mm256_slli_epi16(index, 3));
}

// In each 128-bit half, what takes `bias` out of the two 16-bit sums that its four words of codes go into.
INLINE __m256i bias_removers(__m256i codes, char bias) {
    __m256i total = _mm256_maddubs_epi16(_mm256_set1_epi8(bias), codes);
    total = _mm256_add_epi16(total, _mm256_shuffle_epi32(total, _MM_SHUFFLE(1, 0, 3, 2)));
    total = _mm256_add_epi16(total, _mm256_shuffle_epi32(total, _MM_SHUFFLE(2, 3, 0, 1)));
    return _mm256_sub_epi16(_mm256_setzero_si256(), total);
}

// For kernels that have a row in each 32-bit lane and broadcast a word of activations at a time. They sum all 32
// columns in the 16-bit halves of those lanes, with the weights biased to be unsigned. The sums may wrap on the way:
// the starting value takes the bias out, and the true totals fit.
enum { WORDS = MX_BLOCK / 4, BIAS = 64 };

typedef struct {
    int8_t codes[WORDS][4];
    int16_t start[2];
    float step;
} input_block;

INLINE void fill_input_block(input_block *input, __m256i codes, float step) {
    __m256i starts = bias_removers(codes, BIAS);
    _mm256_storeu_si256((void *)input->codes, codes);
    _mm_storeu_si32(input->start, _mm_add_epi16(_mm256_castsi256_si128(starts), _mm256_extracti128_si256(starts, 1)));
    input->step = step;
}

// Makes input blocks, in the columns' own order, that no E2M3 weights can overflow a sum with.
void mx_prepare_for_e2m3(const float *from, int columns, void *to);
