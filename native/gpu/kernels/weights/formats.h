// What the kernels know of each format. Functions take the format as a constant, so that one kernel can serve several.
#pragma once
#include "../primitives.h"

// clang-format off
static const FormatFacts FACTS[] = {
    // A unit's bytes and tiles, a tile's blocks, the columns between lanes, and the code of zero.
    [TYPE_MXFP6] = {832, 1, 2, 4, 0},     [TYPE_NVFP4] = {576, 1, 4, 8, 0},      [TYPE_MXFP8] = {1056, 1, 2, 4, 0},
    [TYPE_MXFP4] = {544, 1, 2, 8, 0},     [TYPE_BF16] = {2048, 1, 1, 8, 0},      [TYPE_F16] = {2048, 1, 1, 8, 0},
    [TYPE_F32] = {4096, 1, 1, 8, 0},      [TYPE_Q8_0] = {1088, 1, 2, 8, 128},    [TYPE_Q4_0] = {576, 1, 2, 4, 8},
    [TYPE_Q4_1] = {640, 1, 2, 4, 0},      [TYPE_Q5_0] = {704, 1, 2, 4, 16},      [TYPE_Q5_1] = {768, 1, 2, 4, 0},
    [TYPE_IQ4_NL] = {576, 1, 2, 4, 128},  [TYPE_Q2_K] = {1344, 4, 4, 8, 0},      [TYPE_Q3_K] = {1760, 4, 4, 8, 4},
    [TYPE_Q4_K] = {2304, 4, 2, 8, 0},     [TYPE_Q5_K] = {2816, 4, 2, 8, 0},      [TYPE_Q6_K] = {3360, 4, 4, 8, 32},
    [TYPE_IQ4_XS] = {2176, 4, 2, 4, 128}, [TYPE_IQ3_S] = {1760, 4, 2, 8, 64},    [TYPE_IQ3_XXS] = {1568, 4, 2, 8, 64},
    [TYPE_IQ2_S] = {1312, 4, 4, 8, 64},   [TYPE_IQ2_XS] = {1184, 4, 4, 8, 64},   [TYPE_IQ2_XXS] = {1056, 4, 2, 8, 64},
    [TYPE_IQ1_S] = {800, 4, 2, 8, 64},    [TYPE_IQ1_M] = {896, 4, 4, 8, 64},
};
// clang-format on

INLINE bool is_tiled(Format format) { return format <= TYPE_MXFP4; }
INLINE bool is_stock(Format format) { return format >= TYPE_Q8_0; }

// A lane has four columns of each half of a tile from lane_columns x (its place in its row), and four from this beyond.
INLINE int pair_distance(int lane_columns) { return lane_columns == 8 ? 4 : 16; }

INLINE int tiles_in(int columns) { return divide_up(columns, TILE_COLUMNS); }

// One of the tiles of a unit, which is the fewest tiles that lie together in memory.
typedef struct {
    const uint8_t *unit;
    int part;
    const uint8_t *codebook;
} Tile;

enum { E4M3_EXPONENT = -120 };

// Decodes a block scale: an E4M3 for NVFP4, otherwise an E8M0, an exponent field whose code 0 is the subnormal 2^-127.
INLINE float scale_value(Format format, uint32_t code) {
    if (format == TYPE_NVFP4)
        return from_bits(code << 20) * exact_power(-E4M3_EXPONENT);
    return from_bits(larger(code << F32_MANTISSA, 1 << (F32_MANTISSA - 1)));
}
