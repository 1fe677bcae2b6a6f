// Reads 32 columns of any of llama.cpp's types from a unit's planes. `type` must be a constant, so that each reader
// folds down to its one case. docs/format.md names the source of the layouts.
#pragma once
#include "cpu/tuned/isa.h"
#include "planes.h"

// The runs in 32 columns that are summed apart. A 16-bit sum holds only 8 products of IQ4's large integers.
INLINE int stock_runs(stock_type type) { return SUMS_ARE_NARROW && is_iq4(type) ? 2 : STOCK[type].runs; }

// Whether a panel has the first run in the low halves of its lanes and the second in the high ones. Their 16-bit sums
// then get their integer scales as they are widened, and a block costs no more than one with a single scale.
INLINE bool mixes_runs(stock_type type, bool is_prefill) {
    return SUMS_ARE_NARROW && is_prefill && STOCK[type].runs == 2 && !STOCK[type].has_minimum;
}

INLINE int input_runs(stock_type type, bool is_prefill) { return mixes_runs(type, is_prefill) ? 1 : stock_runs(type); }

// What is added to a type's integers to make them unsigned, where the multiplier needs that.
INLINE int stock_bias(stock_type type) {
    return !BIAS ? 0 : is_iq4(type) ? 127 : STOCK[type].entries ? BIAS : STOCK[type].zero;
}

// Two neighbouring entries of a codebook: their indices in the halves of each lane, and their signs.
typedef struct {
    words indices, signs;
} entry_pair;
enum { MOST_PAIRS = PANEL_BLOCKS * 4 };

// One vector's worth of a unit's rows.
typedef struct {
    const uint8_t *planes;
    const uint16_t *codebook;
    floats scale, minimum;                // what the runs' own integers are multiplied by
    words factors[4], minimum_factors[4]; // those integers, as signed bytes
    entry_pair pairs[MOST_PAIRS];
} stock_rows;

INLINE words word_at(const stock_rows *rows, int index) { return LOAD(words, rows->planes + index * PLANE_BYTES); }

// `count` bits from `shift` on: of each lane, and of each of its bytes.
INLINE words lane_bits(words v, int shift, int count) { return v >> shift & ((1u << count) - 1); }
INLINE words byte_bits(words v, int shift, int count) { return v >> shift & ((1u << count) - 1) * 0x01010101; }

// `count` bits from `shift` on go to bit `to` of each lane's low half, and those `stride` further on to its high half.
// That takes a byte shuffle, a multiplication that shifts each half by its own amount, and a mask or a shift.
INLINE words pair_bits(words v, int shift, int stride, int count, int to) {
#define PICKS(from) ((from) / 8 | ((from) % 8 + count > 8 ? (from) / 8 + 1 : NO_BYTE) << 8)
#define FACTOR(from) (1u << ((to ? to : 16 - count) - (from) % 8))
    const words picked = pick_bytes(v, PICKS(shift) | (uint32_t)PICKS(shift + stride) << 16);
    if (count == 8)
        return picked;
    const shorts moved = (shorts)picked * (shorts)opaque((words){0} + (FACTOR(shift) | FACTOR(shift + stride) << 16));
#undef PICKS
#undef FACTOR
    return (words)(to ? moved & (uint16_t)(((1 << count) - 1) << to) : moved >> (uint16_t)(16 - count));
}

// The same bits of each byte, moved to bit `to`.
INLINE words moved_bits(words v, int shift, int count, int to) {
    return (shift > to ? v >> (shift - to) : v << (to - shift)) & (((1u << count) - 1) << to) * 0x01010101;
}

INLINE floats as_floats(words v) { return __builtin_convertvector((ints)v, floats); }
INLINE floats low_f16(words v) { return from_f16(__builtin_convertvector(v, halves)); }

// Words 0 to 3 are the low nibbles of four planes, and words 4 to 7 the high ones.
INLINE words nibbles(const stock_rows *rows, int first, int w) {
    return byte_bits(word_at(rows, first + w % 4), w / 4 * 4, 4);
}

// Four consecutive bits become bit 4 of four bytes. The product's terms do not overlap, so nothing carries.
INLINE words fifth_bits(words high, int w) { return lane_bits(high, 4 * w, 4) * 0x02040810 & 0x10101010; }

// The stored code of word `w` of 32 columns, for the types whose codes are evenly spaced.
INLINE words linear_codes(stock_type type, const stock_rows *rows, int b, int w) {
    switch (type) {
    case Q4_0:
    case Q4_1:
        return nibbles(rows, type == Q4_1, w);
    case Q5_0:
    case Q5_1:
        return nibbles(rows, 1 + (type == Q5_1), w) | fifth_bits(word_at(rows, type == Q5_1), w);
    case Q2_K:
        return byte_bits(word_at(rows, 4 + b / 4 * 8 + w), b % 4 * 2, 2);
    case Q3_K:
        return byte_bits(word_at(rows, 8 + b / 4 * 8 + w), b % 4 * 2, 2) | moved_bits(word_at(rows, w), b, 1, 2);
    case Q4_K:
        return byte_bits(word_at(rows, 4 + b / 2 * 8 + w), b % 2 * 4, 4);
    case Q5_K:
        return byte_bits(word_at(rows, 12 + b / 2 * 8 + w), b % 2 * 4, 4) | moved_bits(word_at(rows, 4 + w), b, 1, 4);
    default: // Q6_K
        return byte_bits(word_at(rows, b / 4 * 16 + b % 2 * 8 + w), b % 4 / 2 * 4, 4) |
               moved_bits(word_at(rows, 32 + b / 4 * 8 + w), b % 4 * 2, 2, 4);
    }
}

