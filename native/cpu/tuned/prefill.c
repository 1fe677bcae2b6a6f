// The prefill kernel for 4- and 6-bit weights, with dot products of four bytes.
#include "cpu/stock/unpack.h"
#include "panel.h"
#include "tuned.h"
#include "unpack.h"

typedef struct {
    const panel_block *panel; // PANEL_BLOCKS for each group
    const void *const *next;  // the inputs of the following tokens
    panel_kind kind;
} weight_source;

#include "pipeline.h"

enum { ADD_LAG = 1, SCALE_LAG = 6 };
// Where a group's rows fill one of 32 registers, loading activations would be the bottleneck. So each word of them
// serves a whole bundle, and the totals stay in registers beside the sums.
enum { HOLDS_TOTALS = PARTS == 1, BUNDLE_TOKENS = 3 };
_Static_assert(!HOLDS_TOTALS || BUNDLE_TOKENS * MOST_PARTS * WORDS <= MOST_PRODUCTS, "a bundle's sums must fit");

INLINE const panel_block *block_of(weight_source source, size_t block, int part) {
    return &source.panel[part / PARTS * PANEL_BLOCKS + block];
}

INLINE words weights_of(weight_source source, size_t block, int part, int w) {
    return block_of(source, block, part)->weights[w][part % PARTS];
}

INLINE floats scales_of(weight_source source, size_t block, int part, int run) {
    return block_of(source, block, part)->scales[run][part % PARTS];
}

INLINE words factors_of(weight_source source, size_t block, int part, int run) {
    return block_of(source, block, part)->factors[run][part % PARTS];
}

INLINE floats minimums_of(weight_source source, size_t block, int part, int run) {
    return block_of(source, block, part)->minimums[run][part % PARTS];
}

// Each block prefetches all the activations of one of the following tokens.
INLINE void prefetch_at(weight_source source, size_t block, int w) {
    if ((size_t)w * CACHE_LINE < PANEL_BLOCKS * INPUT_BYTES(source.kind.runs))
        prefetch_past(source.next[block], w * CACHE_LINE);
}

INLINE void add_tokens(int tokens, int groups, weight_source source, size_t blocks, const void *const *x, float *out,
                       size_t gap) {
    floats held[PANEL_TOKENS * MOST_PARTS], *totals = HOLDS_TOTALS ? held : (floats *)out;
    const int parts = groups * PARTS;
    UNROLL
    for (int i = 0; i < HOLDS_TOTALS * tokens * groups; i++)
        memcpy(held + i * PARTS, out + i % groups * gap + i / groups * MX_GROUP_ROWS, sizeof(floats[PARTS]));
    for (size_t b = 0; b < blocks; b++) {
        __asm__("" : : : "memory"); // Values without a register are reloaded when needed.
        add_blocks(source, b, 1, source.kind.runs, source.kind.has_minimums, tokens, parts, x, ADD_LAG,
                   groups > 1 ? 0 : SCALE_LAG, totals);
    }
    UNROLL
    for (int i = 0; i < HOLDS_TOTALS * tokens * groups; i++)
        memcpy(out + i % groups * gap + i / groups * MX_GROUP_ROWS, held + i * PARTS, sizeof(floats[PARTS]));
}

INLINE void add_all(int groups, panel_kind kind, const panel_block *panel, int first, int blocks, const mx_inputs *all,
                    float *out, size_t gap) {
    const int together = groups > 1 ? BUNDLE_TOKENS : PANEL_TOKENS;
    mx_inputs inputs = *all;
    inputs.base = (const uint8_t *)input_at(inputs.base, kind.runs, first);
    for (int token = 0; token < inputs.count; token += together, out += together * MX_GROUP_ROWS) {
        const void *x[PANEL_TOKENS + PANEL_BLOCKS];
        input_rows(&inputs, token, together + PANEL_BLOCKS, x);
        WITH_CONSTANT(TOKENS, inputs.count - token, together,
                      add_tokens(TOKENS, groups, (weight_source){panel, x + together, kind}, blocks, x, out, gap));
    }
}

// Whether any storage of this library has panels of a kind. A stock type's decoding may take another than its prefill.
#define IS_OURS(storage, runs, has_minimums) || (HAS_STORAGE(storage) && !has_minimums && panel_runs(storage) == runs)
#define IS_STOCK(name)                                                                                                 \
    || (HAS_TYPE(name) && STOCK[name].has_minimum == has_minimums &&                                                   \
        (input_runs(name, true) == runs || input_runs(name, false) == runs))
INLINE bool has_kind(int runs, bool has_minimums) {
    return false EACH_STORAGE(IS_OURS, runs, has_minimums) EACH_STOCK_TYPE(IS_STOCK);
}

// Each kind has a function of its own, which compiles faster than one for all.
#define ADD_KIND(name, ...)                                                                                            \
    static void name(int groups, const panel_block *panel, int first, int blocks, const mx_inputs *inputs, float *out, \
                     size_t gap) {                                                                                     \
        if (!has_kind(__VA_ARGS__))                                                                                    \
            return;                                                                                                    \
        if (HOLDS_TOTALS && groups > 1)                                                                                \
            add_all(MX_BUNDLE, (panel_kind){__VA_ARGS__}, panel, first, blocks, inputs, out, gap);                     \
        else                                                                                                           \
            add_all(1, (panel_kind){__VA_ARGS__}, panel, first, blocks, inputs, out, 0);                               \
    }
ADD_KIND(add_one_run, 1, false)
ADD_KIND(add_two_runs, 2, false)
ADD_KIND(add_one_run_with_minimums, 1, true)
ADD_KIND(add_two_runs_with_minimums, 2, true)

void mx_add_panels(int groups, panel_kind kind, const panel_block *panel, int first, int count, const mx_inputs *inputs,
                   float *out, size_t gap) {
    static __typeof__(add_one_run) *const functions[2][2] = {{add_one_run, add_one_run_with_minimums},
                                                             {add_two_runs, add_two_runs_with_minimums}};
    functions[kind.runs - 1][kind.has_minimums](groups, panel, first / MX_BLOCK, count / MX_BLOCK, inputs, out, gap);
}

static void add_groups(int groups, const mx_group *group, int first, int count, const mx_inputs *inputs, float *out,
                       size_t gap, panel_block *panel) {
    for (int i = 0; i < groups; i++)
        mx_unpack_panel(&group[i], first / MX_BLOCK, count / MX_BLOCK, panel + i * PANEL_BLOCKS);
    mx_add_panels(groups, (panel_kind){panel_runs(group->storage), false}, panel, first, count, inputs, out, gap);
}

static void add_panel(const mx_group *group, int first, int count, const mx_inputs *inputs, float *out, void *panel) {
    add_groups(1, group, first, count, inputs, out, 0, panel);
}

static void add_bundle(const mx_group *groups, int first, int count, const mx_inputs *inputs, float *out, size_t gap,
                       void *panel) {
    add_groups(MX_BUNDLE, groups, first, count, inputs, out, gap, panel);
}

mx_kernel mx_lane_prefill(mx_storage storage) {
    mx_kernel kernel = mx_lane_kernel(storage, panel_runs(storage));
    kernel.add_panel = add_panel;
    kernel.add_bundle = HOLDS_TOTALS ? add_bundle : NULL;
    return kernel;
}
