// Rounding with error feedback. Each vector lane holds a row of a strip, and rows in one strip ignore each other.
#include "grid.h"

enum {
    TOGETHER = 4, // scales that are tried side by side, since each alone is one long chain of dependent steps
    SUMS = 8,
};
_Static_assert((int)MX_STRIP == (int)LANES, "a strip is a vector");

static inline Floats load(const float *from) { return floats(load_bits(from)); }
static inline void store(float *to, Floats values) { memcpy(to, &values, sizeof values); }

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

static inline Floats nearest(const MxGrid *grid, Floats value) {
    Floats clipped = clip(grid, __builtin_elementwise_abs(value)), big = rounder(grid, clipped);
    return floats(bits((clipped + big) - big) | (bits(value) & ~FLOAT_MAGNITUDE_MASK));
}

// One block of each row of a strip.
typedef struct {
    Floats weights[MX_MAX_BLOCK];
    Floats targets[MX_MAX_BLOCK]; // the weights, with the feedback from outside the block
    const float *feedback, *costs;
    size_t stride;
} Block;

typedef struct {
    Floats elements[MX_MAX_BLOCK];
    Floats loss;
    Ints index;
} Choice;

// The largest magnitude among the values that would make the block's loss terms zero.
static inline Floats wanted_maximum(const MxGrid *grid, const Block *block) {
    Floats errors[MX_MAX_BLOCK];
    Ints maximum = 0;
    for (int column = 0; column < grid->block; column++) {
        Floats target = block->targets[column];
        for (int earlier = 0; earlier < column; earlier++)
            target += errors[earlier] * block->feedback[earlier * block->stride + column];
        errors[column] = block->weights[column] - target;
        maximum = most(maximum, bits(target) & FLOAT_MAGNITUDE_MASK);
    }
    return floats(maximum);
}

// Rounds the block under `count` scales from the index `first`, and keeps whichever beats `best`.
static inline __attribute__((always_inline)) void try_scales(const MxGrid *grid, const Block *block, Ints first,
                                                             int count, Choice *best) {
    Floats errors[MX_MAX_BLOCK][TOGETHER], elements[MX_MAX_BLOCK][TOGETHER];
    Floats scales[TOGETHER], inverses[TOGETHER], losses[TOGETHER] = {0};
    Ints indices[TOGETHER];
    for (int k = 0; k < count; k++) {
        indices[k] = least(most(first + k, (Ints)0), (Ints)(grid->scale_count - 1));
        inverses[k] = 1 / (scales[k] = scales_at(grid, indices[k]));
    }
    for (int column = 0; column < grid->block; column++) {
        Floats targets[TOGETHER];
        for (int k = 0; k < count; k++)
            targets[k] = block->targets[column];
        for (int earlier = 0; earlier < column; earlier++) {
            for (int k = 0; k < count; k++)
                targets[k] += errors[earlier][k] * block->feedback[earlier * block->stride + column];
        }
        for (int k = 0; k < count; k++) {
            Floats rounded = (elements[column][k] = nearest(grid, targets[k] * inverses[k])) * scales[k];
            errors[column][k] = block->weights[column] - rounded;
            losses[k] += (targets[k] - rounded) * (targets[k] - rounded) * block->costs[column];
        }
    }
    for (int k = 0; k < count; k++) {
        Ints better = (losses[k] < best->loss) | (best->index < 0);
        best->loss = floats(pick(better, bits(losses[k]), bits(best->loss)));
        best->index = pick(better, indices[k], best->index);
        for (int column = 0; column < grid->block; column++)
            best->elements[column] = floats(pick(better, bits(elements[column][k]), bits(best->elements[column])));
    }
}

static inline void choose(const MxGrid *grid, const Block *block, Choice *best) {
    Ints start = first_unclipped(grid, wanted_maximum(grid, block));
    *best = (Choice){.index = -1};
    if (grid->tries == 1) {
        // Power-of-two scales. Feedback may push a weight past the first that clips nothing, so the next is tried too.
        try_scales(grid, block, start - 1, 3, best);
        return;
    }
    // An integer element gains nothing from a larger scale, but a float's grid differs under each scale in an octave.
    int end = grid->sign_bit ? grid->tries - 2 : 2;
    for (int offset = -2; offset < end; offset += TOGETHER)
        try_scales(grid, block, start + offset, TOGETHER, best);
}

// `errors` holds the strip's earlier columns, and gets this block's.
static void round_block(const MxGrid *grid, const MxPatch *patch, int row, int first, Floats *errors) {
    const float *feedback = patch->column_feedback + first;
    size_t stride = patch->column_stride, corner = first * patch->stride + row;
    Block block = {.feedback = feedback + first * stride, .costs = patch->column_costs + first, .stride = stride};
    Floats carried[MX_MAX_BLOCK];
    for (int column = 0; column < grid->block; column++) {
        size_t at = corner + column * patch->stride;
        block.weights[column] = load(patch->weights + at);
        block.targets[column] = load(patch->offsets + at);
        carried[column] = load(patch->carried + at);
    }
    for (int column = 0; column < grid->block; column += SUMS) {
        accumulate(carried + column, first, (const float *)errors, LANES, feedback + column, 1, stride);
        if (patch->row_stride)
            accumulate(block.targets + column, row, patch->row_feedback + row, patch->row_stride,
                       patch->carried + (first + column) * patch->stride, patch->stride, 1);
    }
    for (int column = 0; column < grid->block; column++)
        block.targets[column] += block.weights[column] + carried[column];

    Choice best;
    choose(grid, &block, &best);
    Floats scale = scales_at(grid, best.index);
    for (int column = 0; column < grid->block; column++) {
        size_t at = corner + column * patch->stride;
        Floats element = best.elements[column], total = carried[column];
        store(patch->errors + at, errors[first + column] = block.weights[column] - element * scale);
        for (int earlier = 0; earlier < column; earlier++)
            total += errors[first + earlier] * block.feedback[earlier * stride + column];
        store(patch->carried + at, total + errors[first + column]);
        store_codes(grid, magnitude_code(grid, __builtin_elementwise_abs(element)), bits(element), patch->codes + at);
    }
    store(patch->losses + row, load(patch->losses + row) + best.loss);
    for (int lane = 0; lane < LANES; lane++)
        patch->chosen[first / grid->block * patch->stride + row + lane] = (uint16_t)best.index[lane];
}

void mx_round_patch(const MxGrid *shared_grid, const MxPatch *shared_patch) {
    const MxGrid grid = *shared_grid; // Bytes written to `codes` might alias the originals.
    const MxPatch patch = *shared_patch;
    Floats errors[MX_MAX_PATCH];
    for (int row = 0; row < patch.rows; row += MX_STRIP) {
        for (int first = 0; first < patch.columns; first += grid.block)
            round_block(&grid, &patch, row, first, errors);
    }
}
