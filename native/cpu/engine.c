// Runs the op list on the calling thread, and provides each op with threads and scratch memory.
#include "kernels.h"
#include "ops.h"
#include "system.h"

#include <setjmp.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { MAX_SCRATCH = 24 }; // scratch allocations in one op

typedef struct {
    void *memory;
    size_t bytes;
} scratch_block;

struct mx_engine {
    mx_pool *pool;
    int threads, streams;
    size_t prefetch;
    // An op's n-th request is served from the n-th block, which only grows: a steady run allocates nothing.
    scratch_block scratch[MAX_SCRATCH];
    int scratch_used;

    const uint8_t *stop_flag; // the running batch's
    atomic_bool is_stopped;
    int running_rows; // the batch's rows, or 0 outside a run that can be stopped
    jmp_buf way_out;
};

void *mx_scratch_alloc(mx_engine *engine, size_t bytes) {
    if (engine->scratch_used == MAX_SCRATCH)
        return NULL;
    scratch_block *next = &engine->scratch[engine->scratch_used++];
    if (!next->memory || next->bytes < bytes) {
        mx_free_aligned(next->memory);
        next->bytes = bytes + CACHE_LINE;
        next->memory = mx_allocate_aligned(next->bytes);
    }
    return next->memory;
}

mx_private mx_scratch_per_thread(mx_engine *engine, size_t bytes) {
    size_t stride = (bytes / CACHE_LINE + 1) * CACHE_LINE;
    return (mx_private){mx_scratch_alloc(engine, stride * engine->threads), stride};
}

int mx_scratch_mark(const mx_engine *engine) { return engine->scratch_used; }
void mx_scratch_release(mx_engine *engine, int kept) { engine->scratch_used = kept; }

int mx_threads(const mx_engine *engine) { return engine->threads; }
int mx_streams(const mx_engine *engine) { return engine->streams; }
size_t mx_prefetch_distance(const mx_engine *engine) { return engine->prefetch; }

// Once the stop flag has been seen, this stays true for the rest of the run, even if the flag is cleared.
static bool should_stop(mx_engine *engine) {
    if (__atomic_load_n(engine->stop_flag, __ATOMIC_RELAXED))
        atomic_store(&engine->is_stopped, true);
    return atomic_load(&engine->is_stopped);
}

typedef struct {
    mx_engine *engine;
    mx_work *work;
    const void *job;
    int grain;
} stoppable_job;

static void work_until_stopped(const void *argument, int begin, int end, int thread) {
    const stoppable_job *job = argument;
    for (; begin < end && !should_stop(job->engine); begin += job->grain)
        job->work(job->job, begin, min_int(end, begin + job->grain), thread);
}

// A prefill job may take many seconds, so the stop flag is read before each grain. Decode jobs run to their end.
void mx_share_by(mx_engine *engine, mx_work *work, const void *job, int units, int grain) {
    if (engine->running_rows > MX_DECODE_TOKENS)
        mx_pool_run(engine->pool, work_until_stopped, &(stoppable_job){engine, work, job, grain}, units, grain);
    else
        mx_pool_run(engine->pool, work, job, units, grain);
    // An op must not continue from a partial job, whose results may be indices. It holds only scratch, so none leaks.
    if (engine->running_rows && should_stop(engine))
        longjmp(engine->way_out, 1);
}

static void move_outputs(mx_buffer buffer, const mx_batch *batch) {
    int row = 0;
    for (const mx_span *span = batch->spans; span < batch->spans + batch->span_count; row += span++->outputs) {
        const float *kept = buffer_row(buffer, span->first + span->count - span->outputs);
        memmove(buffer_row(buffer, row), kept, sizeof(float) * span->outputs * buffer.width);
    }
}

static void keep_outputs(const mx_keep_outputs *op, mx_batch *batch) {
    move_outputs(op->buffer, batch);
    for (int i = 0; i < MX_MAX_CARRIED && op->carried[i].rows; i++)
        move_outputs(op->carried[i], batch);
    batch->count = 0;
    for (mx_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        span->first = batch->count;
        span->position += span->count - span->outputs;
        batch->count += span->count = span->outputs;
    }
}

// A span's own length chooses its kernels, so its results do not depend on the rest of the batch.
static bool is_prefill(const mx_span *span) { return span->is_prefill || span->count > MX_DECODE_TOKENS; }

// Without state, neighbouring spans that take the same kernels run as one, so that the weights are read once for all.
static bool run_spans(mx_span_op *run, mx_engine *engine, const mx_op *op, const mx_batch *batch) {
    for (const mx_span *next = batch->spans, *end = next + batch->span_count; next < end;) {
        mx_span span = *next++;
        span.is_prefill = is_prefill(&span);
        while (!op->state && next < end && (!next->count || is_prefill(next) == span.is_prefill))
            span.count += next++->count;
        engine->scratch_used = 0;
        if (span.count && !run(engine, op, &span))
            return false;
    }
    return true;
}

