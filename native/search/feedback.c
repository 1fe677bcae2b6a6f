// Rounding to a block format with error feedback.
#include "patch.h"

typedef struct {
    Floats elements[MX_MAX_BLOCK];
    Floats loss;
    Ints index;
} Choice;

// Rounds the block under `count` scales from the index `first`, and keeps whichever beats `best`.
static inline __attribute__((always_inline)) void try_scales(const MxGrid *grid, const Run *block, Ints first,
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
        for (int earlier = 0; block->stride && earlier < column; earlier++) {
            for (int k = 0; k < count; k++)
                targets[k] += errors[earlier][k] * block->feedback[earlier * block->stride + column];
        }
        for (int k = 0; k < count; k++) {
            Floats rounded = (elements[column][k] = nearest_element(grid, targets[k] * inverses[k])) * scales[k];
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

static inline void choose(const MxGrid *grid, const Run *block, Choice *best) {
    Ints maximum = 0;
    for (int column = 0; column < grid->block; column++)
        maximum = most(maximum, bits(block->wanted[column]) & FLOAT_MAGNITUDE_MASK);
    Ints start = first_unclipped(grid, floats(maximum));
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

void mx_round_patch(const MxGrid *shared_grid, const MxPatch *shared_patch, uint16_t *chosen) {
    const MxGrid grid = *shared_grid; // Bytes written to `codes` might alias the originals.
    const MxPatch patch = *shared_patch;
    Floats errors[MX_MAX_PATCH];
    for (int row = 0; row < patch.rows; row += MX_STRIP) {
        for (int first = 0; first < patch.columns; first += grid.block) {
            Run block;
            Choice best;
            read_run(&patch, row, first, grid.block, errors, &block);
            choose(&grid, &block, &best);
            const Floats scale = scales_at(&grid, best.index);
            for (int column = 0; column < grid.block; column++) {
                const Floats element = best.elements[column];
                const Ints code = magnitude_code(&grid, __builtin_elementwise_abs(element));
                store_codes(&grid, code, bits(element), codes_at(&patch, &block, column));
                best.elements[column] *= scale;
            }
            finish_run(&patch, &block, best.elements, errors);
            for (int lane = 0; lane < LANES; lane++)
                chosen[first / grid.block * patch.stride + row + lane] = (uint16_t)best.index[lane];
        }
    }
}
