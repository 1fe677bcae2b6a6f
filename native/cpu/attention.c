// Causal attention over the cache, for a set of a few queries of one key head at a time: scores, softmax, mixed values.
//
// Positions are processed in fixed chunks, whose results are merged in order (online softmax). That keeps the scores in
// L1, lets many threads share one long context, and makes the result independent of which thread computes which chunk.
#include "attention.h"

#include <math.h>

enum {
    MAX_SETS = 8,         // query sets that process a chunk while it is in L2
    UNITS_PER_THREAD = 4, // With fewer work units, the chunks are split among threads too.
};

typedef struct {
    const mx_attention *op;
    const mx_span *span;
    mx_kv_cache cache;
    bool prefetches;
    int sets_per_head, sets_per_unit, units_per_head, first_chunk, chunks;
    size_t partial_bytes;
    mx_private scratch; // scores [query][SCORE_STRIDE], then 1 + MAX_SETS partials
    uint8_t *by_chunk;  // partials [key head][set][chunk], if the chunks are shared out
} attention_job;

static int first_seen(const mx_attention *op, int position) {
    return op->window ? max_int(0, position + 1 - op->window) : 0;
}

query_set mx_query_set(const mx_attention *op, const mx_span *span, int kv_head, int index) {
    int group = op->heads / op->kv_heads, first = index * STRIP_ROWS;
    query_set set = {.kv_head = kv_head, .count = min_int(STRIP_ROWS, span->count * group - first)};
    for (int q = 0; q < set.count; q++) {
        int token = (first + q) / group, head = kv_head * group + (first + q) % group;
        set.rows[q] = buffer_row(op->query, span->first + token) + head * op->head_size;
        set.outs[q] = buffer_row(op->out, span->first + token) + head * op->value_size;
        set.heads[q] = head;
        set.firsts[q] = first_seen(op, span->position + token);
        set.ends[q] = span->position + token + 1;
    }
    return set;
}

// Unnormalized softmax: turns `count` scores into weights that are zero outside [first, end), and returns their sum.
static float softmax_weights(const mx_attention *op, float *scores, int count, int first, int end, float *largest) {
    count = divide_up(count, LANES) * LANES;
    if (first >= end) {
        memset(scores, 0, count * sizeof *scores);
        return 0;
    }
    const float scale = op->scale, cap = op->soft_cap;
    for (int i = first; i < end; i++)
        scores[i] *= scale;
    for (int i = 0; cap && i < count; i += LANES)
        store(scores + i, soft_cap(load(scores + i), cap));
    for (int i = 0; i < first; i++)
        scores[i] = -INFINITY;
    for (int i = end; i < count; i++)
        scores[i] = -INFINITY;
    floats most = splat(-INFINITY), total = {0};
    for (int i = 0; i < count; i += LANES)
        most = larger(load(scores + i), most);
    most = splat(*largest = max_lanes(most));
    for (int i = 0; i < count; i += LANES) {
        floats weights = exponential(load(scores + i) - most);
        store(scores + i, weights);
        total += weights;
    }
    return sum_lanes(total);
}

