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

// How the elements are stored. Codes of 4 or 8 bits are packed by depth, from the low end of 32-bit words. One is read
// by shifting it to the word's top, so the codes below it count as its fraction, and no mask is needed.
typedef enum {
    STRIP_FLOATS,
    STRIP_HALVES,
    STRIP_KEY_CODES,   // with scales[depth / 32][column]
    STRIP_VALUE_CODES, // with scales[column / 32][depth]
} strip_kind;
enum { SCALE_BLOCK = 32, SCALE_ROW = 64 };

// Element (depth i, column j of strip s) is number i x step + s x stride + j from `base`. For codes that is a word,
// and i counts words.
typedef struct {
    const void *base;
    size_t step, stride;
    strip_kind kind;
    int bits;            // of a code
    const float *scales; // of whole words
    const void *next;    // except for floats: the next data of the same size, to prefetch
} mx_strips;

// The bytes that elements take, with their scales.
INLINE int strip_bytes(mx_strips strips, int elements) {
    return strips.kind == STRIP_HALVES ? 2 * elements : elements / 16 * (2 * strips.bits + 1);
}

// Vector `v` of the strips at depth `i`.
INLINE floats strip_vector(mx_strips strips, unsigned i, int v) {
    const size_t across = v / STRIP_VECTORS * strips.stride + v % STRIP_VECTORS * LANES;
    if (strips.kind == STRIP_FLOATS)
        return load((const float *)strips.base + i * strips.step + across);
    if (strips.kind == STRIP_HALVES)
        return load_f16((const uint16_t *)strips.base + i * strips.step + across);
    const words packed = LOAD(words, (const uint32_t *)strips.base + i * strips.bits / 32 * strips.step + across);
    const floats whole = __builtin_convertvector((ints)(packed << (-(i + 1) * strips.bits % 32)), floats);
    return whole * (strips.kind == STRIP_KEY_CODES ? load(strips.scales + i / SCALE_BLOCK * SCALE_ROW + v * LANES)
                                                   : splat(strips.scales[v * LANES / SCALE_BLOCK * SCALE_ROW + i]));
}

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
        const int lines = strips.kind == STRIP_HALVES ? divide_up(strip_count, 2) : strips.kind != STRIP_FLOATS;
        UNROLL
        for (int line = 0; line < lines; line++)
            prefetch_past(strips.next, i * strip_bytes(strips, strip_count * STRIP) + line * CACHE_LINE);
        floats columns[STRIP_VECTORS * STRIP_SUMS];
        UNROLL
        for (int v = 0; v < STRIP_VECTORS * strip_count; v++)
            columns[v] = strip_vector(strips, i, v);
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
