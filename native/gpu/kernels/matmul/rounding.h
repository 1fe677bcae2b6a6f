// Activations rounded into records. A record is one token's 64 columns of a tile, in order, and then their scales.
//
//   BF16  no scale
//   INT8  an F32 scale for each 32 columns
//   FP8   E4M3 under the token's F32 scale
//   FP4   E2M1 with an E4M3 scale for each 16 columns, under the token's F32 scale
//
// Each thread rounds a share (8 activations), and the whole warp must call. NaNs propagate as they would unrounded.
#pragma once
#include "../weights/weights.h"

#if defined(ACTIVATIONS_BF16)
enum { ACTIVATION_BITS = 16 };
#elif defined(ACTIVATIONS_FP4)
enum { ACTIVATION_BITS = 4 };
#else
enum { ACTIVATION_BITS = 8 };
#endif

typedef struct {
    float scales[2];
    uint8_t codes[8];
} Tail;
_Static_assert(sizeof(Tail) == RECORD_TAIL, "Python knows this size, which also spreads records over the banks");

typedef struct {
    _Alignas(16) Word words[TILE_COLUMNS * ACTIVATION_BITS / 32];
    Tail tail;
} Record;

typedef struct {
    float smallest_normal, largest;
    float rounder; // a power of two times this has a last bit worth one step of the element in that binade
    int exponent;  // an F32 with the element's bits is worth 2^exponent times its value
    int mantissa, bits;
} Element;

#define E4M3 ((Element){0x1p-6f, 448, 0x1p20f, E4M3_EXPONENT, 3, 8})
#define E2M1 ((Element){1, 6, 0x1p22f, -126, 1, 4})

// Rounds to nearest, ties to even, saturating. A NaN gets the last code.
INLINE uint32_t encode(Element type, float value) {
    const float size = __builtin_fabsf(value) > type.largest ? type.largest : __builtin_fabsf(value);
    const float big = __builtin_fmaxf(from_bits(bits_of(size) & 0x7F800000), type.smallest_normal) * type.rounder;
    const uint32_t bits = bits_of(((size + big) - big) * exact_power(type.exponent)) & INT32_MAX;
    const int sign = 1 << (type.bits - 1);
    return smaller(bits >> (F32_MANTISSA - type.mantissa), sign - 1) | (value < 0 ? sign : 0);
}

INLINE uint32_t encode_run(Element type, Quad values) {
    uint32_t codes = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        codes |= encode(type, values[i]) << i * type.bits;
    return codes;
}

// The larger magnitude. The bits are compared as integers, among which NaN is the largest.
INLINE float larger_size(float a, float b) { return from_bits(larger(bits_of(a) & INT32_MAX, bits_of(b) & INT32_MAX)); }

INLINE float largest_in_lanes(float size, int lanes) {
    UNROLL
    for (int step = 1; step < lanes; step *= 2)
        size = larger_size(size, shuffle_xor(size, step));
    return size;
}

INLINE float largest_in_shares(Share share, int shares) {
    float size = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        size = larger_size(size, larger_size(share.first[i], share.second[i]));
    return largest_in_lanes(size, shares);
}

INLINE Share over(Share share, float scale) {
    return scale == 0 ? (Share){0} : (Share){share.first / scale, share.second / scale};
}

// `record` is null for a lane that has no share. `limit` is the largest input that FP8 and FP4 are to hold.
INLINE void round_share(Record *record, int index, Share share, float limit) {
#if defined(ACTIVATIONS_BF16)
    (void)limit;
    if (record)
        ((Words *)record->words)[index] =
            (Words){pack_bf16(share.first.x, share.first.y), pack_bf16(share.first.z, share.first.w),
                    pack_bf16(share.second.x, share.second.y), pack_bf16(share.second.z, share.second.w)};
#elif defined(ACTIVATIONS_INT8)
    (void)limit;
    const float rounder = 0x1.8p23f; // added to a small number, it leaves the nearest integer in the low bits
    const float scale = larger_size(largest_in_shares(share, 4) * (1.0f / 127), 0x1p-126f), inverse = reciprocal(scale);
    if (!record)
        return;
    UNROLL
    for (int run = 0; run < 2; run++) {
        const Words sums = (Words)((run ? share.second : share.first) * inverse + rounder);
        record->words[2 * index + run] = permute(permute(sums.x, sums.y, 0x40), permute(sums.z, sums.w, 0x40), 0x5410);
    }
    if (index % 4 == 0)
        record->tail.scales[index / 4] = scale;
#elif defined(ACTIVATIONS_FP8)
    if (!record)
        return;
    const float scale = limit / E4M3.largest;
    share = over(share, scale);
    record->words[2 * index] = encode_run(E4M3, share.first),
                      record->words[2 * index + 1] = encode_run(E4M3, share.second);
    if (index == 0)
        record->tail.scales[0] = scale;
#else
    const float scale = limit / (E4M3.largest * E2M1.largest), wanted = largest_in_shares(share, 2) / E2M1.largest;
    if (!record)
        return;
    const uint32_t code = scale == 0 ? 0 : encode(E4M3, wanted / scale);
    share = over(share, e4m3_value(code) * scale);
    record->words[index] = encode_run(E2M1, share.first) | encode_run(E2M1, share.second) << 16;
    if (index % 2 == 0)
        record->tail.codes[index / 2] = code;
    if (index == 0)
        record->tail.scales[0] = scale;
#endif
}

// A row's share times its gain, or zeros beyond the row's end. Adds its squares before the gain to `squares`.
INLINE Share gained_share(Source source, const float *row, int index, float *squares) {
    if (index >= tiles_in(source.width) * TILE_SHARES)
        return (Share){0};
    const Share share = load_share(row, index, source.width);
    *squares += sum_of_squares(share);
    return source.gain ? multiply_shares(share, load_share(source.gain, index, source.width)) : share;
}
