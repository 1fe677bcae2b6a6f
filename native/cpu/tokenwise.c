// The ops that make one row of activations at a time: normalization, gating, copying, scaling and capping.
#include "kernels.h"
#include "ops.h"

#include <math.h>

void mx_norm_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const mx_norm op = *(const mx_norm *)argument;
    float *out = buffer_row(op.out, begin);
    int group = 0;
    for (const float *x = buffer_row(op.source, begin); x < buffer_row(op.source, end); x += op.run, out += op.run) {
        floats squares = {0};
        for (int i = 0; i < op.run; i += LANES) {
            floats v = load_some(x + i, op.run - i);
            squares += v * v;
        }
        float scale = 1 / sqrtf(sum_lanes(squares) / op.run + op.epsilon);
        const float *gain = op.gain + group * op.run;
        group = group + 1 < op.groups ? group + 1 : 0;
        for (int i = 0; i < op.run; i++)
            out[i] = op.accumulate ? out[i] + x[i] * scale * gain[i] : x[i] * scale * gain[i];
    }
}

void mx_gate_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const mx_gate op = *(const mx_gate *)argument;
    for (int row = begin, width = op.out.width; row < end; row++) {
        const float *x = buffer_row(op.source, row), *gates = buffer_row(op.gate, row);
        floats common = activate(op.activation, splat(gates[0]));
        for (int i = 0; i < width; i += LANES) {
            floats factor = op.gate.width == 1 ? common : activate(op.activation, load_some(gates + i, width - i));
            store_some(buffer_row(op.out, row) + i, load_some(x + i, width - i) * factor, width - i);
        }
    }
}

void mx_copy_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const mx_copy *op = argument;
    size_t out_run = op->out.width / op->runs, source_run = op->source.width / op->runs;
    bool widens = out_run > source_run;
    float *out = op->out.rows + (widens ? op->start : 0);
    const float *source = op->source.rows + (widens ? 0 : op->start);
    for (size_t run = (size_t)begin * op->runs; run < (size_t)end * op->runs; run++)
        memcpy(out + run * out_run, source + run * source_run, sizeof *out * (widens ? source_run : out_run));
}

void mx_soft_cap_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const mx_soft_cap op = *(const mx_soft_cap *)argument;
    for (int row = begin, width = op.out.width; row < end; row++)
        for (int i = 0; i < width; i += LANES) {
            floats x = load_some(buffer_row(op.source, row) + i, width - i);
            store_some(buffer_row(op.out, row) + i, soft_cap(x, op.limit), width - i);
        }
}

void mx_scale_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const mx_scale op = *(const mx_scale *)argument;
    for (float *x = buffer_row(op.buffer, begin), *last = buffer_row(op.buffer, end); x < last; x++)
        *x *= op.factor;
}

void mx_exponentiate(float *values, size_t count) {
    for (; count >= LANES; count -= LANES, values += LANES)
        store(values, exponential(load(values)));
    floats rest = {0};
    memcpy(&rest, values, count * sizeof *values);
    rest = exponential(rest);
    memcpy(values, &rest, count * sizeof *values);
}
