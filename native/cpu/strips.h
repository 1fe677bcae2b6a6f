// The one floating-point matrix loop: a few rows of numbers times strips of 16 columns, all sums in registers.
// Each sum is taken in order of depth, so it does not depend on how many rows or strips go together.
#pragma once
#include "simd.h"
#include <stdbool.h>
#include <stddef.h>

enum {
    STRIP = 2 * LANES,
#if defined(__AVX2__) || defined(__aarch64__)
    STRIP_SUMS = 6, // rows x strips that the registers hold
#else
    STRIP_SUMS = 2,
#endif
};

// Element (depth i, column j of strip s) is number i x step + s x stride + j from `base`.
typedef struct {
    const void *base;
    size_t step, stride;
    bool is_half; // F16, or else F32
} mx_strips;

// out[r x out_stride + 16 s + j] = (or +=) the sum over i < depth of rows[r][i] x element (i, j of s).
INLINE void multiply_strips(int row_count, const float *const *rows, int strip_count, mx_strips strips, int depth,
                            float *out, size_t out_stride, bool accumulate) {
    f32x8 sums[STRIP_SUMS][2 * STRIP_SUMS];
    UNROLL
    for (int r = 0; r < row_count; r++) {
        UNROLL
        for (int v = 0; v < 2 * strip_count; v++) {
            sums[r][v] = accumulate ? load(out + r * out_stride + v * LANES) : splat(0);
        }
    }
    for (int i = 0; i < depth; i++) {
        f32x8 columns[2 * STRIP_SUMS];
        UNROLL
        for (int v = 0; v < 2 * strip_count; v++) {
            size_t at = i * strips.step + v / 2 * strips.stride + v % 2 * LANES;
            columns[v] =
                strips.is_half ? load_f16((const uint16_t *)strips.base + at) : load((const float *)strips.base + at);
        }
        UNROLL
        for (int r = 0; r < row_count; r++) {
            UNROLL
            for (int v = 0; v < 2 * strip_count; v++)
                sums[r][v] += columns[v] * rows[r][i];
        }
    }
    UNROLL
    for (int r = 0; r < row_count; r++) {
        UNROLL
        for (int v = 0; v < 2 * strip_count; v++)
            store(out + r * out_stride + v * LANES, sums[r][v]);
    }
}
