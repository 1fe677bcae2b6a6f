// The error feedback inside a patch. Each vector lane holds a row of a strip, and rows in one strip ignore each other.
#pragma once
#include "grid.h"

enum {
    TOGETHER = MX_TOGETHER, // scales that are tried side by side, since each alone is one long chain of dependent steps
    SUMS = 8,
};
_Static_assert((int)MX_STRIP == (int)LANES, "a strip is a vector");

static inline Floats load(const float *from) { return floats(load_bits(from)); }
static inline void store(float *to, Floats values) { memcpy(to, &values, sizeof values); }
static inline Floats either(Ints mask, Floats yes, Floats no) { return floats(pick(mask, bits(yes), bits(no))); }

// sums[s] += the sum over i < depth of vectors[i] x numbers[s][i], for SUMS values of s.
static inline void accumulate(Floats *sums, int depth, const float *vectors, size_t vector_step, const float *numbers,
                              size_t per_sum, size_t per_depth) {
    Floats held[SUMS];
    memcpy(held, sums, sizeof held);
    for (int i = 0; i < depth; i++) {
        Floats vector = load(vectors + i * vector_step);
#pragma unroll
        for (int s = 0; s < SUMS; s++)
            held[s] += vector * numbers[s * per_sum + i * per_depth];
    }
    memcpy(sums, held, sizeof held);
}

// The weights that share a scale, in each row of a strip.
typedef struct {
    int count, row, first; // how many columns, and where in the patch they are
    Floats weights[MX_MAX_BLOCK];
    Floats targets[MX_MAX_BLOCK]; // the weights, with the feedback from outside the run
    Floats carried[MX_MAX_BLOCK]; // the part of that feedback which comes along the row
    Floats wanted[MX_MAX_BLOCK];  // the values that would make the run's loss terms zero
    const float *feedback, *costs;
    size_t stride;
} Run;

// What the errors of the run's columns before `end` feed forward into `column`, added to `sum`.
static inline Floats fed_forward(const Run *run, Floats sum, const Floats *errors, int end, int column) {
    for (int earlier = 0; run->stride && earlier < end; earlier++)
        sum += errors[earlier] * run->feedback[earlier * run->stride + column];
    return sum;
}

// `errors` holds those of the strip's earlier columns.
static inline void read_run(const MxPatch *patch, int row, int first, int count, const Floats *errors, Run *run) {
    const size_t stride = patch->column_stride, corner = first * patch->stride + row;
    const float *feedback = stride ? patch->column_feedback + first : NULL;
    run->count = count, run->row = row, run->first = first;
    run->feedback = stride ? feedback + first * stride : NULL;
    run->costs = patch->column_costs + first, run->stride = stride;
    for (int column = 0; column < count; column++) {
        size_t at = corner + column * patch->stride;
        run->weights[column] = load(patch->weights + at);
        run->targets[column] = load(patch->offsets + at);
        run->carried[column] = load(patch->carried + at);
    }
    for (int column = 0; column < count; column += SUMS) {
        if (stride)
            accumulate(run->carried + column, first, (const float *)errors, LANES, feedback + column, 1, stride);
        if (patch->row_stride)
            accumulate(run->targets + column, row, patch->row_feedback + row, patch->row_stride,
                       patch->carried + (first + column) * patch->stride, patch->stride, 1);
    }
    Floats changes[MX_MAX_BLOCK];
    for (int column = 0; column < count; column++) {
        run->targets[column] += run->weights[column] + run->carried[column];
        run->wanted[column] = fed_forward(run, run->targets[column], changes, column, column);
        changes[column] = run->weights[column] - run->wanted[column];
    }
}

// Records the errors of the `rounded` run in the patch and in `errors`, and adds their loss.
static inline void finish_run(const MxPatch *patch, const Run *run, const Floats *rounded, Floats *errors) {
    Floats *own = errors + run->first, loss = 0;
    for (int column = 0; column < run->count; column++) {
        const size_t at = (run->first + column) * patch->stride + run->row;
        const Floats inside = fed_forward(run, 0, own, column, column);
        const Floats term = run->targets[column] + inside - rounded[column];
        store(patch->errors + at, own[column] = run->weights[column] - rounded[column]);
        store(patch->carried + at, run->carried[column] + inside + own[column]);
        loss += term * term * run->costs[column];
    }
    store(patch->losses + run->row, load(patch->losses + run->row) + loss);
}

static inline uint8_t *codes_at(const MxPatch *patch, const Run *run, int column) {
    return patch->codes + (run->first + column) * patch->stride + run->row;
}
