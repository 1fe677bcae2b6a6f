// Attention with sinks, a soft cap, growing queries, a borrowed cache, chosen blocks, or heads too wide for a warp's
// registers. Compiled once for each padded head size HEAD and each CACHE_BITS. The cache is that of attention.c.
//
// The rows of an MMA tile are 16 queries that read the same key head, of one token or of neighbouring ones. In each
// round every warp scores one tile of keys, and then sums its own slices of the values of all the round's tiles.
#include "storing.h"

enum {
    ROW_WARPS = ROW_THREADS / WARP,
    WARP_SLICES = (SLICES + GENERAL_WARPS - 1) / GENERAL_WARPS,
    QUERY_PITCH = HEAD_PAIRS + 4, // the padding spreads the rows over the banks
    PARTIAL_PITCH = HEAD + PARTIAL_EXTRA,
};

typedef struct {
    Words weights[GENERAL_WARPS][WARP];
    const uint8_t *tiles[GENERAL_WARPS];
    float largest[TILE_ROWS][GENERAL_WARPS], totals[TILE_ROWS][GENERAL_WARPS];
    uint32_t queries[TILE_ROWS][QUERY_PITCH];
} Shared;
_Static_assert(sizeof(Shared) <= GENERAL_SHARED + TILE_ROWS * HEAD * sizeof(Half), "Python sets this much aside");

INLINE Attention for_row(const GeneralAttention *all, int row) {
    Attention op = all->common;
    op.span = (const SpanInputs *)((const int *)op.span + row / op.tokens * op.span_pitch);
    return op;
}

INLINE int position_of(const GeneralAttention *all, const Attention *op, int row) {
    return op->span->position + all->skipped + row % op->tokens;
}

INLINE float logarithm(float x) {
    const int exponent = (bits_of(x) >> F32_MANTISSA) - F32_BIAS;
    return exponent * (1 / LOG2_E) + small_logarithm(x * exact_power(-exponent) - 1);
}

INLINE void store_query(const GeneralAttention *all, const Attention *op, size_t index, int position, Head rotation) {
    const float growth = 1 + all->temperature * logarithm(1 + position / all->temperature_period);
    const Head query = scaled(rotated_head(op, op->query, index, rotation), growth);
    store_packed_head(op->rotated + index * HEAD_PAIRS, pack_head(IS_QUANTIZED ? hadamard(query) : query));
}

INLINE void store_key_or_value(const Attention *op, size_t row, int kv_head, bool is_value, int position,
                               Head rotation) {
    const size_t index = row * op->kv_heads + kv_head;
    const Head head = is_value ? load_head(op->value.values + index * op->value.width, op->value.width, 0)
                               : rotated_head(op, op->key, index, rotation);
    uint8_t *tile = tile_of(op, kv_head, position / TILE_KEYS);
    if (!IS_QUANTIZED)
        return store_in_cache(tile, is_value, position, pack_head(head));
    const Head watched = is_value ? (Head){0} : query_direction(op, index * (op->heads / op->kv_heads), rotation);
    store_quantized(tile, is_value, position, hadamard(head), watched,
                    (float *)shared_memory() + warp_index() * 2 * HEAD);
}

// A warp for each head (axis Y) of each row (X): the queries, then each key with its value.
KERNEL(store_general, ROW_THREADS, 1, GeneralAttention) {
    const int row = block_index(X), index = block_index(Y) * ROW_WARPS + warp_index();
    const Attention own = for_row(args, row), *op = &own;
    const int position = position_of(args, op, row), past = index - op->heads;
    const Head rotation = magnified_rotation(op, position, args->magnitude);
    let_next_kernel_start();
    await_inputs();
    if (past < 0)
        store_query(args, op, (size_t)row * op->heads + index, position, rotation);
    else if (index < args->stored_heads)
        store_key_or_value(op, row, past / 2, past % 2, position, rotation);
}

// A block's queries, counted through the heads of each token in its run.
typedef struct {
    int first_row, kv_head, group; // `group` is the number of heads that share the key head
    int first, last;
} Queries;

INLINE Queries queries_of(const GeneralAttention *all) {
    const int group = all->common.heads / all->common.kv_heads, count = all->run * group;
    const int blocks = divide_up(count, TILE_ROWS), first = block_index(X) % blocks * TILE_ROWS;
    return (Queries){block_index(X) / blocks * all->run, block_index(Z), group, first,
                     smaller(first + TILE_ROWS, count) - 1};
}

// Places past the last query repeat it.
INLINE int row_at(Queries queries, int place) {
    return queries.first_row + smaller(queries.first + place, queries.last) / queries.group;
}

INLINE size_t head_at(const Attention *op, Queries queries, int place) {
    const int head = queries.kv_head * queries.group + smaller(queries.first + place, queries.last) % queries.group;
    return (size_t)row_at(queries, place) * op->heads + head;
}

