// A short causal convolution. A slot is a ring of the latest inputs, with enough to spare for a rewind.
#include "primitives.h"

INLINE float *ring_row(const Convolution *op, int token) {
    const size_t row = (size_t)op->span->slot * op->ring_rows + (op->span->position + token) % op->ring_rows;
    return op->rings + row * op->channels;
}

// A thread for each channel (axis Y) of each chunk of tokens (X). Only a channel's first thread uses its ring.
KERNEL(convolve, ROW_THREADS, 1, Convolution) {
    const int channel = block_index(Y) * ROW_THREADS + thread_index(), first = block_index(X) * args->chunk;
    const int last_tap = args->conv_size - 1;
    const size_t channels = args->channels;
    let_next_kernel_start();
    await_inputs();
    if (channel >= args->channels)
        return;
    for (int token = first; token < smaller(first + args->chunk, args->tokens); token++) {
        float sum = args->bias ? args->bias[channel] : 0, *out = args->out + token * channels + channel;
        ROLLED
        for (int tap = larger(0, last_tap - args->span->position - token); tap <= last_tap; tap++) {
            const int row = token + tap - last_tap;
            const float *inputs = row < 0 ? ring_row(args, row) : args->source + row * channels;
            sum += inputs[channel] * args->taps[tap * channels + channel];
        }
        *out = activate_any(args->activation, sum) + (args->accumulate ? *out : 0);
    }
    if (first == 0) {
        for (int token = larger(args->tokens - args->ring_rows, 0); token < args->tokens; token++)
            ring_row(args, token)[channel] = args->source[token * channels + channel];
    }
}
