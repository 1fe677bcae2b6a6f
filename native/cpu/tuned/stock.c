// The kernels for llama.cpp's types. A few tokens are multiplied as the weights are unpacked, and more go through a
// panel. Both add the same numbers in the same order, so a token's result does not depend on the size of its batch.
//
// A minimum is the same for a whole run, so it is multiplied by the sum of the run's activations.
#include "activations.h"
#include "cpu/stock/scales.h"
#include "tuned.h"

// The largest sum of two neighbours among 16 activations.
INLINE float largest_pair(const float *x) {
    const run_floats v = LOAD(run_floats, x);
    const run_floats sums = v + __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14);
    return __builtin_bit_cast(float, __builtin_reduce_max((run_ints)sums & INT32_MAX));
}

// The step for a run of `count` activations in the order of the words. Each half of a lane has a sum of its own, and
// where that has 16 bits, the step is made coarse enough that no weights can overflow it.
INLINE float run_step(stock_type type, const float *x, int count) {
    float step = rounding_step(x, count, INT8_MAX);
    const int products = count / 2, largest = STOCK[type].largest;
    if (!SUMS_ARE_NARROW || products * largest * INT8_MAX <= INT16_MAX)
        return step;
    const float safe = largest_half_total(x, count) * (1.0f / (INT16_MAX / largest - products / 2));
    step = safe > step ? safe : step;
    // Nor may two neighbouring products saturate, which only IQ4's biased integers, of up to 240, could do.
    const float unsaturated = is_iq4(type) ? largest_pair(x) * (1.0f / (INT16_MAX / 240 - 1)) : 0;
    return unsaturated > step ? unsaturated : step;
}

INLINE void prepare(stock_type type, bool is_prefill, const float *from, int columns, void *to) {
    typedef VECTOR_OF(float, MX_BLOCK) block_floats;
    const int runs = input_runs(type, is_prefill), count = MX_BLOCK / runs;
    const bool mixes = mixes_runs(type, is_prefill);
    for (int block = 0; block < columns / MX_BLOCK; block++, from += MX_BLOCK) {
        const block_floats natural = LOAD(block_floats, from);
        block_floats ordered;
        UNROLL
        for (int i = 0; i < MX_BLOCK; i++) {
            const int w = i / 4, byte = i % 4;
            ordered[i] = natural[mixes ? stock_column(type, w % 4 + byte / 2 * 4, w / 4 * 2 + byte % 2)
                                       : stock_column(type, w, byte)];
        }
        float x[MX_BLOCK];
        memcpy(x, &ordered, sizeof x);
        const float steps[2] = {run_step(type, x, count), run_step(type, x + MX_BLOCK - count, count)};
        fill_input_block(input_at(to, runs, block), runs, round_activations(x, steps[0], steps[1]), steps, 1,
                         stock_bias(type));
        if (STOCK[type].has_minimum) {
            const run_ints low = round_run(x, steps[0]) << 16 >> 16,
                           high = round_run(x + NVFP4_BLOCK, steps[1]) << 16 >> 16;
            input_at(to, runs, block)->runs[0].total = __builtin_reduce_add(runs == 1 ? low + high : low) * steps[0];
            if (runs == 2)
                input_at(to, runs, block)->runs[1].total = __builtin_reduce_add(high) * steps[1];
        }
    }
}

// `groups` is 1 or MX_BUNDLE.
static void add_groups(bool is_prefill, int groups, const mx_group *group, int first, int count,
                       const mx_inputs *inputs, float *out, size_t gap, panel_block *panel) {
    const stock_type type = type_of(group->storage);
    for (int i = 0; i < groups; i++)
        mx_unpack_stock(&group[i], first, count, is_prefill, panel + i * PANEL_BLOCKS);
    const panel_kind kind = {input_runs(type, is_prefill), STOCK[type].has_minimum};
    mx_add_panels(groups, kind, panel, first, count, inputs, out, gap);
}

static void add_panel(const mx_group *group, int first, int count, const mx_inputs *inputs, float *out, void *panel) {
    add_groups(true, 1, group, first, count, inputs, out, 0, panel);
}

