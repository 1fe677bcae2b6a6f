// The KV cache, with CACHE_BITS for each number, and heads padded with zeros to HEAD numbers.
//
// A tile holds 16 positions of one head: the keys, then the values. Each is a run of slices for 16 numbers of the head,
// and a slice has 8 numbers for each lane: the b operand of a 16 x 16 MMA, as it will be loaded. In a quantized cache
// those are unsigned codes, and F16 scales [block of 32 in the head][position] follow the slices.
#pragma once
#include "heads.h"

enum {
    IS_QUANTIZED = CACHE_BITS < 16,
    SLICES = HEAD / 16,
    SCALE_BLOCK = 32,
    ZERO_CODE = 1 << (CACHE_BITS - 1),
    SCALES_AT = SLICES * WARP * CACHE_BITS, // in bytes, from the start of a tile's keys or values
    VALUES_AT = SCALES_AT + IS_QUANTIZED * HEAD / SCALE_BLOCK * TILE_KEYS * sizeof(Half),
    KV_TILE_BYTES = 2 * VALUES_AT,
    PAGE_TILES = PAGE_TOKENS / TILE_KEYS,
};

INLINE uint8_t *tile_of(const Attention *op, int kv_head, unsigned tile) {
    const unsigned head_page = op->span->pages[tile / PAGE_TILES] * op->kv_heads + kv_head;
    return op->cache + (size_t)(head_page * PAGE_TILES + tile % PAGE_TILES) * KV_TILE_BYTES;
}

// Where a number of an operand lies among a lane's codes, in bits. The two of a pair lie 16 bits apart.
INLINE int code_place(unsigned word, unsigned second) {
    enum { PAIRS_IN_WORD = 16 / CACHE_BITS };
    return word / PAIRS_IN_WORD * 32 + second * 16 + word % PAIRS_IN_WORD * CACHE_BITS;
}

// A lane's operand for a slice of a tile's keys or values, in F16.
INLINE Words cached_operand(const uint8_t *tile, bool is_value, unsigned slice, unsigned lane) {
    const uint8_t *part = tile + is_value * VALUES_AT, *own = part + (slice * WARP + lane) * CACHE_BITS;
    if (!IS_QUANTIZED)
        return *(const Words *)own;
    const Pair codes = CACHE_BITS == 8 ? *(const Pair *)own : (Pair){*(const Word *)own, 0};
    const Half *scales = (const Half *)(part + SCALES_AT) + slice / 2 * TILE_KEYS;
    const uint32_t both = 0x00010001, offset = 0x6400; // 1024, whose last bit is worth 1
    Words pairs;
    UNROLL
    for (int word = 0; word < 4; word++) {
        const int place = code_place(word, 0);
        const uint32_t pair = (codes[place / 32] >> place % 32 & (2 * ZERO_CODE - 1) * both) | offset * both;
        pairs[word] =
            scale_f16(pair, (offset + ZERO_CODE) * both,
                      is_value ? ((const Word *)scales)[b_index(lane, word)] : scales[b_column(lane, word)] * both);
    }
    return pairs;
}

INLINE Operand cached_b(const uint8_t *tile, bool is_value, int slice) {
    Operand operand;
    UNROLL
    for (int part = 0; part < OPERAND_PARTS; part++)
        operand.parts[part] = cached_operand(tile, is_value, slice, first_b_lane() + part * PART_DISTANCE);
    return operand;
}

// Stores this lane's part of a key or a value, as pairs of F16 or of codes.
INLINE void store_in_cache(uint8_t *tile, bool is_value, unsigned position, PackedHead head) {
    UNROLL
    for (int i = 0; i < 2 * LANE_PAIRS; i++) {
        const unsigned number = 2 * (i / 2 * WARP + lane_index()) + i % 2;
        const unsigned column = is_value ? number : position, along = is_value ? position : number;
        const unsigned place = code_place(b_word(column, along / 2), along % 2), code = head.pairs[i / 2] >> i % 2 * 16;
        uint8_t *own = tile + is_value * VALUES_AT + (number / 16 * WARP + b_lane(column, along / 2)) * CACHE_BITS;
        if (CACHE_BITS == 16)
            ((Half *)own)[place / 16] = code;
        else if (CACHE_BITS == 8)
            own[place / 8] = code;
        else // Other warps write to the same byte.
            replace_bits((uint32_t *)own, 15u << place, (code & 15) << place);
    }
}