void mx_attend_chunk(mx_kv_cache cache, bool prefetches, const query_set *set, int chunk, float *scores,
                     partial *found) {
    const mx_attention *op = cache.op;
    const int head = set->kv_head;
    int first_page = max_int(chunk * CHUNK, set->firsts[0]) / MX_PAGE_TOKENS, first = first_page * MX_PAGE_TOKENS;
    int count = min_int((chunk + 1) * CHUNK, set->ends[set->count - 1]) - first;
    memset(found->total, 0, sizeof found->total);

    for (int at = 0, page = first_page; at < count; at += MX_PAGE_TOKENS, page++) {
        const uint16_t *keys = page_keys(cache, page, head);
        const uint16_t *next = !prefetches                   ? keys
                               : at + MX_PAGE_TOKENS < count ? page_keys(cache, page + 1, head)
                                                             : page_values(cache, first_page, head);
        mx_score_page(op, keys, next, min_int(MX_PAGE_TOKENS, count - at), set->count, set->rows, scores + at,
                      SCORE_STRIDE);
    }
    for (int q = 0; q < set->count && count > 0; q++)
        found->total[q] = softmax_weights(op, scores + q * SCORE_STRIDE, count, max_int(0, set->firsts[q] - first),
                                          min_int(count, set->ends[q] - first), &found->most[q]);
    for (int at = 0, page = first_page; at < count; at += MX_PAGE_TOKENS, page++) {
        const float *weights[STRIP_ROWS];
        for (int q = 0; q < set->count; q++)
            weights[q] = scores + q * SCORE_STRIDE + at;
        const uint16_t *values = page_values(cache, page, head);
        const bool is_last = first + at + MX_PAGE_TOKENS >= set->ends[set->count - 1];
        const uint16_t *next = !prefetches || is_last        ? values
                               : at + MX_PAGE_TOKENS < count ? page_values(cache, page + 1, head)
                                                             : page_keys(cache, page + 1, head);
        mx_mix_page(op, values, next, min_int(MX_PAGE_TOKENS, count - at), set->count, weights, found->mixed, at > 0);
    }
}

// Not inlined, so that both ways of splitting the work run the same code and cannot round differently.
__attribute__((noinline)) void mx_merge_partial(int queries, int padded, const partial *more, partial *all) {
    for (int q = 0; q < queries; q++) {
        const float *from = more->mixed + q * padded;
        float *to = all->mixed + q * padded;
        if (more->total[q] == 0)
            continue;
        if (all->total[q] == 0) {
            all->most[q] = more->most[q];
            all->total[q] = more->total[q];
            memcpy(to, from, padded * sizeof *to);
            continue;
        }
        float most = all->most[q] > more->most[q] ? all->most[q] : more->most[q];
        floats factors = exponential((floats){all->most[q] - most, more->most[q] - most});
        all->most[q] = most;
        all->total[q] = all->total[q] * factors[0] + more->total[q] * factors[1];
        for (int i = 0; i < padded; i += LANES)
            store(to + i, load(to + i) * factors[0] + load(from + i) * factors[1]);
    }
}

void mx_write_attended(const mx_attention *op, const query_set *set, const partial *all) {
    const int size = op->value_size;
    for (int q = 0; q < set->count; q++) {
        const float total = all->total[q] + (op->sinks ? (float)exp(op->sinks[set->heads[q]] - all->most[q]) : 0);
        for (int i = 0; i < size; i += LANES)
            store_some(set->outs[q] + i, load(all->mixed + q * padded_size(size) + i) / total, size - i);
        if (is_quantized(op))
            mx_hadamard(set->outs[q], size);
    }
}

static float *own_scores(const attention_job *job, int thread) {
    return (float *)(job->scratch.base + thread * job->scratch.stride);
}

static partial *own_partial(const attention_job *job, int thread, int index) {
    return (partial *)((uint8_t *)(own_scores(job, thread) + STRIP_ROWS * SCORE_STRIDE) + index * job->partial_bytes);
}

static partial *chunk_partial(const attention_job *job, int unit, int chunk) {
    return (partial *)(job->by_chunk + ((size_t)unit * job->chunks + chunk) * job->partial_bytes);
}

// A work unit is one chunk of one query set.
static void attend_chunks(const void *argument, int begin, int end, int thread) {
    const attention_job *job = argument;
    for (int unit = begin; unit < end; unit++) {
        int index = unit / job->chunks, chunk = unit % job->chunks;
        query_set set = mx_query_set(job->op, job->span, index / job->sets_per_head, index % job->sets_per_head);
        mx_attend_chunk(job->cache, job->prefetches, &set, job->first_chunk + chunk, own_scores(job, thread),
                        chunk_partial(job, index, chunk));
    }
}