static void add_bundle(const mx_group *groups, int first, int count, const mx_inputs *inputs, float *out, size_t gap,
                       void *panel) {
    add_groups(true, MX_BUNDLE, groups, first, count, inputs, out, gap, panel);
}

typedef struct {
    stock_type type;
    const stock_rows *rows; // of each part
    words (*codes)[WORDS];
    prefetches *ahead;
} weight_source;

#include "pipeline.h"

enum { TOGETHER = 4 }; // tokens that share one unpacking
_Static_assert(TOGETHER >= (int)MX_MOST_STREAMS, "streams take the tokens' totals");
enum { ADD_LAG = 2, SCALE_LAG = 4 };

INLINE words weights_of(weight_source source, size_t block, int part, int w) {
    if (w % words_together(source.type) == 0)
        read_words(source.type, &source.rows[part], block, w, source.codes[part]);
    return source.codes[part][w];
}

INLINE floats scales_of(weight_source source, size_t block, int part, int run) {
    return sum_scale(source.type, &source.rows[part], run_of(source.type, block, run));
}

INLINE words factors_of(weight_source source, size_t block, int part, int run) {
    const unsigned own = run_of(source.type, block, run);
    return narrow_factors(source.type, &source.rows[part], own, own);
}

INLINE floats minimums_of(weight_source source, size_t block, int part, int run) {
    return run_minimum(source.type, &source.rows[part], run_of(source.type, block, run));
}

INLINE void prefetch_at(weight_source source, size_t block, int w) {
    const stock_type type = source.type;
    (void)block;
    __asm__ volatile("" : : : "memory"); // Planes are loaded again when needed, and not kept in registers.
    prefetch_lines(source.ahead, divide_up(unit_lines(type) * MX_BLOCK, STOCK[type].columns), w, WORDS);
}

// Each number of tokens adds to the time of compiling, so only the types in which most files are written have several.
INLINE int most_together(stock_type type) { return has_factors(type) && !STOCK[type].entries ? TOGETHER : 1; }

// Adds one panel's worth of columns to out[token][part].
INLINE void add_columns(stock_type type, int tokens, const mx_group *group, int first, int count, const void *const *x,
                        floats *restrict out) {
    const int runs = stock_runs(type), blocks = STOCK[type].columns / MX_BLOCK, units = count / STOCK[type].columns;
    _Alignas(CACHE_LINE) uint8_t scratch[MOST_PLANE_BYTES];
    const unit_planes planes = planes_of(type, group, first, count, scratch);
    prefetches ahead = planes.ahead;
    stock_rows rows[PARTS];
    words codes[PARTS][WORDS];
    const weight_source source = {type, rows, codes, &ahead};
    const bool has_minimums = STOCK[type].has_minimum, holds_totals = tokens == 1 || LANES == 16;
    const int add_lag = tokens > 2 ? 1 : ADD_LAG; // Products that wait take registers.
    floats held[TOGETHER * PARTS], *totals = holds_totals ? held : out;
    memcpy(held, out, holds_totals * tokens * sizeof(floats[PARTS]));
    ROLLED
    for (int unit = 0; unit < units; unit++) {
        UNROLL
        for (int part = 0; part < PARTS; part++)
            read_unit(type, planes.bytes + unit * planes.stride, part, group->codebook, &rows[part]);
        const void *input[TOGETHER];
        UNROLL
        for (int token = 0; token < tokens; token++)
            input[token] = input_at(x[token], runs, first / MX_BLOCK + unit * blocks);
        if (STOCK[type].entries || blocks == 1 || tokens > 1) { // Repeating these takes too long to compile.
            ROLLED
            for (int b = 0; b < blocks; b++)
                add_blocks(source, b, 1, runs, has_minimums, tokens, PARTS, input, add_lag, SCALE_LAG, totals);
        } else {
            UNROLL
            for (int b = 0; b < blocks; b += MOST_BLOCKS)
                add_blocks(source, b, MOST_BLOCKS, runs, has_minimums, 1, PARTS, input, ADD_LAG, SCALE_LAG, totals);
        }
    }
    memcpy(out, held, holds_totals * tokens * sizeof(floats[PARTS]));
}

