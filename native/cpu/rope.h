// Rotary position embedding, which turns each pair of a head's numbers by an angle that grows with the position.
#pragma once
#include "ops.h"
#include "simd.h"

#include <math.h>

typedef struct {
    float cos, sin;
} angle;

INLINE void rope_angles(const mx_rope *rope, int position, angle *angles) {
    for (int pair = 0; pair < rope->pairs; pair++) {
        const float radians = (float)position * rope->frequencies[pair];
        angles[pair] = (angle){cosf(radians) * rope->magnitude, sinf(radians) * rope->magnitude};
    }
}

INLINE void rotate_pairs(float *head, const angle *restrict angles, int pairs, int step, int gap) {
    for (int pair = 0; pair < pairs; pair++) {
        float x = head[pair * step], y = head[pair * step + gap];
        head[pair * step] = x * angles[pair].cos - y * angles[pair].sin;
        head[pair * step + gap] = x * angles[pair].sin + y * angles[pair].cos;
    }
}

INLINE void rotate_head(const mx_rope *rope, float *head, const angle *angles) {
    if (rope->interleaved)
        rotate_pairs(head, angles, rope->pairs, 2, 1);
    else
        rotate_pairs(head, angles, rope->pairs, 1, rope->pairs);
}
