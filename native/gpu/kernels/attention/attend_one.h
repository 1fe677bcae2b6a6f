// Attention for one token, in one kernel.
//
// A block takes up to 8 query heads (axis Y) of one KV head (Z), and one split of the positions (X). Splits that a
// short context does not need exit at once; of several, the last to finish merges them. In each round, every warp
// scores one tile, and then sums its own slices of the values of all the round's tiles.
#pragma once
#include "heads.h"

enum {
    SPLIT_THREADS = SPLIT_WARPS * WARP,
    WARP_SLICES = (SLICES + SPLIT_WARPS - 1) / SPLIT_WARPS,
    FEWEST_TILES = 2 * SPLIT_WARPS, // per split: merging costs more than a second round
    QUERY_PITCH = HEAD_PAIRS + 4,   // the padding spreads the heads over the banks
    PARTIAL_PITCH = HEAD + PARTIAL_EXTRA,
};
static const unsigned KV_TILE_BYTES = KV_TILE_WORDS * sizeof(Words);

typedef float Scores __attribute__((ext_vector_type(ROW_SUMS), may_alias));

typedef struct {
    Scores scores[2][SPLIT_THREADS];
    uint32_t queries[SPLIT_HEADS][QUERY_PITCH];
    int arrived;
} SplitShared;
_Static_assert(sizeof(SplitShared) <= (RDNA ? RDNA_SPLIT_SHARED : SPLIT_SHARED), "Python sets this much aside");

// Merges the splits' partial results, with one warp for each head.
INLINE void join_splits(const Attention *op, int head, int splits) {
    const float *partials = op->partials + (size_t)head * block_count(X) * PARTIAL_PITCH;
    float top = NO_SCORE, total = 0, sums[HEAD / WARP] = {0};
    UNROLL_BY(8)
    for (int split = 0; split < splits; split++) {
        const float *partial = partials + split * PARTIAL_PITCH;
        float next = __builtin_fmaxf(top, partial[HEAD]), fade = power_of_2(top - next),
              weight = power_of_2(partial[HEAD] - next);
        top = next;
        total = total * fade + partial[HEAD + 1] * weight;
        UNROLL
        for (int i = 0; i < HEAD / WARP; i++)
            sums[i] = sums[i] * fade + partial[i * WARP + lane_index()] * weight;
    }
    UNROLL
    for (int i = 0; i < HEAD / WARP; i++) {
        if (i * WARP + lane_index() < op->value.width)
            op->out[head * op->value.width + i * WARP + lane_index()] = sums[i] * reciprocal(total);
    }
}

