// A product for many tokens on NVIDIA's BF16 matrix instructions. `round_to_bf16` rounds the source first.
#pragma once
#include "batch.h"
#include "panels.h"

enum {
    BATCH_BLOCKS = WARPGROUPS && (FORMAT <= TYPE_MXFP4 || FORMAT >= TYPE_Q8_0)
        ? 2
        : 1, // otherwise shared memory or registers hold only one
    BATCH_PANELS = BATCH_TOKENS / PANEL_TOKENS,
    TOKENS_PER_COPY = BATCH_THREADS / TOKEN_PIECES,
};

// A block for each row.
KERNEL(round_to_bf16, ROW_THREADS, 1, Product) {
    const Source source = args->source;
    const int shares = tiles_in(source.width) * TILE_SHARES;
    const float *row = source.values + (size_t)block_index(X) * source.width;
    let_next_kernel_start();
    await_inputs();
    const float sum = source.gain ? row_squares((float *)shared_memory(), row, source.width) : 0;
    for (int index = thread_index(); index < shares; index += ROW_THREADS) {
        Share share = load_share(row, index, source.width);
        if (source.gain)
            share = multiply_shares(share, load_share(source.gain, index, source.width));
        Words pairs = share_to_bf16(share, norm_factor(source, sum));
        if (args->few) { // the tokens' shares in one half of a tile lie together
            ((Words *)args->rounded)[(index / 4 * args->tokens + block_index(X)) * 4 + index % 4] = pairs;
            continue;
        }
        // Pair i of lane t is word t of piece i in this half of the tile.
        uint32_t *half = args->rounded + ((size_t)block_index(X) * shares + index / 4 * 4) * 4;
        UNROLL
        for (int i = 0; i < 4; i++)
            half[4 * i + index % 4] = pairs[i];
    }
}

// What a thread copies into each stage: its part of the warp's tile, and one piece of a few tokens.
typedef struct {
    const uint8_t *strip, *codebook;
    const Words *rounded;
    unsigned first_pieces[BATCH_TOKENS / TOKENS_PER_COPY];
    int tiles, panels;
} Feed;

// A unit of several tiles outlasts a stage. Then each warp has two units, and the stages reach no further than those.
INLINE int stage_count(int panels) {
    if (UNIT_TILES > 1)
        return smaller((BATCH_SHARED - 2 * BATCH_WARPS * UNIT_BYTES) / (panels * PANEL_BYTES), UNIT_TILES + 1);
    return BATCH_SHARED / (panels * PANEL_BYTES + BATCH_WARPS * UNIT_BYTES);
}

INLINE uint8_t *stage_panels(int stage, int panels) { return shared_memory() + stage * panels * PANEL_BYTES; }

INLINE uint8_t *stage_unit(int stage, unsigned tile, int panels) {
    const int place = UNIT_TILES > 1 ? tile / UNIT_TILES % 2 : stage;
    return stage_panels(stage_count(panels), panels) + (place * BATCH_WARPS + warp_index()) * UNIT_BYTES;
}

INLINE void unpack_stage(Words steps[TILE_STEPS], const Feed *feed, int stage, int tile) {
    const Tile own = {stage_unit(stage, tile, feed->panels), (unsigned)tile % UNIT_TILES, feed->codebook};
    unpack_tile(steps, FORMAT, own, unpack_weights);
}

INLINE void fetch_stage(const Feed *feed, int stage, int tile) {
    if (tile < feed->tiles) {
        if (tile % UNIT_TILES == 0)
            fetch_unit(stage_unit(stage, tile, feed->panels), feed->strip, (unsigned)tile / UNIT_TILES);
        uint8_t *to = stage_panels(stage, feed->panels) +
                      piece_offset(thread_index() / TOKEN_PIECES, thread_index() % TOKEN_PIECES);
        UNROLL
        for (int i = 0; i < BATCH_TOKENS / TOKENS_PER_COPY; i++) {
            if (i * TOKENS_PER_COPY < feed->panels * PANEL_TOKENS)
                copy_16(to + i * TOKENS_PER_COPY * TOKEN_BYTES,
                        feed->rounded + (feed->first_pieces[i] + tile * TOKEN_PIECES));
        }
    }
    commit_copies();
}

