// A chain of matmuls (links) for one token, which is memory-bound.
//
// A block stays on its multiprocessor for the whole chain. While it waits for the kernel before, or for the other
// blocks between two links, its rings fill with the weights that come next, so the memory does not fall idle.
// On AMD a chain has one link: HIP's graphs cannot hold a launch whose blocks may wait for each other.
#pragma once
#include "partials.h"
#include "ring.h"

// Rounds the source into shared memory, STAGED_WORDS to a tile, and leaves each warp's sum of squares. The norm's gain
// goes in here; its factor waits for the results, so that one pass over the source is enough.
INLINE void stage_source(Words *staged, float *squares, Source source, int rows, int tiles);
INLINE int first_staged(void); // the first of a tile's staged words that this lane reads
// Adds this lane's part of a tile's product to its LANE_SUMS. `kept` starts as zeros, and lasts from tile to tile.
INLINE void multiply_tile(float sums[], Words kept[2], const uint8_t *tile, const Words *staged);
INLINE void store_sums(float *row, const float sums[]);

#if IN_RECORDS
#include "one_packed.h"
#else
#include "one_widened.h"
#endif

INLINE void multiply_range(float *partials, Ring *ring, const ChainPlan *plan, const Chain *chain, int link,
                           const Words *staged) {
    const int tiles = tiles_in(chain->links[link].source.width);
    Words kept[2] = {0};
    ROLLED
    for (WarpRange at = plan->ranges[link][ring->warp]; at.chunks > 0; at.strip++, at.tile = 0) {
        const Words *shares =
            staged + (plan->strips[at.strip].source_row * tiles + at.tile) * STAGED_WORDS + first_staged();
        float sums[LANE_SUMS] = {0};
        ROLLED
        for (; at.chunks > 0 && at.tile < tiles; at.chunks--, at.tile += CHUNK_TILES) {
            const uint8_t *chunk = await_chunk(ring, &plan->strips[at.strip], at.tile);
            if (at.tile + CHUNK_TILES <= tiles) {
                UNROLL
                for (int i = 0; i < CHUNK_TILES; i++)
                    multiply_tile(sums, kept, chunk + i * TILE_BYTES, shares + i * STAGED_WORDS);
            } else {
                ROLLED
                for (int i = 0; i < tiles - at.tile; i++)
                    multiply_tile(sums, kept, chunk + i * TILE_BYTES, shares + i * STAGED_WORDS);
            }
            replace_chunk(ring, plan, chain);
            shares += CHUNK_TILES * STAGED_WORDS;
        }
        store_sums(partials + partial_row(at.strip - chain->first_strips[link], ring->warp), sums);
    }
}

// Leaves registers for a second block: the attention kernel before or after, which overlaps with this one.
KERNEL(multiply_one, STREAM_WARPS *WARP, WHOLE_TILES && !IN_RECORDS && !BLOCK_SCALED ? 2 : 1, Chain) {
    ChainPlan *plan = (ChainPlan *)shared_memory();
    Words *staged = (Words *)after_rings(plan, args);
    float *partials = (float *)((uint8_t *)staged + args->staged_bytes);

    // Only a first link fans out. It awaits the router before the next kernel may start, so a fan-in link need not.
    const Product *first = &args->links[0];
    if (first->use_of_experts == EXPERTS_FAN_OUT)
        await_inputs();
    if (first->use_of_experts != EXPERTS_NONE)
        choose_experts(plan->chosen, (int *)staged, first->routing.router, first->routing.experts,
                       first->routing.top_k);
    ROLLED
    for (int link = warp_index(); link < args->length; link += warp_count())
        partition_matmul(plan, &args->links[link], link, args->first_strips[link]);
    sync_block();

    Ring ring = start_ring(plan, args);
    ROLLED
    for (int link = warp_index(); link < args->length; link += warp_count())
        complete_link(plan, &args->links[link], link, args->first_strips[link]);

    ROLLED
    for (int link = 0; link < args->length; link++) {
        const Product *product = &args->links[link];
        const Source source = product->source;
        if (source.gain)
            prefetch_all(source.gain, source.width * sizeof(float));
        if (link + 1 == args->length)
            let_next_kernel_start();
        if (link == 0)
            await_inputs();
#if !RDNA
        else
            sync_grid(args->arrived);
#endif
        stage_source(staged, plan->squares, source,
                     product->use_of_experts == EXPERTS_FAN_IN ? product->routing.top_k : 1, tiles_in(source.width));
        sync_block();

        const int warp = lane_index() % STREAM_WARPS;
        const float norm = norm_factor(source, sum_lanes(warp < warp_count() ? plan->squares[warp] : 0, STREAM_WARPS));
        multiply_range(partials, &ring, plan, args, link, staged);
        sync_block();
        ROLLED
        for (int output = afresh(thread_index()); output < plan->groups[link] * TILE_ROWS; output += thread_count())
            write_result(product, plan->strips + args->first_strips[link], partials, output, 0, norm);
    }
}
