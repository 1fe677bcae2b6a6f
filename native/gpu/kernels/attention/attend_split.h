// Attention for one token, by a block of its own or IN_CHAIN.
//
// SPLIT_WARPS warps take up to 8 query heads of one KV head, and one split of the positions. Of several splits, the
// last to finish merges them. In each round, every warp scores and weighs one tile, and then sums its own slices of the
// values of all the round's tiles. The first round's tiles are loaded before the token is there, so its own key and
// value do not come from the cache: the last split starts its sums with them. Only a quantized cache has them already.
#pragma once
#include "cache.h"

#if IN_CHAIN
#include "../chain/mailboxes.h"
#include "../chain/shared_memory.h"

INLINE void sync_split(void) { sync_warps(ATTENTION_BARRIER, SPLIT_WARPS * WARP); }
#else
INLINE void sync_split(void) { sync_block(); }
INLINE void deliver(float *mailbox, float *out, int index, float value) {
    (void)mailbox;
    if (out)
        out[index] = value;
}
#endif

enum {
    SPLIT_THREADS = SPLIT_WARPS * WARP,
    WARP_SLICES = (SLICES + SPLIT_WARPS - 1) / SPLIT_WARPS,
    FEWEST_TILES = 2 * SPLIT_WARPS, // per split: merging costs more than a second round
    QUERY_PITCH = HEAD_PAIRS + 4,   // the padding spreads the heads over the banks
    PARTIAL_PITCH = HEAD + PARTIAL_EXTRA,
};

typedef uint32_t Weights __attribute__((ext_vector_type(ROW_WORDS), may_alias));

typedef struct {
    Weights weights[SPLIT_WARPS][WARP];
    float largest[SPLIT_HEADS][SPLIT_WARPS], totals[SPLIT_HEADS][SPLIT_WARPS]; // of each head in each warp's tile
    uint32_t queries[SPLIT_HEADS][QUERY_PITCH];
    uint32_t own_key[HEAD_PAIRS], own_value[HEAD_PAIRS];
    float own_scores[SPLIT_HEADS];
    int arrived;
} SplitShared;

// Merges the splits' partial results, with one warp for each head.
INLINE void join_splits(const Attention *op, float *mailbox, int head, int splits) {
    const float *partials = op->partials + (size_t)head * op->splits * PARTIAL_PITCH;
    const int lane = lane_index();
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
            sums[i] = sums[i] * fade + partial[i * WARP + lane] * weight;
    }
    UNROLL
    for (int i = 0; i < HEAD / WARP; i++) {
        if (i * WARP + lane < op->out_width)
            deliver(mailbox, op->out, head * op->out_width + i * WARP + lane, sums[i] * reciprocal(total));
    }
}

typedef struct {
    int index, count; // `count` is how many splits this position needs
    int kv_head, first_head, heads;
    int position, oldest, first_tile, tiles;
} Split;

INLINE int head_groups(const Attention *op) { return divide_up((unsigned)op->heads / op->kv_heads, SPLIT_HEADS); }
INLINE int parts_of_attention(const Attention *op) { return op->splits * op->kv_heads * head_groups(op); }

// The parts are numbered with all the first splits first.
INLINE Split split_of(const Attention *op, unsigned part) {
    const unsigned groups = head_groups(op), group = (unsigned)op->heads / op->kv_heads, first = part % groups;
    const unsigned position = op->span->position, oldest = first_visible(op, position);
    const int all_tiles = position / TILE_KEYS + 1 - oldest / TILE_KEYS;
    const int split_tiles = larger(divide_up(all_tiles, op->splits), FEWEST_TILES);
    const int index = part / groups / op->kv_heads, kv_head = part / groups % op->kv_heads;
    return (Split){
        .index = index,
        .count = divide_up(all_tiles, split_tiles),
        .kv_head = kv_head,
        .first_head = kv_head * group + first * SPLIT_HEADS,
        .heads = smaller(SPLIT_HEADS, group - first * SPLIT_HEADS),
        .position = position,
        .oldest = oldest,
        .first_tile = oldest / TILE_KEYS + index * split_tiles,
        .tiles = smaller(split_tiles, all_tiles - index * split_tiles),
    };
}

// What one warp can work out before the token is there.
typedef struct {
    float cosines[HEAD_PAIRS], sines[HEAD_PAIRS];
    const uint8_t *tiles[SPLIT_WARPS]; // of the first round
    Split split;
} SplitStart;
_Static_assert(sizeof(SplitShared) + sizeof(SplitStart) <= SPLIT_SHARED, "Python sets this much aside");

// Tiles past the split's end repeat its last, and get no weight.
INLINE const uint8_t *split_tile(const Attention *op, Split split, int tile) {
    return tile_of(op, split.kv_head, split.first_tile + smaller(tile, split.tiles - 1));
}

