// Sizes and addresses of weights stored in whole tiles: the `tile` layout on NVIDIA, and amd_layout.py's on AMD.
#pragma once

#if defined(FORMAT_MXFP6)
enum { CODE_BITS = 6, TILE_BLOCKS = 2, SCALE_BYTES = RDNA ? 1 : 2 };
#elif defined(FORMAT_MXFP8)
enum { CODE_BITS = 8, TILE_BLOCKS = 2, SCALE_BYTES = 1 };
#elif defined(FORMAT_MXFP4)
enum { CODE_BITS = 4, TILE_BLOCKS = 2, SCALE_BYTES = 1 };
#elif defined(FORMAT_NVFP4)
enum { CODE_BITS = 4, TILE_BLOCKS = 4, SCALE_BYTES = 1 };
#elif defined(FORMAT_Q8_0)
enum { CODE_BITS = 8, TILE_BLOCKS = 2, SCALE_BYTES = 2 };
#elif defined(FORMAT_F32)
enum { CODE_BITS = 32, TILE_BLOCKS = 2, SCALE_BYTES = 0 };
#else
enum { CODE_BITS = 16, TILE_BLOCKS = 2, SCALE_BYTES = 0 };
#endif
enum {
    CODE_BYTES = TILE_ROWS * TILE_COLUMNS * CODE_BITS / 8,
    TILE_BYTES = CODE_BYTES + TILE_ROWS * TILE_BLOCKS * SCALE_BYTES
};
enum { WHOLE_TILES = true, WHOLE_COLUMNS = HAS_TILES, E4M3_EXPONENT = -120 };

// Decodes a block scale: an E4M3 for NVFP4, otherwise an E8M0, an exponent field whose code 0 is the subnormal 2^-127.
INLINE float scale_value(uint32_t code) {
    if (TILE_BLOCKS == 4)
        return from_bits(code << 20) * exact_power(-E4M3_EXPONENT);
    return from_bits(larger(code << F32_MANTISSA, 1 << (F32_MANTISSA - 1)));
}

INLINE const uint8_t *strip_start(Matrix matrix, int expert, int row, int columns) {
    size_t strip = (size_t)expert * divide_up(matrix.rows, TILE_ROWS) + row / TILE_ROWS;
    return matrix.weights +
           strip * (WHOLE_COLUMNS ? columns / TILE_COLUMNS : divide_up(columns, TILE_COLUMNS)) * TILE_BYTES;
}

#if !RDNA
INLINE void fetch_tile(uint8_t *shared, const uint8_t *strip, int tile, int rows, int columns) {
    (void)rows, (void)columns;
    const uint8_t *from = strip + 16 * lane_index() + (size_t)(unsigned)tile * TILE_BYTES;
    UNROLL
    for (int at = 0; at < TILE_BYTES; at += 16 * WARP) {
        if (at + 16 * lane_index() < TILE_BYTES)
            copy_16(shared + 16 * lane_index() + at, from + at);
    }
}
#endif
