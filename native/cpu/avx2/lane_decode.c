// Decode kernels for the cpu and ggml layouts: a row in each 32-bit lane, times broadcast words of activations.
#include "lanes.h"

enum { TOGETHER = 4 }; // tokens that share one unpacking

// A block's 32 columns as two runs of 16, each with its own sums and, where the weights' order allows, its own step.
typedef struct {
    int8_t codes[WORDS][4]; // for the low and the high nibbles of each word of weights in turn
    int16_t starts[2][2];
    float steps[2];
} fp4_input;

INLINE void prepare_fp4(mx_storage storage, const float *from, int columns, fp4_input *input) {
    uint8_t order[MX_BLOCK];
    UNROLL
    for (int i = 0; i < MX_BLOCK; i++)
        order[i] = e2m1_column(storage, i / 8, 2 * (i % 4) + i / 4 % 2);
    for (; columns; columns -= MX_BLOCK, from += MX_BLOCK, input++) {
        float steps[2];
        UNROLL
        for (int run = 0; run < 2; run++) {
            steps[run] = storage == MX_MXFP4_GGML ? rounding_step(from, MX_BLOCK, INT8_MAX)
                                                  : rounding_step(from + run * NVFP4_BLOCK, NVFP4_BLOCK, INT8_MAX);
            input->steps[run] = steps[run] / E2M1_UNITS;
        }
        __m256i codes = reorder(round_activations(from, steps[0], steps[1]), order),
                starts = bias_removers(codes, BIAS);
        _mm256_storeu_si256((void *)input->codes, codes);
        _mm_storeu_si32(input->starts[0], _mm256_castsi256_si128(starts));
        _mm_storeu_si32(input->starts[1], _mm256_extracti128_si256(starts, 1));
    }
}

// Both halves of the rows go together, to share each broadcast.
typedef __m256i token_sums[TOGETHER][2];

INLINE void add_word(__m256i sums[2], __m256i first, __m256i second, const int8_t codes[4]) {
    __m256i four = broadcast_word(codes);
    sums[0] = opaque(_mm256_add_epi16(sums[0], _mm256_maddubs_epi16(first, four)));
    sums[1] = opaque(_mm256_add_epi16(sums[1], _mm256_maddubs_epi16(second, four)));
}

INLINE void add_mxfp6(mx_storage storage, int tokens, const mx_group *group, size_t block, const void *const *x,
                      __m256 (*totals)[2]) {
    __m256i weights[2][WORDS];
    token_sums sums;
    UNROLL
    for (int half = 0; half < 2; half++)
        read_e2m3(storage, group, block, half, weights[half]);
    UNROLL
    for (int t = 0; t < tokens; t++)
        sums[t][0] = sums[t][1] = broadcast_word(((const input_block *)x[t])[block].start);
    UNROLL
    for (int w = 0; w < WORDS; w++) {
        UNROLL
        for (int t = 0; t < tokens; t++)
            add_word(sums[t], weights[0][w], weights[1][w], ((const input_block *)x[t])[block].codes[w]);
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
        __m256 scales = read_e8m0(storage, group, block, half);
        UNROLL
        for (int t = 0; t < tokens; t++) {
            float step = ((const input_block *)x[t])[block].step;
            totals[t][half] = add_scaled(totals[t][half], widened(sums[t][half]), scales * step);
        }
    }
}

INLINE void add_fp4(mx_storage storage, int tokens, const mx_group *group, size_t block, const void *const *x,
                    __m256 (*totals)[2]) {
    __m256i words[2][4];
    __m256 scales[2][2];
    UNROLL
    for (int half = 0; half < 2; half++) {
        read_e2m1(storage, group, block, half, words[half]);
        if (is_nvfp4(storage))
            read_e4m3(storage, group, block, half, scales[half]);
        else
            scales[half][0] = scales[half][1] = read_e8m0(storage, group, block, half);
    }
    UNROLL
    for (int run = 0; run < 2; run++) {
        token_sums sums;
        UNROLL
        for (int t = 0; t < tokens; t++)
            sums[t][0] = sums[t][1] = broadcast_word(((const fp4_input *)x[t])[block].starts[run]);
        UNROLL
        for (int i = 4 * run; i < 4 * run + 4; i++) {
            __m256i first = e2m1_biased(words[0][i / 2], i % 2, BIAS),
                    second = e2m1_biased(words[1][i / 2], i % 2, BIAS);
            UNROLL
            for (int t = 0; t < tokens; t++)
                add_word(sums[t], first, second, ((const fp4_input *)x[t])[block].codes[i]);
        }
        UNROLL
        for (int i = 0; i < 2 * tokens; i++) {
            int t = i / 2, half = i % 2;
            float step = ((const fp4_input *)x[t])[block].steps[run];
            totals[t][half] = add_scaled(totals[t][half], widened(sums[t][half]), scales[half][run] * step);
        }
    }
}

INLINE void multiply_together(mx_storage storage, int tokens, const mx_group group, const void *const *x, float *out) {
    __m256 totals[TOGETHER][2] = {0};
    for (size_t block = 0; block < (size_t)group.columns / MX_BLOCK; block++) {
        prefetch_block(storage, &group, block);
        if (is_mxfp6(storage))
            add_mxfp6(storage, tokens, &group, block, x, totals);
        else
            add_fp4(storage, tokens, &group, block, x, totals);
    }
    UNROLL
    for (int i = 0; i < 2 * tokens; i++)
        store(out + i * LANES, totals[i / 2][i % 2] * (is_nvfp4(storage) ? E4M3_AS_HALF : 1.0f));
}

INLINE void multiply(mx_storage storage, const mx_group *group, const mx_inputs *inputs, float *out) {
    for (int first = 0; first < inputs->count; first += TOGETHER, out += TOGETHER * MX_GROUP_ROWS) {
        const void *x[TOGETHER];
        input_rows(inputs, first, TOGETHER, x);
        WITH_CONSTANT(TOKENS, inputs->count - first, TOGETHER, multiply_together(storage, TOKENS, *group, x, out));
    }
}

#define DECODE_KERNEL(name, storage, prepare, input)                                                                   \
    static void multiply_##name(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {           \
        (void)scratch;                                                                                                 \
        multiply(storage, group, inputs, out);                                                                         \
    }                                                                                                                  \
    const mx_kernel mx_##name##_decode = {prepare, 2 * sizeof(input), multiply_##name}

static void prepare_cpu(const float *from, int columns, void *to) { prepare_fp4(MX_NVFP4_CPU, from, columns, to); }
static void prepare_nvfp4(const float *from, int columns, void *to) { prepare_fp4(MX_NVFP4_GGML, from, columns, to); }
static void prepare_mxfp4(const float *from, int columns, void *to) { prepare_fp4(MX_MXFP4_GGML, from, columns, to); }

DECODE_KERNEL(mxfp6_cpu, MX_MXFP6_CPU, mx_prepare_for_e2m3, input_block);
DECODE_KERNEL(nvfp4_cpu, MX_NVFP4_CPU, prepare_cpu, fp4_input);
DECODE_KERNEL(mxfp4_cpu, MX_MXFP4_CPU, prepare_cpu, fp4_input);
DECODE_KERNEL(nvfp4_ggml, MX_NVFP4_GGML, prepare_nvfp4, fp4_input);
DECODE_KERNEL(mxfp4_ggml, MX_MXFP4_GGML, prepare_mxfp4, fp4_input);
