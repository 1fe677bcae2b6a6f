// Sizes within the stored layouts, which docs/format.md gives to the byte.
#pragma once

enum {
    TILE_COLUMNS = 64,
    MX_BLOCK = 32,
    NVFP4_BLOCK = 16,
    QUADS = 8, // four lanes, which together hold rows g and g + 8 of a fragment

    MXFP6_LANE_BYTES = 12,
    MXFP6_CODE_BYTES = 384, // per fragment
    MXFP6_FRAGMENT_BYTES = 416,

    LANE_BYTES = 16, // per lane, for 4- and 8-bit codes
    FRAGMENT_BYTES = 512,
    // Bytes per 16 x 64 weights, in the tile and the cpu layout alike.
    NVFP4_TILE_BYTES = 576,
    MXFP4_TILE_BYTES = 544,
    MXFP8_TILE_BYTES = 1056,

    PLANE_BYTES = 64, // the cpu layout: a word for each of 16 rows
    MXFP6_CPU_CODE_BYTES = 768,
    MXFP6_CPU_BYTES = 800,

    Q8_0_BLOCK_BYTES = 34,
    NVFP4_GGML_BYTES = 36,
    MXFP4_GGML_BYTES = 17,
};

// In the cpu layout, eight times the value of a 6-bit code x is entry x % 16 of these, plus 8 (x / 16).
#define SIX_BIT_BASES -60, -56, -28, -24, 4, 0, 36, 32, -30, -26, 2, 6, -15, -13, -11, -9
