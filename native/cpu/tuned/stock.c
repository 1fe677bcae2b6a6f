// The kernels for llama.cpp's types. One token is multiplied as the weights are unpacked, and more go through a panel.
// Both add the same numbers in the same order, so a token's result does not depend on the size of its batch.
//
// A minimum is the same for a whole run, so it is multiplied by the sum of the run's activations.
#include "activations.h"
#include "cpu/stock/unpack.h"
#include "tuned.h"

INLINE int input_runs(stock_type type, bool is_prefill) { return mixes_runs(type, is_prefill) ? 1 : stock_runs(type); }

// A token's prepared activations are its input blocks, then the sum of each run if the type has minimums.
INLINE float *run_sums(const void *row, int runs, int columns) {
    return (float *)input_at(row, runs, columns / MX_BLOCK);
}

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
            const run_ints low = round_run(from, steps[0]) << 16 >> 16;
            const run_ints high = round_run(from + NVFP4_BLOCK, steps[1]) << 16 >> 16;
            float *sums = run_sums(to, runs, columns) + block * STOCK[type].runs;
            sums[0] = __builtin_reduce_add(STOCK[type].runs == 1 ? low + high : low) * steps[0];
            if (STOCK[type].runs == 2)
                sums[1] = __builtin_reduce_add(high) * steps[1];
        }
    }
}

INLINE floats add_minimums(floats total, int runs, panel_minimums minimums, int blocks, int part, const float *sums) {
    for (int b = 0; b < blocks; b++) {
        UNROLL
        for (int r = 0; r < runs; r++)
            total = __builtin_elementwise_fma(minimums[b][r][part], splat(sums[b * runs + r]), total);
    }
    return total;
}

// `groups` is 1 or MX_BUNDLE.
static void add_groups(bool is_prefill, int groups, const mx_group *group, int first, int count,
                       const mx_inputs *inputs, float *out, size_t gap, panel_block *panel) {
    const stock_type type = type_of(group->storage);
    const int runs = STOCK[type].runs;
    panel_minimums minimums[MX_BUNDLE];
    for (int i = 0; i < groups; i++)
        mx_unpack_stock(&group[i], first, count, is_prefill, panel + i * PANEL_BLOCKS, minimums[i]);
    mx_add_panels(groups, input_runs(type, is_prefill), panel, first, count, inputs, out, gap);
    for (int token = 0; STOCK[type].has_minimum && token < inputs->count; token++) {
        const float *sums = run_sums(input_row(inputs, token), input_runs(type, is_prefill), group->columns);
        sums += first / MX_BLOCK * runs;
        for (int i = 0; i < groups * PARTS; i++) {
            float *total = out + i / PARTS * gap + token * MX_GROUP_ROWS + i % PARTS * LANES;
            if (count == MX_PANEL_COLUMNS && runs == 1)
                store(total, add_minimums(load(total), 1, minimums[i / PARTS], PANEL_BLOCKS, i % PARTS, sums));
            else
                store(total, add_minimums(load(total), runs, minimums[i / PARTS], count / MX_BLOCK, i % PARTS, sums));
        }
    }
}

static void add_panel(const mx_group *group, int first, int count, const mx_inputs *inputs, float *out, void *panel) {
    add_groups(true, 1, group, first, count, inputs, out, 0, panel);
}

static void add_bundle(const mx_group *groups, int first, int count, const mx_inputs *inputs, float *out, size_t gap,
                       void *panel) {
    add_groups(true, MX_BUNDLE, groups, first, count, inputs, out, gap, panel);
}

INLINE floats add_block(stock_type type, floats total, const stock_block *block, const input_block *input,
                        prefetches ahead) {
    const int runs = stock_runs(type), run_words = WORDS / runs;
    UNROLL
    for (int r = 0; r < runs; r++) {
        words sums = stock_bias(type) ? first_sums(input, r) : (words){0};
        UNROLL
        for (int w = r * run_words; w < (r + 1) * run_words; w++) {
            sums = add_dot(sums, block->codes[w], broadcast_word(input->codes[w]));
            if (prefetch_for(type, ahead, w))
                sums = in_turn(sums);
        }
        total = add_scaled(total, widened(sums), block->scales[r] * input->runs[r].step);
    }
    return total;
}

