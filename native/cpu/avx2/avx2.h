// What the AVX2 kernels share: turning codes and scales into numbers.
#pragma once
#include "cpu/kernels.h"
#include "cpu/layouts.h"

#include <immintrin.h>

extern const mx_kernel mx_mxfp6_tile_decode, mx_nvfp4_tile_decode, mx_mxfp4_tile_decode;
extern const mx_kernel mx_mxfp6_cpu_decode, mx_nvfp4_cpu_decode, mx_mxfp4_cpu_decode;
extern const mx_kernel mx_nvfp4_ggml_decode, mx_mxfp4_ggml_decode;
extern const mx_kernel mx_mxfp6_prefill, mx_fp4_prefill, mx_nvfp4_ggml_prefill, mx_mxfp4_ggml_prefill;
extern const mx_kernel mx_q8_0_decode, mx_q8_0_prefill, mx_mxfp8_decode, mx_mxfp8_prefill;

// Kernels multiply by whole numbers, which are this many times the elements.
enum { E2M3_UNITS = 8, E2M1_UNITS = 2 };

#define BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

// Hides a value's origin from the compiler, which would otherwise reorder sums until the registers spill, or rebuild
// an instruction that has a constant operand out of several slower ones.
INLINE __m256i opaque(__m256i v) {
    __asm__("" : "+x"(v));
    return v;
}

// The same, and values that pass through here are computed in the order written.
INLINE __m256i in_turn(__m256i v) {
    __asm__ volatile("" : "+x"(v));
    return v;
}

INLINE __m256i load_bytes(const void *from) { return _mm256_loadu_si256(from); }
INLINE __m256i load_halves(const void *low, const void *high) { return _mm256_loadu2_m128i(high, low); }

INLINE __m256i broadcast_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return _mm256_set1_epi32(word);
}

// Each two 16-bit sums as one of 32 bits.
INLINE __m256i widened(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

INLINE __m256 add_scaled(__m256 sum, __m256i whole, __m256 scales) {
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps(whole), scales, sum);
}

// Made once, outside the loops: each `opaque` copy of a constant costs an instruction.
typedef struct {
    __m256i shifts, low_bytes;
} e2m3_constants;

INLINE e2m3_constants make_e2m3_constants(void) {
    return (e2m3_constants){opaque(_mm256_set1_epi32(0x00010010)), opaque(_mm256_set1_epi16(0x00ff))};
}

// The 32 E2M3 codes in the last 12 bytes of the low half and the first 12 of the high half, as a load from four bytes
// before a lane has them. Two end up in the top 12 of each 16 bits.
INLINE __m256i e2m3_pairs(e2m3_constants k, __m256i packed) {
    // The first two of three bytes hold their pair at bits 0-11, and the last two at bits 4-15.
    const __m256i order = _mm256_setr_epi8(4, 5, 5, 6, 7, 8, 8, 9, 10, 11, 11, 12, 13, 14, 14, 15, //
                                           0, 1, 1, 2, 3, 4, 4, 5, 6, 7, 7, 8, 9, 10, 10, 11);
    return _mm256_mullo_epi16(_mm256_shuffle_epi8(packed, order), k.shifts);
}

// Each code at the top of a byte, so that the byte's sign is its sign.
INLINE __m256i e2m3_spread(e2m3_constants k, __m256i pairs) {
    return _mm256_blendv_epi8(pairs, _mm256_srli_epi16(pairs, 2), k.low_bytes);
}

// E2M3_UNITS x the magnitudes of spread codes: the 5-bit code itself, plus a table's entry from 16 up.
INLINE __m256i e2m3_magnitudes(__m256i spread) {
    const __m256i excess = BOTH_HALVES(0, 1, 2, 3, 4, 5, 6, 7, 8, 11, 14, 17, 20, 23, 26, 29);
    __m256i code = _mm256_and_si256(_mm256_srli_epi16(spread, 2), _mm256_set1_epi8(31));
    // Below 16 the index is negative, and the shuffle gives zero.
    return _mm256_add_epi8(code, _mm256_shuffle_epi8(excess, _mm256_sub_epi8(code, _mm256_set1_epi8(16))));
}

// E2M1_UNITS x the codes in the low (0) or high (1) half of each byte, plus `bias`.
INLINE __m256i e2m1_biased(__m256i packed, int nibble, char bias) {
    const __m256i values = BOTH_HALVES(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    __m256i codes = _mm256_and_si256(nibble ? _mm256_srli_epi16(packed, 4) : packed, _mm256_set1_epi8(15));
    return _mm256_shuffle_epi8(_mm256_add_epi8(values, _mm256_set1_epi8(bias)), codes);
}

// From one code in each 32 bits. Code 0 is the subnormal 2^-127.
INLINE __m256 e8m0_values(__m256i codes) {
    return (__m256)_mm256_max_epi32(_mm256_slli_epi32(codes, 23), _mm256_set1_epi32(1 << 22));
}

// From one unsigned code in the high byte of each 16 bits. One bit further down it is an F16 of 1 / E4M3_AS_HALF times
// the value, subnormals included.
enum { E4M3_AS_HALF = 256 };
INLINE __m256 e4m3_as_halves(__m128i codes) { return _mm256_cvtph_ps(_mm_srli_epi16(codes, 1)); }

// An MXFP6 fragment's 16 scales: rows 0, 8, 1, 9 | 4, 12, 5, 13 in the first vector, and those plus 2 in the second.
INLINE void mxfp6_scales(const uint8_t *fragment, __m256 scales[2]) {
    const __m256i first = BOTH_HALVES(0, -1, -1, -1, 1, -1, -1, -1, 4, -1, -1, -1, 5, -1, -1, -1);
    const __m256i second = BOTH_HALVES(8, -1, -1, -1, 9, -1, -1, -1, 12, -1, -1, -1, 13, -1, -1, -1);
    __m256i codes = load_bytes(fragment + MXFP6_CODE_BYTES);
    scales[0] = e8m0_values(_mm256_shuffle_epi8(codes, first));
    scales[1] = e8m0_values(_mm256_shuffle_epi8(codes, second));
}
