// The kernels that depend on neither a format nor a head size.
#include "routing.h"

// A warp for each run.
INLINE void normalize_run(const Normalization *op, int groups, bool accumulate) {
    const int run = block_index(X) * (ROW_THREADS / WARP) + warp_index(), width = op->source.width;
    let_next_kernel_start();
    await_inputs();
    if (run >= op->runs)
        return;
    const float *values = op->source.values + (size_t)run * width;
    float squares = 0;
    for (int i = lane_index(); i < width; i += WARP)
        squares += values[i] * values[i];
    float factor = norm_factor(op->source, sum_lanes(squares, WARP));
    for (int i = lane_index(); i < width; i += WARP) {
        const float normalized = values[i] * factor * op->source.gain[run % groups * width + i];
        float *out = op->out + ((size_t)run * width + i);
        *out = accumulate ? *out + normalized : normalized;
    }
}

// Most norms need neither kernel, since matmuls and attention apply them while reading.
KERNEL(normalize, ROW_THREADS, 1, Normalization) { normalize_run(args, 1, false); }
KERNEL(add_normalized, ROW_THREADS, 1, Normalization) { normalize_run(args, 1, true); }
KERNEL(normalize_groups, ROW_THREADS, 1, GroupedNorm) { normalize_run(&args->norm, args->groups, args->accumulate); }

// A thread for each column of each token (axis X).
KERNEL(gate, ROW_THREADS, 1, Gating) {
    const int column = block_index(Y) * ROW_THREADS + thread_index();
    const size_t token = block_index(X), at = token * args->width + column;
    let_next_kernel_start();
    await_inputs();
    if (column < args->width)
        args->out[at] = args->source[at] * activate(args->activation, args->gate[args->gate_width == 1 ? token : at]);
}

// A thread for each number.
KERNEL(soft_cap, ROW_THREADS, 1, Capping) {
    const int column = block_index(Y) * ROW_THREADS + thread_index();
    const size_t at = (size_t)block_index(X) * args->width + column;
    let_next_kernel_start();
    await_inputs();
    if (column >= args->width)
        return;
    const float x = args->source[at] / args->limit, square = x * x;
    // Near 0 the sigmoid loses its digits to the subtraction, and three terms of the series are enough.
    args->out[at] =
        args->limit * (square < 0.01f ? x * (1 + square * (square * (2.0f / 15) - 1.0f / 3)) : 2 * sigmoid(2 * x) - 1);
}

// A thread for each number.
KERNEL(scale, ROW_THREADS, 1, Scale) {
    const int column = block_index(Y) * ROW_THREADS + thread_index();
    let_next_kernel_start();
    await_inputs();
    if (column < args->width)
        args->out[(size_t)block_index(X) * args->width + column] *= args->factor;
}

// A block for each run.
KERNEL(copy, ROW_THREADS, 1, Copying) {
    const size_t run = block_index(X);
    let_next_kernel_start();
    await_inputs();
    for (int i = thread_index(); i < args->length; i += ROW_THREADS)
        args->out[run * args->out_pitch + i] = args->source[run * args->source_pitch + i];
}

// Brings weights from the file's order into the kernels'. A thread for each word of each strip (axis X).
KERNEL(gather_bytes, ROW_THREADS, 1, Gathering) {
    const int word = block_index(Y) * ROW_THREADS + thread_index();
    const size_t start = (size_t)block_index(X) * args->words;
    if (word >= args->words)
        return;
    const Words sources = ((const Words *)args->sources)[word];
    const uint8_t *strip = args->source + start * sizeof(Word);
    args->out[start + word] =
        strip[sources.x] | strip[sources.y] << 8 | strip[sources.z] << 16 | (uint32_t)strip[sources.w] << 24;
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
