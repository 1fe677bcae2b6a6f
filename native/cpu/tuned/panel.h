// For prefill, 16 rows of 4- or 6-bit weights are unpacked into L1 once, then multiplied by every token.
#pragma once
#include "unpack.h"

// 16-bit sums cover a whole block before they are widened, which makes these formats cheap without VNNI.
INLINE int panel_runs(mx_storage storage) { return SUMS_ARE_NARROW || is_mxfp6(storage) ? 1 : 2; }

void mx_unpack_panel(const mx_group *group, int first_block, int blocks, panel_block *panel);
