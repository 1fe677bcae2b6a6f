// Causal attention over the cache, for a set of a few queries of one key head at a time: scores, softmax, mixed values.
//
// Positions are processed in fixed chunks, whose results are merged in order (online softmax). That keeps the scores in
// L1, lets many threads share one long context, and makes the result independent of which thread computes which chunk.
#include "cache.h"

#include <math.h>

enum {
    MAX_STRIPS = MX_PAGE_TOKENS / STRIP,
    CHUNK = 8 * MX_PAGE_TOKENS,
    SCORE_STRIDE = CHUNK + STRIP, // so that the rows do not all start in the same cache set
    MAX_SETS = 8,                 // query sets that process a chunk while it is in L2
    UNITS_PER_THREAD = 4,         // With fewer work units, the chunks are split among threads too.
};
_Static_assert(SCALE_ROW == (int)MX_PAGE_TOKENS, "a row of scales is for a page");

// A key head's queries are counted token by token, then head by head.
typedef struct {
    int kv_head, count;
    const float *rows[STRIP_ROWS];
    float *outs[STRIP_ROWS];
    int firsts[STRIP_ROWS], ends[STRIP_ROWS]; // the range of positions that each query attends to
} query_set;

// A query set's partial result over some chunks, weighted by e^(score - most). A total of 0 means that it is empty.
typedef struct {
    float most[STRIP_ROWS], total[STRIP_ROWS];
    _Alignas(CACHE_LINE) float mixed[]; // [query][padded size]
} partial;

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

static query_set set_of(const attention_job *job, int kv_head, int index) {
    const mx_attention *op = job->op;
    int group = op->heads / op->kv_heads, first = index * STRIP_ROWS;
    query_set set = {.kv_head = kv_head, .count = min_int(STRIP_ROWS, job->span->count * group - first)};
    for (int q = 0; q < set.count; q++) {
        int token = (first + q) / group, head = kv_head * group + (first + q) % group;
        set.rows[q] = buffer_row(op->query, job->span->first + token) + head * op->head_size;
        set.outs[q] = buffer_row(op->out, job->span->first + token) + head * op->head_size;
        set.firsts[q] = first_seen(op, job->span->position + token);
        set.ends[q] = job->span->position + token + 1;
    }
    return set;
}

// Multiplies as many strips at once as the registers hold: a single query needs them to keep the multipliers busy.
INLINE void multiply_all_strips(int queries, const float *const *rows, int strip_count, mx_strips strips, int depth,
                                float *out, size_t out_stride, bool accumulate) {
    const int together = min_int(MAX_STRIPS, 1 << (31 - __builtin_clz(STRIP_SUMS / queries)));
    const float *scales = strips.scales;
    for (int strip = 0, taken; strip < strip_count; strip += taken) {
        taken = strip + together <= strip_count ? together : 1;
        if (taken == 1)
            multiply_strips(queries, rows, 1, strips, depth, out + strip * STRIP, out_stride, accumulate);
        else
            multiply_strips(queries, rows, together, strips, depth, out + strip * STRIP, out_stride, accumulate);
        const int done = (strip + taken) * STRIP;
        strips.base = (const uint8_t *)strips.base + taken * strips.stride * (strips.kind == STRIP_HALVES ? 2 : 4);
        strips.next = (const uint8_t *)strips.next + strip_bytes(strips, taken * STRIP * depth);
        if (strips.kind != STRIP_HALVES)
            strips.scales = scales + (strips.kind == STRIP_KEY_CODES ? done : done / SCALE_BLOCK * SCALE_ROW);
    }
}

#define MULTIPLY_PAGE(name, KIND)                                                                                      \
    static void name(int queries, const float *const *rows, int strip_count, mx_strips strips, int depth, float *out,  \
                     size_t out_stride, bool accumulate) {                                                             \
        strips.kind = KIND;                                                                                            \
        WITH_CONSTANT(QUERIES, queries, STRIP_ROWS,                                                                    \
                      multiply_all_strips(QUERIES, rows, strip_count, strips, depth, out, out_stride, accumulate));    \
    }
