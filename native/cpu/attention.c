// Causal attention over the cache, for a few queries of one key head at a time: scores, softmax, mixed values.
#include "cache.h"
#include "kernels.h"

#include <math.h>

enum { MAX_STRIPS = PAGE_POSITIONS / STRIP };

// A unit is STRIP_SUMS queries. A key head's queries are counted token by token, then head by head.
typedef struct {
    const mx_attention *op;
    const mx_batch *batch;
    int units_per_head;
    size_t score_stride;
    mx_private scratch; // scores [query][score_stride], then mixed values [query][padded size]
} attention_job;

// As many strips at once as the registers have room for: a lone query needs them to keep the multipliers busy.
INLINE void multiply_all_strips(int queries, const float *const *rows, int strip_count, mx_strips strips, int depth,
                                float *out, size_t out_stride, bool accumulate) {
    const int together = min_int(MAX_STRIPS, 1 << (31 - __builtin_clz(STRIP_SUMS / queries)));
    const uint16_t *base = strips.base;
    int strip = 0;
    for (; together > 1 && strip + together <= strip_count; strip += together) {
        strips.base = base + strip * strips.stride;
        multiply_strips(queries, rows, together, strips, depth, out + strip * STRIP, out_stride, accumulate);
    }
    for (; strip < strip_count; strip++) {
        strips.base = base + strip * strips.stride;
        multiply_strips(queries, rows, 1, strips, depth, out + strip * STRIP, out_stride, accumulate);
    }
}

static void multiply_page(int queries, const float *const *rows, int strip_count, const uint16_t *base, size_t step,
                          size_t stride, int depth, float *out, size_t out_stride, bool accumulate) {
    WITH_CONSTANT(QUERIES, queries, STRIP_SUMS,
                  multiply_all_strips(QUERIES, rows, strip_count, (mx_strips){base, step, stride, .is_half = true},
                                      depth, out, out_stride, accumulate));
}

// Turns scores [first, end) into weights that are zero outside [seen_first, seen_end), and returns their sum.
static float soften(float *scores, int first, int end, int seen_first, int seen_end, float scale) {
    end = divide_up(end, LANES) * LANES;
    for (int i = seen_first; i < seen_end; i++)
        scores[i] *= scale;
    for (int i = first; i < seen_first; i++)
        scores[i] = -INFINITY;
    for (int i = seen_end; i < end; i++)
        scores[i] = -INFINITY;
    f32x8 most = splat(-INFINITY), total = {0};
    for (int i = first; i < end; i += LANES)
        most = larger(load(scores + i), most);
    most = splat(max_lanes(most));
    for (int i = first; i < end; i += LANES) {
        f32x8 weights = exp_negative(load(scores + i) - most);
        store(scores + i, weights);
        total += weights;
    }
    return sum_lanes(total);
}

static int first_seen(const mx_attention *op, int position) {
    return op->window ? max_int(0, position + 1 - op->window) : 0;
}

static void attend(const attention_job *job, int kv_head, int first_query, float *scores) {
    const mx_attention *op = job->op;
    int group = op->heads / op->kv_heads, size = op->head_size, padded = padded_size(size);
    int queries = min_int(STRIP_SUMS, job->batch->count * group - first_query);
    float *mixed = scores + STRIP_SUMS * job->score_stride, *outs[STRIP_SUMS], totals[STRIP_SUMS];
    const float *rows[STRIP_SUMS];
    int positions[STRIP_SUMS];
    for (int q = 0; q < queries; q++) {
        int token = (first_query + q) / group, head = kv_head * group + (first_query + q) % group;
        rows[q] = buffer_row(op->query, token) + head * size;
        outs[q] = buffer_row(op->out, token) + head * size;
        positions[q] = job->batch->position + token;
    }
    int first = first_seen(op, positions[0]) / PAGE_POSITIONS * PAGE_POSITIONS, end = positions[queries - 1] + 1;

    for (int at = first; at < end; at += PAGE_POSITIONS)
        multiply_page(queries, rows, min_int(MAX_STRIPS, divide_up(end - at, STRIP)),
                      page_keys(op, at / PAGE_POSITIONS, kv_head), STRIP, STRIP * size, size, scores + at,
                      job->score_stride, false);
    for (int q = 0; q < queries; q++)
        totals[q] = soften(scores + q * job->score_stride, first, end, first_seen(op, positions[q]), positions[q] + 1,
                           op->scale);
    for (int at = first; at < end; at += PAGE_POSITIONS) {
        for (int q = 0; q < queries; q++)
            rows[q] = scores + q * job->score_stride + at;
        multiply_page(queries, rows, padded / STRIP, page_values(op, at / PAGE_POSITIONS, kv_head), padded, STRIP,
                      min_int(PAGE_POSITIONS, end - at), mixed, padded, at > first);
    }
    for (int q = 0; q < queries; q++) {
        for (int i = 0; i < size; i += LANES)
            store_some(outs[q] + i, load(mixed + q * padded + i) / totals[q], size - i);
    }
}

static void attend_units(const void *argument, int begin, int end, int thread) {
    const attention_job *job = argument;
    float *scores = (float *)(job->scratch.base + thread * job->scratch.stride);
    for (int unit = begin; unit < end; unit++)
        attend(job, unit / job->units_per_head, unit % job->units_per_head * STRIP_SUMS, scores);
}

bool mx_run_attention(mx_engine *engine, const mx_attention *op, const mx_batch *batch) {
    int end = batch->position + batch->count;
    attention_job job = {
        .op = op,
        .batch = batch,
        .units_per_head = divide_up(batch->count * (op->heads / op->kv_heads), STRIP_SUMS),
        // One strip more, so that the rows do not all start in the same cache set.
        .score_stride = (size_t)divide_up(end, PAGE_POSITIONS) * PAGE_POSITIONS + STRIP,
    };
    job.scratch =
        mx_borrow_private(engine, STRIP_SUMS * (job.score_stride + padded_size(op->head_size)) * sizeof(float));
    if (!job.scratch.base || !mx_extend_cache(engine, op, batch))
        return false;
    mx_share(engine, attend_units, &job, op->kv_heads * job.units_per_head, (size_t)4 * end * op->head_size);
    return true;
}