static bool run_rows(mx_work *work, mx_engine *engine, const void *op, int width, const mx_batch *batch) {
    mx_share(engine, work, op, batch->count, width);
    return true;
}

static bool run_op(mx_engine *engine, const mx_op *op, mx_batch *batch) {
    engine->scratch_used = 0;
    switch (op->kind) {
    case MX_EMBED:
        mx_run_embed(engine, &op->embed, batch);
        return true;
    case MX_EMBED_NGRAMS:
        mx_run_embed_ngrams(engine, op, batch);
        return true;
    case MX_NORM:
        return run_rows(mx_norm_rows, engine, &op->norm, op->norm.out.width, batch);
    case MX_PROJECT:
        return run_spans(mx_run_project, engine, op, batch);
    case MX_PROJECT_HEADS:
        return run_spans(mx_run_project_heads, engine, op, batch);
    case MX_GATED:
        return run_spans(mx_run_gated, engine, op, batch);
    case MX_GATE:
        return run_rows(mx_gate_rows, engine, &op->gate, op->gate.out.width, batch);
    case MX_COPY:
        return run_rows(mx_copy_rows, engine, &op->copy, min_int(op->copy.out.width, op->copy.source.width), batch);
    case MX_SOFT_CAP:
        return run_rows(mx_soft_cap_rows, engine, &op->soft_cap, op->soft_cap.out.width, batch);
    case MX_SCALE:
        return run_rows(mx_scale_rows, engine, &op->scale, op->scale.buffer.width, batch);
    case MX_MIX_STREAMS:
        return HAS_OP(MX_MIX_STREAMS) &&
               run_rows(mx_mix_streams_rows, engine, &op->mix_streams, op->mix_streams.source.width, batch);
    case MX_INJECT:
        return HAS_OP(MX_INJECT) && run_rows(mx_inject_rows, engine, &op->inject, op->inject.out.width, batch);
    case MX_MATCH_STREAMS:
        return HAS_OP(MX_MATCH_STREAMS) &&
               run_rows(mx_match_streams_rows, engine, &op->match_streams, op->match_streams.key.width, batch);
    case MX_ROUTE:
        return HAS_OP(MX_ROUTE) &&
               run_rows(mx_route_rows, engine, &op->route, op->route.out.width * op->route.top_k, batch);
    case MX_CONVOLUTION:
        return HAS_OP(MX_CONVOLUTION) && run_spans(mx_run_convolution, engine, op, batch);
    case MX_STATE_SPACE:
        return HAS_OP(MX_STATE_SPACE) && run_spans(mx_run_state_space, engine, op, batch);
    case MX_DELTA_NET:
        return HAS_OP(MX_DELTA_NET) && run_spans(mx_run_delta_net, engine, op, batch);
    case MX_ATTENTION:
        return run_spans(mx_run_attention, engine, op, batch);
    case MX_INDEXER:
        return HAS_OP(MX_INDEXER) && run_spans(mx_run_indexer, engine, op, batch);
    case MX_EXPERTS:
        return HAS_OP(MX_EXPERTS) && run_spans(mx_run_experts, engine, op, batch);
    case MX_KEEP_OUTPUTS:
        keep_outputs(&op->keep_outputs, batch);
        return true;
    }
    return false;
}

static bool run_ops(mx_engine *engine, const mx_op *ops, int count, mx_batch *batch) {
    for (int i = 0; i < count && batch->count > 0; i++) {
        engine->running_rows = engine->stop_flag ? batch->count : 0;
        if (!run_op(engine, &ops[i], batch))
            return false;
    }
    return true;
}

bool mx_engine_run(mx_engine *engine, const mx_op *ops, int count, mx_batch *batch) {
    volatile bool is_done = false;
    engine->stop_flag = batch->stop_flag;
    atomic_store(&engine->is_stopped, false);
    if (!setjmp(engine->way_out))
        is_done = run_ops(engine, ops, count, batch);
    engine->running_rows = 0;
    return is_done;
}

void mx_map_in(const uint8_t *bytes, size_t size) { mx_fetch_pages(bytes, size); }

bool mx_engine_stopped(const mx_engine *engine) { return atomic_load(&engine->is_stopped); }

mx_engine *mx_engine_open(int threads, size_t prefetch, int streams) {
    mx_engine *engine = calloc(1, sizeof *engine);
    if (!engine)
        return NULL;
    engine->threads = threads;
    engine->prefetch = prefetch;
    engine->streams = min_int(streams, MX_MOST_STREAMS);
    engine->pool = mx_pool_open(threads);
    if (engine->pool)
        return engine;
    free(engine);
    return NULL;
}

void mx_engine_close(mx_engine *engine) {
    mx_pool_close(engine->pool);
    for (int i = 0; i < MAX_SCRATCH; i++)
        mx_free_aligned(engine->scratch[i].memory);
    free(engine);
}