INLINE void multiply_together(stock_type type, int tokens, const mx_group *group, const void *const *rows, float *out) {
    const void *x[TOGETHER]; // A copy can stay in registers.
    memcpy(x, rows, tokens * sizeof *x);
    floats totals[TOGETHER][PARTS] = {0}; // by token, or by stream
    const int streams = tokens == 1 ? group->streams : 1;
    for (int first = 0; first < group->columns; first += MX_PANEL_COLUMNS) {
        const int count = STOCK[type].columns == MX_PANEL_COLUMNS ? MX_PANEL_COLUMNS
                                                                  : min_int(MX_PANEL_COLUMNS, group->columns - first);
        mx_group own = *group;
        ROLLED
        for (int stream = 0; stream < streams; stream++, own.bytes += group->gap)
            add_columns(type, tokens, &own, first, count, x, totals[stream]);
    }
    memcpy(out, totals, tokens * streams * sizeof *totals);
}

typedef void together(const mx_group *group, const void *const *x, float *out);

#define TOGETHER_FOR(name, tokens)                                                                                     \
    static void multiply_##name##_##tokens(const mx_group *group, const void *const *x, float *out) {                  \
        if (HAS_TYPE(name) && tokens <= most_together(name))                                                           \
            multiply_together(name, tokens, group, x, out);                                                            \
    }
#define FUNCTIONS(name)                                                                                                \
    static void prepare_##name(const float *from, int columns, void *to) {                                             \
        if (HAS_TYPE(name))                                                                                            \
            prepare(name, false, from, columns, to);                                                                   \
    }                                                                                                                  \
    static void mix_##name(const float *from, int columns, void *to) {                                                 \
        if (HAS_TYPE(name) && mixes_runs(name, true))                                                                  \
            prepare(name, true, from, columns, to);                                                                    \
    }                                                                                                                  \
    TOGETHER_FOR(name, 1) TOGETHER_FOR(name, 2) TOGETHER_FOR(name, 3) TOGETHER_FOR(name, 4)
EACH_STOCK_TYPE(FUNCTIONS)

#define ENTRY(name)                                                                                                    \
    [name] = {prepare_##name,                                                                                          \
              mix_##name,                                                                                              \
              {multiply_##name##_1, multiply_##name##_2, multiply_##name##_3, multiply_##name##_4}},
static const struct {
    void (*prepare)(const float *from, int columns, void *to), (*prepare_mixed)(const float *, int, void *);
    together *multiply[TOGETHER];
} FUNCTIONS_OF[] = {EACH_STOCK_TYPE(ENTRY)};

static void multiply(const mx_group *group, const mx_inputs *inputs, float *out, void *panel) {
    const stock_type type = type_of(group->storage);
    if (inputs->count <= most_together(type)) {
        const void *x[TOGETHER];
        input_rows(inputs, 0, inputs->count, x);
        return FUNCTIONS_OF[type].multiply[inputs->count - 1](group, x, out);
    }
    memset(out, 0, sizeof *out * inputs->count * MX_GROUP_ROWS);
    for (int first = 0; first < group->columns; first += MX_PANEL_COLUMNS)
        add_groups(false, 1, group, first, min_int(MX_PANEL_COLUMNS, group->columns - first), inputs, out, 0, panel);
}

mx_kernel mx_stock_kernel(mx_storage storage, bool is_prefill) {
    const stock_type type = type_of(storage);
    mx_kernel kernel = {
        .prepare = mixes_runs(type, is_prefill) ? FUNCTIONS_OF[type].prepare_mixed : FUNCTIONS_OF[type].prepare,
        .prepared_bytes_per_64 = 2 * INPUT_BYTES(input_runs(type, is_prefill)),
        .streams = !is_prefill && has_planes(storage) ? 2 : 0, // The units of more would crowd L1.
    };
    if (is_prefill)
        kernel.add_panel = add_panel, kernel.add_bundle = PARTS == 1 ? add_bundle : NULL;
    else
        kernel.multiply = multiply;
    return kernel;
}