// The stretches of positions that a block reads, each within a tile: whole tiles, or else the chosen blocks and then
// the unfinished one.
typedef struct {
    const float *chosen;
    int length, count, listed, next; // `next` is the number of the first stretch that is not listed
} Stretches;

INLINE Stretches stretches_of(const GeneralAttention *all, const Attention *op, Queries queries) {
    const int first = position_of(all, op, row_at(queries, 0)), last = position_of(all, op, row_at(queries, TILE_ROWS));
    if (!all->blocks) {
        const int oldest = first_visible(op, first) / TILE_KEYS;
        return (Stretches){NULL, TILE_KEYS, last / TILE_KEYS + 1 - oldest, 0, oldest};
    }
    const int complete = (last + 1) / all->block_size, listed = smaller(complete, all->chosen);
    const float *chosen = all->blocks + (size_t)queries.first_row * all->chosen;
    return (Stretches){chosen, all->block_size, listed + ((last + 1) % all->block_size > 0), listed, complete};
}

INLINE int first_key(Stretches stretches, int index) {
    const bool is_listed = index < stretches.listed;
    return stretches.length * (is_listed ? (int)stretches.chosen[index] : stretches.next + index - stretches.listed);
}

INLINE void score_tile(float scores[MMA_SUMS], const GeneralAttention *all, const Shared *shared, const uint8_t *tile) {
    UNROLL_BY(4)
    for (int slice = 0; slice < SLICES; slice++) {
        Words query;
        UNROLL
        for (int i = 0; i < LANE_ROWS * ROW_WORDS; i++) {
            const int lower = i / ROW_WORDS, word = i % ROW_WORDS;
            query[a_word(lower, word)] = shared->queries[lane_row(lower)][8 * slice + first_word() + word * WORD_STEP];
        }
        tile_mma_f16(scores, gather(query), cached_b(tile, false, slice));
    }
    UNROLL
    for (int i = 0; i < MMA_SUMS; i++) {
        const float score = scores[i] * all->common.scale, cap = all->soft_cap;
        scores[i] = LOG2_E * (cap ? cap * (2 * sigmoid(2 * score * reciprocal(cap)) - 1) : score);
    }
}

// A lane's part of the running softmax. Its totals cover only the keys that it has scored itself.
typedef struct {
    float results[WARP_SLICES][MMA_SUMS], largest[LANE_ROWS], totals[LANE_ROWS];
} Mix;

INLINE int own_slice(int i) { return i * GENERAL_WARPS + warp_index(); }

// The whole block must call it. The first `count` warps have scored a tile.
INLINE void mix_round(Mix *mix, Shared *shared, const float scores[MMA_SUMS], const uint8_t *tile, int count) {
    UNROLL
    for (int lower = 0; lower < LANE_ROWS; lower++) {
        float top = mix->largest[lower];
        UNROLL
        for (int i = 0; i < ROW_SUMS; i++)
            top = __builtin_fmaxf(top, scores[row_sum(lower, i)]);
        top = max_of_row(top);
        if (lane_part() == 0)
            shared->largest[lane_row(lower)][warp_index()] = top;
    }
    sync_block();
    Words weights;
    UNROLL
    for (int lower = 0; lower < LANE_ROWS; lower++) {
        float top = NO_SCORE;
        UNROLL
        for (int warp = 0; warp < GENERAL_WARPS; warp++)
            top = __builtin_fmaxf(top, shared->largest[lane_row(lower)][warp]);
        const float fade = power_of_2(mix->largest[lower] - top);
        mix->largest[lower] = top, mix->totals[lower] *= fade;
        UNROLL
        for (int i = 0; i < ROW_SUMS * WARP_SLICES; i++)
            mix->results[i / ROW_SUMS][row_sum(lower, i % ROW_SUMS)] *= fade;
        UNROLL
        for (int word = 0; word < ROW_WORDS; word++) {
            const float *pair = &scores[row_sum(lower, 2 * word)];
            const float even = power_of_2(pair[0] - top), odd = power_of_2(pair[1] - top);
            mix->totals[lower] += even + odd, weights[a_word(lower, word)] = pack_f16(even, odd);
        }
    }
    shared->weights[warp_index()][lane_index()] = weights;
    if (lane_index() == 0)
        shared->tiles[warp_index()] = tile;
    sync_block();
    ROLLED
    for (int warp = 0; warp < count; warp++) {
        const Operand weight = gather(shared->weights[warp][lane_index()]);
        UNROLL
        for (int i = 0; i < WARP_SLICES; i++) {
            if (own_slice(i) < SLICES)
                tile_mma_f16(mix->results[i], weight, cached_b(shared->tiles[warp], true, own_slice(i)));
        }
    }
}

