// The prefill kernel for 4- and 6-bit weights, with dot products of four bytes.
#include "panel.h"
#include "tuned.h"

typedef struct {
    const panel_block *panel;
    const void *const *next; // the inputs of the following tokens
    int runs;
} weight_source;

#include "pipeline.h"

enum { ADD_LAG = 3, SCALE_LAG = 7 };

INLINE words weights_of(weight_source source, size_t block, int part, int w) {
    return source.panel[block].weights[w][part];
}

INLINE floats scales_of(weight_source source, size_t block, int part, int run) {
    return source.panel[block].scales[run][part];
}

INLINE words factors_of(weight_source source, size_t block, int part) { return source.panel[block].factors[part]; }

// Each block fetches all that one of the following tokens needs.
INLINE void prefetch_at(weight_source source, size_t block, int w) {
    if ((size_t)w * CACHE_LINE < PANEL_BLOCKS * INPUT_BYTES(source.runs))
        prefetch_past(source.next[block], w * CACHE_LINE);
}

INLINE void add_tokens(int tokens, int runs, const panel_block *panel, size_t blocks, const void *const *x,
                       const void *const *next, floats (*totals)[PARTS]) {
    for (size_t b = 0; b < blocks; b++) {
        __asm__("" : : : "memory"); // The totals stay in memory: there are no registers left for them.
        add_blocks((weight_source){panel, next, runs}, b, 1, runs, tokens, x, ADD_LAG, SCALE_LAG, totals);
    }
}

INLINE void add_all(int runs, const panel_block *panel, int first, int blocks, const mx_inputs *all, float *out) {
    mx_inputs inputs = *all;
    inputs.base = (const uint8_t *)input_at(inputs.base, runs, first);
    for (int token = 0; token < inputs.count; token += PANEL_TOKENS, out += PANEL_TOKENS * MX_GROUP_ROWS) {
        const void *x[PANEL_TOKENS + PANEL_BLOCKS];
        input_rows(&inputs, token, PANEL_TOKENS + PANEL_BLOCKS, x);
        WITH_CONSTANT(TOKENS, inputs.count - token, PANEL_TOKENS,
                      add_tokens(TOKENS, runs, panel, blocks, x, x + PANEL_TOKENS, (void *)out));
    }
}

static void add_panel(const mx_group *group, int first, int count, const mx_inputs *inputs, float *out, void *panel) {
    mx_unpack_panel(group, first / MX_BLOCK, count / MX_BLOCK, panel);
    if (panel_runs(group->storage) == 1)
        add_all(1, panel, first / MX_BLOCK, count / MX_BLOCK, inputs, out);
    else
        add_all(2, panel, first / MX_BLOCK, count / MX_BLOCK, inputs, out);
}

mx_kernel mx_lane_prefill(mx_storage storage) {
    mx_kernel kernel = mx_lane_kernel(storage, panel_runs(storage));
    kernel.add_panel = add_panel;
    return kernel;
}
