// What the searches for llama.cpp's types share.
#pragma once
#include "patch.h"

// A block's F16 numbers, or a run's multiples of them. A weight is scale x level + minimum.
typedef struct {
    Floats scale, minimum;
} Line;

typedef struct {
    Line line;
    Floats values[MX_MAX_BLOCK];
    Ints codes[MX_MAX_BLOCK];
} Rounded;

static inline Floats magnitude(Floats x) { return __builtin_elementwise_abs(x); }
static inline Floats inverse(Floats x) { return either(magnitude(x) > 1e-30f, 1 / x, 0); }

// The nearest whole number within the bounds. Adding `big` rounds, and the sums sort as their bits do.
static inline Floats whole(Floats x, float lowest, float highest) {
    const float big = 3 << 22;
    return floats(least(most(bits(x + big), bits((Floats)(big + lowest))), bits((Floats)(big + highest)))) - big;
}

// Rounds a run to the entries of a codebook, under the odd multiple of `block_scale` near `usual` that suits it best.
void mx_choose_entries(const MxCodebook *book, const Run *run, const Floats *block_scale, const Floats *usual,
                       Rounded *best);
