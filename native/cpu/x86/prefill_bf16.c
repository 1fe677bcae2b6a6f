// The prefill kernel for 4- and 6-bit weights in BF16. An element times its block scale has at most six significant
// bits, so the scale is folded in exactly, and nothing but multiplying is left for each token.
#include "cpu/tuned/panel.h"
#include "cpu/tuned/tuned.h"

// The instruction takes subnormal numbers as zero. Weights are this many times their integers, so none is subnormal.
enum { LIFT = 2, CHAINS = 2 };

typedef struct {
    panel_block integers[PANEL_BLOCKS];
    words pairs[MX_PANEL_COLUMNS / 2]; // two neighbouring weights of a row in each lane
} bf16_panel;
_Static_assert(PARTS == 1 && sizeof(bf16_panel) <= MX_KERNEL_SCRATCH_BYTES, "a vector is 16 rows, and the panel fits");

// Rounds activations to BF16 (nearest, ties to even), in the column order of the integer panel's weights.
INLINE void prepare(mx_storage storage, const float *from, int columns, uint16_t *to) {
    typedef VECTOR_OF(uint16_t, MX_BLOCK) block_halves;
    const float shrink = 1.0f / (LIFT * (is_mxfp6(storage) ? E2M3_UNITS : E2M1_UNITS));
    for (; columns; columns -= MX_BLOCK, from += MX_BLOCK, to += MX_BLOCK) {
        block_halves rounded = (block_halves)_mm512_cvtne2ps_pbh(load(from + LANES) * shrink, load(from) * shrink),
                     ordered;
        UNROLL
        for (int i = 0; i < MX_BLOCK; i++)
            ordered[i] = rounded[is_mxfp6(storage) ? i : e2m1_column(storage, i / 8, 2 * (i % 4) + i / 4 % 2)];
        memcpy(to, &ordered, sizeof ordered);
    }
}

static void prepare_mxfp6(const float *from, int columns, void *to) { prepare(MX_MXFP6_CPU, from, columns, to); }
static void prepare_fp4(const float *from, int columns, void *to) { prepare(MX_NVFP4_CPU, from, columns, to); }
static void prepare_nvfp4_ggml(const float *from, int columns, void *to) { prepare(MX_NVFP4_GGML, from, columns, to); }
static void prepare_mxfp4_ggml(const float *from, int columns, void *to) { prepare(MX_MXFP4_GGML, from, columns, to); }

static void fold_scales(const panel_block *block, words pairs[2 * WORDS]) {
    UNROLL
    for (int w = 0; w < WORDS; w++) {
        floats scales = block->scales[2 * w / WORDS][0] * (float)LIFT;
        words values[4];
        UNROLL
        for (int i = 0; i < 4; i++) {
            ints whole = (ints)(block->weights[w][0] >> (uint32_t)(8 * i) & 0xff) - (int)BIAS;
            values[i] = (words)(__builtin_convertvector(whole, floats) * scales);
        }
        pairs[2 * w] = values[0] >> 16 | values[1];
        pairs[2 * w + 1] = values[2] >> 16 | values[3];
    }
}

INLINE void add_tokens(int tokens, const words *pairs, int count, const void *const *x, floats *totals) {
    floats sums[PANEL_TOKENS][CHAINS] = {0};
    for (int i = 0; i < count; i += CHAINS) {
        UNROLL
        for (int j = 0; j < CHAINS * tokens; j++) {
            int chain = j / tokens, t = j % tokens;
            words two = broadcast_word((const uint32_t *)x[t] + i + chain);
            sums[t][chain] = _mm512_dpbf16_ps(sums[t][chain], (__m512bh)pairs[i + chain], (__m512bh)two);
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++)
        totals[t] += sums[t][0] + sums[t][1];
}

static void add_panel(const mx_group *group, int first, int count, const mx_inputs *all, float *out, void *scratch) {
    bf16_panel *panel = scratch;
    mx_unpack_panel(group, first / MX_BLOCK, count / MX_BLOCK, panel->integers);
    for (int block = 0; block < count / MX_BLOCK; block++)
        fold_scales(&panel->integers[block], panel->pairs + block * MX_BLOCK / 2);
    mx_inputs inputs = *all;
    inputs.base += first * sizeof(uint16_t);
    for (int token = 0; token < inputs.count; token += PANEL_TOKENS) {
        const void *x[PANEL_TOKENS];
        input_rows(&inputs, token, PANEL_TOKENS, x);
        WITH_CONSTANT(TOKENS, inputs.count - token, PANEL_TOKENS,
                      add_tokens(TOKENS, panel->pairs, count / 2, x, (floats *)out + token));
    }
}

mx_kernel mx_bf16_prefill(mx_storage storage) {
    return (mx_kernel){
        .prepare = is_mxfp6(storage)          ? prepare_mxfp6
                   : storage == MX_NVFP4_GGML ? prepare_nvfp4_ggml
                   : storage == MX_MXFP4_GGML ? prepare_mxfp4_ggml
                                              : prepare_fp4,
        .prepared_bytes_per_64 = TILE_COLUMNS * sizeof(uint16_t),
        .add_panel = add_panel,
        .in_tile_order = is_tile(storage),
    };
}