INLINE void prepare_split(SplitStart *start, const Attention *op, Split split) {
    const Head rotation = rotation_at(op, split.position);
    const uint8_t *own = split_tile(op, split, lane_index());
    if (lane_index() < SPLIT_WARPS)
        start->tiles[lane_index()] = own;
    if (lane_index() == 0)
        start->split = split;
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++)
        start->cosines[i * WARP + lane_index()] = rotation.first[i],
                                  start->sines[i * WARP + lane_index()] = rotation.second[i];
    UNROLL_BY(8)
    for (unsigned at = 0; at < KV_TILE_BYTES; at += CACHE_LINE) {
        if (lane_index() < split.tiles)
            prefetch(own + at);
    }
    if (op->query.gain)
        prefetch_all(op->query.gain, op->query.width * sizeof(float));
    if (op->key.gain)
        prefetch_all(op->key.gain, op->key.width * sizeof(float));
}

// A warp's operands in one round.
typedef struct {
    Words keys[SLICES], values[SPLIT_WARPS][WARP_SLICES];
} Cached;

INLINE void load_keys(Cached *cached, const Attention *op, const SplitStart *start, int first) {
    const uint8_t *keys = first ? split_tile(op, start->split, first + warp_index()) : start->tiles[warp_index()];
    UNROLL
    for (int slice = 0; slice < SLICES; slice++)
        cached->keys[slice] = cached_operand(keys, false, slice, lane_index());
}

INLINE void load_values(Cached *cached, const Attention *op, const SplitStart *start, int first) {
    UNROLL
    for (int tile = 0; tile < SPLIT_WARPS; tile++) {
        const uint8_t *from = first ? split_tile(op, start->split, first + tile) : start->tiles[tile];
        UNROLL
        for (int i = 0; i < WARP_SLICES; i++)
            cached->values[tile][i] =
                cached_operand(from, true, (unsigned)(i * SPLIT_WARPS + warp_index()) % SLICES, lane_index());
    }
}

typedef struct {
    Head query, key, value;
} Token;

#if IN_CHAIN
// The places are worked out first, so that a look at the mailboxes takes little longer than the loads.
INLINE Token await_token(const Attention *op, int head, int kv_head) {
    enum { EACH = 2 * LANE_PAIRS };
    const int size = op->value.width;
    const float *mailboxes[3] = {op->query.values, op->key.values, op->value.values};
    unsigned places[3 * EACH];
    bool exists[3 * EACH];
    UNROLL
    for (int i = 0; i < 3 * EACH; i++) {
        const int which = i / EACH,
                  number = paired_number(i % LANE_PAIRS, i / LANE_PAIRS % 2, which < 2 ? split_pairs(op) : 0);
        exists[i] = number < size;
        places[i] = mailbox_place((which ? kv_head : head) * size + (exists[i] ? number : 0));
    }
    float values[3 * EACH];
    for (;; idle()) {
        uint32_t least = ~0u;
        UNROLL
        for (int i = 0; i < 3 * EACH; i++)
            least = __builtin_elementwise_min(
                least, bits_of(values[i] = peek_word(mailboxes[i / EACH] + (unsigned)afresh(places[i]))));
        if (least)
            break;
    }
    Head heads[3];
    UNROLL
    for (int i = 0; i < 3 * EACH; i++)
        (i / LANE_PAIRS % 2 ? heads[i / EACH].second : heads[i / EACH].first)[i % LANE_PAIRS] =
            exists[i] ? values[i] : 0;
    return (Token){heads[0], heads[1], heads[2]};
}
#else
INLINE Token await_token(const Attention *op, int head, int kv_head) {
    const int size = op->value.width;
    await_inputs();
    return (Token){load_head(op->query.values + head * size, size, split_pairs(op)),
                   load_head(op->key.values + kv_head * size, size, split_pairs(op)),
                   load_head(op->value.values + kv_head * size, size, 0)};
}
#endif

