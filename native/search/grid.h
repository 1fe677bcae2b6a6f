// Rounding to an element and finding a block scale, for eight blocks at once.
#pragma once
#include "search.h"

#include <string.h>

// Without AVX, clang warns that these vectors are passed in pieces. None of them leaves the library.
#pragma clang diagnostic ignored "-Wpsabi"

enum {
    LANES = 8,
    FLOAT_MANTISSA_BITS = 23,
    FLOAT_EXPONENT_MASK = 0x7F800000,
    FLOAT_MAGNITUDE_MASK = 0x7FFFFFFF,
    FLOAT_SIGN_SHIFT = 31,
};

typedef float Floats __attribute__((ext_vector_type(LANES)));
typedef int32_t Ints __attribute__((ext_vector_type(LANES)));
typedef uint8_t Bytes __attribute__((ext_vector_type(LANES)));

// Floats that are not negative sort as their bits do, so they are compared as integers throughout.
static inline Ints bits(Floats x) { return __builtin_bit_cast(Ints, x); }
static inline Floats floats(Ints x) { return __builtin_bit_cast(Floats, x); }
static inline Ints least(Ints a, Ints b) { return __builtin_elementwise_min(a, b); }
static inline Ints most(Ints a, Ints b) { return __builtin_elementwise_max(a, b); }
static inline Ints pick(Ints mask, Ints yes, Ints no) { return (mask & yes) | (~mask & no); }
static inline int any(Ints mask) { return __builtin_reduce_or(mask) != 0; }

static inline Ints load_bits(const float *values) {
    Ints loaded;
    memcpy(&loaded, values, sizeof loaded);
    return loaded;
}

static inline Floats clip(const MxGrid *grid, Floats magnitude) {
    return floats(least(bits(magnitude), bits((Floats)grid->largest)));
}

// The power of two whose last bit is worth one step of the element at `magnitude`. Adding it makes the
// floating-point unit round to the element, and leaves the number of steps in the low bits of the sum.
static inline Floats rounder(const MxGrid *grid, Floats magnitude) {
    Ints binade = most(bits(magnitude) & FLOAT_EXPONENT_MASK, bits((Floats)grid->smallest_normal));
    return floats(binade + ((FLOAT_MANTISSA_BITS - grid->mantissa_bits) << FLOAT_MANTISSA_BITS));
}

static inline Floats nearest_element(const MxGrid *grid, Floats value) {
    Floats clipped = clip(grid, __builtin_elementwise_abs(value)), big = rounder(grid, clipped);
    return floats(bits((clipped + big) - big) | (bits(value) & ~FLOAT_MAGNITUDE_MASK));
}

static inline Floats scales_at(const MxGrid *grid, Ints index) {
    Floats scales;
    for (int lane = 0; lane < LANES; lane++)
        scales[lane] = grid->scales[index[lane]];
    return scales;
}

// Bisects for the index of the first scale that clips nothing, or else the last.
static inline Ints first_unclipped(const MxGrid *grid, Floats maximum) {
    Floats needed = maximum / grid->largest;
    Ints index = 0;
    for (int span = grid->scale_count; span > 1; span -= span / 2)
        index += (scales_at(grid, index + (span / 2 - 1)) < needed) & (span / 2);
    return pick(maximum == 0, (Ints)grid->zero_scale, index);
}

// The code of the element nearest to a magnitude.
static inline Ints magnitude_code(const MxGrid *grid, Floats magnitude) {
    Floats clipped = clip(grid, magnitude), big = rounder(grid, clipped);
    // The steps count the implicit leading bit too; each binade above the lowest adds a mantissa's worth.
    Ints steps = bits(clipped + big) - bits(big), binades = bits(big) - bits(rounder(grid, (Floats)0));
    return steps + (binades >> (FLOAT_MANTISSA_BITS - grid->mantissa_bits));
}

// Gives the codes the signs of `values`, except that zero is never negative.
static inline void store_codes(const MxGrid *grid, Ints code, Ints values, uint8_t *codes) {
    Ints negative = (values >> FLOAT_SIGN_SHIFT) & (code != 0);
    Bytes narrow = __builtin_convertvector(pick(negative, grid->sign_bit ? code | grid->sign_bit : -code, code), Bytes);
    memcpy(codes, &narrow, sizeof narrow);
}
