// For prefill, 16 rows of 4- or 6-bit weights are unpacked into L1 once, then multiplied by every token.
#pragma once
#include "unpack.h"

enum { PANEL_BLOCKS = MX_PANEL_COLUMNS / MX_BLOCK };

// One unpacked block of weights, in the same column order as the storage's `input_block`.
typedef struct {
    words weights[WORDS][PARTS];
    union {
        floats scales[2][PARTS]; // of each run
        struct {
            floats first_scales[PARTS];
            words factors[PARTS]; // for narrow sums
        };
    };
} panel_block;
_Static_assert(MX_BUNDLE * PANEL_BLOCKS * sizeof(panel_block) <= MX_KERNEL_SCRATCH_BYTES, "a bundle's panels must fit");

// 16-bit sums cover a whole block before they are widened, which makes these formats cheap without VNNI.
INLINE int panel_runs(mx_storage storage) { return SUMS_ARE_NARROW || is_mxfp6(storage) ? 1 : 2; }

void mx_unpack_panel(const mx_group *group, int first_block, int blocks, panel_block *panel);