// A warp for each head leaves its query in shared memory, with its score for the token's own key.
INLINE void share_token(const Attention *op, const SplitStart *start, SplitShared *shared) {
    const Head gains[2] = {gain_of(op, op->query), gain_of(op, op->key)};
    const int head = start->split.first_head + smaller(warp_index(), start->split.heads - 1);
    const Token token = await_token(op, head, start->split.kv_head);
    Head rotation;
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        rotation.first[i] = start->cosines[i * WARP + lane_index()];
        rotation.second[i] = start->sines[i * WARP + lane_index()];
    }
    const Head query = turned(token.query, gains[0], rotation), key = turned(token.key, gains[1], rotation);
    // The three sums go across the warp side by side.
    float sums[3] = {lane_product(token.query, token.query), lane_product(token.key, token.key),
                     lane_product(query, key)};
    UNROLL
    for (int i = 0; i < 3 * 5; i++)
        sums[i % 3] += shuffle_xor(sums[i % 3], 1 << i / 3);
    const float of_query = norm_factor(op->query, sums[0]), of_key = norm_factor(op->key, sums[1]);
    store_packed_head(shared->queries[warp_index()], pack_head(scaled(query, of_query)));
    if (warp_index() == 0)
        store_packed_head(shared->own_key, pack_head(scaled(key, of_key)));
    if (warp_index() == 1)
        store_packed_head(shared->own_value, pack_head(token.value));
    if (lane_index() == 0)
        shared->own_scores[warp_index()] =
            start->split.index == start->split.count - 1 ? sums[2] * of_query * of_key * score_scale(op) : -INFINITE;
    sync_split();
}

// After `store_heads`, which has left the queries.
INLINE void share_stored_token(Cached *cached, const Attention *op, const SplitStart *start, SplitShared *shared) {
    const int head = start->split.first_head + smaller(warp_index(), start->split.heads - 1);
    await_inputs();
    store_packed_head(shared->queries[warp_index()], load_packed_head(op->rotated + head * HEAD_PAIRS));
    load_keys(cached, op, start, 0);
    load_values(cached, op, start, 0);
    if (warp_index() == 0)
        store_packed_head(shared->own_value, (PackedHead){0});
    if (lane_index() == 0)
        shared->own_scores[warp_index()] = -INFINITE;
    sync_split();
}

// The number of the head that one of a lane's results is for.
INLINE int result_number(int i) {
    return (i / ROW_SUMS * SPLIT_WARPS + warp_index()) * 16 + sum_column(row_sum(0, i % ROW_SUMS));
}

// Row g of the MMA tiles is a head, and rows 8 to 15 are not used.
INLINE int lane_head(void) { return lane_row(0) % SPLIT_HEADS; }

// A lane's part of the running softmax.
typedef struct {
    float results[WARP_SLICES][MMA_SUMS], largest, total;
} Mix;

// Two sets of sums halve the chain of instructions that wait for each other.
INLINE void score_tile(float scores[ROW_SUMS], const Cached *cached, const SplitShared *shared) {
    const uint32_t *query = shared->queries[lane_head()] + first_word();
    float products[2][MMA_SUMS] = {0};
    UNROLL
    for (int slice = 0; slice < SLICES; slice++) {
        Words a = 0;
        UNROLL
        for (int word = 0; word < ROW_WORDS; word++)
            a[a_word(0, word)] = query[8 * slice + word * WORD_STEP];
        tile_mma_f16(products[slice % 2], gather(a), gather(cached->keys[slice]));
    }
    UNROLL
    for (int i = 0; i < ROW_SUMS; i++)
        scores[i] = products[0][row_sum(0, i)] + products[1][row_sum(0, i)];
}

// Takes in the round of tiles from `first` on. The first round starts from the token's own key and value.
INLINE void mix_round(Mix *mix, const Attention *op, Split split, SplitShared *shared, const Cached *cached,
                      int first) {
    const int tile = first + warp_index(), g = lane_head();
    const bool speaks = lane_part() == 0 && lane_row(0) < SPLIT_HEADS;
    float scores[ROW_SUMS], top = NO_SCORE;
    score_tile(scores, cached, shared);
    UNROLL
    for (int i = 0; i < ROW_SUMS; i++) {
        const int key = (split.first_tile + tile) * TILE_KEYS + sum_column(row_sum(0, i));
        const bool is_seen = tile < split.tiles && key >= split.oldest && key < split.position + IS_QUANTIZED;
        top = __builtin_fmaxf(top, scores[i] = is_seen ? scores[i] * score_scale(op) : -INFINITE);
    }
    top = max_of_row(top);
    if (speaks)
        shared->largest[g][warp_index()] = top;
    sync_split();

    const Quad *tops = (const Quad *)shared->largest[g], *totals = (const Quad *)shared->totals[g];
    const Quad four = __builtin_elementwise_maxnum(tops[0], tops[1]);
    const float before = first ? mix->largest : shared->own_scores[g];
    top = __builtin_fmaxf(__builtin_fmaxf(__builtin_fmaxf(four.x, four.y), __builtin_fmaxf(four.z, four.w)), before);
    float total = 0;
    Weights weights;
    UNROLL
    for (int word = 0; word < ROW_WORDS; word++) {
        const float even = power_of_2(scores[2 * word] - top), odd = power_of_2(scores[2 * word + 1] - top);
        total += even + odd, weights[word] = pack_f16(even, odd);
    }
    shared->weights[warp_index()][lane_index()] = weights;
    total = sum_of_row(total);
    if (speaks)
        shared->totals[g][warp_index()] = total;
    const float fade = power_of_2(before - top);
    UNROLL
    for (int i = 0; i < ROW_SUMS * WARP_SLICES; i++)
        mix->results[i / ROW_SUMS][row_sum(0, i % ROW_SUMS)] *= fade;
    sync_split();

    float more[WARP_SLICES][MMA_SUMS] = {0};
    UNROLL
    for (int other = 0; other < SPLIT_WARPS; other++) {
        Words a = 0;
        UNROLL
        for (int word = 0; word < ROW_WORDS; word++)
            a[a_word(0, word)] = shared->weights[other][lane_index()][word];
        UNROLL
        for (int i = 0; i < WARP_SLICES; i++)
            tile_mma_f16(other % 2 ? more[i] : mix->results[i], gather(a), gather(cached->values[other][i]));
    }
    UNROLL
    for (int i = 0; i < ROW_SUMS * WARP_SLICES; i++)
        mix->results[i / ROW_SUMS][row_sum(0, i % ROW_SUMS)] += more[i / ROW_SUMS][row_sum(0, i % ROW_SUMS)];
    const Quad sums = totals[0] + totals[1];
    mix->largest = top, mix->total = mix->total * fade + ((sums.x + sums.y) + (sums.z + sums.w));
}

