// Loads a matmul's activations in shares of 8. The weights' header says which go together: share 4h + t of a tile is
// four columns from 32h + t LANE_COLUMNS, and four from PAIR_DISTANCE beyond.
#pragma once

enum { TILE_SHARES = 8 };

typedef struct {
    Quad first, second;
} Share;

INLINE Share load_share(const float *row, unsigned index, int width) {
    int column = index / 4 * (TILE_COLUMNS / 2) + index % 4 * LANE_COLUMNS;
    if (WHOLE_COLUMNS || width % TILE_COLUMNS == 0)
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

// A row's sum of squares. A whole block of ROW_THREADS must call it. `sums` holds a float for each warp.
INLINE float row_squares(float *sums, const float *row, int width) {
    float sum = 0;
    for (int index = thread_index(); index < divide_up(width, TILE_COLUMNS) * TILE_SHARES; index += ROW_THREADS)
        sum += sum_of_squares(load_share(row, index, width));
    sum = sum_lanes(sum, WARP);
    if (lane_index() == 0)
        sums[warp_index()] = sum;
    sync_block();
    return sum_lanes(sums[lane_index() % (ROW_THREADS / WARP)], ROW_THREADS / WARP);
}
