// Weights for NVIDIA's BF16 matrix instructions, to whose operands the codes are widened.
//
// A product may take its columns in any order if the activations follow, so each format pairs the codes that are
// cheapest to unpack together. In each half of a tile, lane 4g + t makes four pairs from share t of rows g and g + 8
// (the `lower`). Pairs 0 and 1 go into one instruction, 2 and 3 into the next.
#pragma once
#include "shares.h"
#include "stock.h"
#include "tiled_weights.h"

enum { TILE_STEPS = 4 };       // matrix instructions along a tile
enum { BYTE_EXPONENT = -133 }; // a BF16 whose bits are a byte is that byte times 2 to this

INLINE int lane_block(Format format, int half) {
    return (4 * half + lane_index() % 4) / (8 / FACTS[format].tile_blocks);
}

INLINE Run lane_run(Format format, Tile tile, int half, int lower) {
    return run_of(format, tile, lane_index() / 4 + 8 * lower, half);
}

// This lane's share of a format of floats. A field is half a row of the tile.
INLINE Share float_share(Format format, Tile tile, int half, int lower) {
    const int size = FACTS[format].unit_bytes / TILE_ROWS / 2;
    const Words *own = __builtin_assume_aligned(
        field(lane_run(format, tile, half, lower), 0, size) + lane_index() % 4 * size / 4, sizeof(Words));
    if (format == TYPE_F32)
        return (Share){(Quad)own[0], (Quad)own[1]};
    Share share;
    UNROLL
    for (int i = 0; i < 4; i++) {
        const uint16_t first = own[0][i / 2] >> i % 2 * 16, second = own[0][2 + i / 2] >> i % 2 * 16;
        share.first[i] = format == TYPE_F16 ? widen_f16(first) : from_bits((uint32_t)first << 16);
        share.second[i] = format == TYPE_F16 ? widen_f16(second) : from_bits((uint32_t)second << 16);
    }
    return share;
}

// This lane's weights, for a format that is not tiled.
INLINE Share weight_share(Format format, Tile tile, int half, int lower) {
    if (!is_stock(format))
        return float_share(format, tile, half, lower);
    const Run at = lane_run(format, tile, half, lower);
    const Pair codes = stock_codes(format, at, lane_index() % 4);
    const Affine affine = stock_affine(format, at, lane_index() % 4 / 2);
    return (Share){stock_values(format, codes.x, affine), stock_values(format, codes.y, affine)};
}

// This lane's pairs: the weights divided by 2^headroom.
INLINE Words unpack_weights(Format format, Tile tile, int half, int lower) {
    if (is_tiled(format))
        return apply_scale(format, tiled_codes(format, tile.unit, half, lower),
                           scale_code(format, tile.unit, lane_block(format, half), lower));
    const Share share = weight_share(format, tile, half, lower);
    if (format != TYPE_BF16)
        return share_to_bf16(share, 1);
    return (Words)share.first >> 16 | (Words)share.second;
}

INLINE int code_exponent(Format format) {
    return is_tiled(format) ? tiled_exponent(format) : is_stock(format) ? BYTE_EXPONENT : 0;
}

// This lane's pairs before their block's scale: the codes' values times 2^code_exponent.
INLINE Words unpack_codes(Format format, Tile tile, int half, int lower) {
    if (is_tiled(format))
        return tiled_codes(format, tile.unit, half, lower);
    if (!is_stock(format))
        return unpack_weights(format, tile, half, lower);
    const Pair codes = stock_codes(format, lane_run(format, tile, half, lower), lane_index() % 4);
    Words pairs;
    UNROLL
    for (int i = 0; i < 4; i++) {
        if (FACTS[format].zero < 128) // then the sign of each byte is a byte of zeros
            pairs[i] = permute(codes.x, codes.y, 0x8480 + 0x0101 * i);
        else
            pairs[i] = permute(permute(codes.x, codes.y, 0x5140 + i / 2 * 0x2222), 0, 0x4140 + i % 2 * 0x0202);
    }
    return pairs;
}

// The scale and minimum of one of a tile's blocks, in this lane's row.
INLINE Affine block_affine(Format format, Tile tile, unsigned block, int lower) {
    if (is_tiled(format))
        return (Affine){scale_value(format, scale_code(format, tile.unit, block, lower)), 0};
    if (!is_stock(format))
        return (Affine){1, 0};
    const unsigned in_run = FACTS[format].tile_blocks / 2;
    return stock_affine(format, lane_run(format, tile, block / in_run, lower), block % in_run);
}

INLINE void unpack_tile(Words steps[TILE_STEPS], Format format, Tile tile, Words unpack(Format, Tile, int, int)) {
    UNROLL
    for (int half = 0; half < 2; half++) {
        Words upper = unpack(format, tile, half, 0), lower = unpack(format, tile, half, 1);
        steps[2 * half] = (Words){upper.x, lower.x, upper.y, lower.y};
        steps[2 * half + 1] = (Words){upper.z, lower.z, upper.w, lower.w};
    }
}

// This lane's weights, without rounding to BF16.
INLINE Share exact_share(Format format, Tile tile, int half, int lower) {
    if (!is_tiled(format))
        return weight_share(format, tile, half, lower);
    const Words pairs = unpack_weights(format, tile, half, lower);
    const float factor = exact_power(headroom(format));
    return (Share){(Quad)(pairs << 16) * factor, (Quad)(pairs & 0xFFFF0000) * factor};
}
