// What dense and sparse attention share: sets of queries, and their partial results over chunks of positions.
#pragma once
#include "cache.h"

enum {
    CHUNK = 8 * MX_PAGE_TOKENS,
    SCORE_STRIDE = CHUNK + STRIP, // so that the rows do not all start in the same cache set
    SCORE_BYTES = STRIP_ROWS * SCORE_STRIDE * sizeof(float),
};

// A key head's queries are counted token by token, then head by head.
typedef struct {
    int kv_head, count;
    const float *rows[STRIP_ROWS];
    float *outs[STRIP_ROWS];
    int heads[STRIP_ROWS];
    int firsts[STRIP_ROWS], ends[STRIP_ROWS]; // the range of positions that each query attends to
} query_set;

// A query set's partial result over some chunks, weighted by e^(score - most). A total of 0 means that it is empty.
typedef struct {
    float most[STRIP_ROWS], total[STRIP_ROWS];
    _Alignas(CACHE_LINE) float mixed[]; // [query][padded size]
} partial;

INLINE size_t partial_bytes(const mx_attention *op) {
    return sizeof(partial) + STRIP_ROWS * padded_size(op->value_size) * sizeof(float);
}

query_set mx_query_set(const mx_attention *op, const mx_span *span, int kv_head, int index);
// `scores` is scratch of SCORE_BYTES.
void mx_attend_chunk(mx_kv_cache cache, bool prefetches, const query_set *set, int chunk, float *scores,
                     partial *found);
void mx_merge_partial(int queries, int padded, const partial *more, partial *all);
void mx_write_attended(const mx_attention *op, const query_set *set, const partial *all);

// For tokens that see more blocks than the op's `blocks` can name. Their keys and values are in the cache already.
bool mx_attend_sparsely(mx_engine *engine, mx_kv_cache cache);
