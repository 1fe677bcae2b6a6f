// The F16 KV cache of one attention op: a pool of pages, which each sequence reaches through its page table.
// In a page each key head has its keys, as four strips [head_size][16 positions], then its values [64][padded size].
// Both products of attention then run along a vector's lanes, and nothing is summed across them.
#pragma once
#include "ops.h"
#include "strips.h"

INLINE int padded_size(int head_size) { return divide_up(head_size, STRIP) * STRIP; }
INLINE size_t head_page_halves(int head_size) { return (size_t)MX_PAGE_TOKENS * (head_size + padded_size(head_size)); }

// One sequence's view of the cache.
typedef struct {
    const mx_attention *op;
    const mx_span *span;
    uint16_t *pool;
} mx_kv_cache;

INLINE uint16_t *page_keys(mx_kv_cache cache, int page, int kv_head) {
    size_t head_page = (size_t)cache.span->pages[page] * cache.op->kv_heads + kv_head;
    return cache.pool + head_page * head_page_halves(cache.op->head_size);
}

INLINE uint16_t *page_values(mx_kv_cache cache, int page, int kv_head) {
    return page_keys(cache, page, kv_head) + MX_PAGE_TOKENS * cache.op->head_size;
}

// Applies RoPE to the span's queries and keys in place, and stores its keys and values in the cache.
bool mx_extend_cache(mx_engine *engine, mx_kv_cache cache);
