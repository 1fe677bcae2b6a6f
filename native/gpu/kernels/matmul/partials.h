// The warps' partial sums of one token, in shared memory, and the results that they add up to.
#pragma once
#include "partition.h"

// The warps' ranges are consecutive, so strip + warp is unique for each strip and each warp that works on it.
INLINE int partial_row(int strip, int warp) { return (strip + warp) * TILE_ROWS; }

INLINE float strip_result(const float *partials, const Strip *strips, int strip, int row) {
    float sum = 0;
    UNROLL_BY(4)
    for (int warp = strips[strip].first_warp; warp <= strips[strip].last_warp; warp++)
        sum += partials[partial_row(strip, warp) + row];
    return sum * strips[strip].factor;
}

// `output` counts through the block's groups.
INLINE void write_result(const Product *product, const Strip *strips, const float *partials, unsigned output, int token,
                         float norm) {
    const int parts = parts_of_group(product), first = output / TILE_ROWS * parts, row = output % TILE_ROWS;
    const Strip *strip = &strips[first];
    if (row >= strip->rows)
        return;
    float result = strip->bias ? strip->bias[row] : 0;
    ROLLED
    for (int part = 0; part < parts; part++) {
        float sum = strip_result(partials, strips, first + part, row) * norm;
        result = product->paired && part ? activate(product->activation, result) * sum : result + sum;
    }
    finish(product, strip->out + token * strip->all_rows + row, result);
}
