// The ops, and the threads and scratch memory that the engine gives them. An op returns false if it runs out of memory.
#pragma once
#include "engine.h"
#include "pool.h"

// Scratch memory for each thread, `stride` bytes apart.
typedef struct {
    uint8_t *base;
    size_t stride;
} mx_private;

// Memory aligned to a cache line that lasts until the op ends, or NULL. Not for use inside a job.
void *mx_scratch_alloc(mx_engine *engine, size_t bytes);
mx_private mx_scratch_per_thread(mx_engine *engine, size_t bytes);
// mx_scratch_mark counts the op's scratch allocations. mx_scratch_release releases all but the first `kept`.
int mx_scratch_mark(const mx_engine *engine);
void mx_scratch_release(mx_engine *engine, int kept);

int mx_threads(const mx_engine *engine);
int mx_streams(const mx_engine *engine);
size_t mx_prefetch_distance(const mx_engine *engine);

// Shares `units` among the threads, `grain` or more at a time.
void mx_share_by(mx_engine *engine, mx_work *work, const void *job, int units, int grain);

// The fewest work units worth handing to another thread. `cost` is roughly how many numbers one unit touches.
static inline int mx_grain(size_t cost) {
    enum { COST_PER_GRAIN = 1 << 14 }; // a few microseconds, against the fraction of one that handing over takes
    return 1 + COST_PER_GRAIN / (cost + 1);
}

static inline void mx_share(mx_engine *engine, mx_work *work, const void *job, int units, size_t cost) {
    mx_share_by(engine, work, job, units, mx_grain(cost));
}

void mx_run_embed(mx_engine *engine, const mx_embed *op, const mx_batch *batch);
void mx_run_embed_ngrams(mx_engine *engine, const mx_op *op, const mx_batch *batch);
// These are jobs whose argument is the op's own struct, and whose units are rows.
mx_work mx_norm_rows, mx_gate_rows, mx_copy_rows, mx_soft_cap_rows, mx_scale_rows, mx_route_rows;
mx_work mx_mix_streams_rows, mx_inject_rows, mx_match_streams_rows;
// These depend on the sequence, or have both prefill and decode kernels, so they take one span at a time.
typedef bool mx_span_op(mx_engine *engine, const mx_op *op, const mx_span *span);
mx_span_op mx_run_project, mx_run_project_heads, mx_run_gated, mx_run_experts;
mx_span_op mx_run_attention, mx_run_indexer, mx_run_delta_net, mx_run_convolution, mx_run_state_space;

static inline float *buffer_row(mx_buffer buffer, int row) { return buffer.rows + (size_t)row * buffer.width; }

// The part of a buffer that starts at the span's first row.
static inline mx_buffer rows_of(mx_buffer buffer, const mx_span *span) {
    return (mx_buffer){buffer_row(buffer, span->first), buffer.width};
}
