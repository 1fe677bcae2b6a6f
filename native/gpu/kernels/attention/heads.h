// Normalizes and rotates heads, which are padded with zeros to HEAD numbers.
//
// Keys and queries are kept as RoPE's pairs, since their order does not matter to a dot product.
#pragma once
#include "../vendor/mma.h"

enum { HEAD_PAIRS = HEAD / 2, LANE_PAIRS = HEAD_PAIRS / WARP };

// A lane's part of a head: pairs lane, lane + 32 and so on.
typedef struct {
    float first[LANE_PAIRS], second[LANE_PAIRS];
} Head;

// The number of a head that is the first or `second` of this lane's pair i. The first `split` pairs have elements
// `split` apart, as RoPE takes them, and the rest are neighbours.
INLINE int paired_number(int i, int second, int split) {
    const int pair = i * WARP + lane_index();
    return pair < split ? pair + second * split : 2 * pair + second;
}

INLINE Head load_head(const float *values, int size, int split) {
    Head head;
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        const int first = paired_number(i, 0, split), second = paired_number(i, 1, split);
        head.first[i] = first < size ? values[first] : 0;
        head.second[i] = second < size ? values[second] : 0;
    }
    return head;
}

// The inverse of `load_head` without a split.
INLINE void store_numbers(float *to, int size, Head head) {
    UNROLL
    for (int i = 0; i < 2 * LANE_PAIRS; i++) {
        const int number = paired_number(i / 2, i % 2, 0);
        if (number < size)
            to[number] = (i % 2 ? head.second : head.first)[i / 2];
    }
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

INLINE Head magnified_rotation(const Attention *op, int position, float magnitude) {
    Head rotation = rotation_at(op, position);
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        if (i * WARP + lane_index() < op->pairs)
            rotation.first[i] *= magnitude, rotation.second[i] *= magnitude;
    }
    return rotation;
}

// Packs two F16s, clamped: infinity in the cache would spoil even the tokens that give it no weight.
INLINE uint32_t pack_finite(float low, float high) {
    const float largest = 65504;
    return pack_f16(__builtin_fminf(__builtin_fmaxf(low, -largest), largest),
                    __builtin_fminf(__builtin_fmaxf(high, -largest), largest));
}

INLINE Head gain_of(const Attention *op, Source source) {
    Head ones;
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++)
        ones.first[i] = ones.second[i] = 1;
    return source.gain ? load_head(source.gain, source.width, split_pairs(op)) : ones;
}

// A lane's part of a head, as pairs of F16.
typedef struct {
    uint32_t pairs[LANE_PAIRS];
} PackedHead;

INLINE PackedHead pack_head(Head head) {
    PackedHead packed;
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++)
        packed.pairs[i] = pack_finite(head.first[i], head.second[i]);
    return packed;
}

// This lane's part of a dot product.
INLINE float lane_product(Head a, Head b) {
    float sum = 0;
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++)
        sum += a.first[i] * b.first[i] + a.second[i] * b.second[i];
    return sum;
}

INLINE Head scaled(Head head, float factor) {
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++)
        head.first[i] *= factor, head.second[i] *= factor;
    return head;
}

// Applies a norm's gain, and RoPE. The norm's factor is left out.
INLINE Head turned(Head head, Head gain, Head rotation) {
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        const float first = head.first[i] * gain.first[i], second = head.second[i] * gain.second[i];
        head.first[i] = first * rotation.first[i] - second * rotation.second[i];
        head.second[i] = first * rotation.second[i] + second * rotation.first[i];
    }
    return head;
}

INLINE void store_packed_head(uint32_t *to, PackedHead head) {
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++)
        to[i * WARP + lane_index()] = head.pairs[i];
}

INLINE PackedHead load_packed_head(const uint32_t *from) {
    PackedHead head;
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++)
        head.pairs[i] = from[i * WARP + lane_index()];
    return head;
}

INLINE int first_visible(const Attention *op, int position) {
    return op->window ? larger(position - op->window + 1, 0) : 0;
}

// Scores are base-2 exponents. The running maximum starts finite, so that a masked score gives 0 and not NaN.
#define NO_SCORE (-1e30f)
INLINE float score_scale(const Attention *op) { return op->scale * LOG2_E; }
