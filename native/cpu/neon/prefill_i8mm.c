// The prefill kernel for 4- and 6-bit weights with the matrix instruction, which multiplies 8 columns of two tokens by
// those of two rows: twice the work of a dot product. Its four sums are for the first token, then the second.
#include "cpu/tuned/activations.h"
#include "cpu/tuned/panel.h"
#include "cpu/tuned/tuned.h"

enum { ROW_PAIRS = MX_GROUP_ROWS / 2, OCTETS = MX_BLOCK / 8, TOKEN_PAIRS = 4, TOGETHER = 2 * TOKEN_PAIRS };
enum { ROW_PAIRS_TOGETHER = 4 }; // 16 registers of sums, and 4 for each operand

typedef struct {
    int8x16_t weights[OCTETS][ROW_PAIRS];
    float32x4_t scales[2][ROW_PAIRS];
} paired_block;

static void pair_rows(const panel_block *block, paired_block *out) {
    UNROLL
    for (int four = 0; four < MX_GROUP_ROWS / 4; four++) {
        UNROLL
        for (int octet = 0; octet < OCTETS; octet++) {
            uint32x4_t left = piece_of(block->weights[2 * octet][four / 2], four % 2),
                       right = piece_of(block->weights[2 * octet + 1][four / 2], four % 2);
            out->weights[octet][2 * four] = (int8x16_t)vzip1q_u32(left, right);
            out->weights[octet][2 * four + 1] = (int8x16_t)vzip2q_u32(left, right);
        }
        UNROLL
        for (int run = 0; run < 2; run++) {
            uint64x2_t scales = (uint64x2_t)piece_of((words)block->scales[run][four / 2], four % 2);
            out->scales[run][2 * four] = (float32x4_t)vzip1q_u64(scales, scales);
            out->scales[run][2 * four + 1] = (float32x4_t)vzip2q_u64(scales, scales);
        }
    }
}

// One block of two tokens' activations, in the matrix instruction's operand order.
typedef struct {
    int8x16_t codes[OCTETS];
    float32x4_t steps[2];
} paired_input;

INLINE void pair_tokens(int runs, const input_block *first, const input_block *second, paired_input *out) {
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++)
        out->codes[octet] = vcombine_s8(vld1_s8(first->codes[2 * octet]), vld1_s8(second->codes[2 * octet]));
    UNROLL
    for (int run = 0; run < runs; run++)
        out->steps[run] = vcombine_f32(vdup_n_f32(first->runs[run].step), vdup_n_f32(second->runs[run].step));
}

INLINE void add_block(int pairs, int runs, const paired_block *block, int first_rows, const paired_input *x,
                      float32x4_t (*totals)[ROW_PAIRS]) {
    UNROLL
    for (int run = 0; run < runs; run++) {
        int32x4_t sums[TOKEN_PAIRS][ROW_PAIRS_TOGETHER] = {0};
        UNROLL
        for (int octet = run * OCTETS / runs; octet < (run + 1) * OCTETS / runs; octet++) {
            UNROLL
            for (int i = 0; i < pairs * ROW_PAIRS_TOGETHER; i++) {
                int t = i / ROW_PAIRS_TOGETHER, r = i % ROW_PAIRS_TOGETHER;
                sums[t][r] = vmmlaq_s32(sums[t][r], x[t].codes[octet], block->weights[octet][first_rows + r]);
            }
        }
        float32x4_t scales[ROW_PAIRS_TOGETHER];
        memcpy(scales, &block->scales[run][first_rows], sizeof scales);
        UNROLL
        for (int i = 0; i < pairs * ROW_PAIRS_TOGETHER; i++) {
            int t = i / ROW_PAIRS_TOGETHER, r = i % ROW_PAIRS_TOGETHER;
            float32x4_t *total = &totals[t][first_rows + r];
            *total = vfmaq_f32(*total, vcvtq_f32_s32(sums[t][r]), scales[r] * x[t].steps[run]);
        }
    }
}

INLINE void add_tokens(int pairs, int runs, const paired_block *panel, int blocks, const void *const *x,
                       float32x4_t (*totals)[ROW_PAIRS]) {
    for (int b = 0; b < blocks; b++) {
        paired_input inputs[TOKEN_PAIRS];
        UNROLL
        for (int t = 0; t < pairs; t++)
            pair_tokens(runs, input_at(x[2 * t], runs, b), input_at(x[2 * t + 1], runs, b), &inputs[t]);
        for (int rows = 0; rows < ROW_PAIRS; rows += ROW_PAIRS_TOGETHER) {
            __asm__("" : : "r"(inputs), "r"(totals) : "memory"); // The registers are for the sums.
            add_block(pairs, runs, &panel[b], rows, inputs, totals);
        }
    }
}

INLINE void add_all(int runs, const paired_block *panel, int first, int blocks, const mx_inputs *all, float *out) {
    mx_inputs inputs = *all;
    inputs.base = (const uint8_t *)input_at(inputs.base, runs, first);
    for (int token = 0; token < inputs.count; token += TOGETHER) {
        int tokens = min_int(TOGETHER, inputs.count - token);
        const void *x[TOGETHER];
        input_rows(&inputs, token, TOGETHER, x);
        float32x4_t totals[TOKEN_PAIRS][ROW_PAIRS] = {0};
        WITH_CONSTANT(PAIRS, divide_up(tokens, 2), TOKEN_PAIRS, add_tokens(PAIRS, runs, panel, blocks, x, totals));
        for (int t = 0; t < tokens; t++) {
            UNROLL
            for (int r = 0; r < ROW_PAIRS; r += 2, out += 4) {
                uint64x2_t low = (uint64x2_t)totals[t / 2][r], high = (uint64x2_t)totals[t / 2][r + 1];
                vst1q_f32(out, vld1q_f32(out) + (float32x4_t)(t % 2 ? vzip2q_u64(low, high) : vzip1q_u64(low, high)));
            }
        }
    }
}

static void add_panel(const mx_group *group, int first, int count, const mx_inputs *inputs, float *out, void *scratch) {
    _Static_assert(sizeof(paired_block) <= 2 * sizeof(panel_block), "both panels must fit");
    panel_block *plain = scratch;
    paired_block *panel = (paired_block *)(plain + PANEL_BLOCKS);
    int blocks = count / MX_BLOCK;
    mx_unpack_panel(group, first / MX_BLOCK, blocks, plain);
    for (int b = 0; b < blocks; b++)
        pair_rows(&plain[b], &panel[b]);
    if (panel_runs(group->storage) == 1)
        add_all(1, panel, first / MX_BLOCK, blocks, inputs, out);
    else
        add_all(2, panel, first / MX_BLOCK, blocks, inputs, out);
}

mx_kernel mx_i8mm_prefill(mx_storage storage) {
    mx_kernel kernel = mx_lane_kernel(storage, panel_runs(storage));
    kernel.add_panel = add_panel;
    return kernel;
}

double mx_repeat_i8mm_products(int rounds) {
    enum { SUMS = 16, PRODUCTS = 2 * 2 * 8 };
    piece sums[SUMS] = {0}, x = {0}, weights = opaque_piece(x + 1);
    for (int round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < SUMS; i++)
            sums[i] = (piece)vmmlaq_s32((int32x4_t)sums[i], (int8x16_t)(x = opaque_piece(x)), (int8x16_t)weights);
    }
    UNROLL
    for (int i = 1; i < SUMS; i++)
        sums[0] += sums[i];
    volatile uint32_t kept = __builtin_reduce_add(sums[0]);
    (void)kept;
    return (double)rounds * SUMS * PRODUCTS;
}
