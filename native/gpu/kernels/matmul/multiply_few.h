// A matmul without experts for up to FEW_TOKENS tokens, which is still memory-bound.
//
// Each warp streams its weights through a ring. The activations would not fit beside those, so they come from the L2
// cache.
#pragma once
#include "partials.h"
#include "ring.h"

enum { OCTETS = FEW_TOKENS / 8 }; // a matrix instruction takes eight tokens

INLINE void multiply_chunk(float sums[OCTETS][4], const Ring *ring, const Product *product, int tile, int count) {
    // The loads start before the wait for the weights.
    const int half_pitch = product->tokens * TILE_SHARES / 2;
    const Words *rounded = (const Words *)product->rounded + 2 * tile * half_pitch + lane_index();
    Words halves[2 * CHUNK_TILES][OCTETS] = {0};
    UNROLL
    for (int half = 0; half < 2 * CHUNK_TILES; half++) {
        UNROLL
        for (int octet = 0; octet < OCTETS; octet++) {
            if (half < 2 * count && octet * WARP + lane_index() < half_pitch)
                halves[half][octet] = rounded[half * half_pitch + octet * WARP];
        }
    }
    const uint8_t *chunk = await_chunk(ring);
    UNROLL
    for (int i = 0; i < CHUNK_TILES; i++) {
        if (i >= count)
            continue;
        Words steps[TILE_STEPS];
        unpack_tile(steps, FORMAT, tile_at(chunk, i, product->matrices[0].codebook), unpack_weights);
        UNROLL
        for (int step = 0; step < TILE_STEPS; step++) {
            UNROLL
            for (int octet = 0; octet < OCTETS; octet++) {
                const Words pairs = halves[2 * i + step / 2][octet];
                mma_bf16(sums[octet], steps[step], pairs[step % 2 * 2], pairs[step % 2 * 2 + 1]);
            }
        }
    }
}

KERNEL(multiply_few, STREAM_WARPS *WARP, 1, Stream) {
    const Product *product = &args->product;
    StreamPlan *plan = (StreamPlan *)shared_memory();
    float *partials = (float *)after_rings(plan, args);
    let_next_kernel_start();
    if (warp_index() == 0)
        partition_matmul(plan, product);
    sync_block();
    Ring ring = start_ring(plan, args);
    if (warp_index() == 0)
        complete_strips(plan, product);
    const int tiles = tiles_in(product->source.width), outputs = plan->groups * TILE_ROWS;
    const int token_pitch = partial_row(plan->groups * parts_of_group(product), warp_count());
    await_inputs();

    ROLLED
    for (WarpRange at = plan->ranges[ring.warp]; at.chunks > 0; at.strip++, at.tile = 0) {
        float sums[OCTETS][4] = {0};
        ROLLED
        for (; at.chunks > 0 && at.tile < tiles; at.chunks--, at.tile += CHUNK_TILES) {
            multiply_chunk(sums, &ring, product, at.tile, tiles - at.tile);
            replace_chunk(&ring, plan, args);
        }
        const int lane = OVERLAP ? lane_index() : afresh(lane_index()); // sm_80 has no register to spare for it
        float *row = partials + partial_row(at.strip, ring.warp) + lane / 4;
        UNROLL
        for (int i = 0; i < 4 * OCTETS; i++) {
            const int token = i / 4 * 8 + lane % 4 * 2 + i % 2;
            if (token < product->tokens)
                row[token * token_pitch + i / 2 % 2 * 8] = sums[i / 4][i % 4];
        }
    }
    sync_block();

    ROLLED
    for (unsigned index = thread_index(); (int)index < product->tokens * outputs; index += thread_count()) {
        const int token = index / outputs;
        write_result(product, plan->strips, partials + token * token_pitch, index % outputs, token,
                     exact_power(headroom(FORMAT)));
    }
}
