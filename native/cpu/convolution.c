// A short causal convolution. A slot is a ring of the latest inputs, with enough to spare for a rewind.
#include "kernels.h"
#include "ops.h"

typedef struct {
    const mx_convolution *op;
    const mx_span *span;
    float *ring;
} convolution_job;

static int ring_rows(const mx_convolution *op) { return MX_REWIND_TOKENS + op->conv_size - 1; }

size_t mx_convolution_state_bytes(const mx_convolution *op) {
    return (sizeof(float) * ring_rows(op) * op->source.width / CACHE_LINE + 1) * CACHE_LINE;
}

static float *ring_row(const convolution_job *job, int token) {
    return job->ring + (size_t)((job->span->position + token) % ring_rows(job->op)) * job->op->source.width;
}

static void convolve_tokens(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const convolution_job *job = argument;
    const mx_convolution op = *job->op;
    const int width = op.source.width, last = op.conv_size - 1;
    for (int token = begin; token < end; token++) {
        float *out = buffer_row(op.out, job->span->first + token);
        const int first = max_int(0, last - job->span->position - token);
        const float *rows[MX_MAX_TAPS];
        for (int tap = first, row = token + first - last; tap <= last; tap++, row++)
            rows[tap] = row < 0 ? ring_row(job, row) : buffer_row(op.source, job->span->first + row);
        for (int i = 0; i < width; i += LANES) {
            floats sum = op.bias ? load_some(op.bias + i, width - i) : splat(0);
            for (int tap = first; tap <= last; tap++)
                sum += load_some(rows[tap] + i, width - i) * load_some(op.taps + (size_t)tap * width + i, width - i);
            sum = activate(op.activation, sum);
            store_some(out + i, op.accumulate ? sum + load_some(out + i, width - i) : sum, width - i);
        }
    }
}

bool mx_run_convolution(mx_engine *engine, const mx_op *any, const mx_span *span) {
    const mx_convolution *op = &any->convolution;
    const convolution_job job = {op, span, (float *)(any->state + span->slot * mx_convolution_state_bytes(op))};
    mx_share(engine, convolve_tokens, &job, span->count, (size_t)op->source.width * op->conv_size);
    for (int token = max_int(0, span->count - ring_rows(op)); token < span->count; token++)
        memcpy(ring_row(&job, token), buffer_row(op->source, span->first + token), sizeof(float) * op->source.width);
    return true;
}
