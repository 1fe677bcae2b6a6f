// llama.cpp's types, in the layout of field_layout.py: each field of a block lies beside the same field of 15 more
// rows.
//
// In all of them, a weight is (its code - the code of zero) x a scale + a minimum, and a code is an unsigned byte.
#pragma once
#include "formats.h"

enum { EACH_BYTE = 0x01010101, NIBBLES = 0x0F0F0F0F };

// One row's block of the type, and which run of 32 columns in it is meant.
typedef struct {
    const uint8_t *start, *codebook;
    unsigned row, run;
} Run;

INLINE Run run_of(Format format, Tile tile, int row, unsigned half) {
    if (FACTS[format].unit_tiles == 1)
        return (Run){tile.unit + half * (FACTS[format].unit_bytes / 2), NULL, row, 0};
    return (Run){tile.unit, tile.codebook, row, 2 * tile.part + half};
}

// The row's field of `size` bytes that starts `offset` bytes into a block in the file.
INLINE const uint8_t *field(Run at, unsigned offset, unsigned size) {
    return at.start + (TILE_ROWS * offset + at.row * size);
}

INLINE uint32_t half_in(const uint8_t *bytes, unsigned index) { return ((const Half *)bytes)[index]; }
INLINE uint32_t word_in(const uint8_t *bytes, unsigned index) { return ((const Word *)bytes)[index]; }

// `count` bits from bit `from` of each of the lane's 8 bytes in a field of 32.
INLINE Pair bits_in(Run at, unsigned offset, unsigned lane, unsigned from, int count) {
    return ((const Pair *)field(at, offset, 32))[lane] >> from & ((1u << count) - 1) * EACH_BYTE;
}

// The low four bits, each in a byte of its own.
INLINE uint32_t spread(uint32_t bits) { return (bits & 15) * 0x00204081 & EACH_BYTE; }
INLINE Pair nibbles_of(uint32_t word) { return (Pair){word, word >> 4} & (uint32_t)NIBBLES; }

INLINE Pair five_bit_codes(Run at, unsigned offset, unsigned lane) {
    const uint32_t high = word_in(field(at, offset, 4), 0) >> 4 * lane;
    return nibbles_of(word_in(field(at, offset + 4, 16), lane)) | (Pair){spread(high), spread(high >> 16)} << 4;
}

// IQ4's sixteen levels, plus 128.
INLINE Pair iq4_levels(uint32_t codes) {
    Pair found;
    UNROLL
    for (int i = 0; i < 2; i++) {
        const uint32_t four = codes >> 16 * i, places = four & 0x7777;
        found[i] = permute(permute(0x3F2D1801, 0x766A5D4F, places), permute(0xA6998D81, 0xF1D9C5B5, places),
                           0x3210 | (four >> 1 & 0x4444));
    }
    return (Pair){permute(found.x, found.y, 0x6420), permute(found.x, found.y, 0x7531)};
}

// A codebook has a byte for each weight: its magnitude plus 64. This makes that 64 minus the magnitude for each set
// bit.
INLINE Pair with_signs(Pair entry, uint32_t signs) {
    const Pair negative = {spread(signs), spread(signs >> 4)};
    return (entry ^ negative * 0x7F) + negative;
}

// Seven signs, and the eighth that makes the number of negative weights even.
INLINE uint32_t even_signs(uint32_t seven) { return (seven & 127) | __builtin_popcount(seven & 127) << 7; }

INLINE Pair entry_of_8(Run at, unsigned index) { return ((const Pair *)at.codebook)[index]; }

INLINE Pair entries_of_4(Run at, uint32_t indices, uint32_t ninth_bits) {
    return (Pair){word_in(at.codebook, (indices & 255) | (ninth_bits & 1) << 8),
                  word_in(at.codebook, indices >> 8 | (ninth_bits & 2) << 7)};
}

// IQ1's entries are 8 x the level + 65, and a weight lies an eighth above or below its level.
INLINE Pair shifted_entry(Run at, uint32_t low, uint32_t high, uint32_t is_below) {
    return entry_of_8(at, low | (high & 7) << 8) - is_below * (2 * EACH_BYTE);
}

