// Prefill kernels for 4- and 6-bit weights: a panel of 16 rows is unpacked into L1 once, then multiplied by every
// token. A whole block of 32 columns is summed in 16 bits before anything is widened, which makes these formats cheap.
#include "lanes.h"

enum {
    TOGETHER = 6, // tokens: 12 sums, two vectors of weights and two spare registers
    PANEL_BLOCKS = 32,
    // 16 activations share a 16-bit sum. E2M1 weights cannot overflow it; E2M3 ones cannot if the activations'
    // magnitudes add up to at most this before rounding, which adds up to a half to each.
    E2M3_ACTIVATION_TOTAL = INT16_MAX / 60 - 16 / 2,
};

// Each array is indexed last by the half of the rows.
typedef struct {
    __m256i weights[WORDS][2];
    __m256i factors[2]; // what widening multiplies each 16-bit sum by
    __m256 scales[2];
} panel_block;
_Static_assert(PANEL_BLOCKS * sizeof(panel_block) <= MX_KERNEL_SCRATCH_BYTES, "the panel must fit");

void mx_prepare_for_e2m3(const float *from, int columns, void *to) {
    for (input_block *input = to; columns; columns -= MX_BLOCK, from += MX_BLOCK, input++) {
        f32x8 sizes = (magnitudes(load(from)) + magnitudes(load(from + LANES))) +
                      (magnitudes(load(from + 2 * LANES)) + magnitudes(load(from + 3 * LANES)));
        float first = (sizes[0] + sizes[4]) + (sizes[1] + sizes[5]);
        float second = (sizes[2] + sizes[6]) + (sizes[3] + sizes[7]);
        float safe = (first > second ? first : second) * (1.0f / E2M3_ACTIVATION_TOTAL);
        float step = rounding_step(from, MX_BLOCK, INT8_MAX);
        step = safe > step ? safe : step;
        fill_input_block(input, round_activations(from, step, step), step / E2M3_UNITS);
    }
}

// In the order that `unpack_e2m1` gives the weights.
INLINE void prepare_for_e2m1(mx_storage storage, const float *from, int columns, input_block *input) {
    uint8_t order[MX_BLOCK];
    UNROLL
    for (int i = 0; i < MX_BLOCK; i++) {
        int word = i / 4, byte = i % 4;
        order[i] = e2m1_column(storage, word / 4 + byte / 2 * 2, word / 2 % 2 * 4 + byte % 2 * 2 + word % 2);
    }
    for (; columns; columns -= MX_BLOCK, from += MX_BLOCK, input++) {
        float step = rounding_step(from, MX_BLOCK, INT8_MAX);
        fill_input_block(input, reorder(round_activations(from, step, step), order), step / E2M1_UNITS);
    }
}

// The low 16 bits of each lane get the first two words' codes and the high ones the others', so that each 16-bit sum
// keeps to one NVFP4 scale.
INLINE void unpack_e2m1(const __m256i words[4], __m256i weights[WORDS]) {
    UNROLL
    for (int w = 0; w < 2; w++) {
        __m256i mixed[2] = {_mm256_blend_epi16(words[w], _mm256_slli_epi32(words[w + 2], 16), 0xaa),
                            _mm256_blend_epi16(_mm256_srli_epi32(words[w], 16), words[w + 2], 0xaa)};
        UNROLL
        for (int i = 0; i < 4; i++)
            weights[4 * w + i] = e2m1_biased(mixed[i / 2], i % 2, BIAS);
    }
}

// Two neighbouring E4M3 scales become 15-bit factors and one power of two. That is exact unless one is over 2^11 times
// the other; then the smaller is off by at most 2^-15 of the larger, far below the activations' rounding.
INLINE void split_scales(const __m256 both[2], __m256i *factors, __m256 *scales) {
    u32x8 power = (u32x8)_mm256_max_ps(_mm256_max_ps(both[0], both[1]), _mm256_set1_ps(0x1p-24f)) & 0x7f800000;
    f32x8 to_factor = (f32x8)(((2 * 127 + 14u) << 23) - power); // 2^14 / power
    *factors = _mm256_or_si256(_mm256_cvtps_epi32(both[0] * to_factor),
                               _mm256_slli_epi32(_mm256_cvtps_epi32(both[1] * to_factor), 16));
    *scales = (f32x8)power * (E4M3_AS_HALF * 0x1p-14f);
}

INLINE void unpack_blocks(mx_storage storage, const mx_group group, size_t first, size_t end, panel_block *out) {
    for (size_t block = first; block < end; block++, out++) {
        prefetch_block(storage, &group, block);
        UNROLL
        for (int half = 0; half < 2; half++) {
            __m256i weights[WORDS], words[4];
            if (is_mxfp6(storage)) {
                read_e2m3(storage, &group, block, half, weights);
            } else {
                read_e2m1(storage, &group, block, half, words);
                unpack_e2m1(words, weights);
            }
            UNROLL
            for (int w = 0; w < WORDS; w++)
                out->weights[w][half] = weights[w];
            if (is_nvfp4(storage)) {
                __m256 both[2];
                read_e4m3(storage, &group, block, half, both);
                split_scales(both, &out->factors[half], &out->scales[half]);
            } else {
                out->factors[half] = _mm256_set1_epi16(1);
                out->scales[half] = read_e8m0(storage, &group, block, half);
            }
        }
    }
}

