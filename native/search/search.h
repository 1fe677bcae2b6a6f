// Rounds blocks of weights to a block format. Callers own memory and threads; every block is treated on its own.
#pragma once
#include <stddef.h>
#include <stdint.h>
#pragma GCC visibility push(default)

enum { MX_MAX_BLOCK = 32 };

// A block format. Its element is a small float; an integer is a float whose values are all subnormal.
typedef struct {
    int block; // weights that share a scale: a multiple of 8, at most MX_MAX_BLOCK
    int mantissa_bits;
    float smallest_normal;
    float largest;
    int sign_bit;        // as a mask, or 0 for two's complement
    const float *scales; // every block scale that may be written, rising
    int scale_count;
    int reach;      // how many scales to try, from the first that clips nothing
    int zero_scale; // index of the scale that an all-zero block gets
} MxGrid;

// The largest magnitude in each block; NaN where a block holds one.
void mx_block_maxima(const MxGrid *grid, const float *values, size_t blocks, float *maxima);

// For each block of finite values, the index of the scale that gives the least squared error, and that error.
void mx_search_scales(const MxGrid *grid, const float *values, size_t blocks, float weight_scale, uint16_t *chosen,
                      double *errors);

// The nearest code for each value, ties to even and zero never negative. Returns the number of blocks that held a
// weight other than zero and now hold none.
size_t mx_round(const MxGrid *grid, const float *values, size_t blocks, float weight_scale, const uint16_t *chosen,
                uint8_t *codes);

#pragma GCC visibility pop
