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
//
// Codes of 4 or 8 bits are packed by depth, from the low end of 32-bit words, and then those numbers and i count words.
// A code is read by shifting it to its word's top. The codes below it become its fraction, so no mask is needed.
typedef struct {
    const void *base;
    size_t step, stride;
    int bits;         // 32 for F32, 16 for F16, or a code's
    const void *next; // except for F32: the next data of the same size, to prefetch
} mx_strips;

INLINE bool has_codes(mx_strips strips) { return strips.bits < 16; }

// Vector `v` of the strips, at `field` of the depths that share index `i`.
INLINE floats strip_vector(mx_strips strips, int i, int field, int v) {
    const size_t at = i * strips.step + v / STRIP_VECTORS * strips.stride + v % STRIP_VECTORS * LANES;
    if (!has_codes(strips))
        return strips.bits == 16 ? load_f16((const uint16_t *)strips.base + at) : load((const float *)strips.base + at);
    const words packed = LOAD(words, (const uint32_t *)strips.base + at);
    return __builtin_convertvector((ints)(packed << (32 - (field + 1) * strips.bits)), floats);
}

// out[r x out_stride + 16 s + j] = (or +=) the sum over i < depth of rows[r][i] x element (i, j of s).
INLINE void multiply_strips(int row_count, const float *const *rows, int strip_count, mx_strips strips, int depth,
                            float *out, size_t out_stride, bool accumulate) {
    const float *own[STRIP_ROWS]; // A copy can stay in registers.
    memcpy(own, rows, row_count * sizeof *own);
    floats sums[STRIP_ROWS][STRIP_VECTORS * STRIP_SUMS];
    UNROLL
    for (int r = 0; r < row_count; r++) {
        UNROLL
        for (int v = 0; v < STRIP_VECTORS * strip_count; v++) {
            sums[r][v] = accumulate ? load(out + r * out_stride + v * LANES) : splat(0);
        }
    }
    const int fields = has_codes(strips) ? 32 / strips.bits : 1,
              step_bytes = strip_count * STRIP * fields * strips.bits / 8;
    for (int i = 0; i * fields < depth; i++) {
        UNROLL
        for (int at = 0; at < (strips.bits < 32 ? step_bytes : 0); at += CACHE_LINE)
            prefetch_past(strips.next, i * step_bytes + at);
        UNROLL
        for (int field = 0; field < fields; field++) {
            if (i * fields + field == depth)
                break;
            if (has_codes(strips))
                __asm__ volatile(""
                                 :
                                 :
                                 : "memory"); // The words are loaded again, as there is no register to keep them in.
            floats columns[STRIP_VECTORS * STRIP_SUMS];
            UNROLL
            for (int v = 0; v < STRIP_VECTORS * strip_count; v++)
                columns[v] = strip_vector(strips, i, field, v);
            UNROLL
            for (int r = 0; r < row_count; r++) {
                UNROLL
                for (int v = 0; v < STRIP_VECTORS * strip_count; v++)
                    sums[r][v] += columns[v] * own[r][i * fields + field];
            }
        }
    }
    UNROLL
    for (int r = 0; r < row_count; r++) {
        UNROLL
        for (int v = 0; v < STRIP_VECTORS * strip_count; v++)
            store(out + r * out_stride + v * LANES, sums[r][v]);
    }
}
