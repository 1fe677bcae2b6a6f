// A vector of 8 or 16 numbers, in the compiler's portable form. All floating-point loops are written once over these.
// On Arm it is two registers, so that the 32 there hold as many vectors as AVX2's 16 do.
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define ROLLED _Pragma("nounroll")
#define UNROLL _Pragma("clang loop unroll(full)")

// These vectors never cross a library boundary, so their calling convention does not matter.
#pragma clang diagnostic ignored "-Wpsabi"

#if defined(MX_AVX512)
#define LANES 16
#define EACH_PIECE(indices) indices(0), indices(4), indices(8), indices(12)
#else
#define LANES 8
#define EACH_PIECE(indices) indices(0), indices(4)
#endif

// A piece is 16 bytes of a vector. Most shuffles are cheap only within pieces.
enum { VECTOR_BYTES = 4 * LANES, PIECE_BYTES = 16, PIECES = LANES / 4, CACHE_LINE = 64 };

#define VECTOR_OF(type, count) __typeof__(type __attribute__((vector_size(sizeof(type) * (count)))))
typedef VECTOR_OF(float, LANES) floats;
typedef VECTOR_OF(int32_t, LANES) ints;
typedef VECTOR_OF(uint32_t, LANES) words;
typedef VECTOR_OF(uint16_t, LANES) halves;
typedef VECTOR_OF(uint32_t, 4) piece;

// An unaligned load.
#define LOAD(type, from)                                                                                               \
    ({                                                                                                                 \
        type loaded;                                                                                                   \
        memcpy(&loaded, from, sizeof loaded);                                                                          \
        loaded;                                                                                                        \
    })

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return a / b + (a % b != 0); }

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats load(const void *from) { return LOAD(floats, from); }
INLINE void store(float *to, floats v) { memcpy(to, &v, sizeof v); }

// Loads the first `count` lanes, or all if `count` is larger. The rest are zero.
INLINE floats load_some(const float *from, int count) {
    if (count >= LANES)
        return load(from);
    floats v = {0};
    memcpy(&v, from, count * sizeof(float));
    return v;
}

INLINE void store_some(float *to, floats v, int count) {
    if (count >= LANES)
        store(to, v);
    else
        memcpy(to, &v, count * sizeof(float));
}

INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats smaller(floats a, floats b) { return choose(a < b, a, b); }

INLINE float sum_lanes(floats v) {
    UNROLL
    for (int width = LANES / 2; width; width /= 2) {
        UNROLL
        for (int i = 0; i < width; i++)
            v[i] += v[i + width];
    }
    return v[0];
}

INLINE float max_lanes(floats v) {
    float most = v[0];
    for (int i = 1; i < LANES; i++)
        most = v[i] > most ? v[i] : most;
    return most;
}

INLINE words load_widened(const void *from) { return __builtin_convertvector(LOAD(halves, from), words); }
INLINE floats load_bf16(const void *from) { return (floats)(load_widened(from) << 16); }

#if defined(__F16C__) || defined(__aarch64__)
typedef VECTOR_OF(_Float16, LANES) half_floats;

INLINE floats from_f16(halves v) { return __builtin_convertvector((half_floats)v, floats); }
INLINE halves to_f16(floats v) { return (halves) __builtin_convertvector(v, half_floats); }
#else
INLINE floats from_f16(halves v) {
    words half = __builtin_convertvector(v, words), magnitude = half & 0x7fff;
    floats normal = (floats)((magnitude << 13) + ((127 - 15) << 23));
    floats value = choose(magnitude < 0x400, __builtin_convertvector((ints)magnitude, floats) * 0x1p-24f, normal);
    words not_finite = (words)(magnitude >= 0x7c00) & 0x7f800000;
    return (floats)((words)value | not_finite | (half & 0x8000) << 16);
}

INLINE halves to_f16(floats v) {
    words bits = (words)v & 0x7fffffff;
    floats size = (floats)bits;
    words normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    // Next to 0.5 a float's last bit is worth 2^-24, as a subnormal half's is: the sum does the rounding.
    words subnormal = (words)(size + 0.5f) - (words)splat(0.5f);
    words not_finite = 0x7c00 | ((words)(size != size) & 0x200);
    floats finite = choose(size < 0x1p-14f, (floats)subnormal, (floats)normal);
    words half = (words)choose(size < 0x1p16f, finite, (floats)not_finite);
    return __builtin_convertvector(half | ((words)v >> 16 & 0x8000), halves);
}
#endif

INLINE floats load_f16(const void *from) { return from_f16(LOAD(halves, from)); }

// e^x for x < 88, to about 2 ulp; exactly 0 where the result would be subnormal.
INLINE floats exponential(floats x) {
    const float ROUNDER = 0x1.8p23f; // adding it leaves the nearest integer in the low bits
    const float LOG2_E = 1.44269504f, LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 0x1.7f7d1cp-20f, SMALLEST = -87.0f;
    floats shifted = x * LOG2_E + ROUNDER, n = shifted - ROUNDER;
    floats r = x - n * LN2_HIGH - n * LN2_LOW;
    floats series = r * (1.0f / 720) + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    floats power = (floats)(((words)shifted + 127) << 23);
    return choose(x < SMALLEST, splat(0), series * power);
}