INLINE void await_stage(int later) {
    await_copies(later);
    publish_panels();
    sync_block();
}

// Starts multiplying one tile. Once the previous tile is done, its pipeline stage is refilled and its registers take
// the next tile. Returns the next stage.
INLINE int multiply_stage(float sums[][PANEL_SUMS], const Words *steps, Words *next, const Feed *feed, int stage,
                          int tile) {
    const int stages = stage_count(feed->panels), following = stage + 1 == stages ? 0 : stage + 1;
    start_panels(sums, steps, stage_panels(stage, feed->panels), feed->panels);
    await_panels(next, 1);
    await_stage(larger(stages - 3, 0));
    fetch_stage(feed, (stage ? stage : stages) - 1, tile + stages - 1);
    if (stages == 2) // the next tile is the one just asked for
        await_stage(0);
    unpack_stage(next, feed, following, tile + 1);
    return following;
}

// Leaves [token][warp][row] results in shared memory.
INLINE void multiply_strips(const Product *product, int tokens, const int panels) {
    const int columns = product->source.width;
    const Place place = warp_place(product);
    const float factor = place.matrix.scales[block_index(Z)];
    Feed feed = {
        .strip = strip_start(place.matrix, block_index(Z), place.row, columns),
        .rounded = (const Words *)product->rounded,
        .codebook = place.matrix.codebook,
        .tiles = tiles_in(columns),
        .panels = panels,
    };
    UNROLL
    for (int i = 0; i < BATCH_TOKENS / TOKENS_PER_COPY; i++) {
        // Threads beyond the last token repeat it.
        unsigned row = output_row(product, smaller(thread_index() / TOKEN_PIECES + i * TOKENS_PER_COPY, tokens - 1));
        if (product->use_of_experts == EXPERTS_FAN_OUT)
            row /= product->routing.top_k;
        feed.first_pieces[i] = row * feed.tiles * TOKEN_PIECES + thread_index() % TOKEN_PIECES;
    }

    float sums[BATCH_PANELS][PANEL_SUMS] = {0};
    Words even[TILE_STEPS],
        odd[TILE_STEPS] = {0}; // two sets of registers, as the matrix cores read one in the background
    ROLLED
    for (int tile = 0; tile < stage_count(panels) - 1; tile++)
        fetch_stage(&feed, tile, tile);
    await_stage(stage_count(panels) - 2);
    unpack_stage(even, &feed, 0, 0);
    ROLLED
    for (int tile = 0, stage = 0; tile < feed.tiles; tile += 2) {
        stage = multiply_stage(sums, even, odd, &feed, stage, tile);
        if (tile + 1 == feed.tiles)
            break;
        stage = multiply_stage(sums, odd, even, &feed, stage, tile + 1);
    }
    collect_panels(sums, panels);
    sync_block();

    float *results =
        (float *)shared_memory() + lane_index() % 4 * 2 * RESULT_PITCH + warp_index() * TILE_ROWS + lane_index() / 4;
    UNROLL
    for (int i = 0; i < panels * PANEL_SUMS; i++)
        results[(i / 4 * 8 + i % 2) * RESULT_PITCH + i / 2 % 2 * 8] =
            sums[i / PANEL_SUMS][i % PANEL_SUMS] * exact_power(headroom(FORMAT)) * factor;
    sync_block();
}

KERNEL(multiply_batch, BATCH_THREADS, BATCH_BLOCKS, Product) {
    await_inputs();
    const int tokens = block_tokens(args);
    if (tokens <= 0)
        return;
    if (tokens <= PANEL_TOKENS)
        multiply_strips(args, tokens, 1);
    else
        multiply_strips(args, tokens, BATCH_PANELS);
    let_next_kernel_start();
    write_results(args, 0, tokens);
}