#define UNPACK_CASE(storage)                                                                                           \
    case storage:                                                                                                      \
        unpack_blocks(storage, *group, first, first + blocks, panel);                                                  \
        break

static void unpack_panel(const mx_group *group, int first, int blocks, panel_block *panel) {
    switch (group->storage) {
        UNPACK_CASE(MX_MXFP6_TILE);
        UNPACK_CASE(MX_NVFP4_TILE);
        UNPACK_CASE(MX_MXFP4_TILE);
        UNPACK_CASE(MX_MXFP6_CPU);
        UNPACK_CASE(MX_NVFP4_CPU);
        UNPACK_CASE(MX_MXFP4_CPU);
        UNPACK_CASE(MX_NVFP4_GGML);
        UNPACK_CASE(MX_MXFP4_GGML);
    default:
        break;
    }
}

INLINE void multiply_panel(int tokens, const panel_block *panel, int blocks, const input_block *const *x,
                           const input_block *const *next, __m256 (*totals)[2]) {
    for (int b = 0; b < blocks; b++) {
        const panel_block *block = &panel[b];
        __m256i sums[TOGETHER][2];
        UNROLL
        for (int t = 0; t < tokens; t++) {
            sums[t][0] = sums[t][1] = broadcast_word(x[t][b].start);
            __builtin_prefetch(&next[t][b]);
        }
        UNROLL
        for (int w = 0; w < WORDS; w++) {
            __m256i weights[2] = {block->weights[w][0], block->weights[w][1]};
            UNROLL
            for (int t = 0; t < tokens; t++) {
                __m256i four = broadcast_word(x[t][b].codes[w]);
                UNROLL
                for (int h = 0; h < 2; h++)
                    sums[t][h] = opaque(_mm256_add_epi16(sums[t][h], _mm256_maddubs_epi16(weights[h], four)));
            }
        }
        __asm__("" : : : "memory"); // The totals stay in memory: there are no registers left for them.
        UNROLL
        for (int h = 0; h < 2; h++) {
            __m256i factors = block->factors[h];
            __m256 scales = block->scales[h];
            UNROLL
            for (int t = 0; t < tokens; t++) {
                __m256i whole = _mm256_madd_epi16(sums[t][h], factors);
                totals[t][h] = add_scaled(totals[t][h], whole, scales * x[t][b].step);
            }
        }
    }
}

static void multiply(const mx_group *group, const mx_inputs *inputs, float *out, void *panel) {
    __m256(*totals)[2] = (void *)out;
    memset(totals, 0, inputs->count * sizeof *totals);
    for (int first = 0; first < group->columns / MX_BLOCK; first += PANEL_BLOCKS) {
        int blocks = min_int(PANEL_BLOCKS, group->columns / MX_BLOCK - first);
        unpack_panel(group, first, blocks, panel);
        for (int token = 0; token < inputs->count; token += TOGETHER) {
            const input_block *x[2 * TOGETHER];
            for (int t = 0; t < 2 * TOGETHER; t++)
                x[t] = (const input_block *)input_row(inputs, min_int(token + t, inputs->count - 1)) + first;
            WITH_CONSTANT(TOKENS, inputs->count - token, TOGETHER,
                          multiply_panel(TOKENS, panel, blocks, x, x + TOGETHER, totals + token));
        }
    }
    for (int token = 0; is_tile(group->storage) && token < inputs->count; token++) {
        f32x8 first = totals[token][0], second = totals[token][1];
        totals[token][0] = __builtin_shufflevector(first, second, 0, 2, 4, 6, 8, 10, 12, 14);
        totals[token][1] = __builtin_shufflevector(first, second, 1, 3, 5, 7, 9, 11, 13, 15);
    }
}

static void prepare_fp4(const float *from, int columns, void *to) { prepare_for_e2m1(MX_NVFP4_CPU, from, columns, to); }

static void prepare_nvfp4_ggml(const float *from, int columns, void *to) {
    prepare_for_e2m1(MX_NVFP4_GGML, from, columns, to);
}

static void prepare_mxfp4_ggml(const float *from, int columns, void *to) {
    prepare_for_e2m1(MX_MXFP4_GGML, from, columns, to);
}

const mx_kernel mx_mxfp6_prefill = {mx_prepare_for_e2m3, 2 * sizeof(input_block), multiply};
const mx_kernel mx_fp4_prefill = {prepare_fp4, 2 * sizeof(input_block), multiply};
const mx_kernel mx_nvfp4_ggml_prefill = {prepare_nvfp4_ggml, 2 * sizeof(input_block), multiply};
const mx_kernel mx_mxfp4_ggml_prefill = {prepare_mxfp4_ggml, 2 * sizeof(input_block), multiply};