INLINE floats times_sigmoid(floats factor, floats x) {
    floats e = exponential((floats)((words)x | 0x80000000));
    return choose(x < 0.0f, factor * e, factor) / (1.0f + e);
}

INLINE floats sigmoid(floats x) { return times_sigmoid(splat(1), x); }
INLINE floats silu(floats x) { return times_sigmoid(x, x); }

// limit x tanh(x / limit), computed with tanh y = 2 sigmoid 2y - 1.
INLINE floats soft_cap(floats x, float limit) { return (sigmoid(x * (2 / limit)) * 2 - 1) * limit; }

// Systems differ in the last bit of their expf and log1pf, and next to never in a double that is rounded to a float.
INLINE float softplus(float x) { return (x > 0 ? x : 0) + __builtin_log1p(__builtin_exp(-__builtin_fabsf(x))); }

// e^x, but 0 for a low x, which keeps subnormal numbers out of a recurrent state.
INLINE float decay_of(float x) { return x < -40 ? 0 : __builtin_exp(x); }

// The tanh approximation, computed with (1 + tanh y) / 2 = sigmoid 2y.
INLINE floats gelu(floats x) {
    const float TWICE_ROOT_OF_2_OVER_PI = 1.59576912f, CUBIC = 0.044715f;
    return times_sigmoid(x, x * TWICE_ROOT_OF_2_OVER_PI * (x * x * CUBIC + 1.0f));
}

// Piece i comes from at[i].
INLINE words load_pieces(const uint8_t *const at[PIECES]) {
#define JOINED(i) __builtin_shufflevector(LOAD(piece, at[i]), LOAD(piece, at[i + 1]), 0, 1, 2, 3, 4, 5, 6, 7)
#if LANES == 8
    return JOINED(0);
#else
    return __builtin_shufflevector(JOINED(0), JOINED(2), 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
#endif
}

// In each piece, the low (0) or high (1) halves of `a` and `b`: word by word, or one after the other.
#define LOW_WORDS(i) i, i + LANES, i + 1, i + 1 + LANES
#define HIGH_WORDS(i) LOW_WORDS(i + 2)
#define LOW_PAIRS(i) i, i + 1, i + LANES, i + 1 + LANES
#define HIGH_PAIRS(i) LOW_PAIRS(i + 2)

INLINE words zip_words(words a, words b, int half) {
    return half ? __builtin_shufflevector(a, b, EACH_PIECE(HIGH_WORDS))
                : __builtin_shufflevector(a, b, EACH_PIECE(LOW_WORDS));
}

INLINE words zip_pairs(words a, words b, int half) {
    return half ? __builtin_shufflevector(a, b, EACH_PIECE(HIGH_PAIRS))
                : __builtin_shufflevector(a, b, EACH_PIECE(LOW_PAIRS));
}

// Lane r of columns[i] becomes word i at rows[r] + offset.
INLINE void load_columns(const uint8_t *const rows[LANES], size_t offset, words columns[4]) {
    words fours[4];
    UNROLL
    for (int r = 0; r < 4; r++) {
        const uint8_t *at[PIECES];
        UNROLL
        for (int i = 0; i < PIECES; i++)
            at[i] = rows[4 * i + r] + offset;
        fours[r] = load_pieces(at);
    }
    UNROLL
    for (int i = 0; i < 4; i++)
        columns[i] = zip_pairs(zip_words(fours[0], fours[1], i / 2), zip_words(fours[2], fours[3], i / 2), i % 2);
}

// The address may lie past the data: a prefetch never faults. At distance 0 it asks only for what is being read.
INLINE void prefetch_past(const void *at, size_t distance) { __builtin_prefetch((void *)((uintptr_t)at + distance)); }

// Runs `call`, in which N is the smaller of `count` and `most` (at most 8) as a constant, so that its loops unroll.
#define WITH_CONSTANT(N, count, most, call)                                                                            \
    switch (min_int(count, most)) {                                                                                    \
        CONSTANT_CASE(N, 1, most, call);                                                                               \
        CONSTANT_CASE(N, 2, most, call);                                                                               \
        CONSTANT_CASE(N, 3, most, call);                                                                               \
        CONSTANT_CASE(N, 4, most, call);                                                                               \
        CONSTANT_CASE(N, 5, most, call);                                                                               \
        CONSTANT_CASE(N, 6, most, call);                                                                               \
        CONSTANT_CASE(N, 7, most, call);                                                                               \
        CONSTANT_CASE(N, 8, most, call);                                                                               \
    }
#define CONSTANT_CASE(N, value, most, call)                                                                            \
    case value:                                                                                                        \
        if (value <= most) {                                                                                           \
            enum { N = value };                                                                                        \
            call;                                                                                                      \
        }                                                                                                              \
        break
