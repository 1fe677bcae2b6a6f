// The prefill kernel for 4- and 6-bit weights, with dot products of four bytes.
#include "activations.h"
#include "panel.h"
#include "tuned.h"

INLINE void add_tokens(int tokens, int runs, const panel_block *panel, int blocks, const void *const *x,
                       const void *const *next, floats (*totals)[PARTS]) {
    for (int b = 0; b < blocks; b++, panel++) {
        UNROLL
        for (size_t at = 0; at < PANEL_BLOCKS * INPUT_BYTES(runs); at += CACHE_LINE)
            prefetch_past(next[b], at); // all that one of the following tokens needs
        UNROLL
        for (int run = 0; run < runs; run++) {
            words sums[PANEL_TOKENS][PARTS];
            UNROLL
            for (int i = 0; i < tokens * PARTS; i++)
                sums[i / PARTS][i % PARTS] = first_sums(input_at(x[i / PARTS], runs, b), run);
            UNROLL
            for (int w = run * WORDS / runs; w < (run + 1) * WORDS / runs; w++) {
                words weights[PARTS];
                memcpy(weights, panel->weights[w], sizeof weights);
                UNROLL
                for (int t = 0; t < tokens; t++)
                    add_word(sums[t], weights, input_at(x[t], runs, b), w);
            }
            __asm__("" : : : "memory"); // The totals stay in memory: there are no registers left for them.
            UNROLL
            for (int part = 0; part < PARTS; part++) {
                words factors = panel->factors[part];
                floats scales = panel->scales[run][part];
                UNROLL
                for (int t = 0; t < tokens; t++) {
                    float step = input_at(x[t], runs, b)->runs[run].step;
                    totals[t][part] = add_scaled(totals[t][part], whole_sums(sums[t][part], factors), scales * step);
                }
            }
        }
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
