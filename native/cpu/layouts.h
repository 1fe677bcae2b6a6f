// Sizes within the stored layouts, which docs/format.md gives to the byte.
#pragma once

enum {
    TILE_COLUMNS = 64,
    MX_BLOCK = 32,
    NVFP4_BLOCK = 16,
    QUADS = 8, // four lanes, which together hold rows g and g + 8 of a fragment

    MXFP6_LANE_BYTES = 12,
    MXFP6_CODE_BYTES = 384, // of a fragment
    MXFP6_FRAGMENT_BYTES = 416,

    LANE_BYTES = 16, // of 4- and 8-bit codes
    FRAGMENT_BYTES = 512,
    NVFP4_TILE_BYTES = 576,
    MXFP4_TILE_BYTES = 544,
    MXFP8_TILE_BYTES = 1056,

    Q8_0_BLOCK_BYTES = 34,
};