// Leaves this split's results for the last to finish, which merges them all.
INLINE void hand_in(const Mix *mix, const Attention *op, Split split, SplitShared *shared, float *mailbox) {
    const int g = lane_row(0);
    float *partial = op->partials + ((size_t)(split.first_head + g) * op->splits + split.index) * PARTIAL_PITCH;
    UNROLL
    for (int i = 0; i < ROW_SUMS * WARP_SLICES; i++) {
        if (g < split.heads && result_number(i) < HEAD)
            partial[result_number(i)] = mix->results[i / ROW_SUMS][row_sum(0, i % ROW_SUMS)];
    }
    if (g < split.heads && lane_part() == 0 && warp_index() == 0)
        partial[HEAD] = mix->largest, partial[HEAD + 1] = mix->total;
    sync_split();
    if (thread_index() == 0) {
        fence_device();
        shared->arrived = count_up(&op->arrivals[split.first_head]) + 1;
        fence_device();
        if (shared->arrived == split.count)
            op->arrivals[split.first_head] = 0;
    }
    sync_split();
    if (shared->arrived == split.count && warp_index() < split.heads)
        join_splits(op, mailbox, split.first_head + warp_index(), split.count);
}

INLINE void attend_split(const Attention *op, const SplitStart *start, SplitShared *shared, float *const *mailboxes) {
    Cached cached;
    if (IS_QUANTIZED) {
        share_stored_token(&cached, op, start, shared);
    } else {
        load_keys(&cached, op, start, 0);
        load_values(&cached, op, start, 0);
        share_token(op, start, shared);
    }
    const Split split = start->split;
    Mix mix = {.total = 1};
    UNROLL
    for (int i = 0; i < ROW_SUMS * WARP_SLICES; i++)
        mix.results[i / ROW_SUMS][row_sum(0, i % ROW_SUMS)] =
            widen_f16(((const Half *)shared->own_value)[(unsigned)result_number(i) % HEAD]);
    mix_round(&mix, op, split, shared, &cached, 0);
    ROLLED
    for (int first = SPLIT_WARPS; first < split.tiles; first += SPLIT_WARPS) {
        load_keys(&cached, op, start, first);
        load_values(&cached, op, start, first);
        mix_round(&mix, op, split, shared, &cached, first);
    }
    float *mailbox = IN_CHAIN ? mailboxes[0] : NULL;
    if (split.count > 1)
        hand_in(&mix, op, split, shared, mailbox);
    const int size = op->out_width, first_output = (split.first_head + lane_row(0)) * size;
    const float factor = reciprocal(mix.total);
    float *out = op->out;
    UNROLL
    for (int i = 0; i < ROW_SUMS * WARP_SLICES; i++) {
        const bool exists = split.count == 1 && lane_row(0) < split.heads && result_number(i) < size;
        deliver(exists ? mailbox : NULL, exists ? out : NULL, first_output + result_number(i),
                mix.results[i / ROW_SUMS][row_sum(0, i % ROW_SUMS)] * factor);
    }
    // Other blocks may be reading this position, but they give it no weight.
    if (!IS_QUANTIZED && split.index == split.count - 1 && warp_index() < 2)
        store_in_cache(tile_of(op, split.kv_head, split.position / TILE_KEYS), warp_index(), split.position,
                       load_packed_head(warp_index() ? shared->own_value : shared->own_key));
}
