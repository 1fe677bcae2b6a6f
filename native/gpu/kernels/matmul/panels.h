// A warp's tile of weights times panels of 64 tokens x 64 columns of BF16 in shared memory.
//
// A token's row is eight pieces of 16 bytes. Piece p lies at p xor (token mod 8), so that the same piece of eight
// tokens covers all the banks. Warpgroup instructions know this order as the 128-byte swizzle.
#pragma once
#include "../weights/weights.h"

enum { TOKEN_BYTES = 2 * TILE_COLUMNS, TOKEN_PIECES = TOKEN_BYTES / 16, PANEL_BYTES = PANEL_TOKENS * TOKEN_BYTES };

INLINE int piece_offset(int token, int piece) { return token * TOKEN_BYTES + (piece ^ (token & 7)) * 16; }

#if WARPGROUPS
INLINE void publish_panels(void) { publish_to_warpgroups(); }

INLINE void start_panels(float sums[][PANEL_SUMS], const Words steps[TILE_STEPS], const uint8_t *shared, int panels) {
    // In units of 16 bytes: the address, and from bit 32 the distance between groups of 8 tokens. Bit 62 is the
    // swizzle.
    const uint64_t layout = 1ull << 62 | (uint64_t)(8 * TOKEN_PIECES) << 32;
    uint32_t address = shared_offset(shared) / 16;
    warpgroup_begin();
    UNROLL
    for (int step = 0; step < TILE_STEPS; step++) {
        UNROLL
        for (int panel = 0; panel < panels; panel++)
            warpgroup_mma(sums[panel], steps[step], layout | (address + panel * (PANEL_BYTES / 16) + 2 * step));
    }
    warpgroup_commit();
}

// Waits for the product of `steps`, while `later` ones go on.
INLINE void await_panels(const Words steps[TILE_STEPS], int later) {
    warpgroup_await(later);
    UNROLL
    for (int step = 0; step < TILE_STEPS; step++)
        hold_operand(steps[step]);
}

INLINE void collect_panels(float sums[][PANEL_SUMS], int panels) {
    warpgroup_await(0);
    UNROLL
    for (int i = 0; i < panels * PANEL_SUMS; i++)
        hold_sum(&sums[i / PANEL_SUMS][i % PANEL_SUMS]);
}
#else
INLINE void publish_panels(void) {}

INLINE void start_panels(float sums[][PANEL_SUMS], const Words steps[TILE_STEPS], const uint8_t *shared, int panels) {
    UNROLL
    for (int half = 0; half < 2; half++) {
        const uint8_t *piece = shared + piece_offset(lane_index() % 8, 4 * half + lane_index() / 8);
        UNROLL
        for (int token = 0; token < panels * PANEL_TOKENS; token += 8) {
            Words b = load_matrices(piece + token * TOKEN_BYTES);
            float *four = &sums[token / PANEL_TOKENS][token % PANEL_TOKENS / 2];
            mma_bf16(four, steps[2 * half], b.x, b.y);
            mma_bf16(four, steps[2 * half + 1], b.z, b.w);
        }
    }
}

INLINE void await_panels(const Words steps[TILE_STEPS], int later) { (void)steps, (void)later; }
INLINE void collect_panels(float sums[][PANEL_SUMS], int panels) { (void)sums, (void)panels; }
#endif
