// The primitives of tuned/isa.h for NEON with the dot product extension. A vector is two registers.
#pragma once
#include "cpu/tuned/integers.h"

#include <arm_neon.h>

enum { BIAS = 0, SUMS_ARE_NARROW = false, WIDE_IS_SPLIT = true, PANEL_TOKENS = 4 };

INLINE piece piece_of(words v, int i) {
    return i ? __builtin_shufflevector(v, v, 4, 5, 6, 7) : __builtin_shufflevector(v, v, 0, 1, 2, 3);
}

INLINE words joined(piece low, piece high) { return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7); }

// Evaluates `expression` for i = 0 and 1, and joins the two results.
#define BOTH_PIECES(i, expression)                                                                                     \
    ({                                                                                                                 \
        piece both[PIECES];                                                                                            \
        UNROLL                                                                                                         \
        for (int i = 0; i < PIECES; i++)                                                                               \
            both[i] = (piece)(expression);                                                                             \
        joined(both[0], both[1]);                                                                                      \
    })

INLINE piece opaque_piece(piece v) {
    __asm__("" : "+w"(v));
    return v;
}

INLINE words opaque(words v) { return BOTH_PIECES(i, opaque_piece(piece_of(v, i))); }

INLINE words in_turn(words v) {
    piece low = piece_of(v, 0), high = piece_of(v, 1);
    __asm__ volatile("" : "+w"(low), "+w"(high));
    return joined(low, high);
}

// Loads into one lane, which a dot product can index for free: a broadcasting load would also occupy an ALU.
INLINE words broadcast_word(const void *from) { return (words){0} + opaque_piece((piece){LOAD(uint32_t, from)})[0]; }

INLINE words add_dot(words sums, words weights, words x) {
    return BOTH_PIECES(
        i, vdotq_s32((int32x4_t)piece_of(sums, i), (int8x16_t)piece_of(weights, i), (int8x16_t)piece_of(x, i)));
}

INLINE words add_wide_dot(words sums, words weights, words x) { return add_dot(sums, weights, x); }

INLINE words whole_sums(words sums, words factors) {
    (void)factors;
    return sums;
}

INLINE words look_up(byte_table table, words indices) {
    return BOTH_PIECES(i, vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)piece_of(indices, i)));
}

INLINE words pick_bytes(words v, uint32_t picks) { return pick_by_shifts(v, picks); }

INLINE words look_up_pairs(const uint16_t *table, int entries, const words *indices) {
    (void)entries;
    return look_up_one_by_one(table, indices);
}

INLINE words e2m3_of_codes(bool is_tile, words codes) {
    uint8x16x4_t table;
    UNROLL
    for (int i = 0; i < 4; i++)
        table.val[i] = (uint8x16_t)e2m3_table(is_tile, i * PIECE_BYTES, BIAS);
    return BOTH_PIECES(i, vqtbl4q_u8(table, (uint8x16_t)piece_of(codes & 0x3f3f3f3f, i)));
}

INLINE words e2m3_of_cpu_codes(words codes) { return e2m3_of_codes(false, codes); }

// Three packed bytes hold a pair of codes at bits 0-11 of the first two, and another at bits 4-15 of the last two.
INLINE uint16x8_t spread_codes(piece packed, int lead) {
    const byte_table order = {0, 1, 1, 2, 3, 4, 4, 5, 8, 9, 9, 10, 11, 12, 12, 13};
    uint16x8_t pairs = (uint16x8_t)vqtbl1q_u8((uint8x16_t)packed, (uint8x16_t)(order + (uint8_t)lead));
    uint16x8_t first = vshlq_u16(pairs, (int16x8_t){0, -4, 0, -4, 0, -4, 0, -4});
    return vsliq_n_u16(first, vshrq_n_u16(first, 6), 8);
}

INLINE words e2m3_of_tile_codes(words packed, int lead) {
    return e2m3_of_codes(true, BOTH_PIECES(i, spread_codes(piece_of(packed, i), lead)));
}
