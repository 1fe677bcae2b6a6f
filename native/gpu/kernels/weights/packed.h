// weights.h for the matmuls that take records. A lane loads its part of a tile still packed, and unpacks it to bytes a
// block at a time, in the order of an MMA's a operand.
#pragma once
#include "../vendor/mma.h"
#include "stock.h"

enum {
    IN_FIELDS = FORMAT > TYPE_Q8_0,
    TILE_BLOCKS = FORMAT == TYPE_NVFP4 ? 4 : 2,
    SCALE_BYTES = FORMAT == TYPE_Q8_0 ? 2 : FORMAT <= TYPE_MXFP4,
    CODE_BITS = IN_FIELDS ? 8 : UNIT_BYTES / (TILE_ROWS * TILE_COLUMNS / 8),
    CODE_BYTES = TILE_ROWS * TILE_COLUMNS * CODE_BITS / 8,
    BLOCK = TILE_COLUMNS / TILE_BLOCKS,
    IS_SHORT = BLOCK == 16,
    BLOCK_RUNS = BLOCK / ROW_LANES / 4, // a run is four neighbouring columns of one row
    AS_STORED_ON_AMD = RDNA && !REORDERS_TILES && FORMAT <= TYPE_MXFP4,
    RUNS_IN_WORDS = AS_STORED_ON_AMD && CODE_BITS == 6, // each run's three bytes start a word of their own
    LANE_WORDS = RUNS_IN_WORDS ? TILE_BLOCKS * BLOCK_RUNS : CODE_BYTES / WARP / 4,
};

typedef struct {
    uint32_t words[LANE_WORDS];
    uint32_t scales[LANE_ROWS];  // each row's scales, the first block's in the lowest bits
    Affine affines[TILE_BLOCKS]; // in their place, for llama.cpp's own types
} Packed;

// Where in its block a run of the lane `part` of a row starts.
INLINE int run_column(int part, int run) {
    return RDNA || (CODE_BITS == 4 && !IS_SHORT) ? 4 * (BLOCK_RUNS * part + run) : 4 * (ROW_LANES * run + part);
}

INLINE uint32_t load_scales(const uint8_t *tile, int index) {
    const uint8_t *scales = tile + CODE_BYTES;
    return TILE_BLOCKS * SCALE_BYTES == 4 ? ((const Word *)scales)[index]
           : SCALE_BYTES                  ? ((const Half *)scales)[index]
                                          : 0;
}

#if RDNA
// The codes of one of llama.cpp's own types, a byte for each.
INLINE Packed load_fields(Tile tile) {
    Packed packed;
    UNROLL
    for (int block = 0; block < TILE_BLOCKS; block++) {
        const Run at = run_of(FORMAT, tile, lane_row(0), block);
        packed.affines[block] = stock_affine(FORMAT, at, lane_part());
        UNROLL
        for (int run = 0; run < BLOCK_RUNS; run++) {
            const bool is_apart = FACTS[FORMAT].lane_columns == 4;
            const Pair codes = stock_codes(FORMAT, at, is_apart ? run : 2 * lane_part() + run / 2);
            packed.words[block * BLOCK_RUNS + run] = (is_apart ? lane_part() : run % 2) ? codes.y : codes.x;
        }
    }
    return packed;
}

// The `tile` layout spreads a row over four of NVIDIA's lanes, so this lane fetches each word from another place.
INLINE Packed load_stored(const uint8_t *tile) {
    enum { RUN_BYTES = CODE_BITS / 2, FRAGMENT_BYTES = CODE_BITS == 6 ? UNIT_BYTES / 2 : CODE_BYTES / 2 };
    const int group = lane_row(0) % 8, lower = lane_row(0) / 8;
    Packed packed;
    UNROLL
    for (int i = 0; i < LANE_WORDS; i++) {
        const int run = CODE_BITS == 4 ? 2 * i : i;
        const unsigned column = run / BLOCK_RUNS * BLOCK + run_column(lane_part(), run % BLOCK_RUNS);
        const unsigned half = column / 32, in_half = column % 32;
        const unsigned at = CODE_BITS == 4 ? 16 * (4 * group + in_half / 8) + 4 * (2 * half + lower)
                                           : half * FRAGMENT_BYTES + 4 * RUN_BYTES * (4 * group + in_half % 16 / 4) +
                                                 RUN_BYTES * (in_half / 16 * 2 + lower);
        packed.words[i] = *(const UnalignedWord *)(tile + at);
    }
    const uint8_t *scales = tile + CODE_BYTES / 2 + 4 * group + lower; // where MXFP6 has them, in each fragment
    packed.scales[0] = CODE_BITS == 6 ? scales[0] | scales[FRAGMENT_BYTES] << 8 : load_scales(tile, 2 * group + lower);
    return packed;
}
#endif

