// All that an instruction set supplies to the loops in this folder:
//
// BIAS: the offset added to weights where the multiplier needs one unsigned operand. The sums' start cancels it.
// SUMS_ARE_NARROW: whether a lane has two 16-bit sums, for its low and its high two bytes, or one of 32 bits.
// PANEL_TOKENS: the tokens whose sums for 16 rows fit in the registers.
// opaque(v): hides v's origin from the compiler, which would otherwise reorder sums until the registers spill, or
//     rebuild an instruction that has a constant operand out of several slower ones.
// in_turn(v): the same, and values that pass through here are computed in the order written.
// broadcast_word(from): four bytes in every lane.
// add_dot(sums, weights, x): adds the products of four weights and four signed bytes to each lane.
// whole_sums(sums, factors): 32-bit sums. Narrow ones are multiplied by 16-bit factors on the way.
// look_up(table, indices): bytes from a table of 16, for indices below 16.
// pick_bytes(v, picks): each byte of a lane becomes the one that the same byte of `picks` names, or 0 for NO_BYTE.
// look_up_pairs(table, entries, indices): the same for 16-bit indices in memory, and a table of 256 to 2048 16-bit
// entries. e2m3_of_cpu_codes(v): E2M3_UNITS x the value, plus BIAS, of the cpu layout's code in each byte's low six
// bits. e2m3_of_tile_codes(v, lead): the same for the eight packed codes that start `lead` (0 or 2) bytes into each 64
// bits. WIDE_IS_SPLIT: whether 16-bit activations come as high bytes and then low ones, or the weights are widened
// instead. add_wide_dot(sums, weights, x): the product for that, into 32-bit sums.
#pragma once

#if defined(MX_SCALAR)
#include "cpu/scalar/isa.h"
#elif defined(MX_NEON)
#include "cpu/neon/isa.h"
#else
#include "cpu/x86/isa.h"
#endif

INLINE words add_sums(words a, words b) { return SUMS_ARE_NARROW ? (words)((shorts)a + (shorts)b) : a + b; }
INLINE words unit_factors(void) { return (words){0} + 0x00010001; }
INLINE words widened(words sums) { return whole_sums(sums, unit_factors()); }

// E2M1_UNITS x the codes in the low (0) or high (1) half of each byte, plus BIAS.
INLINE words e2m1_weights(words packed, int nibble) {
    words codes = (nibble ? (words)((shorts)packed >> 4) : packed) & 0x0f0f0f0f;
    return look_up((byte_table){E2M1_VALUES} + (uint8_t)BIAS, codes);
}