// The codes of the two sets of four columns that the `lane`th of a row's four lanes has in a run.
INLINE Pair stock_codes(Format format, Run at, unsigned lane) {
    const unsigned run = at.run, eighth = 4 * run + lane;
    switch (format) {
    case TYPE_Q4_0:
        return nibbles_of(word_in(field(at, 2, 16), lane));
    case TYPE_Q4_1:
        return nibbles_of(word_in(field(at, 4, 16), lane));
    case TYPE_Q5_0:
        return five_bit_codes(at, 2, lane);
    case TYPE_Q5_1:
        return five_bit_codes(at, 4, lane);
    case TYPE_IQ4_NL:
        return iq4_levels(word_in(field(at, 2, 16), lane));
    case TYPE_IQ4_XS:
        return iq4_levels(word_in(field(at, 8 + 16 * run, 16), lane));
    case TYPE_Q2_K:
        return bits_in(at, 16 + run / 4 * 32, lane, run % 4 * 2, 2);
    case TYPE_Q3_K:
        return bits_in(at, 32 + run / 4 * 32, lane, run % 4 * 2, 2) | bits_in(at, 0, lane, run, 1) << 2;
    case TYPE_Q4_K:
        return bits_in(at, 16 + run / 2 * 32, lane, run % 2 * 4, 4);
    case TYPE_Q5_K:
        return bits_in(at, 48 + run / 2 * 32, lane, run % 2 * 4, 4) | bits_in(at, 16, lane, run, 1) << 4;
    case TYPE_Q6_K:
        return bits_in(at, run / 4 * 64 + run % 2 * 32, lane, run / 2 % 2 * 4, 4) |
               bits_in(at, 128 + run / 4 * 32, lane, run % 4 * 2, 2) << 4;
    case TYPE_IQ3_S:
        return with_signs(entries_of_4(at, half_in(field(at, 2 + 8 * run, 8), lane), field(at, 66, 8)[run] >> 2 * lane),
                          field(at, 74, 32)[eighth]);
    case TYPE_IQ3_XXS:
        return with_signs(entries_of_4(at, half_in(field(at, 2 + 8 * run, 8), lane), 0),
                          even_signs(word_in(field(at, 66 + 4 * run, 4), 0) >> 7 * lane));
    case TYPE_IQ2_S:
        return with_signs(entry_of_8(at, field(at, 2, 32)[eighth] | (field(at, 66, 8)[run] >> 2 * lane & 3) << 8),
                          field(at, 34, 32)[eighth]);
    case TYPE_IQ2_XS: {
        const uint32_t both = half_in(field(at, 2 + 8 * run, 8), lane);
        return with_signs(entry_of_8(at, both & 511), even_signs(both >> 9));
    }
    case TYPE_IQ2_XXS: {
        const uint8_t *own = field(at, 2 + 8 * run, 8);
        return with_signs(entry_of_8(at, own[lane]), even_signs(word_in(own, 1) >> 7 * lane));
    }
    case TYPE_IQ1_S: {
        const uint32_t high = half_in(field(at, 34, 16), run);
        return shifted_entry(at, field(at, 2, 32)[eighth], high >> 3 * lane, high >> 15);
    }
    case TYPE_IQ1_M: {
        const uint32_t high = half_in(field(at, 32, 16), run) >> 4 * lane;
        return shifted_entry(at, field(at, 0, 32)[eighth], high, high >> 3 & 1);
    }
    default:
        return ((const Pair *)field(at, 2, 32))[lane] ^ 128u * EACH_BYTE;
    }
}

typedef struct {
    float scale, minimum;
} Affine;

INLINE bool has_minimum(Format format) { return !FACTS[format].zero; }
INLINE float f16_field(Run at, unsigned offset, unsigned size) {
    return widen_f16(half_in(field(at, offset, size), 0));
}
INLINE Affine odd_multiple(float scale, uint32_t half_of_it) { return (Affine){scale * (int)(2 * half_of_it + 1), 0}; }

// `halves` has an F16 scale and an F16 minimum.
INLINE Affine multiples(uint32_t halves, int of_scale, int of_minimum) {
    return (Affine){widen_f16(halves) * of_scale, -widen_f16(halves >> 16) * of_minimum};
}

