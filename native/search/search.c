// The search gives each vector lane a block of its own, so that no sum runs across lanes.
#include "grid.h"

// One block in each lane, as magnitudes divided by the weight scale.
typedef struct {
    Floats columns[MX_MAX_BLOCK];
    Floats maximum;
} Blocks;

// With fewer than LANES blocks left, the last fills the spare lanes.
static inline void gather(const MxGrid *grid, const float *values, size_t left, float inverse, Blocks *blocks) {
    const float *lanes[LANES];
    for (size_t lane = 0; lane < LANES; lane++)
        lanes[lane] = values + (lane < left ? lane : left - 1) * grid->block;
    Ints maximum = 0;
    for (int column = 0; column < grid->block; column++) {
        Floats across;
        for (int lane = 0; lane < LANES; lane++)
            across[lane] = lanes[lane][column];
        blocks->columns[column] = __builtin_elementwise_abs(across) * inverse;
        maximum = most(maximum, bits(blocks->columns[column]));
    }
    blocks->maximum = floats(maximum);
}

static inline Floats rounding_error(const MxGrid *grid, Floats magnitude) {
    Floats clipped = clip(grid, magnitude), big = rounder(grid, clipped);
    return magnitude - ((clipped + big) - big);
}

// The squared error in units of the scale, so that the squares of tiny weights do not underflow.
static inline Floats squared_error(const MxGrid *grid, const Blocks *blocks, Floats scale) {
    Floats inverse = 1 / scale, even = 0, odd = 0;
    for (int column = 0; column < grid->block; column += 2) {
        Floats first = rounding_error(grid, blocks->columns[column] * inverse);
        Floats second = rounding_error(grid, blocks->columns[column + 1] * inverse);
        even += first * first;
        odd += second * second;
    }
    return even + odd;
}

typedef struct {
    Ints index;
    Floats error; // in units of `unit`
    Floats unit;
} Best;

static inline void try_scale(const MxGrid *grid, const Blocks *blocks, Ints index, Ints active, Best *best) {
    Floats scale = scales_at(grid, index), ratio = scale / best->unit;
    Floats error = squared_error(grid, blocks, scale) * ratio * ratio;
    Ints better = active & (error < best->error);
    best->index = pick(better, index, best->index);
    best->error = floats(pick(better, bits(error), bits(best->error)));
}

static inline Best search(const MxGrid *grid, const Blocks *blocks) {
    Ints start = first_unclipped(grid, blocks->maximum);
    Best best = {.index = start, .unit = scales_at(grid, start)};
    best.error = squared_error(grid, blocks, best.unit);

    // Twice a scale that clips nothing offers only values that the scale offers too, so one octave upwards is enough.
    // The lowest two octaves' worth of scales are evenly spaced and lack halves, so they are all tried.
    Ints top = least(most(start + (grid->tries - 1), (Ints)(2 * grid->tries - 2)), (Ints)(grid->scale_count - 1));
    for (Ints index = start + 1; any(index <= top); index += 1)
        try_scale(grid, blocks, least(index, top), index <= top, &best);

    // Try smaller scales, until clipping the largest weight alone costs more than the best so far.
    for (Ints index = start - 1;; index -= 1) {
        Ints valid = most(index, (Ints)0);
        Floats excess = (blocks->maximum - scales_at(grid, valid) * grid->largest) / best.unit;
        Ints active = (index >= 0) & (excess * excess < best.error);
        if (!any(active))
            return best;
        try_scale(grid, blocks, valid, active, &best);
    }
}

void mx_block_maxima(const MxGrid *grid, const float *values, size_t blocks, float *maxima) {
    for (size_t block = 0; block < blocks; block++) {
        Ints maximum = 0;
        for (int column = 0; column < grid->block; column += LANES)
            maximum = most(maximum, load_bits(values + block * grid->block + column) & FLOAT_MAGNITUDE_MASK);
        maxima[block] = __builtin_bit_cast(float, __builtin_reduce_max(maximum));
    }
}

void mx_search_scales(const MxGrid *grid, const float *values, size_t blocks, float weight_scale, uint16_t *chosen,
                      double *errors) {
    for (size_t first = 0; first < blocks; first += LANES) {
        Blocks group;
        gather(grid, values + first * grid->block, blocks - first, 1 / weight_scale, &group);
        Best best = search(grid, &group);
        for (size_t lane = 0; lane < LANES && first + lane < blocks; lane++) {
            double unit = (double)best.unit[lane] * weight_scale;
            chosen[first + lane] = (uint16_t)best.index[lane];
            errors[first + lane] = best.error[lane] * unit * unit;
        }
    }
}

size_t mx_round(const MxGrid *shared, const float *values, size_t blocks, float weight_scale, const uint16_t *chosen,
                uint8_t *codes) {
    const MxGrid copy = *shared, *grid = &copy; // Bytes written to `codes` might alias the original.
    size_t vanished = 0;
    for (size_t block = 0; block < blocks; block++) {
        float inverse = 1 / grid->scales[chosen[block]];
        Ints before = 0, after = 0;
        for (size_t at = block * grid->block; at < (block + 1) * grid->block; at += LANES) {
            Ints value = load_bits(values + at), magnitude = value & FLOAT_MAGNITUDE_MASK;
            Ints code = magnitude_code(grid, floats(magnitude) * (1 / weight_scale) * inverse);
            store_codes(grid, code, value, codes + at);
            before |= magnitude;
            after |= code;
        }
        vanished += any(before) && !any(after);
    }
    return vanished;
}
