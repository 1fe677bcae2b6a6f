// The kernels that depend on neither a format nor a head size.
#include "routing.h"

// A warp for each run. Most norms never come here, since products and attention apply them while reading.
KERNEL(normalize, ROW_THREADS, 1, Normalization) {
    const int run = block_index(X) * (ROW_THREADS / WARP) + warp_index(), width = args->source.width;
    let_next_kernel_start();
    await_inputs();
    if (run >= args->runs)
        return;
    const float *values = args->source.values + (size_t)run * width;
    float squares = 0;
    for (int i = lane_index(); i < width; i += WARP)
        squares += values[i] * values[i];
    float factor = norm_factor(args->source, sum_lanes(squares, WARP));
    for (int i = lane_index(); i < width; i += WARP)
        args->out[(size_t)run * width + i] = values[i] * factor * args->source.gain[i];
}

// A block for each token enters its choices in the experts' lists. Their order there changes no result.
KERNEL(route, ROW_THREADS, 1, Routing) {
    const float *router = args->router + block_index(X) * args->experts;
    int *keys = (int *)shared_memory(), *chosen = keys + args->experts;
    let_next_kernel_start();
    await_inputs();
    choose_experts(chosen, keys, router, args->experts, args->top_k);
    for (int rank = thread_index(); rank < args->top_k; rank += ROW_THREADS) {
        int expert = chosen[rank], choice = block_index(X) * args->top_k + rank;
        args->choices[expert * args->tokens + count_up(&args->counts[expert])] = choice;
        args->shares[choice] = expert_share(chosen, router, args->top_k, rank);
    }
}

// Adds up each token's (axis X) experts, a thread for each column, and empties the lists.
KERNEL(mix, ROW_THREADS, 1, Mixture) {
    const int column = block_index(Y) * ROW_THREADS + thread_index(), top_k = args->routing.top_k;
    let_next_kernel_start();
    await_inputs();
    if (block_index(X) == 0 && block_index(Y) == 0) {
        for (int expert = thread_index(); expert < args->routing.experts; expert += ROW_THREADS)
            args->routing.counts[expert] = 0;
    }
    if (column >= args->width)
        return;
    float sum = 0;
    UNROLL_BY(4)
    for (int choice = block_index(X) * top_k; choice < (block_index(X) + 1) * top_k; choice++)
        sum += args->routing.shares[choice] * args->results[(size_t)choice * args->width + column];
    args->out[(size_t)block_index(X) * args->width + column] += sum * args->scale;
}
