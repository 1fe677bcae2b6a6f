// The two products of attention over one page of the KV cache, for a few queries at once.
#include "cache.h"

// Multiplies as many strips at once as the registers hold: a single query needs them to keep the multipliers busy.
INLINE void multiply_all_strips(int queries, const float *const *rows, int strip_count, mx_strips strips, int depth,
                                float *out, size_t out_stride, bool accumulate) {
    const int most = min_int(PAGE_STRIPS, 1 << (31 - __builtin_clz(STRIP_SUMS / queries)));
    const int together = has_codes(strips) ? min_int(most, SCALE_BLOCK / STRIP) : most;
    for (int strip = 0, taken; strip < strip_count; strip += taken) {
        taken = strip + together <= strip_count ? together : 1;
        if (taken == 1)
            multiply_strips(queries, rows, 1, strips, depth, out + strip * STRIP, out_stride, accumulate);
        else
            multiply_strips(queries, rows, together, strips, depth, out + strip * STRIP, out_stride, accumulate);
        strips.base = (const uint8_t *)strips.base + taken * strips.stride * (has_codes(strips) ? 4 : 2);
        strips.next = (const uint8_t *)strips.next + taken * STRIP * depth * strips.bits / 8;
    }
}

#define MULTIPLY(BITS)                                                                                                 \
    static void multiply_##BITS(int queries, const float *const *rows, int strip_count, mx_strips strips, int depth,   \
                                float *out, size_t out_stride, bool accumulate) {                                      \
        strips.bits = BITS;                                                                                            \
        WITH_CONSTANT(QUERIES, queries, STRIP_ROWS,                                                                    \
                      multiply_all_strips(QUERIES, rows, strip_count, strips, depth, out, out_stride, accumulate));    \
    }
MULTIPLY(16)
MULTIPLY(8)
MULTIPLY(4)

enum { PAGE_VECTORS = MX_PAGE_TOKENS / LANES };

// Each position's scale in the block that starts at `first`, for codes at the top of a word.
INLINE void block_scales(const mx_attention *op, const uint16_t *page, int first, floats scales[PAGE_VECTORS]) {
    UNROLL
    for (int v = 0; v < PAGE_VECTORS; v++)
        scales[v] =
            load_bf16(page + first / SCALE_BLOCK * MX_PAGE_TOKENS + v * LANES) * (0x1p-32f * (1 << cache_bits(op)));
}

// Prefetches a block's scales, and returns where its share of the codes begins.
INLINE const void *block_ahead(const mx_attention *op, const uint16_t *next, int first) {
    prefetch_past(next + first / SCALE_BLOCK * MX_PAGE_TOKENS, 0);
    prefetch_past(next + first / SCALE_BLOCK * MX_PAGE_TOKENS, CACHE_LINE);
    return next + scale_count(op) + first * MX_PAGE_TOKENS * cache_bits(op) / 16;
}

void mx_score_page(const mx_attention *op, const uint16_t *keys, const uint16_t *next, int count, int query_count,
                   const float *const *queries, float *scores, size_t stride) {
    const int size = op->head_size, bits = cache_bits(op);
    if (!is_quantized(op)) {
        const mx_strips strips = {keys, STRIP, key_strip_bytes(op) / sizeof *keys, .next = next};
        return multiply_16(query_count, queries, divide_up(count, STRIP), strips, size, scores, stride, false);
    }
    for (int first = 0; first < size; first += SCALE_BLOCK) {
        _Alignas(CACHE_LINE) float sums[STRIP_ROWS][MX_PAGE_TOKENS];
        const float *parts[STRIP_ROWS];
        for (int q = 0; q < query_count; q++)
            parts[q] = queries[q] + first;
        const uint32_t *codes = (const uint32_t *)(keys + scale_count(op)) + first * bits / 32 * STRIP;
        const mx_strips strips = {codes, STRIP, key_strip_bytes(op) / sizeof *codes,
                                  .next = block_ahead(op, next, first)};
        (bits == 8 ? multiply_8 : multiply_4)(query_count, parts, PAGE_STRIPS, strips,
                                              min_int(SCALE_BLOCK, size - first), *sums, MX_PAGE_TOKENS, false);
        floats scales[PAGE_VECTORS];
        block_scales(op, keys, first, scales);
        for (int q = 0; q < query_count; q++) {
            UNROLL
            for (int v = 0; v < PAGE_VECTORS; v++) {
                float *score = scores + q * stride + v * LANES;
                store(score,
                      __builtin_elementwise_fma(load(sums[q] + v * LANES), scales[v], first ? load(score) : splat(0)));
            }
        }
    }
}

void mx_mix_page(const mx_attention *op, const uint16_t *values, const uint16_t *next, int count, int query_count,
                 const float *const *weights, float *mixed, bool accumulate) {
    const int padded = padded_size(op->value_size);
    if (!is_quantized(op)) {
        const mx_strips strips = {values, padded, STRIP, .next = next};
        return multiply_16(query_count, weights, padded / STRIP, strips, count, mixed, padded, accumulate);
    }
    for (int first = 0; first < padded; first += SCALE_BLOCK) {
        _Alignas(CACHE_LINE) float scaled[STRIP_ROWS][MX_PAGE_TOKENS];
        const float *rows[STRIP_ROWS];
        floats scales[PAGE_VECTORS];
        block_scales(op, values, first, scales);
        for (int q = 0; q < query_count; q++) {
            const float *own = weights[q];
            rows[q] = scaled[q];
            UNROLL
            for (int v = 0; v < PAGE_VECTORS; v++) {
                const floats product = (v * LANES < count ? load(own + v * LANES) : splat(0)) *
                                       scales[v]; // A subnormal one would slow the products down.
                store(scaled[q] + v * LANES, choose(((words)product & 0x7f800000) == 0, splat(0), product));
            }
        }
        const uint32_t *codes = (const uint32_t *)(values + scale_count(op)) + first;
        const mx_strips strips = {codes, padded, STRIP, .next = block_ahead(op, next, first)};
        (cache_bits(op) == 8 ? multiply_8 : multiply_4)(query_count, rows, min_int(SCALE_BLOCK, padded - first) / STRIP,
                                                        strips, count, mixed + first, padded, accumulate);
    }
}
