// Weights of the format that FORMAT_* names, from global memory to the operand of a BF16 matrix instruction.
//
// A product may take its columns in any order if the activations follow, so each format pairs the codes that are
// cheapest to unpack together. In each half of a tile, lane 4g + t makes four pairs: pair i is the columns
// t LANE_COLUMNS + i and PAIR_DISTANCE beyond. Pairs 0 and 1 go into one instruction, 2 and 3 into the next.
#pragma once
#include "primitives.h"

enum { TILE_STEPS = 4 }; // matrix instructions along a tile

// The strip that holds `row`.
INLINE const uint8_t *strip_start(Matrix matrix, int expert, int row, int columns);
// A warp starts to copy a tile into TILE_BYTES of shared memory.
INLINE void fetch_tile(uint8_t *shared, const uint8_t *strip, int tile, int rows, int columns);
// This lane's pairs in one half of row g + 8 lower: the weights divided by UNPACKED_FACTOR,
INLINE Words unpack_weights(const uint8_t *tile, int half, int lower);
// or the codes' values times 2^CODE_EXPONENT, which leaves the scale of block `lane_block(half)` to be applied.
INLINE Words unpack_codes(const uint8_t *tile, int half, int lower);
INLINE float block_scale(const uint8_t *tile, int block, int lower);
INLINE int lane_block(int half);
// A block writes one row's exact values times `factor`.
INLINE void read_row(float *out, Matrix matrix, int row, int columns, float factor);

#if defined(FORMAT_MXFP6) || defined(FORMAT_NVFP4) || defined(FORMAT_MXFP8) || defined(FORMAT_MXFP4)
#include "tiled_weights.h"
#elif defined(FORMAT_Q8_0) || defined(FORMAT_BF16) || defined(FORMAT_F16) || defined(FORMAT_F32)
#include "row_weights.h"
#else
#error "the GPU kernels do not know this format"
#endif

INLINE int lane_block(int half) { return (4 * half + lane_index() % 4) / (8 / TILE_BLOCKS); }

INLINE void unpack_tile(Words steps[TILE_STEPS], const uint8_t *tile, Words unpack(const uint8_t *, int, int)) {
    UNROLL
    for (int half = 0; half < 2; half++) {
        Words upper = unpack(tile, half, 0), lower = unpack(tile, half, 1);
        steps[2 * half] = (Words){upper.x, lower.x, upper.y, lower.y};
        steps[2 * half + 1] = (Words){upper.z, lower.z, upper.w, lower.w};
    }
}

// A share is the eight activations that meet one lane's pairs in one half of a tile.
enum { TILE_SHARES = 8 };

typedef struct {
    Quad first, second;
} Share;

INLINE Share load_share(const float *row, unsigned index, int width) {
    int column = index / 4 * (TILE_COLUMNS / 2) + index % 4 * LANE_COLUMNS;
    if (WHOLE_TILES || width % TILE_COLUMNS == 0)
        return (Share){*(const Quad *)(row + column), *(const Quad *)(row + column + PAIR_DISTANCE)};
    Share share;
    UNROLL
    for (int i = 0; i < 4; i++) {
        share.first[i] = column + i < width ? row[column + i] : 0;
        share.second[i] = column + PAIR_DISTANCE + i < width ? row[column + PAIR_DISTANCE + i] : 0;
    }
    return share;
}

INLINE float sum_of_squares(Share share) {
    Quad squares = share.first * share.first + share.second * share.second;
    return squares.x + squares.y + squares.z + squares.w;
}

INLINE Share multiply_shares(Share a, Share b) { return (Share){a.first * b.first, a.second * b.second}; }

INLINE Words narrow_share(Share share, float factor) {
    Words pairs;
    UNROLL
    for (int i = 0; i < 4; i++)
        pairs[i] = pack_bf16(share.first[i] * factor, share.second[i] * factor);
    return pairs;
}