KERNEL(attend_one, SPLIT_THREADS, HEAD > 128 ? 1 : 2, Attention) {
    SplitShared *shared = (SplitShared *)shared_memory();
    const int position = args->span->position, oldest = first_visible(args, position), g = lane_row(0);
    const int all_tiles = position / TILE_KEYS + 1 - oldest / TILE_KEYS;
    const int split_tiles = larger(divide_up(all_tiles, block_count(X)), FEWEST_TILES),
              splits = divide_up(all_tiles, split_tiles);
    let_next_kernel_start();
    if (block_index(X) >= splits)
        return;
    const int first_tile = oldest / TILE_KEYS + block_index(X) * split_tiles;
    const int tiles = smaller(split_tiles, all_tiles - block_index(X) * split_tiles);
    const int kv_head = block_index(Z), group = args->heads / args->kv_heads;
    const int first_head = kv_head * group + block_index(Y) * SPLIT_HEADS,
              heads = smaller(SPLIT_HEADS, group - block_index(Y) * SPLIT_HEADS);
    ROLLED
    for (unsigned at = thread_index() * CACHE_LINE; at < smaller(tiles, 2 * FEWEST_TILES) * KV_TILE_BYTES;
         at += SPLIT_THREADS * CACHE_LINE)
        prefetch((const uint8_t *)tile_of(args, kv_head, first_tile + at / KV_TILE_BYTES) + at % KV_TILE_BYTES);
    if (args->query.gain)
        prefetch_all(args->query.gain, args->query.width * sizeof(float));
    if (args->key.gain)
        prefetch_all(args->key.gain, args->key.width * sizeof(float));
    Head rotation = rotation_at(args, position);
    await_inputs();

    // Blocks that share a key head all store the same new key and value, and each reads only after its own store.
    if (warp_index() < heads)
        store_query(shared->queries[warp_index()], args, 0, first_head + warp_index(), rotation);
    if (block_index(X) == splits - 1 && warp_index() == SPLIT_WARPS - 1)
        store_key(args, 0, kv_head, position, rotation);
    if (block_index(X) == splits - 1 && warp_index() == SPLIT_WARPS - 2)
        store_value(args, 0, kv_head, position);
    sync_block();

    // Row g of the MMA tiles is a head, and rows 8 to 15 are not used.
    const uint32_t *query = shared->queries[smaller(g, heads - 1)] + first_word();
    float results[WARP_SLICES][MMA_SUMS] = {0}, largest = NO_SCORE, total = 0;
    for (int round = 0; round * SPLIT_WARPS < tiles; round++) {
        // Tiles past the split's end repeat its last, and get no weight.
        const int own_tile = round * SPLIT_WARPS + warp_index();
        const Words *own_keys = tile_of(args, kv_head, first_tile + smaller(own_tile, tiles - 1));
        Words keys[SLICES], values[SPLIT_WARPS][WARP_SLICES];
        UNROLL
        for (int slice = 0; slice < SLICES; slice++)
            keys[slice] = own_keys[slice * WARP + lane_index()];
        UNROLL
        for (int tile = 0; tile < SPLIT_WARPS; tile++) {
            const Words *from =
                tile_of(args, kv_head, first_tile + smaller(round * SPLIT_WARPS + tile, tiles - 1)) + VALUES_AT;
            UNROLL
            for (int i = 0; i < WARP_SLICES; i++)
                values[tile][i] = from[(i * SPLIT_THREADS + thread_index()) % VALUES_AT];
        }

        float products[MMA_SUMS] = {0};
        UNROLL
        for (int slice = 0; slice < SLICES; slice++) {
            Words a = 0;
            UNROLL
            for (int word = 0; word < ROW_WORDS; word++)
                a[a_word(0, word)] = query[8 * slice + word * WORD_STEP];
            tile_mma_f16(products, gather(a), gather(keys[slice]));
        }
        Scores own, *scores = shared->scores[round % 2];
        UNROLL
        for (int i = 0; i < ROW_SUMS; i++) {
            int key = (first_tile + own_tile) * TILE_KEYS + sum_column(row_sum(0, i));
            own[i] = own_tile < tiles && key >= oldest && key <= position ? products[row_sum(0, i)] * score_scale(args)
                                                                          : -INFINITE;
        }
        scores[thread_index()] = own;
        sync_block();

        float top = largest;
        UNROLL
        for (int i = 0; i < ROW_SUMS * SPLIT_WARPS; i++)
            top = __builtin_fmaxf(top, scores[i / ROW_SUMS * WARP + lane_index()][i % ROW_SUMS]);
        top = max_of_row(top);
        float fade = power_of_2(largest - top);
        largest = top;
        total *= fade;
        UNROLL
        for (int i = 0; i < ROW_SUMS * WARP_SLICES; i++)
            results[i / ROW_SUMS][row_sum(0, i % ROW_SUMS)] *= fade;
        UNROLL
        for (int tile = 0; tile < SPLIT_WARPS; tile++) {
            Scores weights = scores[tile * WARP + lane_index()];
            UNROLL
            for (int i = 0; i < ROW_SUMS; i++)
                total += weights[i] = power_of_2(weights[i] - top);
            Words a = 0;
            UNROLL
            for (int word = 0; word < ROW_WORDS; word++)
                a[a_word(0, word)] = pack_f16(weights[2 * word], weights[2 * word + 1]);
            UNROLL
            for (int i = 0; i < WARP_SLICES; i++)
                tile_mma_f16(results[i], gather(a), gather(values[tile][i]));
        }
    }
    total = sum_of_row(total);

    const int size = args->value.width;
    float *partial = args->partials + ((size_t)(first_head + g) * block_count(X) + block_index(X)) * PARTIAL_PITCH;
    float *out = splits > 1 ? partial : args->out + (first_head + g) * size,
          factor = splits > 1 ? 1 : reciprocal(total);
    UNROLL
    for (int i = 0; i < ROW_SUMS * WARP_SLICES; i++) {
        const int sum = row_sum(0, i % ROW_SUMS),
                  number = (i / ROW_SUMS * SPLIT_WARPS + warp_index()) * 16 + sum_column(sum);
        if (g < heads && number < size)
            out[number] = results[i / ROW_SUMS][sum] * factor;
    }
    if (splits == 1)
        return;
    if (g < heads && lane_part() == 0 && warp_index() == 0)
        partial[HEAD] = largest, partial[HEAD + 1] = total;
    sync_block();
    if (thread_index() == 0) {
        fence_device();
        shared->arrived = count_up(&args->arrivals[first_head]) + 1;
        fence_device();
        if (shared->arrived == splits)
            args->arrivals[first_head] = 0;
    }
    sync_block();
    if (shared->arrived == splits && warp_index() < heads)
        join_splits(args, first_head + warp_index(), splits);
}
