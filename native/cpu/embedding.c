// Looks rows up by token, or by hashes of the latest tokens. A slot is a ring of those, with enough to spare for a
// rewind.
#include "kernels.h"
#include "ops.h"

enum { RING_TOKENS = 32 };
_Static_assert(RING_TOKENS >= MX_REWIND_TOKENS + MX_MAX_NGRAM, "a rewind must find a whole n-gram");

static void look_up(const mx_weight *table, int row, float scale, float *out) {
    const mx_group group = weight_group(table, 0, row / MX_GROUP_ROWS, 0);
    mx_decode_row(&group, row % MX_GROUP_ROWS, 0, table->columns, out);
    scale *= table->scales[0];
    for (int i = 0; i < group.columns; i++)
        out[i] *= scale;
}

typedef struct {
    const mx_embed *op;
    const int32_t *tokens;
} embed_job;

static void embed_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const embed_job *job = argument;
    for (int row = begin; row < end; row++)
        look_up(&job->op->table, job->tokens[row], job->op->scale, buffer_row(job->op->out, row));
}

void mx_run_embed(mx_engine *engine, const mx_embed *op, const mx_batch *batch) {
    mx_share(engine, embed_rows, &(embed_job){op, batch->tokens}, batch->count, op->out.width);
}

size_t mx_embed_ngrams_state_bytes(const mx_embed_ngrams *op) {
    (void)op;
    return RING_TOKENS * sizeof(int32_t);
}

typedef struct {
    const mx_embed_ngrams *op;
    const mx_span *span;
    const int32_t *tokens; // the span's
    int32_t *ring;
} ngram_job;

static uint64_t ngram_hash(const ngram_job *job, int last, int length) {
    const mx_embed_ngrams *op = job->op;
    uint64_t hash = job->tokens[last] * op->multipliers[0];
    bool is_past_boundary = false;
    for (int back = 1; back < length; back++) {
        const int at = last - back, position = job->span->position + at;
        const int32_t token = is_past_boundary || position < 0 ? op->boundary
                              : at < 0                         ? job->ring[position % RING_TOKENS]
                                                               : job->tokens[at];
        is_past_boundary = token == op->boundary;
        hash ^= token * op->multipliers[back];
    }
    return hash;
}

// A work unit is one head of one token.
static void embed_heads(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const ngram_job *job = argument;
    const mx_embed_ngrams *op = job->op;
    for (int unit = begin; unit < end; unit++) {
        const int token = unit / op->heads, head = unit % op->heads;
        const uint64_t hash = ngram_hash(job, token, 2 + head / (op->heads / (op->longest - 1)));
        float *out = buffer_row(op->out, job->span->first + token) + head * op->table.columns;
        look_up(&op->table, op->offsets[head] + hash % op->sizes[head], 1, out);
    }
}

void mx_run_embed_ngrams(mx_engine *engine, const mx_op *any, const mx_batch *batch) {
    const mx_embed_ngrams *op = &any->embed_ngrams;
    for (const mx_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        const ngram_job job = {op, span, batch->tokens + span->first, (int32_t *)any->state + span->slot * RING_TOKENS};
        // Any row may have to come from disk, so each is worth a thread.
        mx_share_by(engine, embed_heads, &job, span->count * op->heads, 1);
        for (int token = max_int(0, span->count - RING_TOKENS); token < span->count; token++)
            job.ring[(span->position + token) % RING_TOKENS] = job.tokens[token];
    }
}
