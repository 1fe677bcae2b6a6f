// Attention for many tokens: `store_heads` fills the cache, and `attend_batch` runs through it with a running softmax.
#pragma once
#include "cache.h"

enum {
    QUERY_THREADS = QUERY_WARPS * WARP,
    STEP_TILES = RDNA ? 256 / HEAD
    : HEAD > 128      ? 2
                      : 4, // what the registers hold beside a warp's queries and results
    STEP_WORDS = STEP_TILES * KV_TILE_BYTES / sizeof(Words),
};
_Static_assert(2 * STEP_WORDS * sizeof(Words) <= (RDNA ? RDNA_QUERY_SHARED : QUERY_SHARED),
               "two steps are in shared memory at a time");
_Static_assert(PAGE_TILES % STEP_TILES == 0, "a step lies within a page");

INLINE void fetch_step(const Attention *op, int kv_head, int step) {
    Words *to = (Words *)shared_memory() + step % 2 * STEP_WORDS + thread_index();
    const Words *from = (const Words *)tile_of(op, kv_head, step * STEP_TILES) + thread_index();
    UNROLL
    for (int at = 0; at < STEP_WORDS; at += QUERY_THREADS) {
        if (STEP_WORDS % QUERY_THREADS == 0 || at + thread_index() < STEP_WORDS)
            copy_16(to + at, from + at);
    }
    commit_copies();
}

// A block takes one head (axis X) of 64 tokens (Y, the longest rows first). The rows of each MMA tile are tokens.
KERNEL(attend_batch, QUERY_THREADS, 1, Attention) {
    enum { STEP_KEYS = STEP_TILES * TILE_KEYS, BLOCK_TOKENS = QUERY_WARPS * TILE_ROWS };
    const int head = block_index(X), kv_head = head / (args->heads / args->kv_heads);
    const int first_token = (block_count(Y) - 1 - block_index(Y)) * BLOCK_TOKENS, start = args->span->position;
    const int token = first_token + warp_index() * TILE_ROWS + lane_row(0);
    const int last_position = start + smaller(first_token + BLOCK_TOKENS, args->tokens) - 1;
    const int first_step = first_visible(args, start + first_token) / STEP_KEYS, last_step = last_position / STEP_KEYS;
    await_inputs();
    fetch_step(args, kv_head, first_step);

    Words queries[SLICES];
    UNROLL
    for (int lower = 0; lower < LANE_ROWS; lower++) {
        const uint32_t *pairs =
            args->rotated + ((size_t)smaller(token + 8 * lower, args->tokens - 1) * args->heads + head) * HEAD_PAIRS +
            first_word();
        UNROLL
        for (int i = 0; i < SLICES * ROW_WORDS; i++)
            queries[i / ROW_WORDS][a_word(lower, i % ROW_WORDS)] = pairs[i / ROW_WORDS * 8 + i % ROW_WORDS * WORD_STEP];
    }

    float results[SLICES][MMA_SUMS] = {0}, largest[2] = {NO_SCORE, NO_SCORE}, totals[2] = {0};
    for (int step = first_step; step <= last_step; step++) {
        await_copies(0);
        sync_block();
        if (step < last_step)
            fetch_step(args, kv_head, step + 1);
        const uint8_t *tiles = shared_memory() + step % 2 * STEP_TILES * KV_TILE_BYTES;

        float scores[STEP_TILES][MMA_SUMS] = {0};
        UNROLL
        for (int slice = 0; slice < SLICES; slice++) {
            const Operand query = gather(queries[slice]);
            UNROLL
            for (int tile = 0; tile < STEP_TILES; tile++)
                tile_mma_f16(scores[tile], query, cached_b(tiles + tile * KV_TILE_BYTES, false, slice));
        }
        UNROLL
        for (int i = 0; i < MMA_SUMS * STEP_TILES; i++)
            scores[i / MMA_SUMS][i % MMA_SUMS] *= score_scale(args);
        if ((step + 1) * STEP_KEYS > start + first_token || step * STEP_KEYS < first_visible(args, last_position)) {
            UNROLL
            for (int i = 0; i < MMA_SUMS * STEP_TILES; i++) {
                const int tile = i / MMA_SUMS, sum = i % MMA_SUMS;
                int key = step * STEP_KEYS + tile * TILE_KEYS + sum_column(sum),
                    position = start + token + sum_lower(sum) * 8;
                if (key > position || key < first_visible(args, position))
                    scores[tile][sum] = -INFINITE;
            }
        }

        Words weights[STEP_TILES];
        UNROLL
        for (int lower = 0; lower < LANE_ROWS; lower++) {
            float top = largest[lower];
            UNROLL
            for (int i = 0; i < ROW_SUMS * STEP_TILES; i++)
                top = __builtin_fmaxf(top, scores[i / ROW_SUMS][row_sum(lower, i % ROW_SUMS)]);
            top = max_of_row(top);
            float fade = power_of_2(largest[lower] - top);
            largest[lower] = top;
            totals[lower] *= fade;
            UNROLL
            for (int i = 0; i < ROW_SUMS * SLICES; i++)
                results[i / ROW_SUMS][row_sum(lower, i % ROW_SUMS)] *= fade;
            UNROLL
            for (int i = 0; i < ROW_WORDS * STEP_TILES; i++) {
                const float *pair = &scores[i / ROW_WORDS][row_sum(lower, i % ROW_WORDS * 2)];
                float even = power_of_2(pair[0] - top), odd = power_of_2(pair[1] - top);
                totals[lower] += even + odd;
                weights[i / ROW_WORDS][a_word(lower, i % ROW_WORDS)] = pack_f16(even, odd);
            }
        }
        UNROLL
        for (int tile = 0; tile < STEP_TILES; tile++) {
            const Operand weight = gather(weights[tile]);
            UNROLL
            for (int slice = 0; slice < SLICES; slice++)
                tile_mma_f16(results[slice], weight, cached_b(tiles + tile * KV_TILE_BYTES, true, slice));
        }
    }
    let_next_kernel_start();

    const int size = args->out_width;
    UNROLL
    for (int lower = 0; lower < LANE_ROWS; lower++) {
        float factor = reciprocal(sum_of_row(totals[lower]));
        float *out = args->out + ((size_t)(token + 8 * lower) * args->heads + head) * size + sum_column(0);
        UNROLL
        for (int i = 0; i < ROW_SUMS * SLICES; i++) {
            const int sum = row_sum(lower, i % ROW_SUMS), past = i / ROW_SUMS * 16 + columns_past_first(sum);
            if (token + 8 * lower < args->tokens && past + sum_column(0) < size)
                out[past] = results[i / ROW_SUMS][sum] * factor;
        }
    }
}
