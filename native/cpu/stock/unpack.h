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
    return SUMS_ARE_NARROW && is_prefill && STOCK[type].runs == 2;
}

// What is added to a type's integers to make them unsigned, where the multiplier needs that.
INLINE int stock_bias(stock_type type) {
    return !BIAS ? 0 : is_iq4(type) ? 127 : STOCK[type].entries ? BIAS : STOCK[type].zero;
}

// One vector's worth of a unit's rows.
typedef struct {
    const uint8_t *planes;
    const uint16_t *codebook;
    floats scale, minimum; // the block's two F16s
} stock_rows;

typedef struct {
    words codes[WORDS]; // the integers plus `stock_bias`
    words factors[2];   // of each run: its scale, in `unit`s
    floats unit, scales[2], minimums[2];
} stock_block;

INLINE words word_at(const stock_rows *rows, int index) { return LOAD(words, rows->planes + index * PLANE_BYTES); }

// `count` bits from `shift` on: of each lane, of each of its bytes, and twice from each lane into its two halves.
INLINE words lane_bits(words v, int shift, int count) { return v >> shift & ((1u << count) - 1); }
INLINE words byte_bits(words v, int shift, int count) { return v >> shift & ((1u << count) - 1) * 0x01010101; }
INLINE words pair_bits(words v, int shift, int stride, int count) {
    return lane_bits(v, shift, count) | lane_bits(v, shift + stride, count) << 16;
}

// The same bits of each byte, moved to bit `to`.
INLINE words moved_bits(words v, int shift, int count, int to) {
    return (shift > to ? v >> (shift - to) : v << (to - shift)) & (((1u << count) - 1) << to) * 0x01010101;
}

INLINE floats as_floats(words v) { return __builtin_convertvector((ints)v, floats); }
INLINE floats low_f16(words v) { return from_f16(__builtin_convertvector(v, halves)); }

INLINE stock_rows rows_of_unit(stock_type type, const uint8_t *unit, int part, const uint16_t *codebook) {
    stock_rows rows = {.planes = unit + part * VECTOR_BYTES, .codebook = codebook};
    if (STOCK[type].bytes % 4) {
        rows.scale = load_f16(unit + STOCK[type].bytes / 4 * PLANE_BYTES + part * sizeof(halves));
    } else if (type == IQ1_M) { // Its F16 lies in the top four bits of four 16-bit words.
        words low = word_at(&rows, 12), high = word_at(&rows, 13);
        rows.scale = low_f16((low >> 12 & 0xf) | (low >> 24 & 0xf0) | (high >> 4 & 0xf00) | (high >> 16 & 0xf000));
    } else {
        words both = word_at(&rows, type == Q2_K ? 20 : 0);
        rows.scale = low_f16(both);
        rows.minimum = STOCK[type].columns == MX_BLOCK ? low_f16(both >> 16) : -low_f16(both >> 16);
    }
    return rows;
}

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
    byte_table table;
    UNROLL
    for (int i = 0; i < PIECE_BYTES; i++) {
        const int level = i % 8, sign = i < 8 ? 1 : -1;
        const int size = type == IQ3_S     ? 2 * level + 1
                         : type == IQ3_XXS ? (level < 7 ? 8 * level + 4 : 62)
                                           : (level < 2 ? 8 + 17 * level : 43);
        table[i] = (type == IQ1_S || type == IQ1_M ? 8 * (level - 1) + sign : sign * size) + stock_bias(type);
    }
    return table;
}

// Adds an eighth sign to the seven in each byte, which makes the number of negative ones even.
INLINE words with_eighth_signs(words seven) {
    const byte_table odd = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return seven | look_up(odd, byte_bits(seven ^ seven >> 4, 0, 4));
}

// Two neighbouring entries' indices in the halves of each lane, and the byte of signs for each.
typedef struct {
    words indices, signs;
} entry_pair;

// Pair `p` of 32 columns: of four if an entry has 4 weights, and of two if it has 8.
INLINE entry_pair pair_of(stock_type type, const stock_rows *rows, int b, int p) {
    const int byte = b % 4 * 8, half = b % 2 * 16;
#define LOW_BYTES(plane) pair_bits(word_at(rows, plane), p % 2 * 16, 8, 8)
    switch (type) {
    case IQ3_S:
        return (entry_pair){LOW_BYTES(2 * b + p / 2) | pair_bits(word_at(rows, 16 + b / 4), byte + 2 * p, 1, 1) << 8,
                            pair_bits(word_at(rows, 18 + b), 8 * p, 0, 8)};
    case IQ3_XXS:
        return (entry_pair){LOW_BYTES(2 * b + p / 2), with_eighth_signs(pair_bits(word_at(rows, 16 + b), 7 * p, 0, 7))};
    case IQ2_S:
        return (entry_pair){LOW_BYTES(b) | pair_bits(word_at(rows, 16 + b / 4), byte + 4 * p, 2, 2) << 8,
                            LOW_BYTES(8 + b)};
    case IQ2_XS:
        return (entry_pair){word_at(rows, 2 * b + p) & 0x01ff01ff,
                            with_eighth_signs(word_at(rows, 2 * b + p) >> 9 & 0x007f007f)};
    case IQ2_XXS:
        return (entry_pair){LOW_BYTES(2 * b), with_eighth_signs(pair_bits(word_at(rows, 2 * b + 1), 14 * p, 7, 7))};
    case IQ1_S:
        return (entry_pair){LOW_BYTES(b) | pair_bits(word_at(rows, 8 + b / 2), half + 6 * p, 3, 3) << 8,
                            -lane_bits(word_at(rows, 8 + b / 2), half + 15, 1) & 0x00ff00ff};
    default: // IQ1_M
        return (entry_pair){LOW_BYTES(b) | pair_bits(word_at(rows, 8 + b / 2), half + 8 * p, 4, 3) << 8,
                            (words)((shorts)pair_bits(word_at(rows, 8 + b / 2), half + 8 * p + 3, 4, 1) * 255)};
    }
#undef LOW_BYTES
}

