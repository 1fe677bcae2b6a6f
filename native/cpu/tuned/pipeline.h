// The inner loop of the kernels that have a row in each 32-bit lane: weights times broadcast words of activations.
//
// From a load to a total is a dependency chain of some 30 cycles, more than a small scheduler looks past. So the loop
// is software-pipelined: each turn takes one step for each of several products.
//
// The file that includes this defines `weight_source` first, and the five functions below afterwards.
#pragma once
#include "activations.h"

INLINE words weights_of(weight_source source, size_t block, int part, int w);
INLINE floats scales_of(weight_source source, size_t block, int part, int run);
INLINE words factors_of(weight_source source, size_t block, int part, int run); // for `whole_sums`
INLINE floats minimums_of(weight_source source, size_t block, int part, int run);
INLINE void prefetch_at(weight_source source, size_t block, int w);

enum { MOST_BLOCKS = 2, MOST_PARTS = MX_BUNDLE * PARTS, MOST_PRODUCTS = MOST_BLOCKS * WORDS * PANEL_TOKENS * PARTS };

// Products are numbered by block, word, token and part, the last running fastest.
typedef struct {
    bool exists;
    int block, w, token, part;
} product;

INLINE product product_at(int index, int blocks, int tokens, int parts) {
    int word = index / (tokens * parts);
    return (product){index >= 0 && word < blocks * WORDS, word / WORDS, word % WORDS, index / parts % tokens,
                     index % parts};
}

// Adds `blocks` blocks from `first` on, each in `runs` runs, to totals[token][part] for each token in `x`. A narrow
// product is added `add_lag` turns after it is made, and a finished sum is scaled `scale_lag` turns after that.
INLINE void add_blocks(weight_source source, size_t first, int blocks, int runs, bool has_minimums, int tokens,
                       int parts, const void *const *x, int add_lag, int scale_lag, floats *totals) {
    const int per_word = tokens * parts, run_words = WORDS / runs;
    add_lag *= SUMS_ARE_NARROW;
    words weights[MOST_PARTS], sums[MOST_PRODUCTS], four, start;
    floats scales[MOST_PARTS];
    UNROLL
    for (int turn = 0; turn < blocks * WORDS * per_word + add_lag + scale_lag; turn++) {
        int i = turn;
        product p = product_at(i, blocks, tokens, parts);
        if (p.exists) {
            if (p.token == 0 && p.part == 0)
                prefetch_at(source, first + p.block, p.w);
            if (p.token == 0)
                weights[p.part] = in_turn(weights_of(source, first + p.block, p.part, p.w));
            if (p.part == 0)
                four = broadcast_word(input_at(x[p.token], runs, first + p.block)->codes[p.w]);
            if (SUMS_ARE_NARROW)
                sums[i] = in_turn(add_dot((words){0}, weights[p.part], four));
        }
        if ((p = product_at(i -= add_lag, blocks, tokens, parts)).exists) {
            if (p.part == 0 && p.w % run_words == 0)
                start = has_minimums ? (words){0}
                                     : first_sums(input_at(x[p.token], runs, first + p.block), p.w / run_words);
            words before = p.w % run_words ? sums[i - per_word] : start;
            sums[i] = in_turn(SUMS_ARE_NARROW ? add_sums(before, sums[i]) : add_dot(before, weights[p.part], four));
            if (p.w % run_words == run_words - 1)
                sums[i] = in_turn(whole_sums(sums[i], factors_of(source, first + p.block, p.part, p.w / run_words)));
        }
        if ((p = product_at(i -= scale_lag, blocks, tokens, parts)).exists && p.w % run_words == run_words - 1) {
            if (p.token == 0)
                scales[p.part] = scales_of(source, first + p.block, p.part, p.w / run_words);
            const int run = p.w / run_words;
            const input_block *input = input_at(x[p.token], runs, first + p.block);
            floats total = totals[p.token * parts + p.part];
            if (has_minimums)
                total = __builtin_elementwise_fma(minimums_of(source, first + p.block, p.part, run),
                                                  splat(input->runs[run].total), total);
            total = add_scaled(total, sums[i], scales[p.part] * input->runs[run].step);
            totals[p.token * parts + p.part] = (floats)in_turn((words)total);
        }
    }
}
