// A chain of products for one token, bound by the reading of the weights.
//
// A block stays on its multiprocessor for the whole chain. While it waits for the kernel before, or for the other
// blocks between two links, its rings fill with the weights that come next, so the memory does not fall idle.
#pragma once
#include "partials.h"
#include "ring.h"

// Activations are multiplied by 2^LIFT, so that their products with the tiny unpacked codes are normal F32 numbers.
enum { LIFT = -CODE_EXPONENT / 2 };

// The norm's gain goes in here; its factor waits for the results, so that one pass over the source is enough.
INLINE void stage_source(Words *staged, float *squares, Source source, int rows, int tiles) {
    enum { AT_ONCE = 4 };
    const int shares = tiles * TILE_SHARES, thread = afresh(thread_index());
    float sum = 0;
    if (source.gain) {
        ROLLED
        for (int index = thread; index < shares; index += thread_count()) {
            Share share = load_share(source.values, index, source.width);
            staged[index] =
                narrow_share(multiply_shares(share, load_share(source.gain, index, source.width)), exact_power(LIFT));
            sum += sum_of_squares(share);
        }
        sum = sum_lanes(sum, WARP);
    } else if (WHOLE_TILES ||
               source.width % TILE_COLUMNS == 0) { // the rows join up, and several loads can be in flight
        ROLLED
        for (int first = thread; first < rows * shares; first += AT_ONCE * thread_count()) {
            Share loaded[AT_ONCE] = {0};
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                if (first + i * thread_count() < rows * shares)
                    loaded[i] = load_share(source.values, first + i * thread_count(), rows * tiles * TILE_COLUMNS);
            }
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                if (first + i * thread_count() < rows * shares)
                    staged[first + i * thread_count()] = narrow_share(loaded[i], exact_power(LIFT));
            }
        }
    } else {
        ROLLED
        for (int index = thread; index < rows * shares; index += thread_count())
            staged[index] =
                narrow_share(load_share(source.values + index / shares * source.width, index % shares, source.width),
                             exact_power(LIFT));
    }
    if (lane_index() == 0)
        squares[warp_index()] = sum;
}

// Adds this lane's part of a tile's product to the sums of rows g and g + 8.
//
// The matrix instruction's eight columns keep the blocks apart: column 2b has the activations of block b and zeros
// elsewhere. So lane 4g + b ends up with block b's sums, and has only two scales to apply.
INLINE void multiply_tile(float sums[2], Words halves[2], const uint8_t *tile, const Words *shares) {
    Words steps[TILE_STEPS];
    float products[4] = {0};
    UNROLL
    for (int half = 0; half < 2; half++) {
        if (lane_index() / 4 == 2 * lane_block(half))
            halves[half] = shares[half * TILE_SHARES / 2];
    }
    unpack_tile(steps, tile, unpack_codes);
    UNROLL
    for (int step = 0; step < TILE_STEPS; step++)
        mma_bf16(products, steps[step], halves[step / 2][step % 2 * 2], halves[step / 2][step % 2 * 2 + 1]);
    UNROLL
    for (int lower = 0; lower < 2; lower++)
        sums[lower] += products[2 * lower] * exact_power(-CODE_EXPONENT - LIFT) *
                       block_scale(tile, lane_index() % TILE_BLOCKS, lower);
}

INLINE void multiply_stretch(float *partials, Ring *ring, const StreamNotes *notes, const Chain *chain, int link,
                             const Words *staged) {
    const int tiles = tiles_in(chain->links[link].source.width);
    Words halves[2] = {0};
    ROLLED
    for (Stretch at = notes->stretches[link][ring->warp]; at.chunks > 0; at.strip++, at.tile = 0) {
        const Words *shares =
            staged + (notes->strips[at.strip].source_row * tiles + at.tile) * TILE_SHARES + lane_index() % 4;
        float sums[2] = {0};
        ROLLED
        for (; at.chunks > 0 && at.tile < tiles; at.chunks--, at.tile += CHUNK_TILES) {
            const uint8_t *chunk = await_chunk(ring);
            if (at.tile + CHUNK_TILES <= tiles) {
                UNROLL
                for (int i = 0; i < CHUNK_TILES; i++)
                    multiply_tile(sums, halves, chunk + i * TILE_BYTES, shares + i * TILE_SHARES);
            } else {
                ROLLED
                for (int i = 0; i < tiles - at.tile; i++)
                    multiply_tile(sums, halves, chunk + i * TILE_BYTES, shares + i * TILE_SHARES);
            }
            replace_chunk(ring, notes, chain);
            shares += CHUNK_TILES * TILE_SHARES;
        }
        float *row = partials + partial_row(at.strip - chain->first_strips[link], ring->warp);
        UNROLL
        for (int lower = 0; lower < 2; lower++) {
            float sum = sum_lanes(sums[lower], TILE_BLOCKS);
            if (lane_index() % 4 == 0)
                row[8 * lower + lane_index() / 4] = sum;
        }
    }
}

// Registers for two blocks: the second half is left to the attention before or after, which starts alongside.
KERNEL(multiply_one, STREAM_WARPS *WARP, WHOLE_TILES ? 2 : 1, Chain) {
    StreamNotes *notes = (StreamNotes *)shared_memory();
    Words *staged = (Words *)after_rings(notes, args);
    float *partials = (float *)((uint8_t *)staged + args->staged_bytes);

    // Only a first link fans out. It waits for the router before the next kernel may start, so fanning in need not.
    const Product *first = &args->links[0];
    if (first->use_of_experts == EXPERTS_FAN_OUT)
        await_inputs();
    if (first->use_of_experts != EXPERTS_NONE)
        choose_experts(notes->chosen, (int *)staged, first->routing.router, first->routing.experts,
                       first->routing.top_k);
    ROLLED
    for (int link = warp_index(); link < args->length; link += warp_count())
        deal_link(notes, &args->links[link], link, args->first_strips[link]);
    sync_block();

    Ring ring = start_ring(notes, args);
    ROLLED
    for (int link = warp_index(); link < args->length; link += warp_count())
        complete_link(notes, &args->links[link], link, args->first_strips[link]);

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
        else
            sync_grid(args->arrived);
        stage_source(staged, notes->squares, source,
                     product->use_of_experts == EXPERTS_FAN_IN ? product->routing.top_k : 1, tiles_in(source.width));
        sync_block();

        const int warp = lane_index() % STREAM_WARPS;
        const float norm = norm_factor(source, sum_lanes(warp < warp_count() ? notes->squares[warp] : 0, STREAM_WARPS));
        multiply_stretch(partials, &ring, notes, args, link, staged);
        sync_block();
        ROLLED
        for (int output = afresh(thread_index()); output < notes->groups[link] * TILE_ROWS; output += thread_count())
            write_result(product, notes->strips + args->first_strips[link], partials, output, 0, norm);
    }
}
