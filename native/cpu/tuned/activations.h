// Quantizes activations to integers, and puts them in the order in which a kernel reads its weights.
#pragma once
#include "isa.h"

#include <float.h>

typedef VECTOR_OF(int8_t, MX_BLOCK) block_codes;
typedef VECTOR_OF(int32_t, NVFP4_BLOCK) run_ints;
typedef VECTOR_OF(float, NVFP4_BLOCK) run_floats;

// Comparing bits, not numbers, lets a NaN through to the result.
INLINE run_ints magnitude_bits(const float *x) { return LOAD(run_ints, x) & INT32_MAX; }

// The quantization step that maps the largest magnitude of 16 or 32 numbers to `largest`.
INLINE float rounding_step(const float *x, int count, int largest) {
    run_ints most = __builtin_elementwise_max(magnitude_bits(x), magnitude_bits(x + count - NVFP4_BLOCK));
    float step = __builtin_bit_cast(float, __builtin_reduce_max(most)) * (1.0f / largest);
    return step < FLT_MIN ? FLT_MIN : step;
}

// 16 activations share a 16-bit sum. E2M1 weights cannot overflow it; E2M3 ones cannot if the activations' magnitudes
// add up to at most this before rounding, which adds up to a half to each.
enum { E2M3_ACTIVATION_TOTAL = INT16_MAX / 60 - 16 / 2 };

// The larger total of magnitudes that meets in a 16-bit sum, among 16 or 32 activations in the order of the words.
INLINE float largest_half_total(const float *x, int count) {
    typedef VECTOR_OF(float, 4) four_floats;
    run_floats sizes = (run_floats)magnitude_bits(x);
    if (count > NVFP4_BLOCK)
        sizes += (run_floats)magnitude_bits(x + NVFP4_BLOCK);
    const four_floats *fours = (const four_floats *)&sizes, totals = (fours[0] + fours[2]) + (fours[1] + fours[3]);
    float first = totals[0] + totals[1], second = totals[2] + totals[3];
    return first > second ? first : second;
}

INLINE float e2m3_step(const float *x) {
    float safe = largest_half_total(x, MX_BLOCK) * (1.0f / E2M3_ACTIVATION_TOTAL);
    float step = rounding_step(x, MX_BLOCK, INT8_MAX);
    return SUMS_ARE_NARROW && safe > step ? safe : step;
}

// 16 activations, rounded to the nearest step. Only the low 16 bits of each result are meaningful.
INLINE run_ints round_run(const float *x, float step) {
    return (run_ints)(LOAD(run_floats, x) * (1 / step) + 0x1.8p23f);
}

// 32 activations as signed bytes in their own order, the first and the last 16 each in their own steps.
INLINE block_codes round_activations(const float *x, float low_step, float high_step) {
    typedef VECTOR_OF(int8_t, NVFP4_BLOCK) run_codes;
    run_codes runs[2] = {__builtin_convertvector(round_run(x, low_step), run_codes),
                         __builtin_convertvector(round_run(x + NVFP4_BLOCK, high_step), run_codes)};
    return LOAD(block_codes, runs);
}

// One block of quantized activations, for kernels that have a row in each 32-bit lane and broadcast a word of
// activations at a time. A block is one run of columns or two, each with its own sums.
typedef struct {
    int8_t codes[WORDS][4];
    struct {
        union {
            uint32_t start; // the sums' initial value, which cancels the weights' bias
            float total;    // of the activations, for weights with a minimum. Those have no bias
        };
        float step;
    } runs[];
} input_block;

#define INPUT_BYTES(run_count) (sizeof(input_block) + (run_count) * sizeof(((input_block *)0)->runs[0]))

INLINE input_block *input_at(const void *row, int run_count, size_t block) {
    return (input_block *)((uint8_t *)row + block * INPUT_BYTES(run_count));
}

INLINE void fill_input_block(input_block *input, int run_count, block_codes codes, const float *steps, int units,
                             int bias) {
    typedef VECTOR_OF(int16_t, 2 * WORDS) code_pairs;
    typedef VECTOR_OF(uint32_t, WORDS) code_words;
    memcpy(input->codes, &codes, sizeof codes);
    // The totals of each word's low and high two bytes, then those of four words, in words 0 and 4.
    code_pairs totals = ((code_pairs)codes << 8 >> 8) + ((code_pairs)codes >> 8);
    totals += (code_pairs)__builtin_shufflevector((code_words)totals, (code_words)totals, 2, 3, 0, 1, 6, 7, 4, 5);
    totals += (code_pairs)__builtin_shufflevector((code_words)totals, (code_words)totals, 1, 0, 3, 2, 5, 4, 7, 6);
    if (run_count == 1)
        totals += (code_pairs)__builtin_shufflevector((code_words)totals, (code_words)totals, 4, 5, 6, 7, 0, 1, 2, 3);
    UNROLL
    for (int run = 0; run < run_count; run++) {
        uint32_t low = -bias * totals[WORDS * run], high = -bias * totals[WORDS * run + 1];
        input->runs[run].start = SUMS_ARE_NARROW ? (low & 0xffff) | high << 16 : low + high;
        input->runs[run].step = steps[run] / units;
    }
}

INLINE words first_sums(const input_block *input, int run) {
    return BIAS ? broadcast_word(&input->runs[run].start) : (words){0};
}
