// Each function moves one row of one unit in either direction, so that a layout's bits are stated once.
#include "packing.h"

#include <stdbool.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum {
    UNIT_ROWS = 16,
    WORD_BYTES = 4,
    UNIT_COLUMNS = 64,
    SIX_BIT_MASK = 0x3F,
};

typedef uint8_t Codes __attribute__((ext_vector_type(16)));
typedef char Chars __attribute__((vector_size(16)));
typedef uint32_t Words __attribute__((ext_vector_type(4)));

INLINE uint64_t load(const uint8_t *from, size_t bytes) {
    uint64_t value = 0;
    memcpy(&value, from, bytes);
    return value;
}

INLINE void store(uint8_t *to, uint64_t value, size_t bytes) { memcpy(to, &value, bytes); }

INLINE void move(bool packs, uint8_t *stored, uint8_t *plain, size_t bytes) {
    memcpy(packs ? stored : plain, packs ? plain : stored, bytes);
}

// Packs or unpacks eight 4-bit codes. The gaps between them close, or open, in three steps.
INLINE void move_nibbles(bool packs, uint8_t *stored, uint8_t *codes) {
    if (packs) {
        uint64_t x = load(codes, 8);
        x = (x | x >> 4) & 0x00FF00FF00FF00FF;
        x = (x | x >> 8) & 0x0000FFFF0000FFFF;
        store(stored, x | x >> 16, WORD_BYTES);
    } else {
        uint64_t x = load(stored, WORD_BYTES);
        x = (x | x << 16) & 0x0000FFFF0000FFFF;
        x = (x | x << 8) & 0x00FF00FF00FF00FF;
        store(codes, (x | x << 4) & 0x0F0F0F0F0F0F0F0F, 8);
    }
}

// Sixteen 6-bit codes in four words of three bytes. The fourth byte that is loaded lies within the unit, and is masked.
INLINE void move_sixes(bool packs, uint8_t *unit, const uint16_t *places, uint8_t *codes) {
    Words x;
    if (packs) {
        memcpy(&x, codes, sizeof x);
        x = (x & 0x003F003F) | (x >> 2 & 0x0FC00FC0);
        x = (x & 0x000FFF) | (x >> 4 & 0xFFF000);
#pragma unroll
        for (int lane = 0; lane < 4; lane++)
            store(unit + places[lane], x[lane], 3);
    } else {
#pragma unroll
        for (int lane = 0; lane < 4; lane++)
            x[lane] = load(unit + places[lane], WORD_BYTES);
        x = (x & 0x00000FFF) | (x << 4 & 0x0FFF0000);
        x = (x & 0x003F003F) | (x << 2 & 0x3F003F00);
        memcpy(codes, &x, sizeof x);
    }
}

// Recovers the fourth word of codes from the top bits of three words. Each 16-bit half shifts by itself.
INLINE uint32_t fourth(Words words) {
    return (words[0] >> 2 ^ (words[1] >> 4 & 0x0FFF0FFF) ^ (words[2] >> 6 & 0x03FF03FF)) & 0x3F3F3F3F;
}

// Looks codes up in a table of 64. With a byte shuffle, each quarter of the table serves 16 codes at once.
INLINE Codes recode(const uint8_t *table, Codes codes) {
    Codes results;
#ifdef __SSSE3__
    Codes quarters[4];
    memcpy(quarters, table, sizeof quarters);
#pragma unroll
    for (int i = 0; i < 4; i++)
        quarters[i] = (Codes)__builtin_ia32_pshufb128((Chars)quarters[i], (Chars)(codes & 15));
    Codes odd = (Codes)((codes & 16) != 0), upper = (Codes)((codes & 32) != 0);
    Codes low = (odd & quarters[1]) | (~odd & quarters[0]), high = (odd & quarters[3]) | (~odd & quarters[2]);
    results = (upper & high) | (~upper & low);
#else
    for (size_t i = 0; i < sizeof codes; i++)
        results[i] = table[codes[i] & SIX_BIT_MASK];
#endif
    return results;
}

