// A product for many tokens whose source `round_rows` has rounded into records.
//
// Each lane loads its own codes from global memory, and the block shares the records. Both are loaded a tile ahead,
// into registers, so that one barrier to a tile is enough.
#pragma once
#include "../routing.h"
#include "batch.h"
#include "record_mma.h"

#if defined(ACTIVATIONS_FP8) || defined(ACTIVATIONS_FP4)
enum { HAS_TOKEN_SCALE = true };
#else
enum { HAS_TOKEN_SCALE = false };
#endif

enum {
    RECORD_PIECES = sizeof(Record) / sizeof(Words),
    TOKEN_THREADS = BATCH_THREADS / BATCH_TOKENS,
    THREAD_PIECES = (RECORD_PIECES + TOKEN_THREADS - 1) / TOKEN_THREADS,
    ROW_WARPS = ROW_THREADS / WARP,
};

// The expert that this block's row goes to. The whole block must call it. `room` follows what `row_squares` used.
INLINE int expert_of_row(const RecordProduct *job, int *room) {
    const Routing *routing = &job->product.routing;
    if (job->product.use_of_experts == EXPERTS_NONE)
        return 0;
    const float *router = routing->router + (size_t)(block_index(X) / routing->top_k) * routing->experts;
    choose_experts(room, room + routing->top_k, router, routing->experts, routing->top_k);
    return room[block_index(X) % routing->top_k];
}

// The row's largest magnitude after the gain. The whole block must call it. `sizes` holds a float for each warp.
INLINE float largest_in_row(float *sizes, Source source, const float *row, int shares) {
    float size = 0, squares = 0;
    for (int index = thread_index(); index < shares; index += ROW_THREADS)
        size = larger_size(size, largest_in_shares(gained_share(source, row, index, &squares), 1));
    size = largest_in_lanes(size, WARP);
    if (lane_index() == 0)
        sizes[warp_index()] = size;
    sync_block();
    return largest_in_lanes(sizes[lane_index() % ROW_WARPS], ROW_WARPS);
}

// A block for each row.
KERNEL(round_rows, ROW_THREADS, 1, RecordProduct) {
    const Source source = args->product.source;
    const int shares = tiles_in(source.width) * TILE_SHARES;
    const int source_row = args->by_choice ? block_index(X) / args->product.routing.top_k : block_index(X);
    const float *row = source.values + (size_t)source_row * source.width;
    float *room = (float *)shared_memory(), limit = 0, squares = 0;
    let_next_kernel_start();
    await_inputs();
    const float factor = source.gain ? norm_factor(source, row_squares(room, row, source.width)) : 1;
    if (HAS_TOKEN_SCALE && args->limits)
        limit = args->limits[expert_of_row(args, (int *)room + 2 * ROW_WARPS)];
    if (HAS_TOKEN_SCALE && limit == 0)
        limit = largest_in_row(room + ROW_WARPS, source, row, shares) * factor;
    for (int index = thread_index(); index - lane_index() < shares; index += ROW_THREADS) {
        const Share share = gained_share(source, row, index, &squares);
        Record *record =
            (Record *)args->product.rounded + ((size_t)(index / TILE_SHARES) * args->rows + block_index(X));
        round_share(index < shares ? record : NULL, index % TILE_SHARES,
                    (Share){share.first * factor, share.second * factor}, limit);
    }
}

// What a thread has loaded for the next tile.
typedef struct {
    Packed packed;
    Words pieces[THREAD_PIECES];
} Ahead;

INLINE int piece_index(int i) { return i * TOKEN_THREADS + thread_index() % TOKEN_THREADS; }

INLINE Ahead load_ahead(Tile tile, const Record *record) {
    Ahead ahead = {.packed = load_packed(tile)};
    UNROLL
    for (int i = 0; i < THREAD_PIECES; i++)
        ahead.pieces[i] = ((const Words *)record)[smaller(piece_index(i), RECORD_PIECES - 1)];
    return ahead;
}

INLINE Record *stage_of(int tile) { return (Record *)shared_memory() + tile % 2 * BATCH_TOKENS; }

INLINE void multiply_strips(const RecordProduct *job, int tokens, const int squares) {
    const Product *product = &job->product;
    const Place place = warp_place(product);
    const int tiles = tiles_in(product->source.width), token = thread_index() / TOKEN_THREADS;
    unsigned row = output_row(product, smaller(token, tokens - 1)); // threads beyond the last token repeat it
    if (product->use_of_experts == EXPERTS_FAN_OUT && !job->by_choice)
        row /= product->routing.top_k;
    const uint8_t *weights = strip_start(place.matrix, block_index(Z), place.row, product->source.width);
    const Record *record = (const Record *)product->rounded + row;

    float sums[BATCH_TOKENS / MMA_SIZE][MMA_SUMS] = {0};
    Ahead ahead = load_ahead(tile_at(weights, 0, place.matrix.codebook), record);
    ROLLED
    for (int tile = 0; tile < tiles; tile++) {
        const Packed packed = ahead.packed;
        UNROLL
        for (int i = 0; i < THREAD_PIECES; i++) {
            if (piece_index(i) < RECORD_PIECES)
                ((Words *)(stage_of(tile) + token))[piece_index(i)] = ahead.pieces[i];
        }
        sync_block();
        if (tile + 1 < tiles)
            record += job->rows;
        ahead = load_ahead(tile_at(weights, smaller(tile + 1, tiles - 1), place.matrix.codebook), record);
        multiply_mma_tiles(sums, squares, &packed, stage_of(tile));
    }
    let_next_kernel_start();

    const float factor = place.matrix.scales[block_index(Z)];
    UNROLL
    for (int i = 0; i < squares * MMA_SUMS; i++) {
        const Record *own = stage_of(tiles - 1) + i / MMA_SUMS * MMA_SIZE + sum_column(i % MMA_SUMS);
        float *sum = &sums[i / MMA_SUMS][i % MMA_SUMS];
        *sum = *sum * (HAS_TOKEN_SCALE ? own->tail.scales[0] : 1) * RECORD_UNIT * factor;
    }
    UNROLL
    for (int start = 0; start < squares * MMA_SIZE; start += RECORD_RESULTS) {
        float *results = (float *)shared_memory() + warp_index() * TILE_ROWS;
        sync_block();
        UNROLL
        for (int i = 0; i < smaller(squares, RECORD_RESULTS / MMA_SIZE) * MMA_SUMS; i++) {
            const int mma_tile = i / MMA_SUMS, sum = i % MMA_SUMS;
            results[(mma_tile * MMA_SIZE + sum_column(sum)) * RESULT_PITCH + lane_row(sum_lower(sum))] =
                sums[start / MMA_SIZE + mma_tile][sum];
        }
        sync_block();
        write_results(product, start, smaller(tokens - start, RECORD_RESULTS));
    }
}

KERNEL(multiply_records, BATCH_THREADS, 1, RecordProduct) {
    await_inputs();
    const int tokens = block_tokens(&args->product);
    if (tokens > RECORD_RESULTS)
        multiply_strips(args, tokens, BATCH_TOKENS / MMA_SIZE);
    else if (tokens > MMA_SIZE)
        multiply_strips(args, tokens, RECORD_RESULTS / MMA_SIZE);
    else if (tokens > 0)
        multiply_strips(args, tokens, 1);
}
