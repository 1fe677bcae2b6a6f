// weights.h for NVIDIA's BF16 matrix instructions, to whose operands the codes are widened.
//
// A product may take its columns in any order if the activations follow, so each format pairs the codes that are
// cheapest to unpack together. In each half of a tile, lane 4g + t makes four pairs: pair i is the columns
// t LANE_COLUMNS + i and PAIR_DISTANCE beyond. Pairs 0 and 1 go into one instruction, 2 and 3 into the next.
#pragma once

enum { TILE_STEPS = 4 }; // matrix instructions along a tile

// This lane's pairs in one half of row g + 8 lower: the weights divided by UNPACKED_FACTOR,
INLINE Words unpack_weights(const uint8_t *tile, int half, int lower);
// or the codes' values times 2^CODE_EXPONENT, which leaves the scale of block `lane_block(half)` to be applied.
INLINE Words unpack_codes(const uint8_t *tile, int half, int lower);
INLINE float block_scale(const uint8_t *tile, int block, int lower);
INLINE int lane_block(int half);

#if HAS_TILES
#include "tiled_weights.h"
#else
#include "row_weights.h"
#endif
#include "shares.h"

INLINE int lane_block(int half) { return (4 * half + lane_index() % 4) / (8 / TILE_BLOCKS); }

INLINE void unpack_tile(Words steps[TILE_STEPS], const uint8_t *tile, Words unpack(const uint8_t *, int, int)) {
    UNROLL
    for (int half = 0; half < 2; half++) {
        Words upper = unpack(tile, half, 0), lower = unpack(tile, half, 1);
        steps[2 * half] = (Words){upper.x, lower.x, upper.y, lower.y};
        steps[2 * half + 1] = (Words){upper.z, lower.z, upper.w, lower.w};
    }
}

INLINE Words share_to_bf16(Share share, float factor) {
    Words pairs;
    UNROLL
    for (int i = 0; i < 4; i++)
        pairs[i] = pack_bf16(share.first[i] * factor, share.second[i] * factor);
    return pairs;
}
