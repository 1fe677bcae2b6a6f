// widened.h for the formats that lie row after row. A tile is gathered from 16 rows, and its weights round to BF16.
#pragma once

// The format's unit is the fewest columns that fill whole bytes. PIECE is the widest copy that divides a row of a tile.
#if defined(FORMAT_Q8_0)
enum { UNIT_COLUMNS = 32, UNIT_BYTES = 34, PIECE = 4 };

INLINE float element(const uint8_t *row, unsigned start, unsigned offset) {
    const uint8_t *block = row + start / UNIT_COLUMNS * UNIT_BYTES;
    return widen_f16(*(const Half *)block) * (int8_t)block[sizeof(Half) + start % UNIT_COLUMNS + offset];
}
#elif defined(FORMAT_F32)
enum { UNIT_COLUMNS = 1, UNIT_BYTES = 4, PIECE = 16 };

INLINE float element(const uint8_t *row, unsigned start, unsigned offset) {
    return __builtin_bit_cast(float, ((const Word *)row + start)[offset]);
}
#else
enum { UNIT_COLUMNS = 1, UNIT_BYTES = 2, PIECE = 16 };

INLINE float element(const uint8_t *row, unsigned start, unsigned offset) {
    uint16_t bits = ((const Half *)row + start)[offset];
#ifdef FORMAT_F16
    return widen_f16(bits);
#else
    return __builtin_bit_cast(float, (uint32_t)bits << 16);
#endif
}
#endif

enum { TILE_ROW_BYTES = TILE_COLUMNS / UNIT_COLUMNS * UNIT_BYTES, TILE_BYTES = TILE_ROWS * TILE_ROW_BYTES };
enum {
    LANE_COLUMNS = 8,
    PAIR_DISTANCE = 4,
    WHOLE_TILES = false,
    WHOLE_COLUMNS = false,
    UNPACKED_FACTOR = 1,
    TILE_BLOCKS = 1,
    CODE_EXPONENT = 0
};

INLINE int row_bytes(int columns) { return (unsigned)columns / UNIT_COLUMNS * UNIT_BYTES; }

INLINE Words unpack_weights(const uint8_t *tile, int half, int lower) {
    const uint8_t *row = __builtin_assume_aligned(tile + (lane_index() / 4 + 8 * lower) * TILE_ROW_BYTES, PIECE);
    int start = half * (TILE_COLUMNS / 2) + lane_index() % 4 * LANE_COLUMNS;
    Words pairs;
    UNROLL
    for (int i = 0; i < 4; i++)
        pairs[i] = pack_bf16(element(row, start, i), element(row, start, i + PAIR_DISTANCE));
    return pairs;
}

INLINE Words unpack_codes(const uint8_t *tile, int half, int lower) { return unpack_weights(tile, half, lower); }

INLINE float block_scale(const uint8_t *tile, int block, int lower) {
    (void)tile, (void)block, (void)lower;
    return 1;
}

INLINE const uint8_t *strip_start(Matrix matrix, int expert, int row, int columns) {
    return matrix.weights + ((size_t)expert * matrix.rows + row) * row_bytes(columns);
}

INLINE void fetch_tile(uint8_t *shared, const uint8_t *strip, int tile, int rows, int columns) {
    unsigned pitch = row_bytes(columns), left = pitch - tile * TILE_ROW_BYTES;
    const uint8_t *from = strip + tile * TILE_ROW_BYTES;
    if (pitch % PIECE == 0 && left >= TILE_ROW_BYTES && rows >= TILE_ROWS) {
        enum { ROW_LANES = TILE_ROW_BYTES / PIECE, ROWS_AT_ONCE = WARP / ROW_LANES };
        if (lane_index() >= ROWS_AT_ONCE * ROW_LANES)
            return;
        from += lane_index() / ROW_LANES * pitch + lane_index() % ROW_LANES * PIECE;
        UNROLL
        for (int row = 0; row < TILE_ROWS; row += ROWS_AT_ONCE, from += ROWS_AT_ONCE * pitch)
            (PIECE == 4 ? copy_4 : copy_16)(shared + row * TILE_ROW_BYTES + lane_index() * PIECE, from);
        return;
    }
    // A tile at the matrix's edge, or with rows at odd addresses. What is missing is zero.
    ROLLED
    for (unsigned at = sizeof(Half) * lane_index(); at < TILE_BYTES; at += sizeof(Half) * WARP) {
        unsigned row = at / TILE_ROW_BYTES, byte = at % TILE_ROW_BYTES;
        *(Half *)(shared + at) = (int)row < rows && byte < left ? *(const Half *)(from + (row * pitch + byte)) : 0;
    }
}

INLINE void read_row(float *out, Matrix matrix, int row, int columns, float factor) {
    const uint8_t *start = strip_start(matrix, 0, row, columns);
    for (int column = thread_index(); column < columns; column += thread_count())
        out[column] = element(start, column, 0) * factor;
}
