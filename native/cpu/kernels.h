// The kernels that an instruction set supplies: for each storage, they multiply 16 rows of weights by some tokens.
#pragma once
#include "selection.h"
#include "simd.h"

enum {
    // A span of up to this many tokens takes the decode kernels. In no kernel does one token affect another's result.
    MX_DECODE_TOKENS = 16,
    MX_KERNEL_SCRATCH_BYTES = 64 << 10,
    MX_PANEL_COLUMNS = 256, // even as floats, 16 rows of them stay in L1
    MX_MOST_STREAMS = 4,    // Most cores read faster from several places at once than from one.
    // Panel kernels take this many groups through each run of columns, so that all but the first find those columns'
    // activations in a cache.
    MX_BUNDLE = 4,
    PARTS = MX_GROUP_ROWS / LANES, // the vectors that hold a number for each row of a group
};

// `larger` and `smaller` return a NaN that is their second argument.
INLINE floats activate(mx_activation kind, floats x) {
    if (kind == MX_SILU)
        return silu(x);
    if (kind == MX_RELU2)
        return larger(splat(0), x) * x;
    return kind == MX_GELU ? gelu(x) : kind == MX_SIGMOID ? sigmoid(x) : x;
}

INLINE floats gated_product(mx_activation kind, floats gate, floats up) {
    const float LIMIT = 7, STEEPNESS = 1.702f;
    if (kind != MX_CLAMPED)
        return up * activate(kind, gate);
    gate = smaller(splat(LIMIT), gate);
    return times_sigmoid(gate, gate * STEEPNESS) * (larger(splat(-LIMIT), smaller(splat(LIMIT), up)) + 1);
}

// One group of rows of a matrix.
typedef struct {
    mx_storage storage;
    const uint8_t *bytes;
    size_t size; // the distance to the next group
    int rows;    // at most MX_GROUP_ROWS; the rest may not exist
    int columns;
    const uint16_t *codebook;
    size_t prefetch; // how many bytes ahead
    // For a single token, a kernel with `streams` processes this many groups together, each `gap` bytes after the
    // last, and writes out[stream][MX_GROUP_ROWS].
    int streams;
    size_t gap;
} mx_group;

// Tokens' activations, in the form that a kernel's `prepare` gives them.
typedef struct {
    const uint8_t *base;
    size_t stride;
    const int *picks; // which rows, or NULL for the first `count`
    int count;
} mx_inputs;

typedef struct {
    // Converts one token's activations. NULL if the kernel takes them as they are.
    void (*prepare)(const float *from, int columns, void *to);
    int prepared_bytes_per_64; // bytes of prepared activations per 64 columns

    // A kernel has either `multiply` or `add_panel`. Both leave out the tensor's scale, and `out` and `scratch` are
    // aligned to a cache line. `multiply` writes out[token][MX_GROUP_ROWS].
    void (*multiply)(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch);
    // Adds the products of `count` columns to `out`: at most MX_PANEL_COLUMNS, starting at a multiple of that.
    void (*add_panel)(const mx_group *group, int first, int count, const mx_inputs *inputs, float *out, void *scratch);
    // Optional: `add_panel` for MX_BUNDLE groups at once, with the same results and outputs `gap` floats apart.
    void (*add_bundle)(const mx_group *groups, int first, int count, const mx_inputs *inputs, float *out, size_t gap,
                       void *scratch);

    // Whether the results are for rows 0, 8, 1, 9 and so on, as a tile has them.
    bool in_tile_order;
    int streams; // the most that it takes, or 0
} mx_kernel;

// Each back end defines these.
mx_kernel mx_kernel_for(mx_storage storage, bool is_prefill);
// Runs the fastest instruction for 8-bit products on registers alone, and returns how many products that was.
double mx_repeat_integer_products(int rounds);

// The kernels that take F32 activations: for llama.cpp's block types, and for any other storage.
extern const mx_kernel mx_stock_floats, mx_float_decode, mx_float_prefill;

// Decodes `count` weights of a row from column `first`. Both are whole units of the layout.
void mx_decode_row(const mx_group *group, int row, int first, int count, float *out);
void mx_decode_stock_row(const mx_group *group, int row, int first, int count, float *out);

// Like mx_repeat_integer_products, for F32 products.
double mx_repeat_float_products(int rounds);

// The second half of the float prefill kernel, for a back end with a faster way to fill panel[column][row].
void mx_add_float_panel(const float *panel, int first, int count, const mx_inputs *inputs, float *out);

// A row's address, in layouts that store row after row. The last row stands in for those that do not exist.
INLINE const uint8_t *group_row(const mx_group *group, int row) {
    return group->bytes + min_int(row, group->rows - 1) * (group->size / MX_GROUP_ROWS);
}

// The addresses of the LANES rows in one part of the group.
INLINE void group_rows(const mx_group *group, int part, const uint8_t *rows[LANES]) {
    UNROLL
    for (int r = 0; r < LANES; r++)
        rows[r] = group_row(group, LANES * part + r);
}

INLINE const void *input_row(const mx_inputs *inputs, int token) {
    return inputs->base + inputs->stride * (inputs->picks ? inputs->picks[token] : token);
}

// The rows of `count` tokens from `first`. The last token stands in for those that do not exist.
INLINE void input_rows(const mx_inputs *inputs, int first, int count, const void **rows) {
    for (int i = 0; i < count; i++)
        rows[i] = input_row(inputs, min_int(first + i, inputs->count - 1));
}

INLINE mx_group weight_group(const mx_weight *weight, int expert, int group, size_t prefetch) {
    return (mx_group){
        .storage = weight->storage,
        .bytes = weight->body + expert * weight->expert_bytes + group * weight->group_bytes,
        .size = weight->group_bytes,
        .rows = min_int(MX_GROUP_ROWS, weight->rows - group * MX_GROUP_ROWS),
        .columns = weight->columns,
        .codebook = weight->codebook,
        .prefetch = prefetch,
        .streams = 1,
    };
}
