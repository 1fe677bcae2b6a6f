#include "cache.h"
#include "rope.h"

#include <math.h>

enum { ANGLE_COST = 64 };

typedef struct {
    mx_kv_cache cache;
    angle *angles; // [token][pair]
    int strips;    // that the span reaches
} cache_job;

size_t mx_attention_state_bytes(const mx_attention *op) {
    return (size_t)max_int(1, op->ring_pages) * op->kv_heads * head_page_bytes(op);
}

static void compute_angles(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const cache_job *job = argument;
    const mx_rope *rope = &job->cache.op->rope;
    for (int token = begin; token < end; token++)
        rope_angles(rope, job->cache.span->position + token, job->angles + (size_t)token * rope->pairs);
}

static void rotate(const mx_attention *op, float *head, const angle *angles) {
    rotate_head(&op->rope, head, angles);
    if (is_quantized(op))
        mx_hadamard(head, op->head_size);
}

static void store_head(mx_kv_cache cache, int kv_head, int position, const float *key, const float *value) {
    int size = cache.op->head_size, page = position / MX_PAGE_TOKENS, place = position % MX_PAGE_TOKENS;
    uint16_t *keys =
        page_keys(cache, page, kv_head) + place / STRIP * key_strip_bytes(cache.op) / sizeof *keys + place % STRIP;
    uint16_t *values = page_values(cache, page, kv_head) + place * padded_size(cache.op->value_size);
    for (int i = 0, count = cache.op->value_size; i < count; i += LANES) {
        halves value_part = to_f16(load_some(value + i, count - i));
        memcpy(values + i, &value_part, sizeof value_part);
    }
    for (int i = 0; i < size; i += LANES) {
        halves key_part = to_f16(load_some(key + i, size - i));
        UNROLL
        for (int lane = 0; lane < LANES; lane++) {
            if (i + lane < size)
                keys[(i + lane) * STRIP] = key_part[lane];
        }
    }
}

static void store_token(const cache_job *job, int kv_head, int position) {
    const mx_attention *op = job->cache.op;
    const int token = position - job->cache.span->position, row = job->cache.span->first + token;
    const int group = op->heads / op->kv_heads, size = op->head_size;
    const angle *angles = job->angles + (size_t)token * op->rope.pairs;
    float *queries = buffer_row(op->query, row) + kv_head * group * size;
    for (int head = 0; head < group; head++)
        rotate(op, queries + head * size, angles);
    if (op->temperature && position >= op->temperature_period) {
        const float factor = 1 + op->temperature * (float)log1p(position / op->temperature_period);
        for (int i = 0; i < group * size; i++)
            queries[i] *= factor;
    }
    if (op->borrows_cache)
        return;
    float *key = buffer_row(op->key, row) + kv_head * size;
    const float *value = buffer_row(op->value, row) + kv_head * op->value_size;
    rotate(op, key, angles);
    if (!is_quantized(op))
        return store_head(job->cache, kv_head, position, key, value);
    float spread[MX_MAX_HEAD_SIZE];
    mx_hadamard(memcpy(spread, value, op->value_size * sizeof *value), op->value_size);
    mx_store_quantized(job->cache, kv_head, position, queries, key, spread);
}

// A work unit is one strip of one KV head, as its positions share cache lines, and words too if they are quantized.
static void rotate_and_store(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const cache_job *job = argument;
    const int first = job->cache.span->position, last = first + job->cache.span->count;
    for (int unit = begin; unit < end; unit++) {
        const int start = (first / STRIP + unit % job->strips) * STRIP;
        for (int position = max_int(first, start); position < min_int(last, start + STRIP); position++)
            store_token(job, unit / job->strips, position);
    }
}

bool mx_extend_cache(mx_engine *engine, mx_kv_cache cache) {
    const mx_attention *op = cache.op;
    const int count = cache.span->count, strips = divide_up(cache.span->position % STRIP + count, STRIP);
    cache_job job = {cache, mx_scratch_alloc(engine, sizeof(angle) * count * op->rope.pairs), strips};
    if (!job.angles)
        return false;
    mx_share(engine, compute_angles, &job, count, op->rope.pairs * ANGLE_COST);
    mx_share(engine, rotate_and_store, &job, strips * op->kv_heads,
             op->head_size * STRIP * min_int(count, STRIP) * (is_quantized(op) ? 4 : 1));
    return true;
}
