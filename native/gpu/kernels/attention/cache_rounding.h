// Quantizes keys and values as the CPUs do: after a Hadamard transform, with the best of 32 scales for each 32 numbers.
#pragma once
#include "cache.h"

// Spreads a head's outliers over its other numbers. It keeps dot products, and is its own inverse. It works on pieces
// of the largest power of two that divides HEAD.
INLINE Head hadamard(Head head) {
    enum { ORDER = HEAD & -HEAD };
    float x[2 * LANE_PAIRS];
    UNROLL
    for (int i = 0; i < 2 * LANE_PAIRS; i++) {
        x[i] = (i % 2 ? head.second : head.first)[i / 2] * __builtin_sqrtf(1.0f / ORDER);
        UNROLL
        for (int gap = 1; gap < WARP; gap *= 2)
            x[i] = shuffle_xor(x[i], gap) + (lane_index() & gap ? -x[i] : x[i]);
    }
    UNROLL
    for (int gap = 1; gap < ORDER / WARP; gap *= 2) {
        UNROLL
        for (int i = 0; i < 2 * LANE_PAIRS; i++) {
            const float low = x[i & ~gap], high = x[i | gap];
            if (i & gap)
                x[i & ~gap] = low + high, x[i] = low - high;
        }
    }
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++)
        head.first[i] = x[2 * i], head.second[i] = x[2 * i + 1];
    return head;
}

INLINE float nearest_code(float wanted) {
    return __builtin_fminf(__builtin_fmaxf(__builtin_rintf(wanted), -ZERO_CODE), ZERO_CODE - 1);
}

INLINE float inverse_or_zero(float scale) { return scale == 0 ? 0 : reciprocal(scale); }

// Each lane tries a scale of its own: one of either sign that takes the largest number to near the end of the codes.
// The best has the least squared error, plus the square of the head's error along `watched`, of which `drift` is the
// part so far.
INLINE float best_scale(const float *block, const float *watched, float *drift) {
    float largest = __builtin_fabsf(block[lane_index()]);
    UNROLL
    for (int step = 1; step < WARP; step *= 2)
        largest = __builtin_fmaxf(largest, shuffle_xor(largest, step));
    const float end = (ZERO_CODE - 1 + lane_index() / 2 * 0.125f) * (lane_index() % 2 ? -1 : 1);
    float scale = widen_f16(pack_f16(largest * reciprocal(end), 0)), error = 0, along = *drift;
    const float inverse = inverse_or_zero(scale);
    UNROLL_BY(8)
    for (int i = 0; i < SCALE_BLOCK; i++) {
        const float miss = nearest_code(block[i] * inverse) * scale - block[i];
        error += miss * miss, along += miss * watched[i];
    }
    error += along * along;
    UNROLL
    for (int step = 1; step < WARP; step *= 2) {
        const float rival = shuffle_xor(error, step), its_scale = shuffle_xor(scale, step);
        const float its_drift = shuffle_xor(along, step);
        if (rival < error || (rival == error && bits_of(its_scale) < bits_of(scale)))
            error = rival, scale = its_scale, along = its_drift;
    }
    return *drift = along, scale;
}

// One warp calls it, with 2 x HEAD floats of shared memory in `room`.
INLINE void store_quantized(uint8_t *tile, bool is_value, unsigned position, Head head, Head watched, float *room) {
    const float most = 60000; // so that no code times its scale passes the largest F16
    UNROLL
    for (int i = 0; i < 2 * LANE_PAIRS; i++) {
        const int number = 2 * (i / 2 * WARP + lane_index()) + i % 2;
        room[number] = __builtin_fminf(__builtin_fmaxf((i % 2 ? head.second : head.first)[i / 2], -most), most);
        room[HEAD + number] = (i % 2 ? watched.second : watched.first)[i / 2];
    }
    sync_warp();
    PackedHead codes;
    float drift = 0;
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        const float *blocks = room + 2 * i * SCALE_BLOCK, *own = blocks + 2 * lane_index();
        const float low = best_scale(blocks, blocks + HEAD, &drift);
        const float high = best_scale(blocks + SCALE_BLOCK, blocks + SCALE_BLOCK + HEAD, &drift);
        const int half = lane_index() / (WARP / 2);
        const float scale = half ? high : low, inverse = inverse_or_zero(scale);
        codes.pairs[i] =
            (int)(nearest_code(own[0] * inverse) + ZERO_CODE) | (int)(nearest_code(own[1] * inverse) + ZERO_CODE) << 16;
        if (lane_index() % (WARP / 2) == 0)
            ((Half *)(tile + is_value * VALUES_AT + SCALES_AT))[(2 * i + half) * TILE_KEYS + position % TILE_KEYS] =
                pack_f16(scale, 0);
    }
    store_in_cache(tile, is_value, position, codes);
}
