// Q8_0 kernels. Full bytes leave no room for narrow sums or a bias, so the weights stay signed and the activations get
// 16 bits. A block is two passes: over its first and its last 16 columns, or over all with high then with low bytes.
#include "activations.h"
#include "tuned.h"
#include "unpack.h"

enum {
    TOGETHER = 6, // tokens, in decoding
    STEPS = 2 * WORDS,
    SCALE_BYTES = sizeof(uint16_t),
    // Split, an activation is 256 x high + low, both signed bytes.
    LARGEST = WIDE_IS_SPLIT ? 256 * INT8_MAX : INT16_MAX,
};

typedef struct {
    uint32_t codes[STEPS];
    float step;
} wide_input;

typedef struct {
    words weights[STEPS][PARTS];
    floats scales[PARTS];
} wide_block;
_Static_assert(MX_PANEL_COLUMNS / MX_BLOCK * sizeof(wide_block) <= MX_KERNEL_SCRATCH_BYTES, "the panel must fit");

static void prepare(const float *from, int columns, void *to) {
    typedef VECTOR_OF(int16_t, NVFP4_BLOCK) run_shorts;
    typedef VECTOR_OF(int8_t, NVFP4_BLOCK) run_bytes;
    for (wide_input *input = to; columns; columns -= MX_BLOCK, from += MX_BLOCK, input++) {
        input->step = rounding_step(from, MX_BLOCK, LARGEST);
        UNROLL
        for (int run = 0; run < 2; run++) {
            run_shorts codes = __builtin_convertvector(round_run(from + run * NVFP4_BLOCK, input->step), run_shorts);
            if (WIDE_IS_SPLIT) {
                run_bytes high = __builtin_convertvector((codes + 128) >> 8, run_bytes),
                          low = __builtin_convertvector(codes, run_bytes);
                memcpy(input->codes + run * WORDS / 2, &high, sizeof high);
                memcpy(input->codes + WORDS + run * WORDS / 2, &low, sizeof low);
            } else {
                memcpy(input->codes + run * WORDS, &codes, sizeof codes);
            }
        }
    }
}

// The sums before step `step` of a block: shifted up by 8 bits between the high-byte and the low-byte pass.
INLINE words carried(words sums, int step) { return WIDE_IS_SPLIT && step == WORDS ? sums << 8 : sums; }

// The weights of one row that meet a vector of codes from `step`.
INLINE words row_weights(const uint8_t *block, int step) {
    typedef VECTOR_OF(int8_t, 2 * LANES) narrow_weights;
    if (WIDE_IS_SPLIT)
        return LOAD(words, block + SCALE_BYTES);
    return (words) __builtin_convertvector(LOAD(narrow_weights, block + SCALE_BYTES + 2 * step), signed_shorts);
}

INLINE void multiply_row(int tokens, const mx_group *group, int row, const void *const *x, float *out) {
    const uint8_t *block = group_row(group, row);
    floats totals[TOGETHER] = {0};
    for (int b = 0; b < group->columns / MX_BLOCK; b++, block += Q8_0_BLOCK_BYTES) {
        prefetch_past(block, group->prefetch);
        floats scale = from_f16((halves){0} + LOAD(uint16_t, block));
        UNROLL
        for (int t = 0; t < tokens; t++) {
            const wide_input *input = (const wide_input *)x[t] + b;
            words sums = {0};
            UNROLL
            for (int step = 0; step < STEPS; step += LANES)
                sums = add_wide_dot(carried(sums, step), row_weights(block, step), LOAD(words, input->codes + step));
            totals[t] = add_scaled(totals[t], sums, scale * input->step);
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++)
        out[t * MX_GROUP_ROWS] = sum_lanes(totals[t]);
}

static void multiply_by_rows(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    (void)scratch;
    for (int first = 0; first < inputs->count; first += TOGETHER, out += TOGETHER * MX_GROUP_ROWS) {
        const void *x[TOGETHER];
        input_rows(inputs, first, TOGETHER, x);
        for (int row = 0; row < MX_GROUP_ROWS; row++)
            WITH_CONSTANT(TOKENS, inputs->count - first, TOGETHER, multiply_row(TOKENS, group, row, x, out + row));
    }
}

// The low (0) or high (1) two bytes of each lane, in 16 bits each.
INLINE words widen_pair(words four, int half) {
    words two = half ? four >> 16 : four;
    return (words)((signed_shorts)((two << 8 & 0xff00) | (two << 16 & 0xff000000)) >> 8);
}

static void unpack_block(const mx_group *group, size_t block, wide_block *out) {
    size_t offset = block * Q8_0_BLOCK_BYTES;
    prefetch_share(group, true, block, MX_GROUP_ROWS * Q8_0_BLOCK_BYTES, 0, 1);
    for (int part = 0; part < PARTS; part++) {
        words fours[WORDS];
        words_of_rows(group, part, offset + SCALE_BYTES, fours);
        words_of_rows(group, part, offset + SCALE_BYTES + PIECE_BYTES, fours + WORDS / 2);
        UNROLL
        for (int step = 0; step < STEPS; step++)
            out->weights[step][part] = WIDE_IS_SPLIT ? fours[step % WORDS] : widen_pair(fours[step / 2], step % 2);
        out->scales[part] = from_f16(pairs_of_rows(group, part, offset));
    }
}

INLINE void add_tokens(int tokens, const wide_block *panel, int first, int end, const void *const *x,
                       floats (*totals)[PARTS]) {
    for (int b = first; b < end; b++, panel++) {
        words sums[PANEL_TOKENS][PARTS] = {0};
        UNROLL
        for (int step = 0; step < STEPS; step++) {
            UNROLL
            for (int t = 0; t < tokens; t++) {
                words codes = broadcast_word(((const wide_input *)x[t])[b].codes + step);
                UNROLL
                for (int part = 0; part < PARTS; part++)
                    sums[t][part] = add_wide_dot(carried(sums[t][part], step), panel->weights[step][part], codes);
            }
        }
        __asm__("" : : : "memory"); // The totals stay in memory: there are no registers left for them.
        UNROLL
        for (int i = 0; i < tokens * PARTS; i++) {
            int t = i / PARTS, part = i % PARTS;
            float step = ((const wide_input *)x[t])[b].step;
            totals[t][part] = add_scaled(totals[t][part], sums[t][part], panel->scales[part] * step);
        }
    }
}

static void add_panel(const mx_group *group, int first, int count, const mx_inputs *inputs, float *out, void *scratch) {
    wide_block *panel = scratch;
    int first_block = first / MX_BLOCK, end_block = (first + count) / MX_BLOCK;
    for (int block = first_block; block < end_block; block++)
        unpack_block(group, block, &panel[block - first_block]);
    for (int token = 0; token < inputs->count; token += PANEL_TOKENS, out += PANEL_TOKENS * MX_GROUP_ROWS) {
        const void *x[PANEL_TOKENS];
        input_rows(inputs, token, PANEL_TOKENS, x);
        WITH_CONSTANT(TOKENS, inputs->count - token, PANEL_TOKENS,
                      add_tokens(TOKENS, panel, first_block, end_block, x, (void *)out));
    }
}

mx_kernel mx_q8_0_kernel(bool is_prefill) {
    if (!HAS_STORAGE(MX_Q8_0_GGML))
        return (mx_kernel){0};
    if (is_prefill)
        return (mx_kernel){prepare, 2 * sizeof(wide_input), .add_panel = add_panel};
    return (mx_kernel){prepare, 2 * sizeof(wide_input), .multiply = multiply_by_rows};
}