MULTIPLY_PAGE(multiply_halves, STRIP_HALVES)
MULTIPLY_PAGE(multiply_key_codes, STRIP_KEY_CODES)
MULTIPLY_PAGE(multiply_value_codes, STRIP_VALUE_CODES)

// A page's keys or values, from `start`. Any scales are decoded into `scales`.
INLINE mx_strips strips_at(const mx_attention *op, const uint16_t *start, size_t step, size_t stride, float *scales) {
    const float word_unit = 0x1p-32f * (1 << cache_bits(op));
    for (int i = 0; i < scale_count(op); i += LANES)
        store(scales + i, load_bf16(start + i) * word_unit);
    return (mx_strips){start + scale_count(op), step, stride, .bits = cache_bits(op), .scales = scales};
}

// Unnormalized softmax: turns `count` scores into weights that are zero outside [first, end), and returns their sum.
static float softmax_weights(float *scores, int count, int first, int end, float scale, float *largest) {
    count = divide_up(count, LANES) * LANES;
    if (first >= end) {
        memset(scores, 0, count * sizeof *scores);
        return 0;
    }
    for (int i = first; i < end; i++)
        scores[i] *= scale;
    for (int i = 0; i < first; i++)
        scores[i] = -INFINITY;
    for (int i = end; i < count; i++)
        scores[i] = -INFINITY;
    floats most = splat(-INFINITY), total = {0};
    for (int i = 0; i < count; i += LANES)
        most = larger(load(scores + i), most);
    most = splat(*largest = max_lanes(most));
    for (int i = 0; i < count; i += LANES) {
        floats weights = exp_negative(load(scores + i) - most);
        store(scores + i, weights);
        total += weights;
    }
    return sum_lanes(total);
}

static void attend_chunk(const attention_job *job, const query_set *set, int chunk, float *scores, partial *found) {
    const mx_attention *op = job->op;
    int size = op->head_size, padded = padded_size(size), head = set->kv_head;
    int first_page = max_int(chunk * CHUNK, set->firsts[0]) / MX_PAGE_TOKENS, first = first_page * MX_PAGE_TOKENS;
    int count = min_int((chunk + 1) * CHUNK, set->ends[set->count - 1]) - first;
    memset(found->total, 0, sizeof found->total);
    _Alignas(CACHE_LINE) float scales[MX_MAX_HEAD_SIZE / SCALE_BLOCK * SCALE_ROW];
    const size_t key_stride = key_strip_bytes(op) / (is_quantized(op) ? sizeof(uint32_t) : sizeof(uint16_t));

    for (int at = 0, page = first_page; at < count; at += MX_PAGE_TOKENS, page++) {
        mx_strips keys = strips_at(op, page_keys(job->cache, page, head), STRIP, key_stride, scales);
        keys.next = !job->prefetches              ? keys.base
                    : at + MX_PAGE_TOKENS < count ? page_keys(job->cache, page + 1, head)
                                                  : page_values(job->cache, first_page, head);
        (is_quantized(op) ? multiply_key_codes : multiply_halves)(set->count, set->rows,
                                                                  min_int(MAX_STRIPS, divide_up(count - at, STRIP)),
                                                                  keys, size, scores + at, SCORE_STRIDE, false);
    }
    for (int q = 0; q < set->count && count > 0; q++)
        found->total[q] = softmax_weights(scores + q * SCORE_STRIDE, count, max_int(0, set->firsts[q] - first),
                                          min_int(count, set->ends[q] - first), op->scale, &found->most[q]);
    for (int at = 0, page = first_page; at < count; at += MX_PAGE_TOKENS, page++) {
        const float *weights[STRIP_ROWS];
        for (int q = 0; q < set->count; q++)
            weights[q] = scores + q * SCORE_STRIDE + at;
        mx_strips values = strips_at(op, page_values(job->cache, page, head), padded, STRIP, scales);
        bool is_last = first + at + MX_PAGE_TOKENS >= set->ends[set->count - 1];
        values.next = !job->prefetches || is_last   ? values.base
                      : at + MX_PAGE_TOKENS < count ? page_values(job->cache, page + 1, head)
                                                    : page_keys(job->cache, page + 1, head);
        (is_quantized(op) ? multiply_value_codes : multiply_halves)(set->count, weights, padded / STRIP, values,
                                                                    min_int(MX_PAGE_TOKENS, count - at), found->mixed,
                                                                    padded, at > 0);
    }
}

