// Widens the codes of the `tile` layout to BF16.
//
// A code becomes a BF16 by moving its sign to bit 15 and its other bits to the border between exponent and mantissa.
// That is its value, subnormal or not, times 2^tiled_exponent.
#pragma once
#include "formats.h"

enum { BOTH = 0x00010001, SIGN = 0x8000, BF16_MANTISSA = 7, FRAGMENT_BYTES = 416, FRAGMENT_WORDS = 3 };

INLINE int tiled_exponent(Format format) { return format == TYPE_MXFP8 ? E4M3_EXPONENT : -126; }

// The codes of `bits` bits that start at bit `at` of both halves. One multiplication lays two copies side by side:
// one whose magnitude starts at bit `to`, and one whose sign is bit 15.
INLINE uint32_t place(uint32_t halves, int bits, int at, int to) {
    uint32_t codes = halves & (((1u << bits) - 1) << at) * BOTH;
    uint32_t copies = codes * ((1u << (to - at)) + (1u << (16 - bits - at)));
    return copies & (SIGN | ((1u << (bits - 1)) - 1) << to) * BOTH;
}

INLINE Words six_bit_codes(const uint8_t *tile, int half, int lower) {
    enum { TO = 4 };
    const Word *lane = (const Word *)(tile + half * FRAGMENT_BYTES) + FRAGMENT_WORDS * lane_index();
    // The lane's 12 bytes are four runs of four codes, and a row has runs `lower` and `lower` + 2. So the codes of a
    // pair lie 6 bytes apart, and from_n holds the two bytes from byte n on beside the two from byte n + 6 on.
    const uint32_t from_0 = permute(lane[0], lane[1], 0x7610), from_2 = permute(lane[0], lane[2], 0x5432),
                   from_4 = permute(lane[1], lane[2], 0x7610);
    const uint32_t from_1 = permute(from_0, from_2, 0x6341), from_3 = permute(from_2, from_4, 0x6341);
    if (!lower)
        return (Words){place(from_0, 6, 0, TO), place(from_0 >> 6, 6, 0, TO), place(from_1, 6, 4, TO),
                       place(from_2, 6, 2, TO)};
    uint32_t last = (from_4 >> 6 & (0x1F << TO) * BOTH) | (from_4 & (uint32_t)SIGN * BOTH); // its sign is in place
    return (Words){place(from_3, 6, 0, TO), place(from_3 >> 6, 6, 0, TO), place(from_4, 6, 4, TO), last};
}

INLINE Words eight_bit_codes(const uint8_t *tile, int half, int lower) {
    Words codes = ((const Words *)tile)[half * WARP + lane_index()], pairs;
    UNROLL
    for (int i = 0; i < 4; i++) {
        uint32_t extended = permute(codes[lower], codes[lower + 2], 0xC480 + 0x1111 * i); // each byte under its sign
        pairs[i] = extended << 4 & (SIGN | 0x7Fu << 4) * BOTH;
    }
    return pairs;
}

INLINE Words four_bit_codes(const uint8_t *tile, int half, int lower) {
    enum { TO = 6 };
    uint32_t codes = ((const Words *)tile)[lane_index()][2 * half + lower];
    return (Words){place(codes, 4, 0, TO), place(codes, 4, 4, TO), place(codes >> 8, 4, 0, TO),
                   place(codes >> 8, 4, 4, TO)};
}

INLINE Words tiled_codes(Format format, const uint8_t *tile, int half, int lower) {
    return format == TYPE_MXFP6   ? six_bit_codes(tile, half, lower)
           : format == TYPE_MXFP8 ? eight_bit_codes(tile, half, lower)
                                  : four_bit_codes(tile, half, lower);
}

INLINE uint32_t scale_code(Format format, const uint8_t *tile, int block, int lower) {
    const int blocks = FACTS[format].tile_blocks;
    if (format == TYPE_MXFP6)
        return tile[block * FRAGMENT_BYTES + FRAGMENT_WORDS * sizeof(Word) * WARP + lane_index() / 4 * 4 + lower];
    return tile[FACTS[format].unit_bytes - TILE_ROWS * blocks + (lane_index() / 4 * 2 + lower) * blocks + block];
}

INLINE uint32_t times_power(uint32_t pair, int exponent) {
    return multiply_bf16(pair, (__builtin_bit_cast(uint32_t, exact_power(exponent)) >> 16) * BOTH);
}

// NVFP4's scale of up to 448 cannot also carry 2^126, so its weights come out 2^8 too small.
INLINE int headroom(Format format) { return format == TYPE_NVFP4 ? 8 : 0; }

INLINE Words apply_scale(Format format, Words pairs, uint32_t code) {
    const int lift = -tiled_exponent(format) - headroom(format);
    const uint32_t scale = format == TYPE_NVFP4 ? times_power(times_power(code * (BOTH << 4), -E4M3_EXPONENT), lift)
                                                : larger(code * (BOTH << BF16_MANTISSA), BOTH << (BF16_MANTISSA - 1));
    UNROLL
    for (int i = 0; i < 4; i++)
        pairs[i] = multiply_bf16(format == TYPE_NVFP4 ? pairs[i] : times_power(pairs[i], lift), scale);
    return pairs;
}
