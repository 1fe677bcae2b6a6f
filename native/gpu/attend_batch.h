// Attention for many tokens: `store_heads` fills the cache, and `attend_batch` runs through it with a running softmax.
#pragma once
#include "heads.h"

enum {
    QUERY_THREADS = QUERY_WARPS * WARP,
    STEP_PAGES = HEAD > 128 ? 2 : 4, // what the registers hold beside a warp's queries and results
    STEP_WORDS = STEP_PAGES * PAGE_WORDS,
};
_Static_assert(2 * STEP_WORDS * sizeof(Words) <= QUERY_SHARED, "two steps are in shared memory at a time");

// A warp for each head (axis Y) of each token (X): the queries, then the keys, then the values.
KERNEL(store_heads, ROW_THREADS, 1, Attention) {
    const int token = block_index(X), head = block_index(Y) * (ROW_THREADS / WARP) + warp_index();
    const int position = *args->position + token;
    let_next_kernel_start();
    Head rotation = rotation_at(args, position);
    await_inputs();
    if (head < args->heads)
        store_query(args->turned + ((size_t)token * args->heads + head) * HEAD_PAIRS, args, token, head, rotation);
    else if (head < args->heads + args->kv_heads)
        store_key(args, token, head - args->heads, position, rotation);
    else if (head < args->heads + 2 * args->kv_heads)
        store_value(args, token, head - args->heads - args->kv_heads, position);
}

INLINE void fetch_step(const Attention *op, int kv_head, int step) {
    Words *to = (Words *)shared_memory() + step % 2 * STEP_WORDS + thread_index();
    const Words *from = page_of(op, kv_head, step * STEP_PAGES) + thread_index();
    UNROLL
    for (int at = 0; at < STEP_WORDS; at += QUERY_THREADS)
        copy_16(to + at, from + at);
    commit_copies();
}

// A block takes one head (axis X) of 64 tokens (Y, the longest rows first). A lane has two tokens, 8 apart.
KERNEL(attend_batch, QUERY_THREADS, 1, Attention) {
    enum { STEP_KEYS = STEP_PAGES * PAGE_KEYS, BLOCK_TOKENS = QUERY_WARPS * TILE_ROWS };
    const int head = block_index(X), kv_head = head / (args->heads / args->kv_heads), t = lane_index() % 4;
    const int first_token = (block_count(Y) - 1 - block_index(Y)) * BLOCK_TOKENS, start = *args->position;
    const int token = first_token + warp_index() * TILE_ROWS + lane_index() / 4;
    const int last_position = start + smaller(first_token + BLOCK_TOKENS, args->tokens) - 1;
    const int first_step = first_visible(args, start + first_token) / STEP_KEYS, last_step = last_position / STEP_KEYS;
    await_inputs();
    fetch_step(args, kv_head, first_step);

    Words queries[SLICES];
    UNROLL
    for (int lower = 0; lower < 2; lower++) {
        const uint32_t *pairs =
            args->turned + ((size_t)smaller(token + 8 * lower, args->tokens - 1) * args->heads + head) * HEAD_PAIRS + t;
        UNROLL
        for (int slice = 0; slice < SLICES; slice++)
            queries[slice][lower] = pairs[8 * slice], queries[slice][lower + 2] = pairs[8 * slice + 4];
    }

    float results[2 * SLICES][4] = {0}, largest[2] = {NO_SCORE, NO_SCORE}, totals[2] = {0};
    for (int step = first_step; step <= last_step; step++) {
        await_copies(0);
        sync_block();
        if (step < last_step)
            fetch_step(args, kv_head, step + 1);
        const Words *pages = (const Words *)shared_memory() + step % 2 * STEP_WORDS + lane_index();

        float scores[2 * STEP_PAGES][4] = {0};
        UNROLL
        for (int slice = 0; slice < SLICES; slice++) {
            UNROLL
            for (int page = 0; page < STEP_PAGES; page++) {
                Words keys = pages[page * PAGE_WORDS + slice * WARP];
                mma_f16(scores[2 * page], queries[slice], keys.x, keys.y);
                mma_f16(scores[2 * page + 1], queries[slice], keys.z, keys.w);
            }
        }
        UNROLL
        for (int i = 0; i < 8 * STEP_PAGES; i++)
            scores[i / 4][i % 4] *= score_scale(args);
        if ((step + 1) * STEP_KEYS > start + first_token || step * STEP_KEYS < first_visible(args, last_position)) {
            UNROLL
            for (int i = 0; i < 8 * STEP_PAGES; i++) {
                int key = step * STEP_KEYS + i / 4 * 8 + 2 * t + i % 2, position = start + token + i / 2 % 2 * 8;
                if (key > position || key < first_visible(args, position))
                    scores[i / 4][i % 4] = -INFINITE;
            }
        }

        Words weights[STEP_PAGES];
        UNROLL
        for (int lower = 0; lower < 2; lower++) {
            float top = largest[lower];
            UNROLL
            for (int i = 0; i < 4 * STEP_PAGES; i++)
                top = __builtin_fmaxf(top, scores[i / 2][2 * lower + i % 2]);
            top = max_lanes(top, 4);
            float fade = power_of_2(largest[lower] - top);
            largest[lower] = top;
            totals[lower] *= fade;
            UNROLL
            for (int i = 0; i < 4 * SLICES; i++)
                results[i / 2][2 * lower + i % 2] *= fade;
            UNROLL
            for (int i = 0; i < 2 * STEP_PAGES; i++) {
                float even = power_of_2(scores[i][2 * lower] - top), odd = power_of_2(scores[i][2 * lower + 1] - top);
                totals[lower] += even + odd;
                weights[i / 2][i % 2 * 2 + lower] = pack_f16(even, odd);
            }
        }
        UNROLL
        for (int page = 0; page < STEP_PAGES; page++) {
            UNROLL
            for (int slice = 0; slice < SLICES; slice++) {
                Words values = pages[page * PAGE_WORDS + VALUES_AT + slice * WARP];
                mma_f16(results[2 * slice], weights[page], values.x, values.y);
                mma_f16(results[2 * slice + 1], weights[page], values.z, values.w);
            }
        }
    }
    let_next_kernel_start();

    const int size = args->value.width;
    UNROLL
    for (int lower = 0; lower < 2; lower++) {
        float factor = reciprocal(sum_lanes(totals[lower], 4));
        float *out = args->out + ((size_t)(token + 8 * lower) * args->heads + head) * size + 2 * t;
        UNROLL
        for (int i = 0; i < 4 * SLICES; i++) {
            if (token + 8 * lower < args->tokens && i / 2 * 8 + 2 * t + i % 2 < size)
                out[i / 2 * 8 + i % 2] = results[i / 2][2 * lower + i % 2] * factor;
        }
    }
}
