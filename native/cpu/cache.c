#include "cache.h"

#include <math.h>

enum { ANGLE_COST = 64 };

typedef struct {
    float cos, sin;
} angle;

typedef struct {
    const mx_attention *op;
    const mx_batch *batch;
    angle *angles; // [token][pair]
} cache_job;

size_t mx_cache_bytes(int context, int kv_heads, int head_size) {
    return sizeof(uint16_t) * divide_up(context, PAGE_POSITIONS) * kv_heads * head_page_halves(head_size);
}

static void compute_angles(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const cache_job *job = argument;
    const mx_rope *rope = &job->op->rope;
    for (int token = begin; token < end; token++) {
        for (int pair = 0; pair < rope->pairs; pair++) {
            float radians = (float)(job->batch->position + token) * rope->frequencies[pair];
            job->angles[(size_t)token * rope->pairs + pair] = (angle){cosf(radians), sinf(radians)};
        }
    }
}

INLINE void turn_pairs(float *head, const angle *restrict angles, int pairs, int step, int gap) {
    for (int pair = 0; pair < pairs; pair++) {
        float x = head[pair * step], y = head[pair * step + gap];
        head[pair * step] = x * angles[pair].cos - y * angles[pair].sin;
        head[pair * step + gap] = x * angles[pair].sin + y * angles[pair].cos;
    }
}

static void turn(const mx_rope *rope, float *head, const angle *angles) {
    if (rope->interleaved)
        turn_pairs(head, angles, rope->pairs, 2, 1);
    else
        turn_pairs(head, angles, rope->pairs, 1, rope->pairs);
}

static void store_head(const mx_attention *op, int kv_head, int position, const float *key, const float *value) {
    int size = op->head_size, page = position / PAGE_POSITIONS, place = position % PAGE_POSITIONS;
    uint16_t *keys = page_keys(op, page, kv_head) + place / STRIP * STRIP * size + place % STRIP;
    uint16_t *values = page_values(op, page, kv_head) + place * padded_size(size);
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
static void turn_and_store(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const cache_job *job = argument;
    const mx_attention *op = job->op;
    int group = op->heads / op->kv_heads, size = op->head_size;
    for (int unit = begin; unit < end; unit++) {
        int kv_head = unit / job->batch->count, token = unit % job->batch->count;
        const angle *angles = job->angles + (size_t)token * op->rope.pairs;
        for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
            turn(&op->rope, buffer_row(op->query, token) + head * size, angles);
        float *key = buffer_row(op->key, token) + kv_head * size;
        turn(&op->rope, key, angles);
        store_head(op, kv_head, job->batch->position + token, key, buffer_row(op->value, token) + kv_head * size);
    }
}

bool mx_extend_cache(mx_engine *engine, const mx_attention *op, const mx_batch *batch) {
    cache_job job = {op, batch, mx_scratch_alloc(engine, sizeof(angle) * batch->count * op->rope.pairs)};
    if (!job.angles)
        return false;
    mx_share(engine, compute_angles, &job, batch->count, op->rope.pairs * ANGLE_COST);
    mx_share(engine, turn_and_store, &job, batch->count * op->kv_heads, op->head_size * STRIP);
    return true;
}
