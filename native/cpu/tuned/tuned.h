// The kernels that table.c chooses among.
#pragma once
#include "integers.h"

// With 256-bit x86 vectors, decoding MXFP6 tiles in their stored order is faster than moving a row into each lane.
#if defined(MX_AVX512) || defined(MX_NEON)
#define IN_QUADS(storage) false
#else
#define IN_QUADS(storage) ((storage) == MX_MXFP6_TILE)
#endif

// The kernels for 4- and 6-bit storages.
mx_kernel mx_lane_decode(mx_storage storage), mx_quad_decode(void);
mx_kernel mx_lane_prefill(mx_storage storage), mx_bf16_prefill(mx_storage storage), mx_i8mm_prefill(mx_storage storage);

// A kernel with only its input preparation filled in, for input blocks of `runs` runs.
mx_kernel mx_lane_kernel(mx_storage storage, int runs);

typedef struct {
    int runs; // in a block
    bool has_minimums;
} panel_kind;

// Multiplies unpacked panels of `count` columns from `first`: of one group, or with AVX-512 of a bundle.
void mx_add_panels(int groups, panel_kind kind, const panel_block *panel, int first, int count, const mx_inputs *inputs,
                   float *out, size_t gap);

mx_kernel mx_stock_kernel(mx_storage storage, bool is_prefill);
mx_kernel mx_q8_0_kernel(bool is_prefill), mx_mxfp8_kernel(mx_storage storage, bool is_prefill);

double mx_repeat_i8mm_products(int rounds);
