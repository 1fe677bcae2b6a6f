// The KV cache of one attention op: a pool of pages, which each sequence reaches through its page table or its ring.
// In a page each key head has its keys, as four strips [head_size][16 positions], then its values [64][padded size].
// Both products of attention then run along a vector's lanes, and nothing is summed across them.
//
// Quantized keys and values each begin with their scales, [block of 32 in the head][64 positions] in BF16. Their codes
// are packed along the first index of the shapes above, as strips.h reads them.
#pragma once
#include "ops.h"
#include "strips.h"

enum { SCALE_BLOCK = 32, PAGE_STRIPS = MX_PAGE_TOKENS / STRIP };

INLINE int padded_size(int head_size) { return divide_up(head_size, STRIP) * STRIP; }
INLINE bool is_quantized(const mx_attention *op) { return op->cache_type != MX_F16; }
INLINE int cache_bits(const mx_attention *op) {
    return op->cache_type == MX_F16 ? 16 : op->cache_type == MX_Q8_0 ? 8 : 4;
}

INLINE int scale_count(const mx_attention *op) {
    return is_quantized(op) * divide_up(op->head_size, SCALE_BLOCK) * MX_PAGE_TOKENS;
}

INLINE size_t key_strip_bytes(const mx_attention *op) {
    return divide_up(op->head_size * cache_bits(op), 32) * STRIP * sizeof(uint32_t);
}

INLINE size_t page_key_bytes(const mx_attention *op) {
    return scale_count(op) * sizeof(uint16_t) + PAGE_STRIPS * key_strip_bytes(op);
}

INLINE size_t head_page_bytes(const mx_attention *op) {
    return page_key_bytes(op) + scale_count(op) * sizeof(uint16_t) +
           MX_PAGE_TOKENS * padded_size(op->value_size) * cache_bits(op) / 8;
}

// One sequence's view of the cache.
typedef struct {
    const mx_attention *op;
    const mx_span *span;
    uint8_t *pool;
} mx_kv_cache;

INLINE uint16_t *page_keys(mx_kv_cache cache, int page, int kv_head) {
    const size_t ring = cache.op->ring_pages;
    const size_t found = ring ? cache.span->slot * ring + page % ring : (size_t)cache.span->pages[page];
    return (uint16_t *)(cache.pool + (found * cache.op->kv_heads + kv_head) * head_page_bytes(cache.op));
}

INLINE uint16_t *page_values(mx_kv_cache cache, int page, int kv_head) {
    return page_keys(cache, page, kv_head) + page_key_bytes(cache.op) / sizeof(uint16_t);
}

// Applies RoPE to the span's queries and keys in place, and stores its keys and values unless the cache is borrowed.
// For a quantized cache, queries, keys and values all go through `mx_hadamard`.
bool mx_extend_cache(mx_engine *engine, mx_kv_cache cache);

// scores[q][position] = queries[q] . key, for at least `count` of a page's positions. Both functions
// prefetch the keys or values at `next`.
void mx_score_page(const mx_attention *op, const uint16_t *keys, const uint16_t *next, int count, int query_count,
                   const float *const *queries, float *scores, size_t stride);

// mixed[q][padded size] = (or +=) the sum of weights[q][position] x value.
void mx_mix_page(const mx_attention *op, const uint16_t *values, const uint16_t *next, int count, int query_count,
                 const float *const *weights, float *mixed, bool accumulate);

// Spreads a head's outliers over its other numbers, in place. It keeps dot products, and is its own inverse.
void mx_hadamard(float *head, int size);

// Stores one position of one head in a quantized cache, after the earlier positions of its strip. `queries` are the
// same token's, for that head.
void mx_store_quantized(mx_kv_cache cache, int kv_head, int position, const float *queries, const float *key,
                        const float *value);
