// The ops that make one row of activations at a time: embedding and normalization.
#include "kernels.h"
#include "ops.h"

#include <math.h>

typedef struct {
    const mx_embed *op;
    const int32_t *tokens;
} embed_job;

static void embed_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const embed_job *job = argument;
    const mx_weight *table = &job->op->table;
    for (int row = begin; row < end; row++) {
        float *out = buffer_row(job->op->out, row);
        mx_group group = weight_group(table, 0, job->tokens[row] / MX_GROUP_ROWS, 0);
        mx_decode_row(&group, job->tokens[row] % MX_GROUP_ROWS, 0, table->columns, out);
        float scale = table->scales[0] * job->op->scale;
        for (int i = 0; i < group.columns; i++)
            out[i] *= scale;
    }
}

void mx_run_embed(mx_engine *engine, const mx_embed *op, const mx_batch *batch) {
    mx_share(engine, embed_rows, &(embed_job){op, batch->tokens}, batch->count, op->out.width);
}

static void normalize_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const mx_norm op = *(const mx_norm *)argument;
    float *out = buffer_row(op.out, begin);
    for (const float *x = buffer_row(op.source, begin); x < buffer_row(op.source, end); x += op.run, out += op.run) {
        floats squares = {0};
        for (int i = 0; i < op.run; i += LANES) {
            floats v = load_some(x + i, op.run - i);
            squares += v * v;
        }
        float scale = 1 / sqrtf(sum_lanes(squares) / op.run + op.epsilon);
        for (int i = 0; i < op.run; i++)
            out[i] = x[i] * scale * op.gain[i];
    }
}

void mx_run_norm(mx_engine *engine, const mx_norm *op, int count) {
    mx_share(engine, normalize_rows, op, count, op->out.width);
}
