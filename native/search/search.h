// Rounds blocks of weights to a block format. Callers own memory and threads.
#pragma once
#include <stddef.h>
#include <stdint.h>
#pragma GCC visibility push(default)

enum { MX_MAX_BLOCK = 32, MX_STRIP = 8, MX_MAX_PATCH = 256 };

// A block format. Its element is a small float; an integer is a float whose values are all subnormal.
typedef struct {
    int block; // weights that share a scale: a multiple of 8, at most MX_MAX_BLOCK
    int mantissa_bits;
    float smallest_normal;
    float largest;
    int sign_bit;        // as a mask, or 0 for two's complement
    const float *scales; // every block scale that may be written, rising
    int scale_count;
    int tries;      // how many scales to try, from the first that clips nothing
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

// A patch of a matrix that is rounded with error feedback. With E = weights - rounded [row][column], the loss is the
// sum of the squares of (row_feedback' E column_feedback), each weighted by its row's and its column's cost. Both
// feedback matrices are unit upper triangular, so every term holds one new rounding error, and otherwise only earlier
// ones. Arrays of weights are [column][row], `stride` apart.
typedef struct {
    int columns, rows; // whole blocks and whole strips, at most MX_MAX_PATCH
    size_t stride;
    const float *weights;         // divided by the weight scale
    const float *column_feedback; // [column][column], `column_stride` apart; none if that is 0
    const float *row_feedback;    // [row][row], `row_stride` apart and unused within a strip; none if that is 0
    size_t column_stride, row_stride;
    const float *column_costs;
    const float *offsets; // what earlier patches of these columns add to the terms
    float *errors;        // out: E
    float *carried;       // in: what earlier patches of these rows add to (E column_feedback); out: all of that product
    float *losses;        // [row], added to, without the row's cost
    uint8_t *codes;       // out
} MxPatch;

// Takes MX_STRIP rows at a time. Each block is rounded under several scales, feedback included, and the best is kept.
// `chosen` [block][row] gets the index of each scale, with the patch's stride.
void mx_round_patch(const MxGrid *grid, const MxPatch *patch, uint16_t *chosen);

enum { MX_MAX_LEVELS = 16, MX_MAX_ENTRIES = 1024, MX_MAX_HALVES = 81, MX_TOGETHER = 4 };

// The magnitudes of a group of weights. Few different halves occur in the entries, so products are tabulated for those.
typedef struct {
    int group, entries, halves;
    int even_signs;              // whether an even number of each 8 weights must be negative
    const float *half_levels;    // [half][group / 2]
    const int32_t *entry_halves; // [entry][2]
    const float *squares;        // [group][entry]
} MxCodebook;

// One of llama.cpp's types, as formats/quant/stock_types.py describes them.
typedef struct {
    int block, run;
    int least_factor, most_factor; // of a run in a super-block; odd with a codebook
    int has_minimum;
    float lowest, highest; // of the levels
    int uneven;            // whether the levels are `levels`, and not all the integers in between
    float levels[MX_MAX_LEVELS];
    // A run's extent is its peak, its range if there is a minimum, or with a codebook the geometric mean of its peak
    // and its root mean square. The extent over `usual_reach` is about its best scale.
    float usual_reach;
    int tries;            // a multiple of MX_TOGETHER
    const float *reaches; // what the extent is divided by, for each scale that is tried
    const float *shifts;  // by how many steps the levels are then moved off the range's centre
    const MxCodebook *codebook;
} MxStock;

typedef struct {
    float scale, minimum; // the block's F16 numbers
    float factor, minimum_factor;
} MxRunScales;

// Like mx_round_patch. The patch holds whole super-blocks, and `scales` is [run][row].
void mx_round_stock_patch(const MxStock *type, const MxPatch *patch, MxRunScales *scales);

#pragma GCC visibility pop
