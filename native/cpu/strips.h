// The one floating-point matrix loop: a few rows of numbers times strips of 16 columns, all sums in registers.
// Each sum is taken in order of depth, so it does not depend on how many rows or strips go together.
#pragma once
#include "simd.h"
#include <stdbool.h>
#include <stddef.h>

enum {
    STRIP = 16,
    STRIP_VECTORS = STRIP / LANES,
// The most rows at once, and the rows x strips that the registers hold.
#if defined(MX_AVX512)
    STRIP_ROWS = 8,
    STRIP_SUMS = 16,
#elif defined(__AVX2__) || defined(__aarch64__)
    STRIP_ROWS = 6,
    STRIP_SUMS = 6,
#else
    STRIP_ROWS = 2,
    STRIP_SUMS = 2,
#endif
};

// Element (depth i, column j of strip s) is number i x step + s x stride + j from `base`.
typedef struct {
    const void *base;
    size_t step, stride;
    bool is_half;     // F16, or else F32
    const void *next; // for F16: the next data of the same size, to prefetch
} mx_strips;

// out[r x out_stride + 16 s + j] = (or +=) the sum over i < depth of rows[r][i] x element (i, j of s).
INLINE void multiply_strips(int row_count, const float *const *rows, int strip_count, mx_strips strips, int depth,
                            float *out, size_t out_stride, bool accumulate) {
    floats sums[STRIP_ROWS][STRIP_VECTORS * STRIP_SUMS];
    UNROLL
    for (int r = 0; r < row_count; r++) {
        UNROLL
        for (int v = 0; v < STRIP_VECTORS * strip_count; v++) {
            sums[r][v] = accumulate ? load(out + r * out_stride + v * LANES) : splat(0);
        }
    }
    for (int i = 0; i < depth; i++) {
        const int step_bytes = strip_count * STRIP * sizeof(uint16_t);
        UNROLL
        for (int at = 0; at < (strips.is_half ? step_bytes : 0); at += CACHE_LINE)
            prefetch_past(strips.next, i * step_bytes + at);
        floats columns[STRIP_VECTORS * STRIP_SUMS];
        UNROLL
        for (int v = 0; v < STRIP_VECTORS * strip_count; v++) {
            size_t at = i * strips.step + v / STRIP_VECTORS * strips.stride + v % STRIP_VECTORS * LANES;
            columns[v] =
                strips.is_half ? load_f16((const uint16_t *)strips.base + at) : load((const float *)strips.base + at);
        }
        UNROLL
        for (int r = 0; r < row_count; r++) {
            UNROLL
            for (int v = 0; v < STRIP_VECTORS * strip_count; v++)
                sums[r][v] += columns[v] * rows[r][i];
        }
    }
    UNROLL
    for (int r = 0; r < row_count; r++) {
        UNROLL
        for (int v = 0; v < STRIP_VECTORS * strip_count; v++)
            store(out + r * out_stride + v * LANES, sums[r][v]);
    }
}
