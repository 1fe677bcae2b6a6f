// Eight floats at a time, in the compiler's portable vectors. All floating-point loops are written once over these.
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")

// These vectors never cross a library's border, so how they would be passed does not matter.
#pragma clang diagnostic ignored "-Wpsabi"

enum { LANES = 8, CACHE_LINE = 64 };

typedef float f32x8 __attribute__((vector_size(32)));
typedef int32_t i32x8 __attribute__((vector_size(32)));
typedef uint32_t u32x8 __attribute__((vector_size(32)));
typedef uint16_t u16x8 __attribute__((vector_size(16)));

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return a / b + (a % b != 0); }

INLINE f32x8 splat(float x) { return (f32x8){x, x, x, x, x, x, x, x}; }

INLINE f32x8 load(const void *from) {
    f32x8 v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, f32x8 v) { memcpy(to, &v, sizeof v); }

// The first `count` lanes, or all if there are more; the rest load as zero.
INLINE f32x8 load_some(const float *from, int count) {
    if (count >= LANES)
        return load(from);
    f32x8 v = {0};
    memcpy(&v, from, count * sizeof(float));
    return v;
}

INLINE void store_some(float *to, f32x8 v, int count) {
    if (count >= LANES)
        store(to, v);
    else
        memcpy(to, &v, count * sizeof(float));
}

INLINE f32x8 choose(i32x8 mask, f32x8 yes, f32x8 no) { return (f32x8)((mask & (i32x8)yes) | (~mask & (i32x8)no)); }
INLINE f32x8 larger(f32x8 a, f32x8 b) { return choose(a > b, a, b); }

INLINE float sum_lanes(f32x8 v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

INLINE float max_lanes(f32x8 v) {
    float most = v[0];
    for (int i = 1; i < LANES; i++)
        most = v[i] > most ? v[i] : most;
    return most;
}

INLINE u32x8 load_widened(const void *from) {
    u16x8 v;
    memcpy(&v, from, sizeof v);
    return __builtin_convertvector(v, u32x8);
}

INLINE f32x8 load_bf16(const void *from) { return (f32x8)(load_widened(from) << 16); }

#if defined(__F16C__) || defined(__aarch64__)
typedef _Float16 f16x8 __attribute__((vector_size(16)));

INLINE f32x8 load_f16(const void *from) {
    f16x8 v;
    memcpy(&v, from, sizeof v);
    return __builtin_convertvector(v, f32x8);
}

INLINE u16x8 to_f16(f32x8 v) { return (u16x8) __builtin_convertvector(v, f16x8); }
#else
INLINE f32x8 load_f16(const void *from) {
    u32x8 half = load_widened(from), magnitude = half & 0x7fff;
    f32x8 normal = (f32x8)((magnitude << 13) + ((127 - 15) << 23));
    f32x8 value = choose(magnitude < 0x400, __builtin_convertvector((i32x8)magnitude, f32x8) * 0x1p-24f, normal);
    u32x8 not_finite = (u32x8)(magnitude >= 0x7c00) & 0x7f800000;
    return (f32x8)((u32x8)value | not_finite | (half & 0x8000) << 16);
}

INLINE u16x8 to_f16(f32x8 v) {
    u32x8 bits = (u32x8)v & 0x7fffffff;
    f32x8 size = (f32x8)bits;
    u32x8 normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    // Next to 0.5 a float's last bit is worth 2^-24, as a subnormal half's is: the sum does the rounding.
    u32x8 subnormal = (u32x8)(size + 0.5f) - (u32x8)splat(0.5f);
    u32x8 not_finite = 0x7c00 | ((u32x8)(size != size) & 0x200);
    f32x8 finite = choose(size < 0x1p-14f, (f32x8)subnormal, (f32x8)normal);
    u32x8 half = (u32x8)choose(size < 0x1p16f, finite, (f32x8)not_finite);
    return __builtin_convertvector(half | ((u32x8)v >> 16 & 0x8000), u16x8);
}
#endif

// e^x for x <= 0, to about 2 ulp; exactly 0 where the result would be subnormal.
INLINE f32x8 exp_negative(f32x8 x) {
    const float ROUNDER = 0x1.8p23f; // adding it leaves the nearest integer in the low bits
    const float LOG2_E = 1.44269504f, LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 0x1.7f7d1cp-20f, SMALLEST = -87.0f;
    f32x8 shifted = x * LOG2_E + ROUNDER, n = shifted - ROUNDER;
    f32x8 r = x - n * LN2_HIGH - n * LN2_LOW;
    f32x8 series = r * (1.0f / 720) + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    f32x8 power = (f32x8)(((u32x8)shifted + 127) << 23);
    return choose(x < SMALLEST, splat(0), series * power);
}

INLINE f32x8 silu(f32x8 x) {
    f32x8 e = exp_negative((f32x8)((u32x8)x | 0x80000000));
    return choose(x < 0.0f, x * e, x) / (1.0f + e);
}

// Rows become columns.
INLINE void transpose(f32x8 v[LANES]) {
    f32x8 pairs[LANES], quads[LANES];
    UNROLL
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = __builtin_shufflevector(v[i], v[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = __builtin_shufflevector(v[i], v[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLL
    for (int i = 0; i < LANES; i += 2) {
        int from = i / 4 * 4 + i / 2 % 2;
        quads[i] = __builtin_shufflevector(pairs[from], pairs[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        quads[i + 1] = __builtin_shufflevector(pairs[from], pairs[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLL
    for (int i = 0; i < LANES / 2; i++) {
        v[i] = __builtin_shufflevector(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        v[i + 4] = __builtin_shufflevector(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}
