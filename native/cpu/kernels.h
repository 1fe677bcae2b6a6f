// What an instruction set supplies: for each storage, kernels that multiply 16 rows of weights by some tokens.
#pragma once
#include "engine.h"
#include "simd.h"

enum {
    // Up to this many tokens go through the decode kernels, whose result for a token does not depend on the others.
    MX_DECODE_TOKENS = 16,
    MX_KERNEL_SCRATCH_BYTES = 64 << 10,
    MX_PANEL_COLUMNS = 256, // 16 KB of floats, which stay in L1
    MX_PREFETCH_BYTES = 2048,
};

// One group of rows of a matrix.
typedef struct {
    mx_storage storage;
    const uint8_t *bytes;
    size_t size; // the distance to the next group
    int rows;    // at most MX_GROUP_ROWS; the rest may not exist
    int columns;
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
    int prepared_bytes_per_64; // columns

    // Writes out[token][MX_GROUP_ROWS], without the tensor's scale. `out` and `scratch` are aligned to a cache line.
    void (*multiply)(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch);
} mx_kernel;

typedef struct {
    const mx_kernel *decode, *prefill;
} mx_kernel_pair;

// Each back end defines this.
mx_kernel_pair mx_kernels_for(mx_storage storage);

// For any storage, with F32 activations.
extern const mx_kernel mx_float_decode, mx_float_prefill;

// Decodes `count` weights of a row from column `first`. Both are whole units of the layout.
void mx_decode_row(const mx_group *group, int row, int first, int count, float *out);

// The float prefill kernel, for a back end with a faster way to decode at most MX_PANEL_COLUMNS into
// panel[column][row].
typedef void mx_fill_panel(const mx_group *group, int first, int count, float *panel);
void mx_multiply_by_panels(mx_fill_panel *fill, const mx_group *group, const mx_inputs *inputs, float *out,
                           void *scratch);

// For layouts that store row after row. The last row stands in for those that do not exist.
INLINE const uint8_t *group_row(const mx_group *group, int row) {
    return group->bytes + min_int(row, group->rows - 1) * (group->size / MX_GROUP_ROWS);
}

INLINE const void *input_row(const mx_inputs *inputs, int token) {
    return inputs->base + inputs->stride * (inputs->picks ? inputs->picks[token] : token);
}

// The rows of `count` tokens from `first`. The last token stands in for those that do not exist.
INLINE void input_rows(const mx_inputs *inputs, int first, int count, const void **rows) {
    for (int i = 0; i < count; i++)
        rows[i] = input_row(inputs, min_int(first + i, inputs->count - 1));
}

INLINE mx_group weight_group(const mx_weight *weight, int expert, int group) {
    return (mx_group){
        .storage = weight->storage,
        .bytes = weight->body + expert * weight->expert_bytes + group * weight->group_bytes,
        .size = weight->group_bytes,
        .rows = min_int(MX_GROUP_ROWS, weight->rows - group * MX_GROUP_ROWS),
        .columns = weight->columns,
    };
}

// The address may lie past the weights: a prefetch never faults.
INLINE void prefetch_past(const void *at, size_t distance) { __builtin_prefetch((void *)((uintptr_t)at + distance)); }

// Runs `call`, in which N is the smaller of `count` and `most` (at most 6) as a constant, so that its loops unroll.
#define WITH_CONSTANT(N, count, most, call)                                                                            \
    switch (min_int(count, most)) {                                                                                    \
        CONSTANT_CASE(N, 1, call);                                                                                     \
        CONSTANT_CASE(N, 2, call);                                                                                     \
        CONSTANT_CASE(N, 3, call);                                                                                     \
        CONSTANT_CASE(N, 4, call);                                                                                     \
        CONSTANT_CASE(N, 5, call);                                                                                     \
        CONSTANT_CASE(N, 6, call);                                                                                     \
    }
#define CONSTANT_CASE(N, value, call)                                                                                  \
    case value: {                                                                                                      \
        enum { N = value };                                                                                            \
        call;                                                                                                          \
    } break
