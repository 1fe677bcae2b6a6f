// The ops between several residual streams and a branch.
#include "kernels.h"
#include "ops.h"

#include <math.h>

void mx_mix_streams_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const mx_mix_streams op = *(const mx_mix_streams *)argument;
    for (int row = begin, width = op.out.width; row < end; row++) {
        const float *x = buffer_row(op.source, row), *gates = buffer_row(op.gate, row);
        for (int i = 0; i < width; i += LANES) {
            floats sum = {0};
            for (int at = i; at < op.source.width; at += width)
                sum += times_sigmoid(load_some(x + at, width - i), load_some(gates + at, width - i));
            store_some(buffer_row(op.out, row) + i, sum, width - i);
        }
    }
}

void mx_inject_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const mx_inject op = *(const mx_inject *)argument;
    for (int row = begin, width = op.source.width; row < end; row++) {
        const float *x = buffer_row(op.source, row);
        for (int stream = 0; stream < op.gate.width; stream++) {
            const floats factor = sigmoid(splat(buffer_row(op.gate, row)[stream])) * op.scale;
            float *out = buffer_row(op.out, row) + stream * width;
            for (int i = 0; i < width; i += LANES) {
                const floats before = op.accumulate ? load_some(out + i, width - i) : splat(0);
                store_some(out + i, before + load_some(x + i, width - i) * factor, width - i);
            }
        }
    }
}

void mx_match_streams_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const mx_match_streams op = *(const mx_match_streams *)argument;
    const int width = op.key.width / op.out.width;
    for (size_t stream = (size_t)begin * op.out.width; stream < (size_t)end * op.out.width; stream++) {
        const float *query = op.query.rows + stream * width, *key = op.key.rows + stream * width;
        floats sums = {0};
        for (int i = 0; i < width; i += LANES)
            sums += load_some(query + i, width - i) * load_some(key + i, width - i);
        const float match = sum_lanes(sums) / sqrtf(width), size = fabsf(match);
        op.out.rows[stream] = match ? copysignf(sqrtf(size < op.least ? op.least : size), match) : 0;
    }
}
