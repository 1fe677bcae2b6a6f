// Partitions a matmul for many tokens among thread blocks, and writes its results.
//
// A block takes up to 128 tokens (axis X) of one expert (Z), and a strip for each warp (Y).
#pragma once
#include "groups.h"

enum { BATCH_THREADS = BATCH_WARPS * WARP };
_Static_assert(RESULT_PITCH >= BATCH_WARPS * TILE_ROWS, "a token has a result for each row of each warp");

INLINE int block_tokens(const Product *product) {
    int all = product->use_of_experts == EXPERTS_NONE ? product->tokens : product->routing.counts[block_index(Z)];
    return smaller(all - block_index(X) * BATCH_TOKENS, BATCH_TOKENS);
}

// Warps beyond the last strip repeat it, and their results are dropped.
INLINE Place warp_place(const Product *product) {
    const int strip = block_index(Y) * BATCH_WARPS + warp_index();
    return locate(product, smaller(strip >> product->paired, product->groups - 1), strip & 1);
}

// The row of the output for this block's token `token`: the token itself, or one choice of an expert.
INLINE int output_row(const Product *product, int token) {
    token += block_index(X) * BATCH_TOKENS;
    if (product->use_of_experts == EXPERTS_NONE)
        return token;
    return product->routing.choices[block_index(Z) * product->routing.tokens + token];
}

// Shared memory holds the results [token][warp][row] of the block's tokens from `start` on.
INLINE void write_results(const Product *product, int start, int tokens) {
    // Each thread keeps to one output, and neighbours write neighbours.
    const unsigned outputs = BATCH_WARPS * TILE_ROWS >> product->paired, output = thread_index() % outputs;
    const int group = (block_index(Y) * outputs + output) / TILE_ROWS;
    Place place = locate(product, smaller(group, product->groups - 1), 0);
    const int row = place.row + output % TILE_ROWS;
    if (group >= product->groups || row >= place.matrix.rows)
        return;
    const float *results =
        (float *)shared_memory() + (output / TILE_ROWS << product->paired) * TILE_ROWS + output % TILE_ROWS;
    const float bias = place.matrix.bias ? place.matrix.bias[row] : 0;
    enum { AT_ONCE = 4 };
    for (int first = thread_index() / outputs * AT_ONCE; first < tokens; first += BATCH_THREADS / outputs * AT_ONCE) {
        float values[AT_ONCE];
        int rows[AT_ONCE];
        UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            rows[i] = output_row(product, start + smaller(first + i, tokens - 1));
            values[i] = results[(first + i) * RESULT_PITCH] + bias;
            if (product->paired)
                values[i] = activate(product->activation, values[i]) * results[(first + i) * RESULT_PITCH + TILE_ROWS];
        }
        UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i < tokens)
                finish(product, place.matrix.out + (size_t)rows[i] * place.matrix.rows + row, values[i]);
        }
    }
}