// Not inlined, so that both ways of splitting the work run the same code and cannot round differently.
__attribute__((noinline)) static void merge(int queries, int padded, const partial *more, partial *all) {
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
        floats factors = exp_negative((floats){all->most[q] - most, more->most[q] - most});
        all->most[q] = most;
        all->total[q] = all->total[q] * factors[0] + more->total[q] * factors[1];
        for (int i = 0; i < padded; i += LANES)
            store(to + i, load(to + i) * factors[0] + load(from + i) * factors[1]);
    }
}

static void write_out(const mx_attention *op, const query_set *set, const partial *all) {
    const int size = op->head_size;
    for (int q = 0; q < set->count; q++) {
        for (int i = 0; i < size; i += LANES)
            store_some(set->outs[q] + i, load(all->mixed + q * padded_size(size) + i) / all->total[q], size - i);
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
        query_set set = set_of(job, index / job->sets_per_head, index % job->sets_per_head);
        attend_chunk(job, &set, job->first_chunk + chunk, own_scores(job, thread), chunk_partial(job, index, chunk));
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
            sets[i] = set_of(job, unit / job->units_per_head, first + i);
            memset(own_partial(job, thread, i), 0, sizeof(partial));
        }
        for (int chunk = 0; chunk < job->chunks; chunk++) {
            for (int i = 0; i < count; i++) {
                partial *found = job->by_chunk ? chunk_partial(job, unit, chunk) : own_partial(job, thread, MAX_SETS);
                if (!job->by_chunk)
                    attend_chunk(job, &sets[i], job->first_chunk + chunk, own_scores(job, thread), found);
                merge(sets[i].count, padded_size(job->op->head_size), found, own_partial(job, thread, i));
            }
        }
        for (int i = 0; i < count; i++)
            write_out(job->op, &sets[i], own_partial(job, thread, i));
    }
}

bool mx_run_attention(mx_engine *engine, const mx_op *any, const mx_span *span) {
    const mx_attention *op = &any->attention;
    int first = first_seen(op, span->position), end = span->position + span->count;
    attention_job job = {
        .op = op,
        .span = span,
        .cache = {op, span, any->state},
        .prefetches = mx_prefetch_distance(engine) > 0,
        .sets_per_head = divide_up(span->count * (op->heads / op->kv_heads), STRIP_ROWS),
        .first_chunk = first / CHUNK,
        .chunks = divide_up(end, CHUNK) - first / CHUNK,
        .partial_bytes = sizeof(partial) + STRIP_ROWS * padded_size(op->head_size) * sizeof(float),
    };
    int sets = op->kv_heads * job.sets_per_head, wanted = UNITS_PER_THREAD * mx_threads(engine);
    job.sets_per_unit = max_int(1, min_int(MAX_SETS, min_int(job.sets_per_head, sets / wanted)));
    job.units_per_head = divide_up(job.sets_per_head, job.sets_per_unit);
    job.scratch =
        mx_scratch_per_thread(engine, STRIP_ROWS * SCORE_STRIDE * sizeof(float) + (1 + MAX_SETS) * job.partial_bytes);
    if (!job.scratch.base || !mx_extend_cache(engine, job.cache))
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
