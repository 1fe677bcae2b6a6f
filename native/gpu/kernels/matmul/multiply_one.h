// A matmul for one token on AMD, by dot products of bytes or in F32. Lanes read their codes from global memory.
//
// AMD cannot copy in the background, and HIP's graphs cannot hold a launch whose blocks may wait for each other, so it
// has no chains.
#pragma once
#include "partials.h"
#include "rounding.h"

// Rounds the source into shared memory, and leaves each warp's sum of squares. The norm's gain goes in here; its factor
// waits for the results, so that one pass over the source is enough.
INLINE void stage_source(Record *staged, float *squares, Source source, int rows) {
    const int shares = tiles_in(source.width) * TILE_SHARES;
    float sum = 0;
    ROLLED
    for (int index = thread_index(); index - lane_index() < rows * shares; index += thread_count()) {
        const bool exists = index < rows * shares;
        const int row = rows > 1 && exists ? (unsigned)index / shares : 0;
        const Share share = gained_share(source, source.values + row * source.width, index - row * shares, &sum);
        round_share(exists ? staged + index / TILE_SHARES : NULL, index % TILE_SHARES, share, 0);
    }
    sum = sum_lanes(sum, WARP);
    if (lane_index() == 0)
        squares[warp_index()] = sum;
}

// Adds this lane's part of a tile's product to `sum`.
INLINE float multiply_tile(float sum, Tile tile, const Record *staged) {
    const Packed packed = load_packed(tile);
    UNROLL
    for (int block = 0; block < TILE_BLOCKS; block++) {
        const Word *words = staged->words + block * BLOCK * ACTIVATION_BITS / 32;
#ifdef ACTIVATIONS_INT8
        int product = 0;
        UNROLL
        for (int run = 0; run < BLOCK_RUNS; run++)
            product = dot_int8(integer_bytes(&packed, block, run), words[run_column(lane_part(), run) / 4], product);
        sum += product * packed_scale(&packed, block, 0) * staged->tail.scales[block * BLOCK / 32];
#else
        UNROLL
        for (int run = 0; run < BLOCK_RUNS; run++) {
            const Quad weights = run_values(&packed, block, run);
            const Word *pairs = words + run_column(lane_part(), run) / 2;
            UNROLL
            for (int i = 0; i < 4; i++)
                sum += weights[i] * from_bits(pairs[i / 2] >> i % 2 * 16 << 16);
        }
#endif
    }
    return sum;
}

INLINE void multiply_range(float *partials, const StreamPlan *plan, const Product *product, const Record *staged) {
    const int tiles = tiles_in(product->source.width), warp = uniform(warp_index());
    const uint8_t *codebook = product->matrices[0].codebook;
    ROLLED
    for (WarpRange at = plan->ranges[warp]; at.chunks > 0; at.strip++, at.tile = 0) {
        const Strip *strip = &plan->strips[at.strip];
        const Record *records = staged + strip->source_row * tiles + at.tile;
        float sum = 0;
        ROLLED
        for (; at.chunks > 0 && at.tile < tiles; at.chunks--, at.tile += CHUNK_TILES, records += CHUNK_TILES) {
            const uint8_t *chunk = in_global_memory(tile_at(strip->start, at.tile, NULL).unit);
            if (at.tile + CHUNK_TILES <= tiles) {
                UNROLL
                for (int i = 0; i < CHUNK_TILES; i++)
                    sum = multiply_tile(sum, tile_at(chunk, i, codebook), records + i);
            } else {
                ROLLED
                for (int i = 0; i < tiles - at.tile; i++)
                    sum = multiply_tile(sum, tile_at(chunk, i, codebook), records + i);
            }
        }
        sum = sum_of_row(sum) * INTEGER_UNIT;
        if (lane_part() == 0)
            partials[partial_row(at.strip, warp) + lane_row(0)] = sum;
    }
}

KERNEL(multiply_one, STREAM_WARPS *WARP, 1, Stream) {
    const Product *product = &args->product;
    const Routing *routing = &product->routing;
    StreamPlan *plan = (StreamPlan *)shared_memory();
    Record *staged = (Record *)(plan + 1);
    float *partials = (float *)((uint8_t *)staged + args->staged_bytes);
    if (product->use_of_experts != EXPERTS_NONE)
        choose_experts(plan->chosen, (int *)staged, routing->router, routing->experts, routing->top_k);
    if (warp_index() == 0)
        partition_matmul(plan, product);
    sync_block();
    if (warp_index() == 0)
        complete_strips(plan, product);
    stage_source(staged, plan->squares, product->source,
                 product->use_of_experts == EXPERTS_FAN_IN ? routing->top_k : 1);
    sync_block();

    const float norm =
        norm_factor(product->source, sum_lanes(plan->squares[lane_index() % STREAM_WARPS], STREAM_WARPS));
    multiply_range(partials, plan, product, staged);
    sync_block();
    ROLLED
    for (int output = afresh(thread_index()); output < plan->groups * TILE_ROWS; output += thread_count())
        write_result(product, plan->strips, partials, output, 0, norm);
}
