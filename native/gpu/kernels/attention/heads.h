// Normalizes and rotates heads, and stores them in the F16 KV cache, padded with zeros to HEAD numbers.
//
// A tile holds 16 positions of one head: the keys, then the values. Each is a run of slices for 16 numbers of the head,
// and a slice is 16 bytes for each lane: the b operand of a 16 x 16 MMA, as it will be loaded.
// Keys and queries are stored as RoPE's pairs, since their order does not matter to a dot product.
#pragma once
#include "../vendor/mma.h"

enum {
    HEAD_PAIRS = HEAD / 2,
    LANE_PAIRS = HEAD_PAIRS / WARP,
    SLICES = HEAD / 16,
    VALUES_AT = SLICES * WARP, // in a tile, in Words
    KV_TILE_WORDS = 2 * VALUES_AT,
    PAGE_TILES = PAGE_TOKENS / TILE_KEYS,
};

// A lane's part of a head: pairs lane, lane + 32 and so on.
typedef struct {
    float first[LANE_PAIRS], second[LANE_PAIRS];
} Head;

INLINE Words *tile_of(const Attention *op, int kv_head, unsigned tile) {
    const unsigned head_page = op->span->pages[tile / PAGE_TILES] * op->kv_heads + kv_head;
    return (Words *)op->cache + (size_t)(head_page * PAGE_TILES + tile % PAGE_TILES) * KV_TILE_WORDS;
}

// Loads a head as RoPE pairs. The first `split` pairs have elements `split` apart, and the rest are neighbours.
INLINE Head load_head(const float *values, int size, int split) {
    Head head;
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        int pair = i * WARP + lane_index(), first = pair < split ? pair : 2 * pair;
        int second = first + (pair < split ? split : 1);
        head.first[i] = first < size ? values[first] : 0;
        head.second[i] = second < size ? values[second] : 0;
    }
    return head;
}

INLINE int split_pairs(const Attention *op) { return op->interleaved ? 0 : op->pairs; }

// RoPE's cosines (`first`) and sines (`second`) at a position.
INLINE Head rotation_at(const Attention *op, int position) {
    // 2 pi as the sum of two floats, so that whole turns come off a large angle without loss.
    const float turn = 6.28318548f, turn_rest = -1.74845553e-7f;
    Head rotation;
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        int pair = i * WARP + lane_index();
        float angle = pair < op->pairs ? position * op->frequencies[pair] : 0,
              turns = __builtin_rintf(angle * (1 / turn));
        angle = __builtin_fmaf(-turns, turn_rest, __builtin_fmaf(-turns, turn, angle));
        rotation.first[i] = cosine(angle), rotation.second[i] = sine(angle);
    }
    return rotation;
}

// Packs two F16s, clamped: infinity in the cache would spoil even the tokens that give it no weight.
INLINE uint32_t pack_finite(float low, float high) {
    const float largest = 65504;
    return pack_f16(__builtin_fminf(__builtin_fmaxf(low, -largest), largest),
                    __builtin_fminf(__builtin_fmaxf(high, -largest), largest));
}

// One warp normalizes head `index` of the queries or keys, and applies RoPE.
INLINE void rotate_head(uint32_t pairs[LANE_PAIRS], const Attention *op, Source source, size_t index, Head rotation) {
    Head head = load_head(source.values + index * source.width, source.width, split_pairs(op));
    if (source.gain) {
        Head gain = load_head(source.gain, source.width, split_pairs(op));
        float squares = 0;
        UNROLL
        for (int i = 0; i < LANE_PAIRS; i++)
            squares += head.first[i] * head.first[i] + head.second[i] * head.second[i];
        float factor = norm_factor(source, sum_lanes(squares, WARP));
        UNROLL
        for (int i = 0; i < LANE_PAIRS; i++)
            head.first[i] *= factor * gain.first[i], head.second[i] *= factor * gain.second[i];
    }
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++)
        pairs[i] = pack_finite(head.first[i] * rotation.first[i] - head.second[i] * rotation.second[i],
                               head.first[i] * rotation.second[i] + head.second[i] * rotation.first[i]);
}

INLINE void store_query(uint32_t *to, const Attention *op, int token, int head, Head rotation) {
    uint32_t pairs[LANE_PAIRS];
    rotate_head(pairs, op, op->query, (size_t)token * op->heads + head, rotation);
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++)
        to[i * WARP + lane_index()] = pairs[i];
}

INLINE void store_key(const Attention *op, int token, int kv_head, unsigned position, Head rotation) {
    uint32_t pairs[LANE_PAIRS];
    rotate_head(pairs, op, op->key, (size_t)token * op->kv_heads + kv_head, rotation);
    Words *tile = tile_of(op, kv_head, position / TILE_KEYS);
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        int pair = i * WARP + lane_index();
        Word *lane = (Word *)(tile + pair / 8 * WARP + b_lane(position, pair));
        lane[b_word(position, pair)] = pairs[i];
    }
}

INLINE void store_value(const Attention *op, int token, int kv_head, unsigned position) {
    Head head =
        load_head(op->value.values + ((size_t)token * op->kv_heads + kv_head) * op->value.width, op->value.width, 0);
    Words *tile = tile_of(op, kv_head, position / TILE_KEYS) + VALUES_AT;
    UNROLL
    for (int i = 0; i < 2 * LANE_PAIRS; i++) {
        int number = 2 * (i / 2 * WARP + lane_index()) + i % 2;
        Half *lane = (Half *)(tile + number / 16 * WARP + b_lane(number, position / 2));
        lane[b_word(number, position / 2) * 2 + position % 2] =
            pack_finite(head.first[i / 2], head.second[i / 2]) >> (i % 2 * 16);
    }
}

INLINE int first_visible(const Attention *op, int position) {
    return op->window ? larger(position - op->window + 1, 0) : 0;
}

// Scores are base-2 exponents. The running maximum starts finite, so that a masked score gives 0 and not NaN.
#define NO_SCORE (-1e30f)
INLINE float score_scale(const Attention *op) { return op->scale * LOG2_E; }