INLINE void leave_partials(const Mix *mix, const Attention *op, Queries queries, Shared *shared) {
    UNROLL
    for (int lower = 0; lower < LANE_ROWS; lower++) {
        const float total = sum_of_row(mix->totals[lower]);
        if (lane_part() == 0)
            shared->totals[lane_row(lower)][warp_index()] = total;
    }
    sync_block();
    UNROLL
    for (int lower = 0; lower < LANE_ROWS; lower++) {
        if (queries.first + lane_row(lower) > queries.last)
            continue;
        float *partial =
            op->partials + (head_at(op, queries, lane_row(lower)) * op->splits + block_index(Y)) * PARTIAL_PITCH;
        UNROLL
        for (int i = 0; i < ROW_SUMS * WARP_SLICES; i++) {
            const int slice = own_slice(i / ROW_SUMS), sum = row_sum(lower, i % ROW_SUMS);
            if (slice < SLICES)
                partial[slice * 16 + sum_column(sum)] = mix->results[i / ROW_SUMS][sum];
        }
        float total = 0;
        UNROLL
        for (int warp = 0; warp < GENERAL_WARPS; warp++)
            total += shared->totals[lane_row(lower)][warp];
        if (warp_index() == 0 && lane_part() == 0)
            partial[HEAD] = mix->largest[lower], partial[HEAD + 1] = total;
    }
}

// A block takes 16 queries (axis X) of one key head (Z), and one split of their stretches (Y).
KERNEL(attend_general, GENERAL_WARPS *WARP, 1, GeneralAttention) {
    Shared *shared = (Shared *)shared_memory();
    const Queries queries = queries_of(args);
    const Attention own = for_row(args, queries.first_row), *op = &own;
    const Stretches stretches = stretches_of(args, op, queries);
    const int each = larger(divide_up(stretches.count, op->splits), GENERAL_WARPS);
    const int end = smaller((block_index(Y) + 1) * each, stretches.count);
    let_next_kernel_start();
    await_inputs();
    for (int place = warp_index(); place < TILE_ROWS; place += GENERAL_WARPS)
        store_packed_head(shared->queries[place],
                          load_packed_head(op->rotated + head_at(op, queries, place) * HEAD_PAIRS));
    sync_block();

    Mix mix = {0};
    int positions[LANE_ROWS];
    UNROLL
    for (int lower = 0; lower < LANE_ROWS; lower++)
        mix.largest[lower] = NO_SCORE, positions[lower] = position_of(args, op, row_at(queries, lane_row(lower)));
    ROLLED
    for (int first = block_index(Y) * each; first < end; first += GENERAL_WARPS) {
        const bool exists = first + warp_index() < end;
        const int start = first_key(stretches, exists ? first + warp_index() : first);
        const uint8_t *tile = tile_of(op, queries.kv_head, start / TILE_KEYS);
        float scores[MMA_SUMS] = {0};
        if (exists)
            score_tile(scores, args, shared, tile);
        UNROLL
        for (int i = 0; i < MMA_SUMS; i++) {
            const int key = start / TILE_KEYS * TILE_KEYS + sum_column(i), position = positions[sum_lower(i)];
            const bool is_listed = exists && key >= start && key < start + stretches.length;
            if (!is_listed || key > position || key < first_visible(op, position))
                scores[i] = -INFINITE;
        }
        mix_round(&mix, shared, scores, tile, smaller(end - first, GENERAL_WARPS));
    }
    leave_partials(&mix, op, queries, shared);
}

// Merges the splits and the sink. A warp for each head (axis Y) of each row (X).
KERNEL(join_general, ROW_THREADS, 1, GeneralAttention) {
    const Attention *op = &args->common;
    const int head = block_index(Y) * ROW_WARPS + warp_index();
    const size_t index = (size_t)block_index(X) * op->heads + head;
    let_next_kernel_start();
    await_inputs();
    if (head >= op->heads)
        return;
    float top = args->sinks ? args->sinks[head] * LOG2_E : NO_SCORE, total = args->sinks ? 1 : 0;
    Head sums = {0};
    ROLLED
    for (int split = 0; split < op->splits; split++) {
        const float *partial = op->partials + (index * op->splits + split) * PARTIAL_PITCH;
        const float next = __builtin_fmaxf(top, partial[HEAD]), fade = power_of_2(top - next);
        const float weight = power_of_2(partial[HEAD] - next);
        top = next, total = total * fade + partial[HEAD + 1] * weight;
        const Head own = scaled(load_head(partial, HEAD, 0), weight);
        UNROLL
        for (int i = 0; i < LANE_PAIRS; i++)
            sums.first[i] = sums.first[i] * fade + own.first[i], sums.second[i] = sums.second[i] * fade + own.second[i];
    }
    sums = scaled(sums, reciprocal(total));
    store_numbers(op->out + index * op->value.width, op->value.width, IS_QUANTIZED ? hadamard(sums) : sums);
}
