// The ops between several residual streams and a branch. Axis X is the token.
#include "primitives.h"

// A thread for each column of the branch.
KERNEL(mix_streams, ROW_THREADS, 1, Streams) {
    const int column = block_index(Y) * ROW_THREADS + thread_index();
    const size_t token = block_index(X);
    let_next_kernel_start();
    await_inputs();
    if (column >= args->width)
        return;
    float sum = 0;
    for (size_t stream = token * args->streams; stream < (token + 1) * args->streams; stream++)
        sum += args->source[stream * args->width + column] * sigmoid(args->gate[stream * args->width + column]);
    args->out[token * args->width + column] = sum;
}

// A thread for each column of each stream (axis Z).
KERNEL(inject, ROW_THREADS, 1, Streams) {
    const int column = block_index(Y) * ROW_THREADS + thread_index();
    const size_t token = block_index(X), stream = token * args->streams + block_index(Z);
    let_next_kernel_start();
    await_inputs();
    if (column >= args->width)
        return;
    float *out = args->out + stream * args->width + column;
    const float share = args->scale * sigmoid(args->gate[stream]) * args->source[token * args->width + column];
    *out = args->accumulate ? *out + share : share;
}

// A warp for each stream.
KERNEL(match_streams, ROW_THREADS, 1, Streams) {
    const int own = block_index(Y) * (ROW_THREADS / WARP) + warp_index();
    const size_t stream = (size_t)block_index(X) * args->streams + own, start = stream * args->width;
    let_next_kernel_start();
    await_inputs();
    if (own >= args->streams)
        return;
    float product = 0;
    for (int i = lane_index(); i < args->width; i += WARP)
        product += args->source[start + i] * args->gate[start + i];
    const float match = sum_lanes(product, WARP) * inverse_root(args->width), size = __builtin_fabsf(match);
    const float bounded = size < args->least ? args->least : size;
    if (lane_index() == 0)
        args->out[stream] = match ? __builtin_copysignf(bounded * inverse_root(bounded), match) : 0;
}
