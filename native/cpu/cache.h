// The F16 KV cache of one attention op: pages of 64 positions, so that memory is touched only as the context grows.
// In a page each key head has its keys, as four strips [head_size][16 positions], then its values [64][padded size].
// Both products of attention then run along a vector's lanes, and nothing is summed across them.
#pragma once
#include "ops.h"
#include "strips.h"

enum { PAGE_POSITIONS = 64 };

INLINE int padded_size(int head_size) { return divide_up(head_size, STRIP) * STRIP; }
INLINE size_t head_page_halves(int head_size) { return (size_t)PAGE_POSITIONS * (head_size + padded_size(head_size)); }

INLINE uint16_t *page_keys(const mx_attention *op, int page, int kv_head) {
    return op->cache + ((size_t)page * op->kv_heads + kv_head) * head_page_halves(op->head_size);
}

INLINE uint16_t *page_values(const mx_attention *op, int page, int kv_head) {
    return page_keys(op, page, kv_head) + PAGE_POSITIONS * op->head_size;
}

// Applies RoPE to the batch's queries and keys in place, and stores its keys and values in the cache.
bool mx_extend_cache(mx_engine *engine, const mx_attention *op, const mx_batch *batch);
