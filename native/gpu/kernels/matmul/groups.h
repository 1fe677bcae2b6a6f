// Where a product's groups of 16 outputs lie, and how their results are written.
#pragma once
#include "../primitives.h"

typedef struct {
    Matrix matrix;
    int index, row;
} Place;

INLINE int strips_in(Matrix matrix) { return divide_up(matrix.rows, TILE_ROWS); }

INLINE int parts_of_group(const Product *product) {
    return product->use_of_experts == EXPERTS_FAN_IN ? product->routing.top_k : 1 + product->paired;
}

// Groups run through the matrices in turn, unless those are paired: then `part` picks the gate or the up.
INLINE Place locate(const Product *product, int group, int part) {
    Matrix matrix = product->matrices[0];
    int index = 0;
    UNROLL
    for (int next = 1; next < MAX_MATRICES; next++) {
        bool beyond = group >= strips_in(matrix);
        group -= beyond ? strips_in(matrix) : 0;
        if (beyond || (product->paired && part == next))
            matrix = product->matrices[next], index = next;
    }
    return (Place){matrix, index, group * TILE_ROWS};
}

INLINE void finish(const Product *product, float *out, float result) {
    result *= product->scale;
    if (product->finish == FINISH_ADD)
        add_to(out, result); // each output has one writer, so the order of additions is fixed
    else
        *out = product->finish == FINISH_GATE ? activate(product->activation, *out) * result : result;
}