// Sixteen 6-bit codes in three words of the cpu layout.
INLINE void move_planes(bool packs, const uint8_t *table, uint8_t *unit, const uint16_t *places, uint8_t *codes) {
    Words words;
    if (packs) {
        memcpy(&words, codes, sizeof words);
        words = (Words)recode(table, (Codes)words);
        uint32_t missing = words[3] ^ fourth(words);
#pragma unroll
        for (int i = 0; i < 3; i++)
            store(unit + places[i], words[i] | (missing << (2 * i + 2) & 0xC0C0C0C0), WORD_BYTES);
    } else {
#pragma unroll
        for (int i = 0; i < 3; i++)
            words[i] = load(unit + places[i], WORD_BYTES);
        words[3] = fourth(words);
        words = (Words)recode(table, (Codes)words);
        memcpy(codes, &words, sizeof words);
    }
}

INLINE void move_codes(bool packs, int bits, const MxPacking *packing, uint8_t *unit, int row, uint8_t *codes) {
    const uint16_t *places = packing->words[row];
    const uint8_t *table = packs ? packing->to_stored : packing->from_stored;
#pragma unroll
    for (int i = 0; i < (bits == 6 ? UNIT_COLUMNS / 16 : 2 * bits); i++) {
        if (bits == 4)
            move_nibbles(packs, unit + places[i], codes + 8 * i);
        else if (bits == 8)
            move(packs, unit + places[i], codes + WORD_BYTES * i, WORD_BYTES);
        else if (packing->word_bytes == 3)
            move_sixes(packs, unit, places + 4 * i, codes + 16 * i);
        else
            move_planes(packs, table, unit, places + 3 * i, codes + 16 * i);
    }
}

INLINE void move_unit(bool packs, int bits, const MxPacking *packing, uint8_t *unit, size_t across, uint8_t *codes,
                      uint8_t *scales) {
    for (int row = 0; row < UNIT_ROWS; row++, codes += across * UNIT_COLUMNS, scales += across * packing->blocks) {
        move_codes(packs, bits, packing, unit, row, codes);
#pragma unroll
        for (int block = 0; block < 4; block++)
            if (block < 2 || (bits == 4 && packing->blocks == 4))
                move(packs, unit + packing->scales[row][block], scales + block, 1);
    }
}

INLINE void move_units(bool packs, MxPacking packing, uint8_t *unit, size_t groups, size_t across, uint8_t *codes,
                       uint8_t *scales) {
    for (size_t group = 0; group < groups; group++)
        for (size_t column = 0; column < across; column++, unit += packing.unit_bytes) {
            size_t place = group * UNIT_ROWS * across + column;
            uint8_t *own_codes = codes + place * UNIT_COLUMNS, *own_scales = scales + place * packing.blocks;
            if (packing.code_bits == 4) // A constant width lets the compiler unroll each case.
                move_unit(packs, 4, &packing, unit, across, own_codes, own_scales);
            else if (packing.code_bits == 6)
                move_unit(packs, 6, &packing, unit, across, own_codes, own_scales);
            else
                move_unit(packs, 8, &packing, unit, across, own_codes, own_scales);
        }
}

void mx_pack(const MxPacking *packing, const uint8_t *codes, const uint8_t *scales, size_t groups, size_t across,
             uint8_t *units) {
    move_units(true, *packing, units, groups, across, (uint8_t *)codes, (uint8_t *)scales);
}

void mx_unpack(const MxPacking *packing, const uint8_t *units, size_t groups, size_t across, uint8_t *codes,
               uint8_t *scales) {
    move_units(false, *packing, (uint8_t *)units, groups, across, codes, scales);
}

void mx_convert(const MxPacking *from, const MxPacking *to, const uint8_t *units, size_t count, uint8_t *results) {
    enum { STEP = 8 }; // units, whose codes stay in L1
    uint8_t codes[STEP * UNIT_ROWS * UNIT_COLUMNS], scales[STEP * UNIT_ROWS * 4];
    for (size_t done = 0; done < count; done += STEP) {
        const size_t step = count - done < STEP ? count - done : STEP;
        mx_unpack(from, units + done * from->unit_bytes, step, 1, codes, scales);
        mx_pack(to, codes, scales, step, 1, results + done * to->unit_bytes);
    }
}

void mx_translate(const uint8_t *table, const uint8_t *bytes, size_t count, uint8_t *results) {
#pragma clang loop unroll_count(8)
    for (size_t i = 0; i < count; i++)
        results[i] = table[bytes[i]];
}

void mx_recode(const uint8_t *restrict table, const uint8_t *codes, size_t count, uint8_t *results) {
    for (size_t i = 0; i < count; i += sizeof(Codes)) {
        Codes some;
        memcpy(&some, codes + i, sizeof some);
        some = recode(table, some);
        memcpy(results + i, &some, sizeof some);
    }
}