INLINE byte_table iq4_table(stock_type type) {
    return (byte_table){-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113} +
           (uint8_t)stock_bias(type);
}

// A codebook holds levels. This has each level's integer, and from entry 8 on its negative. For IQ1 the second half has
// the other sign of the offset instead, and the integers count eighths.
INLINE byte_table level_table(stock_type type) {
    const byte_table table = type == IQ3_S ? (byte_table){1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}
                             : type == IQ3_XXS
                                 ? (byte_table){4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}
                             : type == IQ1_S || type == IQ1_M ? (byte_table){-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7}
                                                              : (byte_table){8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
    return table + (uint8_t)stock_bias(type);
}

// Adds an eighth sign to the seven in each byte, which makes the number of negative ones even.
INLINE words with_eighth_signs(words seven) {
    const byte_table odd = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return seven | look_up(odd, byte_bits(seven ^ seven >> 4, 0, 4));
}

// Pair `p` of 32 columns: of four if an entry has 4 weights, and of two if it has 8. Each weight has a bit of sign.
INLINE entry_pair pair_of(stock_type type, const stock_rows *rows, int b, int p) {
    const int byte = b % 4 * 8, half = b % 2 * 16;
#define LOW_BYTES(plane) pair_bits(word_at(rows, plane), p % 2 * 16, 8, 8, 0)
    switch (type) {
    case IQ3_S:
        return (entry_pair){LOW_BYTES(2 * b + p / 2) | pair_bits(word_at(rows, 16 + b / 4), byte + 2 * p, 1, 1, 8),
                            pair_bits(word_at(rows, 18 + b), 8 * p, 4, 4, 0)};
    case IQ3_XXS:
        return (entry_pair){LOW_BYTES(2 * b + p / 2),
                            pair_bits(with_eighth_signs(lane_bits(word_at(rows, 16 + b), 7 * p, 7)), 0, 4, 4, 0)};
    case IQ2_S:
        return (entry_pair){LOW_BYTES(b) | pair_bits(word_at(rows, 16 + b / 4), byte + 4 * p, 2, 2, 8),
                            LOW_BYTES(8 + b)};
    case IQ2_XS:
        return (entry_pair){word_at(rows, 2 * b + p) & 0x01ff01ff,
                            with_eighth_signs((words)((shorts)word_at(rows, 2 * b + p) >> 9))};
    case IQ2_XXS:
        return (entry_pair){LOW_BYTES(2 * b), with_eighth_signs(pair_bits(word_at(rows, 2 * b + 1), 14 * p, 7, 7, 0))};
    case IQ1_S:
        return (entry_pair){LOW_BYTES(b) | pair_bits(word_at(rows, 8 + b / 2), half + 6 * p, 3, 3, 8),
                            -lane_bits(word_at(rows, 8 + b / 2), half + 15, 1) & 0x00ff00ff};
    default: // IQ1_M
        return (entry_pair){LOW_BYTES(b) | pair_bits(word_at(rows, 8 + b / 2), half + 8 * p, 4, 3, 8),
                            (words)((shorts)pair_bits(word_at(rows, 8 + b / 2), half + 8 * p + 3, 4, 1, 0) * 255)};
    }
#undef LOW_BYTES
}

// How many words a pair of entries fills, or 1.
INLINE int words_together(stock_type type) { return max_int(1, STOCK[type].entry_weights / 2); }

// Reads all of a unit's pairs. They wait in memory, as a look-up straight after this would have to wait for its index.
INLINE void read_pairs(stock_type type, stock_rows *rows) {
    const int count = STOCK[type].entries ? WORDS / words_together(type) : 0;
    UNROLL
    for (int i = 0; i < PANEL_BLOCKS * count; i++) {
        entry_pair pair = pair_of(type, rows, i / count, i % count);
        // Four signs go to the top bits of four nibbles, last first: the product's terms do not overlap. Eight are
        // repeated in both bytes.
        const shorts signs = (shorts)pair.signs;
        pair.signs = (words)(count == 4 ? signs * 0x8421 & 0x8888 : signs * 0x0101);
        rows->pairs[i] = pair;
    }
}

// An entry is 16 bits of levels, so each byte of a pair of entries gives one level to each of `across` words.
INLINE void read_entries(stock_type type, const stock_rows *rows, int b, int p, words *codes) {
    const int across = words_together(type);
    const entry_pair *pair = &rows->pairs[b * WORDS / across + p];
    const words entries = look_up_pairs(rows->codebook, STOCK[type].entries, &pair->indices);
    UNROLL
    for (int k = 0; k < across; k++) {
        const bytes negative = (bytes)(((bytes)pair->signs & (bytes)((words){0} + (0x10011001u << k))) != 0) & 8;
        codes[k] = look_up(level_table(type), across == 2 ? byte_bits(entries | pair->signs, 4 * k, 4)
                                                          : byte_bits(entries, 2 * k, 2) | (words)negative);
    }
}

// Reads that many words from `w` on, of columns 32 b to 32 b + 31 of the unit: the integers plus `stock_bias`.
INLINE void read_words(stock_type type, const stock_rows *rows, int b, int w, words codes[WORDS]) {
    if (STOCK[type].entries)
        read_entries(type, rows, b, w / words_together(type), codes + w);
    else if (is_iq4(type))
        codes[w] = look_up(iq4_table(type), nibbles(rows, type == IQ4_XS ? 2 + 4 * b : 0, w));
    else
        codes[w] = (words)((bytes)linear_codes(type, rows, b, w) + (uint8_t)(stock_bias(type) - STOCK[type].zero));
}