// An entry is 16 bits of levels, so each byte of a pair of entries gives one level to each of `across` words.
INLINE void read_entries(stock_type type, const stock_rows *rows, int b, words codes[WORDS]) {
    const int across = STOCK[type].entry_weights / 2, level_bits = 8 / across;
    UNROLL
    for (int p = 0; p < WORDS / across; p++) {
        const entry_pair pair = pair_of(type, rows, b, p);
        const words entries = look_up_pairs(rows->codebook, STOCK[type].entries, pair.indices);
        const bytes signs = (bytes)(pair.signs | pair.signs << 8);
        UNROLL
        for (int k = 0; k < across; k++) {
            const words own_signs = (words){0} + ((across == 2 ? 0x40100401u : 0x10011001u) << k);
            const bytes negative = (bytes)((signs & (bytes)own_signs) != 0) & 8;
            const words levels = byte_bits(entries, k * level_bits, level_bits);
            codes[p * across + k] = look_up(level_table(type), levels | (words)negative);
        }
    }
}

// Q4_K's and Q5_K's 6-bit scales (0) or minimums (1), for four blocks of 32.
INLINE words six_bit_numbers(const stock_rows *rows, int which, int b) {
    const words own = word_at(rows, 1 + which);
    return b < 4 ? byte_bits(own, 0, 6) : byte_bits(word_at(rows, 3), 4 * which, 4) | moved_bits(own, 6, 2, 4);
}

// A run's scale is the block's F16 scale, times this, times an integer of its own.
INLINE float factor_unit(stock_type type) {
    return type == IQ3_XXS ? 0.25f : STOCK[type].entry_weights == 8 ? 0.125f : 1;
}

INLINE words byte_of(words v, int byte) { return lane_bits(v, 8 * (byte % 4), 8); }

// That integer, for run `run`, which counts through the block.
INLINE words run_factor(stock_type type, const stock_rows *rows, int run) {
    switch (type) {
    case Q2_K:
        return lane_bits(word_at(rows, run / 4), run % 4 * 8, 4);
    case Q3_K:
        return byte_of(byte_bits(word_at(rows, 24 + run / 4 % 2), run / 8 * 4, 4) |
                           moved_bits(word_at(rows, 26), run / 4 * 2, 2, 4),
                       run) -
               32;
    case Q4_K:
    case Q5_K:
        return byte_of(six_bit_numbers(rows, 0, run), run);
    case Q6_K:
        return (words)((ints)(word_at(rows, 48 + run / 4) << (24 - run % 4 * 8)) >> 24);
    case IQ4_XS:
        return (lane_bits(word_at(rows, 1), 4 * run, 4) | lane_bits(word_at(rows, 0), 16 + 2 * run, 2) << 4) - 32;
    case IQ3_S:
        return lane_bits(word_at(rows, 26), 4 * run, 4) * 2 + 1;
    case IQ3_XXS:
        return (word_at(rows, 16 + run) >> 28) * 2 + 1;
    case IQ2_S:
    case IQ2_XS:
        return lane_bits(word_at(rows, (type == IQ2_S ? 18 : 16) + run / 8), run % 8 * 4, 4) * 2 + 1;
    case IQ2_XXS:
        return (word_at(rows, 2 * run + 1) >> 28) * 2 + 1;
    case IQ1_S:
        return lane_bits(word_at(rows, 8 + run / 2), run % 2 * 16 + 12, 3) * 2 + 1;
    case IQ1_M:
        return lane_bits(word_at(rows, 12 + run / 8), run / 4 % 2 * 16 + run % 4 * 3, 3) * 2 + 1;
    default:
        return (words){0} + 1;
    }
}

INLINE floats minimum_factor(stock_type type, const stock_rows *rows, int run) {
    if (type == Q2_K)
        return as_floats(lane_bits(word_at(rows, run / 4), run % 4 * 8 + 4, 4));
    return type == Q4_K || type == Q5_K ? as_floats(byte_of(six_bit_numbers(rows, 1, run), run)) : splat(1);
}

// Columns 32 b to 32 b + 31 of the unit.
INLINE stock_block read_block(stock_type type, const stock_rows *rows, int b) {
    const stock_facts facts = STOCK[type];
    stock_block block = {.unit = rows->scale * factor_unit(type)};
    if (facts.entries)
        read_entries(type, rows, b, block.codes);
    UNROLL
    for (int w = 0; w < WORDS * !facts.entries; w++) {
        if (is_iq4(type))
            block.codes[w] = look_up(iq4_table(type), nibbles(rows, type == IQ4_XS ? 2 + 4 * b : 0, w));
        else
            block.codes[w] = (words)((bytes)linear_codes(type, rows, b, w) + (uint8_t)(stock_bias(type) - facts.zero));
    }
    UNROLL
    for (int r = 0; r < stock_runs(type); r++) {
        const int run = b * facts.runs + r % facts.runs;
        block.factors[r] = run_factor(type, rows, run);
        block.scales[r] = block.unit * as_floats(block.factors[r]);
        if (facts.has_minimum)
            block.minimums[r] = rows->minimum * minimum_factor(type, rows, run);
        if (facts.has_minimum && facts.zero) // A 5-bit code counts from 16, so that 16-bit sums hold it.
            block.minimums[r] = __builtin_elementwise_fma(block.scales[r], splat(facts.zero), block.minimums[r]);
    }
    return block;
}