// Adds one panel's worth of columns, for one token.
INLINE void add_columns(stock_type type, const mx_group *group, int first, int count, const void *x,
                        floats totals[PARTS]) {
    const int runs = stock_runs(type), blocks = STOCK[type].columns / MX_BLOCK, units = count / STOCK[type].columns;
    _Alignas(CACHE_LINE) uint8_t scratch[MOST_PLANE_BYTES];
    const unit_planes planes = planes_of(type, group, first, count, scratch);
    panel_minimums minimums;
    ROLLED
    for (int part = 0; part < PARTS; part++) {
        floats total = totals[part];
        ROLLED
        for (int unit = 0; unit < units; unit++) {
            const stock_rows rows = rows_of_unit(type, planes.bytes + unit * planes.stride, part, group->codebook);
            const input_block *inputs = input_at(x, runs, first / MX_BLOCK + unit * blocks);
#define ADD_BLOCK(b)                                                                                                   \
    {                                                                                                                  \
        const prefetches ahead = prefetches_of(type, group, first / STOCK[type].columns + unit, part, b);              \
        const stock_block block = read_block(type, &rows, b);                                                          \
        total = add_block(type, total, &block, input_at(inputs, runs, b), ahead);                                      \
        UNROLL                                                                                                         \
        for (int r = 0; r < runs * STOCK[type].has_minimum; r++)                                                       \
            minimums[unit * blocks + b][r][part] = block.minimums[r];                                                  \
    }
            if (STOCK[type].entries) { // Their look-ups are too much code to repeat.
                ROLLED
                for (int b = 0; b < blocks; b++)
                    ADD_BLOCK(b)
            } else {
                UNROLL
                for (int b = 0; b < blocks; b++)
                    ADD_BLOCK(b)
            }
        }
        const float *sums = run_sums(x, runs, group->columns) + first / MX_BLOCK * runs;
        totals[part] =
            STOCK[type].has_minimum ? add_minimums(total, runs, minimums, units * blocks, part, sums) : total;
    }
}

INLINE void multiply_one(stock_type type, const mx_group *group, const void *x, float *out) {
    floats totals[MX_MOST_STREAMS][PARTS] = {0};
    for (int first = 0; first < group->columns; first += MX_PANEL_COLUMNS) {
        const int count = STOCK[type].columns == MX_PANEL_COLUMNS ? MX_PANEL_COLUMNS
                                                                  : min_int(MX_PANEL_COLUMNS, group->columns - first);
        mx_group own = *group;
        ROLLED
        for (int stream = 0; stream < group->streams; stream++, own.bytes += group->gap)
            add_columns(type, &own, first, count, x, totals[stream]);
    }
    memcpy(out, totals, group->streams * sizeof *totals);
}

#define FUNCTIONS(name)                                                                                                \
    static void prepare_##name(const float *from, int columns, void *to) { prepare(name, false, from, columns, to); }  \
    static void mix_##name(const float *from, int columns, void *to) { prepare(name, true, from, columns, to); }       \
    static void multiply_##name(const mx_group *group, const void *x, float *out) { multiply_one(name, group, x, out); }
EACH_STOCK_TYPE(FUNCTIONS)

#define ENTRY(name)                                                                                                    \
    [name] = {prepare_##name, SUMS_ARE_NARROW && STOCK[name].runs == 2 ? mix_##name : NULL, multiply_##name},
static const struct {
    void (*prepare)(const float *from, int columns, void *to), (*prepare_mixed)(const float *, int, void *);
    void (*multiply_one)(const mx_group *group, const void *x, float *out);
} FUNCTIONS_OF[] = {EACH_STOCK_TYPE(ENTRY)};

static void multiply(const mx_group *group, const mx_inputs *inputs, float *out, void *panel) {
    if (inputs->count == 1)
        return FUNCTIONS_OF[type_of(group->storage)].multiply_one(group, input_row(inputs, 0), out);
    memset(out, 0, sizeof *out * inputs->count * MX_GROUP_ROWS);
    for (int first = 0; first < group->columns; first += MX_PANEL_COLUMNS)
        add_groups(false, 1, group, first, min_int(MX_PANEL_COLUMNS, group->columns - first), inputs, out, 0, panel);
}

mx_kernel mx_stock_kernel(mx_storage storage, bool is_prefill) {
    const stock_type type = type_of(storage);
    const int sums = STOCK[type].has_minimum * STOCK[type].runs;
    mx_kernel kernel = {
        .prepare = mixes_runs(type, is_prefill) ? FUNCTIONS_OF[type].prepare_mixed : FUNCTIONS_OF[type].prepare,
        .prepared_bytes_per_64 = 2 * (INPUT_BYTES(input_runs(type, is_prefill)) + sums * sizeof(float)),
        .takes_streams = !is_prefill && has_planes(storage),
    };
    if (is_prefill)
        kernel.add_panel = add_panel, kernel.add_bundle = PARTS == 1 ? add_bundle : NULL;
    else
        kernel.multiply = multiply;
    return kernel;
}
