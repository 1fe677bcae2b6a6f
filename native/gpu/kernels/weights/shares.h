// Loads a matmul's activations in shares of 8. The weights' format says which go together: share 4h + t of a tile is
// four columns from 32h + t x `lane_columns`, and four from `pair_distance` beyond.
#pragma once
#include "formats.h"

enum { TILE_SHARES = 8 };

typedef struct {
    Quad first, second;
} Share;

INLINE int share_column(int lane_columns, unsigned index) {
    return index / 4 * (TILE_COLUMNS / 2) + index % 4 * lane_columns;
}

// With `is_whole`, the row is a whole number of tiles.
INLINE Share read_share(const float *row, unsigned index, int width, int lane_columns, bool is_whole) {
    const int column = share_column(lane_columns, index), beyond = column + pair_distance(lane_columns);
    if (is_whole)
        return (Share){*(const Quad *)(row + column), *(const Quad *)(row + beyond)};
    Share share;
    UNROLL
    for (int i = 0; i < 4; i++) {
        share.first[i] = column + i < width ? row[column + i] : 0;
        share.second[i] = beyond + i < width ? row[beyond + i] : 0;
    }
    return share;
}

INLINE float sum_of_squares(Share share) {
    Quad squares = share.first * share.first + share.second * share.second;
    return squares.x + squares.y + squares.z + squares.w;
}

INLINE Share multiply_shares(Share a, Share b) { return (Share){a.first * b.first, a.second * b.second}; }

INLINE Words share_to_bf16(Share share, float factor) {
    Words pairs;
    UNROLL
    for (int i = 0; i < 4; i++)
        pairs[i] = pack_bf16(share.first[i] * factor, share.second[i] * factor);
    return pairs;
}
