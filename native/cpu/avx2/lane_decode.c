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
    UNROLL for (int i = 0; i < MX_BLOCK; i++) order[i] = e2m1_column(storage, i / 8, 2 * (i % 4) + i / 4 % 2);
    for (; columns; columns -= MX_BLOCK, from += MX_BLOCK, input++) {
        float steps[2];
        UNROLL for (int run = 0; run < 2; run++) {
            steps[run] = storage == MX_MXFP4_GGML ? rounding_step(from, MX_BLOCK, INT8_MAX)
                                                  : rounding_step(from + run * NVFP4_BLOCK, NVFP4_BLOCK, INT8_MAX);
            input->steps[run] = steps[run] / E2M1_UNITS;
        }
        __m256i codes = reorder(round_activations(from, steps[0], steps[1]), order), starts = bias_removers(codes, BIAS);
        _mm256_storeu_si256((void *)input->codes, codes);
        _mm_storeu_si32(input->starts[0], _mm256_castsi256_si128(starts));
        _mm_storeu_si32(input->starts[1], _mm256_extracti128_si256(starts, 1));
    }
}

INLINE __m256 dot(const __m256i *weights, int words, const int8_t (*codes)[4], const int16_t *start) {
    __m256i sums = broadcast_word(start);
    UNROLL for (int w = 0; w < words; w++)
        sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights[w], broadcast_word(codes[w])));
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)));
}

INLINE void add_mxfp6(mx_storage storage, int tokens, const mx_group *group, size_t block, int half,
                      const void *const *x, __m256 (*totals)[2]) {
    __m256i weights[WORDS];
    read_e2m3(storage, group, block, half, weights);
    __m256 scales = read_e8m0(storage, group, block, half);
    UNROLL for (int t = 0; t < tokens; t++) {
        const input_block *input = (const input_block *)x[t] + block;
        totals[t][half] = _mm256_fmadd_ps(dot(weights, WORDS, input->codes, input->start), scales * input->step, totals[t][half]);
    }
}

INLINE void add_fp4(mx_storage storage, int tokens, const mx_group *group, size_t block, int half, const void *const *x,
                    __m256 (*totals)[2]) {
    __m256i words[4];
    __m256 scales[2];
    read_e2m1(storage, group, block, half, words);
    if (is_nvfp4(storage))
        read_e4m3(storage, group, block, half, scales);
    else
        scales[0] = scales[1] = read_e8m0(storage, group, block, half);
    UNROLL for (int run = 0; run < 2; run++) {
        __m256i weights[4];
        UNROLL for (int i = 0; i < 4; i++) weights[i] = e2m1_biased(words[2 * run + i / 2], i % 2, BIAS);
        UNROLL for (int t = 0; t < tokens; t++) {
            const fp4_input *input = (const fp4_input *)x[t] + block;
            __m256 whole = dot(weights, 4, input->codes + 4 * run, input->starts[run]);
            totals[t][half] = _mm256_fmadd_ps(whole, scales[run] * input->steps[run], totals[t][half]);
        }
    }
}

INLINE void multiply_together(mx_storage storage, int tokens, const mx_group group, const void *const *x, float *out) {
    __m256 totals[TOGETHER][2] = {0};
    for (size_t block = 0; block < (size_t)group.columns / MX_BLOCK; block++) {
        prefetch_block(storage, &group, block);
        UNROLL for (int half = 0; half < 2; half++) {
            __asm__("" : : : "memory"); // Broadcasting again costs less than spilling to keep the words.
            if (is_mxfp6(storage))
                add_mxfp6(storage, tokens, &group, block, half, x, totals);
            else
                add_fp4(storage, tokens, &group, block, half, x, totals);
        }
    }
    UNROLL for (int i = 0; i < 2 * tokens; i++)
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
