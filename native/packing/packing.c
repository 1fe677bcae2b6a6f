// Each function moves one row of one unit in either direction, so that a layout's order is stated once.
#include "packing.h"

#include <stdbool.h>
#include <string.h>

#include "cpu/layouts.h"

#define INLINE static inline __attribute__((always_inline))

enum {
    UNIT_ROWS = 16,
    WORD_BYTES = 4,
    FRAGMENT_WORDS = 8, // of one row
    SIX_BIT_MASK = 0x3F,
    UNUSED_SCALE = 127,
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

// Sixteen 6-bit codes, four in three bytes of each of a quad's lanes. The fourth byte that is loaded lies within the
// fragment, and is masked away.
INLINE void move_sixes(bool packs, uint8_t *stored, uint8_t *codes) {
    Words x;
    if (packs) {
        memcpy(&x, codes, sizeof x);
        x = (x & 0x003F003F) | (x >> 2 & 0x0FC00FC0);
        x = (x & 0x000FFF) | (x >> 4 & 0xFFF000);
#pragma unroll
        for (int lane = 0; lane < 4; lane++)
            store(stored + lane * MXFP6_LANE_BYTES, x[lane], 3);
    } else {
#pragma unroll
        for (int lane = 0; lane < 4; lane++)
            x[lane] = load(stored + lane * MXFP6_LANE_BYTES, WORD_BYTES);
        x = (x & 0x00000FFF) | (x << 4 & 0x0FFF0000);
        x = (x & 0x003F003F) | (x << 2 & 0x3F003F00);
        memcpy(codes, &x, sizeof x);
    }
}

// Which of a fragment's 128 registers holds a row's word.
INLINE int tile_register(int row, int word) { return 16 * (row % QUADS) + row / QUADS + 4 * (word % 4) + word / 4 * 2; }

INLINE void move_six_bit_tile(bool packs, uint8_t *unit, int row, uint8_t *codes, uint8_t *scales) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint8_t *fragment = unit + half * MXFP6_FRAGMENT_BYTES;
#pragma unroll
        for (int word = 0; word < FRAGMENT_WORDS; word += 4) {
            move_sixes(packs, fragment + 3 * tile_register(row, word), codes + half * MX_BLOCK + WORD_BYTES * word);
        }
        uint8_t *slot = fragment + MXFP6_CODE_BYTES + 4 * (row % QUADS) + row / QUADS;
        move(packs, slot, scales + half, 1);
        if (packs)
            slot[2] = UNUSED_SCALE;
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

INLINE void move_six_bit_planes(bool packs, const uint8_t *table, uint8_t *unit, int row, uint8_t *codes) {
#pragma unroll
    for (int part = 0; part < TILE_COLUMNS / 16; part++, codes += 16) {
        uint8_t *first = unit + 3 * part * PLANE_BYTES + WORD_BYTES * row;
        Words words;
        if (packs) {
            memcpy(&words, codes, sizeof words);
            words = (Words)recode(table, (Codes)words);
            uint32_t missing = words[3] ^ fourth(words);
#pragma unroll
            for (int i = 0; i < 3; i++)
                store(first + i * PLANE_BYTES, words[i] | (missing << (2 * i + 2) & 0xC0C0C0C0), WORD_BYTES);
        } else {
#pragma unroll
            for (int i = 0; i < 3; i++)
                words[i] = load(first + i * PLANE_BYTES, WORD_BYTES);
            words[3] = fourth(words);
            words = (Words)recode(table, (Codes)words);
            memcpy(codes, &words, sizeof words);
        }
    }
}

INLINE void move_words(bool packs, bool tile, int bits, uint8_t *unit, int row, uint8_t *codes) {
#pragma unroll
    for (int word = 0; word < 2 * bits; word++) {
        int in_tile = word / FRAGMENT_WORDS * FRAGMENT_BYTES + WORD_BYTES * tile_register(row, word % FRAGMENT_WORDS);
        uint8_t *stored = unit + (tile ? in_tile : word * PLANE_BYTES + WORD_BYTES * row);
        if (bits == 4)
            move_nibbles(packs, stored, codes + 8 * word);
        else
            move(packs, stored, codes + WORD_BYTES * word, WORD_BYTES);
    }
}

INLINE void move_scales(bool packs, bool tile, int per_half, uint8_t *slots, int row, uint8_t *scales) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int slot = tile ? 2 * (2 * (row % QUADS) + row / QUADS) + half : UNIT_ROWS * half + row;
        move(packs, slots + slot * per_half, scales + half * per_half, per_half);
    }
}

INLINE void move_row(bool packs, bool tile, const MxPacking *packing, uint8_t *unit, int row, uint8_t *codes,
                     uint8_t *scales) {
    if (packing->code_bits == 6 && tile) {
        move_six_bit_tile(packs, unit, row, codes, scales);
        return;
    }
    if (packing->code_bits == 6)
        move_six_bit_planes(packs, packs ? packing->to_stored : packing->from_stored, unit, row, codes);
    else if (packing->code_bits == 4)
        move_words(packs, tile, 4, unit, row, codes);
    else
        move_words(packs, tile, 8, unit, row, codes);
    uint8_t *slots = unit + UNIT_ROWS * TILE_COLUMNS / 8 * packing->code_bits;
    if (packing->blocks == 4)
        move_scales(packs, tile, 2, slots, row, scales);
    else
        move_scales(packs, tile, 1, slots, row, scales);
}

INLINE void move_units(bool packs, MxPacking packing, uint8_t *unit, size_t groups, size_t across, uint8_t *codes,
                       uint8_t *scales) {
    for (size_t group = 0; group < groups; group++)
        for (size_t column = 0; column < across; column++, unit += packing.unit_bytes)
            for (int row = 0; row < UNIT_ROWS; row++) {
                size_t place = (group * UNIT_ROWS + row) * across + column;
                uint8_t *own_codes = codes + place * TILE_COLUMNS, *own_scales = scales + place * packing.blocks;
                if (packing.tile)
                    move_row(packs, true, &packing, unit, row, own_codes, own_scales);
                else
                    move_row(packs, false, &packing, unit, row, own_codes, own_scales);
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
