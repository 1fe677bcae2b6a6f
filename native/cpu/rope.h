// Rotary position embedding, which turns each pair of a head's numbers by an angle that grows with the position.
#pragma once
#include "ops.h"
#include "simd.h"

typedef struct {
    float cos, sin;
} angle;

// Each system's sinf and cosf round some results their own way, which would make calibrated files differ. These series
// are good to 1e-13 within an eighth of a turn of 0.
INLINE angle angle_of(double radians) {
    const double ROUNDER = 0x1.8p52, QUARTER = 0x1.921fb544p0, QUARTER_REST = 0x1.0b4611a626331p-34;
    const double shifted = radians * (1 / (QUARTER + QUARTER_REST)) + ROUNDER, quarters = shifted - ROUNDER;
    const double x = radians - quarters * QUARTER - quarters * QUARTER_REST;
    double cosine = 1, sine = 1;
    UNROLL
    for (int n = 14; n > 0; n -= 2) {
        cosine = 1 - cosine * (x * x * (1.0 / (n * (n - 1))));
        sine = 1 - sine * (x * x * (1.0 / (n * (n + 1))));
    }
    const uint64_t quadrant = __builtin_bit_cast(uint64_t, shifted);
    const angle near = quadrant & 1 ? (angle){-sine * x, cosine} : (angle){cosine, sine * x};
    return quadrant & 2 ? (angle){-near.cos, -near.sin} : near;
}

INLINE void rope_angles(const mx_rope *rope, int position, angle *angles) {
    for (int pair = 0; pair < rope->pairs; pair++) {
        const angle unit = angle_of((float)position * rope->frequencies[pair]);
        angles[pair] = (angle){unit.cos * rope->magnitude, unit.sin * rope->magnitude};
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