// Q4_K's and Q5_K's numbers of six bits. The last four runs' are split between a nibble and the first four's top bits.
INLINE uint32_t six_bits(Run at, uint32_t first_four, uint32_t nibbles) {
    const uint32_t four = at.run < 4 ? first_four : (nibbles & NIBBLES) | (first_four >> 2 & 0x30303030);
    return four >> at.run % 4 * 8 & 63;
}

// The scale and minimum of the first or `second` 16 columns of a run.
INLINE Affine stock_affine(Format format, Run at, unsigned second) {
    const unsigned run = at.run, short_run = 2 * run + second;
    switch (format) {
    case TYPE_Q4_1:
    case TYPE_Q5_1:
        return multiples(word_in(field(at, 0, 4), 0), 1, -1);
    case TYPE_Q2_K: {
        const uint32_t both = field(at, 0, 16)[short_run];
        return multiples(word_in(field(at, 80, 4), 0), both & 15, both >> 4);
    }
    case TYPE_Q3_K: {
        const uint8_t *packed = field(at, 96, 12);
        const int low = packed[short_run % 8] >> run / 4 * 4 & 15, high = packed[8 + short_run % 4] >> run / 2 * 2 & 3;
        return (Affine){f16_field(at, 108, 2) * ((low | high << 4) - 32), 0};
    }
    case TYPE_Q4_K:
    case TYPE_Q5_K: {
        const Words head = *(const Words *)field(at, 0, 16);
        return multiples(head.x, six_bits(at, head.y, head.w), six_bits(at, head.z, head.w >> 4));
    }
    case TYPE_Q6_K:
        return (Affine){f16_field(at, 208, 2) * (int8_t)field(at, 192, 16)[short_run], 0};
    case TYPE_IQ4_XS: {
        const Pair head = *(const Pair *)field(at, 0, 8);
        const int factor = (head.y >> 4 * run & 15) | (head.x >> (16 + 2 * run) & 3) << 4;
        return (Affine){widen_f16(head.x) * (factor - 32), 0};
    }
    case TYPE_IQ3_S:
        return odd_multiple(f16_field(at, 0, 2), word_in(field(at, 106, 4), 0) >> 4 * run & 15);
    case TYPE_IQ3_XXS:
        return odd_multiple(f16_field(at, 0, 2) / 4, word_in(field(at, 66 + 4 * run, 4), 0) >> 28);
    case TYPE_IQ2_S:
    case TYPE_IQ2_XS:
        return odd_multiple(f16_field(at, 0, 2) / 8,
                            field(at, format == TYPE_IQ2_S ? 74 : 66, 8)[run] >> 4 * second & 15);
    case TYPE_IQ2_XXS:
        return odd_multiple(f16_field(at, 0, 2) / 8, word_in(field(at, 2 + 8 * run, 8), 1) >> 28);
    case TYPE_IQ1_S:
        return odd_multiple(f16_field(at, 0, 2) / 8, half_in(field(at, 34, 16), run) >> 12 & 7);
    case TYPE_IQ1_M: { // Its F16 lies in the top four bits of four 16-bit words.
        const uint8_t *own = field(at, 48, 8);
        const Pair tops = *(const Pair *)own >> 12 & 0x000F000F, bytes = (tops | tops >> 12) & 255;
        return odd_multiple(widen_f16(bytes.x | bytes.y << 8) / 8, half_in(own, run / 2) >> short_run % 4 * 3 & 7);
    }
    default:
        return (Affine){f16_field(at, 0, 2), 0};
    }
}

// Four weights from their codes, rounded to F32 once.
INLINE Quad stock_values(Format format, uint32_t codes, Affine affine) {
    const float offset = 0x1p23f; // with a byte in its last bits, it is larger by that byte
    Quad values;
    UNROLL
    for (int i = 0; i < 4; i++)
        values[i] = from_bits(permute(codes, bits_of(offset), 0x7440 + i)) - (offset + FACTS[format].zero);
    return has_minimum(format) ? values * affine.scale + affine.minimum : values * affine.scale;
}
