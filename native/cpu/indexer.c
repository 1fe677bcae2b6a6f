// Chooses the blocks of tokens that sparse attention reads. A page holds its blocks' keys in strips, as a KV cache
// does, and then its tokens' keys [64][size], all in F16.
#include "cache.h"
#include "rope.h"

#include <math.h>

enum { TOKENS_AT_ONCE = 16 };

typedef struct {
    const mx_indexer *op;
    const mx_span *span;
    uint8_t *pool;
    int first, count; // the span's tokens that are being scored
    float *scores;    // [count][stride]
    size_t stride;
} indexer_job;

static int page_blocks(const mx_indexer *op) { return MX_PAGE_TOKENS / op->block_size; }
static size_t block_key_count(const mx_indexer *op) { return (size_t)padded_size(page_blocks(op)) * op->key.width; }

size_t mx_indexer_state_bytes(const mx_indexer *op) {
    return (block_key_count(op) + MX_PAGE_TOKENS * op->key.width) * sizeof(uint16_t);
}

static uint16_t *block_keys(const indexer_job *job, int page) {
    return (uint16_t *)(job->pool + job->span->pages[page] * mx_indexer_state_bytes(job->op));
}

static uint16_t *token_key(const indexer_job *job, int position) {
    return block_keys(job, position / MX_PAGE_TOKENS) + block_key_count(job->op) +
           position % MX_PAGE_TOKENS * job->op->key.width;
}

static int complete_blocks(const indexer_job *job, int token) {
    return (job->span->position + token + 1) / job->op->block_size;
}

static void rotate(const mx_indexer *op, int position, float *heads, int width) {
    angle angles[MX_MAX_HEAD_SIZE / 2];
    rope_angles(&op->rope, position, angles);
    for (int i = 0; i < width; i += op->key.width)
        rotate_head(&op->rope, heads + i, angles);
}

static void store_block(const indexer_job *job, int block) {
    const mx_indexer *op = job->op;
    const int size = op->key.width, first = block * op->block_size, place = block % page_blocks(op);
    float key[MX_MAX_HEAD_SIZE], squares = 0;
    for (int i = 0; i < size; i++) {
        float sum = 0;
        for (int position = first; position < first + op->block_size; position++)
            sum += from_f16((halves){token_key(job, position)[i]})[0];
        key[i] = sum / op->block_size;
        squares += key[i] * key[i];
    }
    for (int i = 0; i < size; i++)
        key[i] *= op->gain[i] / sqrtf(squares / size + op->epsilon);
    rotate(op, first, key, size);
    uint16_t *lane = block_keys(job, first / MX_PAGE_TOKENS) + place / STRIP * STRIP * size + place % STRIP;
    for (int i = 0; i < size; i++)
        lane[i * STRIP] = to_f16(splat(key[i]))[0];
}

// A work unit is one of the pages that the span reaches.
static void store_keys(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const indexer_job *job = argument;
    const mx_indexer *op = job->op;
    const int first = job->span->position, start = first - first % MX_PAGE_TOKENS, size = op->key.width;
    const int last = min_int(first + job->span->count, start + end * MX_PAGE_TOKENS);
    for (int position = max_int(first, start + begin * MX_PAGE_TOKENS); position < last; position++) {
        const int row = job->span->first + position - first;
        rotate(op, position, buffer_row(op->query, row), op->query.width);
        for (int i = 0; i < size; i += LANES) {
            const halves part = to_f16(load_some(buffer_row(op->key, row) + i, size - i));
            memcpy(token_key(job, position) + i, &part, min_int(LANES, size - i) * sizeof(uint16_t));
        }
        if ((position + 1) % op->block_size == 0)
            store_block(job, position / op->block_size);
    }
}

// A work unit is a page. Blocks that a token does not see get scores too, which nothing reads.
static void score_pages(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const indexer_job *job = argument;
    const mx_indexer *op = job->op;
    const mx_attention shape = {.head_size = op->key.width, .cache_type = MX_F16};
    const int heads = op->query.width / op->key.width, blocks = page_blocks(op);
    for (int page = begin; page < end; page++) {
        const uint16_t *keys = block_keys(job, page), *next = block_keys(job, min_int(page + 1, end - 1));
        for (int token = 0; token < job->count; token++) {
            float *sums = job->scores + token * job->stride + page * blocks;
            memset(sums, 0, blocks * sizeof *sums);
            for (int first = 0; first < heads; first += STRIP_ROWS) {
                _Alignas(CACHE_LINE) float products[STRIP_ROWS][MX_PAGE_TOKENS];
                const float *queries[STRIP_ROWS];
                const int count = min_int(STRIP_ROWS, heads - first);
                for (int q = 0; q < count; q++)
                    queries[q] =
                        buffer_row(op->query, job->span->first + job->first + token) + (first + q) * op->key.width;
                mx_score_page(&shape, keys, next, blocks, count, queries, *products, MX_PAGE_TOKENS);
                for (int q = 0; q < count; q++)
                    for (int i = 0; i < blocks; i++)
                        sums[i] += products[q][i] < 0 ? 0 : products[q][i];
            }
        }
    }
}

// Scores are not negative, so their bits have their order. Comparing those also gives a NaN a place.
static int32_t rank_of(const float *score) { return LOAD(int32_t, score) & INT32_MAX; }

static int count_above(const float *scores, int count, int32_t bound) {
    int found = 0;
    for (int i = 0; i < count; i++)
        found += rank_of(scores + i) > bound;
    return found;
}

// A work unit is a token. The lowest score that is chosen is found bit by bit.
static void choose_blocks(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const indexer_job *job = argument;
    const int wanted = job->op->out.width;
    for (int token = begin; token < end; token++) {
        float *out = buffer_row(job->op->out, job->span->first + job->first + token);
        const float *scores = job->scores + token * job->stride;
        const int count = complete_blocks(job, job->first + token);
        if (count <= wanted) {
            for (int i = 0; i < wanted; i++)
                out[i] = i < count ? i : -1;
            continue;
        }
        int32_t lowest = 0;
        for (int32_t bit = 1 << 30; bit; bit >>= 1)
            lowest |= count_above(scores, count, (lowest | bit) - 1) >= wanted ? bit : 0;
        for (int block = 0, ties = wanted - count_above(scores, count, lowest); block < count; block++)
            if (rank_of(scores + block) > lowest || (rank_of(scores + block) == lowest && ties-- > 0))
                *out++ = block;
    }
}

bool mx_run_indexer(mx_engine *engine, const mx_op *any, const mx_span *span) {
    const mx_indexer *op = &any->indexer;
    const int pages = divide_up(span->position + span->count, MX_PAGE_TOKENS);
    indexer_job job = {op, span, any->state, .stride = (size_t)pages * page_blocks(op)};
    if (!(job.scores = mx_scratch_alloc(engine, min_int(span->count, TOKENS_AT_ONCE) * job.stride * sizeof(float))))
        return false;
    mx_share_by(engine, store_keys, &job, pages - span->position / MX_PAGE_TOKENS, 1);
    for (; job.first < span->count; job.first += job.count) {
        job.count = min_int(TOKENS_AT_ONCE, span->count - job.first);
        const int blocks = complete_blocks(&job, job.first + job.count - 1);
        if (blocks > op->out.width)
            mx_share(engine, score_pages, &job, divide_up(blocks, page_blocks(op)),
                     (size_t)job.count * op->query.width * page_blocks(op) / LANES);
        mx_share(engine, choose_blocks, &job, job.count, 4 * (size_t)blocks);
    }
    return true;
}
