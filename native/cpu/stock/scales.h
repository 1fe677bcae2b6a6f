// The scales and minimums of llama.cpp's types. A run's scale is its block's F16 times a small integer, its factor.
#pragma once
#include "unpack.h"

INLINE bool has_factors(stock_type type) { return STOCK[type].columns > MX_BLOCK; }

INLINE bool has_nibble_factors(stock_type type) {
    return type == IQ4_XS || type == IQ3_S || type == IQ2_S || type == IQ2_XS;
}

// Which byte of `factors` a run has. Nibbles are unpacked as four even runs and then four odd ones.
INLINE unsigned factor_place(stock_type type, unsigned run) {
    return has_nibble_factors(type) ? run / 8 * 8 + run % 2 * 4 + run % 8 / 2 : run;
}

// Q4_K's and Q5_K's 6-bit scales (0) or minimums (1).
INLINE words six_bit_numbers(const stock_rows *rows, int which, int word) {
    const words own = word_at(rows, 1 + which);
    return word ? byte_bits(word_at(rows, 3), 4 * which, 4) | moved_bits(own, 6, 2, 4) : byte_bits(own, 0, 6);
}

// Half of an odd factor, for the types that keep each beside its run's codes.
INLINE words lone_factor(stock_type type, const stock_rows *rows, int run) {
    if (type == IQ3_XXS || type == IQ2_XXS)
        return word_at(rows, type == IQ3_XXS ? 16 + run : 2 * run + 1) >> 28;
    return type == IQ1_S ? lane_bits(word_at(rows, 8 + run / 2), run % 2 * 16 + 12, 3)
                         : lane_bits(word_at(rows, 12 + run / 8), run / 4 % 2 * 16 + run % 4 * 3, 3);
}

INLINE words four_factors(stock_type type, const stock_rows *rows, int word) {
    words found = {0};
    switch (type) {
    case Q2_K:
        return byte_bits(word_at(rows, word), 0, 4);
    case Q3_K:
        found =
            byte_bits(word_at(rows, 24 + word % 2), word / 2 * 4, 4) | moved_bits(word_at(rows, 26), 2 * word, 2, 4);
        return (words)((bytes)found - 32);
    case Q4_K:
    case Q5_K:
        return six_bit_numbers(rows, 0, word);
    case Q6_K:
        return word_at(rows, 48 + word);
    case IQ4_XS: // Each nibble of the high bits goes to a byte of its own.
        found = pair_bits(word_at(rows, 0), 16, 8, 8, 0);
        found = byte_bits(word_at(rows, 1), 4 * word, 4) | moved_bits(found | found << 4, 2 * word, 2, 4);
        return (words)((bytes)found - 32);
    case IQ3_S:
    case IQ2_S:
    case IQ2_XS:
        found = word_at(rows, (type == IQ3_S ? 26 : type == IQ2_S ? 18 : 16) + word / 2);
        return moved_bits(found, word % 2 * 4, 4, 1) | 0x01010101;
    default:
        UNROLL
        for (int i = 0; i < 4; i++)
            found |= lone_factor(type, rows, 4 * word + i) << (8 * i + 1);
        return found | 0x01010101;
    }
}

// Reads what the blocks of one part of a unit share.
INLINE void read_unit(stock_type type, const uint8_t *unit, int part, const uint16_t *codebook, stock_rows *rows) {
    rows->planes = unit + part * VECTOR_BYTES, rows->codebook = codebook;
    if (STOCK[type].bytes % 4) {
        rows->scale = load_f16(unit + STOCK[type].bytes / 4 * PLANE_BYTES + part * sizeof(halves));
    } else if (type == IQ1_M) { // Its F16 lies in the top four bits of four 16-bit words.
        const words low = word_at(rows, 12), high = word_at(rows, 13);
        rows->scale = low_f16((low >> 12 & 0xf) | (low >> 24 & 0xf0) | (high >> 4 & 0xf00) | (high >> 16 & 0xf000));
    } else {
        const words both = word_at(rows, type == Q2_K ? 20 : 0);
        rows->scale = low_f16(both);
        rows->minimum = has_factors(type) ? -low_f16(both >> 16) : low_f16(both >> 16);
    }
    rows->scale *= type == IQ3_XXS ? 0.25f : STOCK[type].entry_weights == 8 ? 0.125f : 1;
    UNROLL
    for (int word = 0; word < has_factors(type) * 2 * STOCK[type].runs; word++) {
        rows->factors[word] = four_factors(type, rows, word);
        if (STOCK[type].has_minimum)
            rows->minimum_factors[word] =
                type == Q2_K ? byte_bits(word_at(rows, word), 4, 4) : six_bit_numbers(rows, 1, word);
    }
    read_pairs(type, rows);
}

// The run of the unit that sum `r` of block `b` belongs to.
INLINE unsigned run_of(stock_type type, unsigned b, int r) { return b * STOCK[type].runs + r % STOCK[type].runs; }

INLINE floats exact_scale(stock_type type, const stock_rows *rows, unsigned run) {
    if (!has_factors(type))
        return rows->scale;
    const unsigned place = factor_place(type, run);
    return rows->scale * as_floats((words)((ints)(rows->factors[place / 4] << (24 - place % 4 * 8)) >> 24));
}

// Narrow sums get their factors for nothing as they are widened. These are 256 times those of two runs, in the halves.
INLINE words narrow_factors(stock_type type, const stock_rows *rows, unsigned low_run, unsigned high_run) {
    const unsigned low = factor_place(type, low_run), high = factor_place(type, high_run);
    if (!SUMS_ARE_NARROW || !has_factors(type))
        return unit_factors();
    const uint32_t picks = (NO_BYTE | low % 4 << 8) | (NO_BYTE | high % 4 << 8) << 16;
    const words first = pick_bytes(rows->factors[low / 4], picks);
    if (low_run == high_run || !has_nibble_factors(type))
        return first;
    return (first & 0xffff) | (pick_bytes(rows->factors[high / 4], picks) & 0xffff0000);
}

// What a run's sums are multiplied by once they are whole.
INLINE floats sum_scale(stock_type type, const stock_rows *rows, unsigned run) {
    return SUMS_ARE_NARROW && has_factors(type) ? rows->scale * (1.0f / 256) : exact_scale(type, rows, run);
}

INLINE floats run_minimum(stock_type type, const stock_rows *rows, unsigned run) {
    if (!has_factors(type))
        return rows->minimum;
    return rows->minimum * as_floats(lane_bits(rows->minimum_factors[run / 4], run % 4 * 8, 8));
}