INLINE Packed load_packed(Tile where) {
    const uint8_t *tile = where.unit;
    Packed packed;
#if RDNA
    if (IN_FIELDS)
        return load_fields(where);
    if (AS_STORED_ON_AMD)
        return load_stored(tile);
    UNROLL
    for (int plane = 0; plane < LANE_WORDS / 2; plane++) {
        const Pair pair = ((const Pair *)tile)[plane * WARP + lane_index()];
        packed.words[2 * plane] = pair.x, packed.words[2 * plane + 1] = pair.y;
    }
    packed.scales[0] = load_scales(tile, lane_row(0));
#elif defined(FORMAT_MXFP6)
    enum { FRAGMENT_WORDS = UNIT_BYTES / 8 };
    const Word *words = (const Word *)tile, *scales = words + 3 * WARP + lane_row(0);
    UNROLL
    for (int i = 0; i < LANE_WORDS; i++)
        packed.words[i] = words[i / 3 * FRAGMENT_WORDS + 3 * lane_index() + i % 3];
    UNROLL
    for (int lower = 0; lower < 2; lower++)
        packed.scales[lower] = permute(scales[0], scales[FRAGMENT_WORDS], 0x40 + 0x11 * lower);
#else
    UNROLL
    for (int at = 0; at < LANE_WORDS; at += 4) {
        const Words *lanes = (const Words *)tile + at / 4 * WARP;
        UNROLL
        for (int i = 0; i < 4; i++) {
#if defined(FORMAT_NVFP4) && !defined(ACTIVATIONS_FP4)
            // The tile gives each block to two of a row's lanes. Without its own instruction, all four must share it.
            const Words *pair = lanes + 4 * lane_row(0) + lane_part() / 2;
            packed.words[i] = permute(pair[0][i], pair[2][i], lane_part() % 2 ? 0x7632 : 0x5410);
#else
            packed.words[at + i] = lanes[lane_index()][i];
#endif
        }
    }
    UNROLL
    for (int lower = 0; lower < 2; lower++)
        packed.scales[lower] = load_scales(tile, 2 * lane_row(0) + lower);
#endif
    return packed;
}

INLINE float packed_scale(const Packed *packed, int block, int lower) {
    if (is_tiled(FORMAT))
        return scale_value(FORMAT, packed->scales[lower] >> 8 * block & 0xFF);
    return SCALE_BYTES ? widen_f16(packed->scales[lower] >> 16 * block) : 1;
}

// Below, `word` counts through a block's runs in the order of an MMA's a operand.

INLINE uint32_t e2m3_bytes(const Packed *packed, int block, int word) {
    const uint32_t *three = packed->words + 3 * block;
    // The run's bits 0 to 15 go into the low half and 8 to 23 into the high, which leaves two codes in each.
    const int first = 3 * word / 4, byte = 3 * word % 4;
    uint32_t halves = RUNS_IN_WORDS ? permute(packed->words[BLOCK_RUNS * block + word], 0, 0x2110)
                                    : permute(three[first], three[smaller(first + 1, 2)], 0x2110 + 0x1111 * byte);
    halves = permute(halves, halves >> 4, 0x7610);
    return (halves & 0x003F003F) | (halves << 2 & 0x3F003F00);
}

// Each E2M1 picks a byte from the table for its sign.
INLINE uint32_t look_up_e2m1(const Packed *packed, int block, int word, uint64_t positive, uint64_t negative) {
    const int run = block * BLOCK_RUNS + word / LANE_ROWS;
    const uint32_t codes = packed->words[a_word(word % LANE_ROWS, run / 2)] >> run % 2 * 16, sizes = codes & 0x7777;
    return permute(permute(positive, positive >> 32, sizes), permute(negative, negative >> 32, sizes),
                   0x3210 | (codes >> 1 & 0x4444));
}

// The elements as signed bytes, divided by INTEGER_UNIT.
#define INTEGER_UNIT (CODE_BITS == 6 ? 0.125f : CODE_BITS == 4 ? 0.5f : 1)

