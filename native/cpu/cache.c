#include "cache.h"

#include <math.h>

enum { ANGLE_COST = 64 };

typedef struct {
    float cos, sin;
} angle;

typedef struct {
    mx_kv_cache cache;
    angle *angles; // [token][pair]
} cache_job;

size_t mx_attention_state_bytes(const mx_attention *op) {
    return sizeof(uint16_t) * op->kv_heads * head_page_halves(op->head_size);
}

static void compute_angles(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const cache_job *job = argument;
    const mx_rope *rope = &job->cache.op->rope;
    for (int token = begin; token < end; token++) {
        for (int pair = 0; pair < rope->pairs; pair++) {
            float radians = (float)(job->cache.span->position + token) * rope->frequencies[pair];
            job->angles[(size_t)token * rope->pairs + pair] = (angle){cosf(radians), sinf(radians)};
        }
    }
}

INLINE void rotate_pairs(float *head, const angle *restrict angles, int pairs, int step, int gap) {
    for (int pair = 0; pair < pairs; pair++) {
        float x = head[pair * step], y = head[pair * step + gap];
        head[pair * step] = x * angles[pair].cos - y * angles[pair].sin;
        head[pair * step + gap] = x * angles[pair].sin + y * angles[pair].cos;
    }
}

static void rotate(const mx_rope *rope, float *head, const angle *angles) {
    if (rope->interleaved)
        rotate_pairs(head, angles, rope->pairs, 2, 1);
    else
        rotate_pairs(head, angles, rope->pairs, 1, rope->pairs);
}

static void store_head(mx_kv_cache cache, int kv_head, int position, const float *key, const float *value) {
    int size = cache.op->head_size, page = position / MX_PAGE_TOKENS, place = position % MX_PAGE_TOKENS;
    uint16_t *keys = page_keys(cache, page, kv_head) + place / STRIP * STRIP * size + place % STRIP;
    uint16_t *values = page_values(cache, page, kv_head) + place * padded_size(size);
    for (int i = 0; i < size; i += LANES) {
        halves key_part = to_f16(load_some(key + i, size - i)), value_part = to_f16(load_some(value + i, size - i));
        memcpy(values + i, &value_part, sizeof value_part);
        UNROLL
        for (int lane = 0; lane < LANES; lane++) {
            if (i + lane < size)
                keys[(i + lane) * STRIP] = key_part[lane];
        }
    }
}

// A work unit is one token of one KV head, tokens running fastest: neighbouring keys share cache lines.
static void rotate_and_store(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const cache_job *job = argument;
    const mx_attention *op = job->cache.op;
    const mx_span *span = job->cache.span;
    int group = op->heads / op->kv_heads, size = op->head_size;
    for (int unit = begin; unit < end; unit++) {
        int kv_head = unit / span->count, token = unit % span->count, row = span->first + token;
        const angle *angles = job->angles + (size_t)token * op->rope.pairs;
        for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
            rotate(&op->rope, buffer_row(op->query, row) + head * size, angles);
        float *key = buffer_row(op->key, row) + kv_head * size;
        rotate(&op->rope, key, angles);
        store_head(job->cache, kv_head, span->position + token, key, buffer_row(op->value, row) + kv_head * size);
    }
}

bool mx_extend_cache(mx_engine *engine, mx_kv_cache cache) {
    const mx_attention *op = cache.op;
    int count = cache.span->count;
    cache_job job = {cache, mx_scratch_alloc(engine, sizeof(angle) * count * op->rope.pairs)};
    if (!job.angles)
        return false;
    mx_share(engine, compute_angles, &job, count, op->rope.pairs * ANGLE_COST);
    mx_share(engine, rotate_and_store, &job, count * op->kv_heads, op->head_size * STRIP);
    return true;
}
