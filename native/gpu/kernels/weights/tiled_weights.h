// widened.h for the `tile` layout.
//
// A code becomes a BF16 by moving its sign to bit 15 and its other bits to the border between exponent and mantissa.
// That is its value, subnormal or not, times 2^CODE_EXPONENT.
#pragma once
#include "tiles.h"

enum { LANE_COLUMNS = CODE_BITS == 4 ? 8 : 4, PAIR_DISTANCE = CODE_BITS == 4 ? 4 : 16 };
enum { CODE_EXPONENT = CODE_BITS == 8 ? E4M3_EXPONENT : -126, BOTH = 0x00010001, SIGN = 0x8000, BF16_MANTISSA = 7 };

// The codes of `bits` bits that start at bit `at` of both halves. One multiplication lays two copies side by side:
// one whose magnitude starts at bit `to`, and one whose sign is bit 15.
INLINE uint32_t place(uint32_t halves, int bits, int at, int to) {
    uint32_t codes = halves & (((1u << bits) - 1) << at) * BOTH;
    uint32_t copies = codes * ((1u << (to - at)) + (1u << (16 - bits - at)));
    return copies & (SIGN | ((1u << (bits - 1)) - 1) << to) * BOTH;
}

#if defined(FORMAT_MXFP6)
enum { FRAGMENT_BYTES = TILE_BYTES / 2, LANE_WORDS = 3 };

INLINE Words unpack_codes(const uint8_t *tile, int half, int lower) {
    enum { TO = 4 };
    const Word *lane = (const Word *)(tile + half * FRAGMENT_BYTES) + LANE_WORDS * lane_index();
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

INLINE uint32_t scale_code(const uint8_t *tile, int block, int lower) {
    return tile[block * FRAGMENT_BYTES + LANE_WORDS * sizeof(Word) * WARP + lane_index() / 4 * 4 + lower];
}
#else
#ifdef FORMAT_MXFP8
INLINE Words unpack_codes(const uint8_t *tile, int half, int lower) {
    Words codes = ((const Words *)tile)[half * WARP + lane_index()], pairs;
    UNROLL
    for (int i = 0; i < 4; i++) {
        uint32_t extended = permute(codes[lower], codes[lower + 2], 0xC480 + 0x1111 * i); // each byte under its sign
        pairs[i] = extended << 4 & (SIGN | 0x7Fu << 4) * BOTH;
    }
    return pairs;
}
#else
INLINE Words unpack_codes(const uint8_t *tile, int half, int lower) {
    enum { TO = 6 };
    uint32_t codes = ((const Words *)tile)[lane_index()][2 * half + lower];
    return (Words){place(codes, 4, 0, TO), place(codes, 4, 4, TO), place(codes >> 8, 4, 0, TO),
                   place(codes >> 8, 4, 4, TO)};
}
#endif

INLINE uint32_t scale_code(const uint8_t *tile, int block, int lower) {
    return tile[TILE_BYTES - TILE_ROWS * TILE_BLOCKS + (lane_index() / 4 * 2 + lower) * TILE_BLOCKS + block];
}
#endif

INLINE float block_scale(const uint8_t *tile, int block, int lower) {
    return scale_value(scale_code(tile, block, lower));
}

INLINE uint32_t times_power(uint32_t pair, int exponent) {
    return multiply_bf16(pair, (__builtin_bit_cast(uint32_t, exact_power(exponent)) >> 16) * BOTH);
}

#ifdef FORMAT_NVFP4
// A scale of up to 448 cannot also carry 2^126, so the weights come out 2^8 too small.
enum { HEADROOM = 8, UNPACKED_FACTOR = 1 << HEADROOM };

INLINE Words apply_scale(Words pairs, uint32_t code) {
    uint32_t scale = times_power(times_power(code * (BOTH << 4), -E4M3_EXPONENT), -CODE_EXPONENT - HEADROOM);
    UNROLL
    for (int i = 0; i < 4; i++)
        pairs[i] = multiply_bf16(pairs[i], scale);
    return pairs;
}
#else
enum { UNPACKED_FACTOR = 1 };

INLINE Words apply_scale(Words pairs, uint32_t code) {
    uint32_t scale = larger(code * (BOTH << BF16_MANTISSA), BOTH << (BF16_MANTISSA - 1));
    UNROLL
    for (int i = 0; i < 4; i++)
        pairs[i] = multiply_bf16(times_power(pairs[i], -CODE_EXPONENT), scale);
    return pairs;
}
#endif

INLINE Words unpack_weights(const uint8_t *tile, int half, int lower) {
    return apply_scale(unpack_codes(tile, half, lower), scale_code(tile, lane_block(half), lower));
}

INLINE void read_row(float *out, Matrix matrix, int row, int columns, float factor) {
    const uint8_t *strip = strip_start(matrix, 0, row, columns);
    for (int tile = warp_index(); tile < columns / TILE_COLUMNS; tile += warp_count()) {
        UNROLL
        for (int part = 0; part < 4; part++) {
            const int half = part / 2, lower = part % 2;
            if (lane_index() / 4 + 8 * lower != row % TILE_ROWS)
                continue;
            Words pairs = unpack_weights(strip + tile * TILE_BYTES, half, lower);
            Quad *first = (Quad *)(out + (2 * tile + half) * (TILE_COLUMNS / 2) + lane_index() % 4 * LANE_COLUMNS);
            first[0] = (Quad)(pairs << 16) * (float)UNPACKED_FACTOR * factor;
            first[PAIR_DISTANCE / 4] = (Quad)(pairs & 0xFFFF0000) * (float)UNPACKED_FACTOR * factor;
        }
    }
}