// A work unit is some query sets of one KV head. If `attend_chunks` has run, it is one set that only needs merging.
static void attend(const void *argument, int begin, int end, int thread) {
    const attention_job *job = argument;
    for (int unit = begin; unit < end; unit++) {
        int first = unit % job->units_per_head * job->sets_per_unit;
        int count = min_int(job->sets_per_unit, job->sets_per_head - first);
        query_set sets[MAX_SETS];
        for (int i = 0; i < count; i++) {
            sets[i] = mx_query_set(job->op, job->span, unit / job->units_per_head, first + i);
            memset(own_partial(job, thread, i), 0, sizeof(partial));
        }
        for (int chunk = 0; chunk < job->chunks; chunk++) {
            for (int i = 0; i < count; i++) {
                partial *found = job->by_chunk ? chunk_partial(job, unit, chunk) : own_partial(job, thread, MAX_SETS);
                if (!job->by_chunk)
                    mx_attend_chunk(job->cache, job->prefetches, &sets[i], job->first_chunk + chunk,
                                    own_scores(job, thread), found);
                mx_merge_partial(sets[i].count, padded_size(job->op->value_size), found, own_partial(job, thread, i));
            }
        }
        for (int i = 0; i < count; i++)
            mx_write_attended(job->op, &sets[i], own_partial(job, thread, i));
    }
}

static bool attend_densely(mx_engine *engine, mx_kv_cache cache) {
    const mx_attention *op = cache.op;
    const mx_span *span = cache.span;
    int first = first_seen(op, span->position), end = span->position + span->count;
    attention_job job = {
        .op = op,
        .span = span,
        .cache = cache,
        .prefetches = mx_prefetch_distance(engine) > 0,
        .sets_per_head = divide_up(span->count * (op->heads / op->kv_heads), STRIP_ROWS),
        .first_chunk = first / CHUNK,
        .chunks = divide_up(end, CHUNK) - first / CHUNK,
        .partial_bytes = partial_bytes(op),
    };
    int sets = op->kv_heads * job.sets_per_head, wanted = UNITS_PER_THREAD * mx_threads(engine);
    job.sets_per_unit = max_int(1, min_int(MAX_SETS, min_int(job.sets_per_head, sets / wanted)));
    job.units_per_head = divide_up(job.sets_per_head, job.sets_per_unit);
    job.scratch = mx_scratch_per_thread(engine, SCORE_BYTES + (1 + MAX_SETS) * job.partial_bytes);
    if (!job.scratch.base)
        return false;
    size_t cost = (size_t)4 * (end - first) * op->head_size;
    if (sets < wanted && job.chunks > 1) {
        if (!(job.by_chunk = mx_scratch_alloc(engine, (size_t)sets * job.chunks * job.partial_bytes)))
            return false;
        mx_share(engine, attend_chunks, &job, sets * job.chunks, cost / job.chunks);
        cost = (size_t)STRIP_ROWS * job.chunks * op->head_size;
    }
    mx_share(engine, attend, &job, op->kv_heads * job.units_per_head, cost);
    return true;
}

bool mx_run_attention(mx_engine *engine, const mx_op *any, const mx_span *span) {
    const mx_attention *op = &any->attention;
    mx_span dense = *span, sparse = *span;
    if (op->blocks.rows) // The indexer chooses all blocks until there are too many.
        dense.count = min_int(span->count, max_int(0, (op->blocks.width + 1) * op->block_size - 1 - span->position));
    sparse.first += dense.count, sparse.position += dense.count, sparse.count -= dense.count;
    return mx_extend_cache(engine, (mx_kv_cache){op, span, any->state}) &&
           (!dense.count || attend_densely(engine, (mx_kv_cache){op, &dense, any->state})) &&
           (!sparse.count || mx_attend_sparsely(engine, (mx_kv_cache){op, &sparse, any->state}));
}