INLINE uint32_t integer_bytes(const Packed *packed, int block, int word) {
    if (CODE_BITS == 4)
        return look_up_e2m1(packed, block, word, 0x0C08060403020100, 0xF4F8FAFCFDFEFF00);
    // Eight times the magnitude m is m, plus what m has beyond 16, plus twice what it has beyond 24.
    const uint32_t codes = e2m3_bytes(packed, block, word), sixteens = codes & 16 * EACH_BYTE;
    const uint32_t past_16 = codes & (sixteens - (sixteens >> 4)), eights = past_16 & 8 * EACH_BYTE;
    const uint32_t sizes = (codes & 31 * EACH_BYTE) + past_16 + 2 * (past_16 & (eights - (eights >> 3)));
    // A negative one goes through 128 - size, which carries into no other byte.
    const uint32_t signs = codes >> 5 & EACH_BYTE;
    return ((sizes ^ signs * 0x7F) + signs) ^ signs << 7;
}

// The elements as E4M3s, divided by FP8_UNIT: an E2M3 with two more exponent bits is 64 times smaller, even subnormal.
#define FP8_UNIT (CODE_BITS == 6 ? 64.0f : 1)

INLINE uint32_t fp8_bytes(const Packed *packed, int block, int word) {
    if (CODE_BITS == 4)
        return look_up_e2m1(packed, block, word, 0x4C4844403C383000, 0xCCC8C4C0BCB8B080);
    if (CODE_BITS == 8)
        return packed->words[4 * block + word];
    const uint32_t codes = e2m3_bytes(packed, block, word);
    return (codes & 31 * EACH_BYTE) | (codes << 2 & 128u * EACH_BYTE);
}

INLINE float e4m3_value(uint32_t byte) {
    return from_bits((uint32_t)(int8_t)byte << 20 & 0x87F00000) * exact_power(-E4M3_EXPONENT);
}

INLINE Words block_bytes(const Packed *packed, int block, uint32_t bytes(const Packed *, int, int)) {
    Words words = 0;
    UNROLL
    for (int word = 0; word < BLOCK_RUNS * LANE_ROWS; word++)
        words[word] = bytes(packed, block, word);
    return words;
}

#if BLOCK_SCALED
// The scales of the row that this lane supplies to a block-scaled instruction.
INLINE uint32_t instruction_scales(const Packed *packed) {
    return lane_part() % 2 ? packed->scales[1] : packed->scales[0];
}
#endif

#ifdef ACTIVATIONS_BF16
// A run's weights divided by INTEGER_UNIT, exactly.
INLINE Quad run_values(const Packed *packed, int block, int run) {
    const uint32_t *words = packed->words + (block * BLOCK_RUNS + run) * CODE_BITS / 8;
    if (IN_FIELDS)
        return stock_values(FORMAT, words[0], packed->affines[block]);
    Quad values;
    UNROLL
    for (int i = 0; i < 4; i++) {
#if defined(FORMAT_F32)
        values[i] = from_bits(words[i]);
#elif defined(FORMAT_F16)
        values[i] = widen_f16(words[i / 2] >> i % 2 * 16);
#elif defined(FORMAT_BF16)
        values[i] = from_bits(words[i / 2] >> i % 2 * 16 << 16);
#elif defined(FORMAT_MXFP8)
        values[i] = e4m3_value(words[0] >> 8 * i);
#else
        values[i] = (int8_t)((CODE_BITS == 8 ? words[0] : integer_bytes(packed, block, run)) >> 8 * i);
#endif
    }
    return values * packed_scale(packed, block, 0);
}

INLINE void read_row(float *out, Matrix matrix, int row, int columns, float factor) {
    const uint8_t *strip = strip_start(matrix, 0, row, columns);
    if (lane_row(0) != row % TILE_ROWS)
        return;
    for (int tile = warp_index(); tile < tiles_in(columns); tile += warp_count()) {
        const Packed packed = load_packed(tile_at(strip, tile, matrix.codebook));
        UNROLL
        for (int run = 0; run < TILE_BLOCKS * BLOCK_RUNS; run++) {
            const int block = run / BLOCK_RUNS;
            const int first = tile * TILE_COLUMNS + block * BLOCK + run_column(lane_part(), run % BLOCK_RUNS);
            const Quad values = run_values(&packed, block, run % BLOCK_RUNS) * INTEGER_UNIT * factor;
            UNROLL
            for (int i = 0; i < 4; i++) {
                if (first + i < columns)
                    out[first + i] = values[i];
            }
        }
    }
}
#endif
