// The weights of a module for one FORMAT, whose products take activations of the type that ACTIVATIONS_* names.
//
// On NVIDIA they lie in the `tile` layout or in field_layout.py's. On AMD only llama.cpp's own types lie in the latter,
// and the others in amd_layout.py's. Without REORDERS_TILES, the tiled formats stay in the `tile` layout there too.
#pragma once
#include "shares.h"

enum {
    UNIT_TILES = FACTS[FORMAT].unit_tiles,
    UNIT_BYTES = REORDERS_TILES && FORMAT == TYPE_MXFP6 ? 800 : FACTS[FORMAT].unit_bytes, // AMD's has no padding
    LANE_COLUMNS = IN_RECORDS ? 8 : FACTS[FORMAT].lane_columns,
};

// The strip that holds `row`.
INLINE const uint8_t *strip_start(Matrix matrix, int expert, int row, int columns) {
    size_t strip = (size_t)expert * divide_up(matrix.rows, TILE_ROWS) + row / TILE_ROWS;
    return matrix.weights + strip * (tiles_in(columns) / UNIT_TILES) * UNIT_BYTES;
}

INLINE Tile tile_at(const uint8_t *units, unsigned tile, const uint8_t *codebook) {
    return (Tile){units + (size_t)(tile / UNIT_TILES) * UNIT_BYTES, tile % UNIT_TILES, codebook};
}

INLINE Share load_share(const float *row, unsigned index, int width) {
    return read_share(row, index, width, LANE_COLUMNS, is_tiled(FORMAT) || UNIT_TILES > 1 || width % TILE_COLUMNS == 0);
}

// A row's sum of squares. A whole block of ROW_THREADS must call it. `sums` holds a float for each warp.
INLINE float row_squares(float *sums, const float *row, int width) {
    float sum = 0;
    for (int index = thread_index(); index < tiles_in(width) * TILE_SHARES; index += ROW_THREADS)
        sum += sum_of_squares(load_share(row, index, width));
    sum = sum_lanes(sum, WARP);
    if (lane_index() == 0)
        sums[warp_index()] = sum;
    sync_block();
    return sum_lanes(sums[lane_index() % (ROW_THREADS / WARP)], ROW_THREADS / WARP);
}

#if IN_RECORDS
#include "packed.h"
#else
#include "widened.h"

// A warp starts to copy one of a strip's units into shared memory.
INLINE void fetch_unit(uint8_t *shared, const uint8_t *strip, unsigned unit) {
    const uint8_t *from = strip + 16 * lane_index() + (size_t)unit * UNIT_BYTES;
    UNROLL
    for (int at = 0; at < UNIT_BYTES; at += 16 * WARP) {
        if (at + 16 * lane_index() < UNIT_BYTES)
            copy_16(shared + 16 * lane_index() + at, from + at);
    }
}

// A block writes one row's exact values times `factor`.
INLINE void read_row(float *out, Matrix matrix, int row, int columns, float factor) {
    const uint8_t *strip = strip_start(matrix, 0, row, columns);
    for (int tile = warp_index(); tile < tiles_in(columns); tile += warp_count()) {
        UNROLL
        for (int part = 0; part < 4; part++) {
            const int half = part / 2, lower = part % 2;
            if (lane_index() / 4 + 8 * lower != row % TILE_ROWS)
                continue;
            const Share share = exact_share(FORMAT, tile_at(strip, tile, matrix.codebook), half, lower);
            const int first = share_column(LANE_COLUMNS, tile * TILE_SHARES + 4 * half + lane_index() % 4);
            UNROLL
            for (int i = 0; i < 8; i++) {
                const int column = first + i / 4 * pair_distance(LANE_COLUMNS) + i % 4;
                if (column < columns)
                    out[column] = (i < 4 ? share.first : share.second)[i % 4] * factor;
            }
        }
    }
}
#endif
