// Portable vectors of small integers, shared by all instruction sets. `words` holds them whatever their size.
#pragma once
#include "cpu/kernels.h"
#include "cpu/layouts.h"

typedef VECTOR_OF(uint8_t, VECTOR_BYTES) bytes;
typedef VECTOR_OF(uint16_t, 2 * LANES) shorts;
typedef VECTOR_OF(int16_t, 2 * LANES) signed_shorts;
typedef VECTOR_OF(uint8_t, PIECE_BYTES) byte_table;
typedef VECTOR_OF(uint8_t, LANES) lane_bytes;

// Kernels multiply by whole numbers, which are this many times the elements.
enum { E2M3_UNITS = 8, E2M1_UNITS = 2, WORDS = MX_BLOCK / 4 };

enum { PANEL_BLOCKS = MX_PANEL_COLUMNS / MX_BLOCK };

// One unpacked block of weights, in the same column order as the storage's `input_block`.
typedef struct {
    words weights[WORDS][PARTS];
    floats scales[2][PARTS]; // of each run
    words factors[2][PARTS]; // and what its narrow sums are multiplied by
    floats minimums[2][PARTS];
} panel_block;
_Static_assert(MX_BUNDLE * PANEL_BLOCKS * sizeof(panel_block) <= MX_KERNEL_SCRATCH_BYTES, "a bundle's panels must fit");

#define E2M1_VALUES 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12

// E2M3_UNITS x the value of a 6-bit code, as the tile and as the cpu layout number them.
#define E2M3_SIZE(code) ((code) < 16 ? (code) : (8 + (code) % 8) << ((code) / 8 - 1) % 4)
#define E2M3_TILE_VALUE(code) ((code) < 32 ? E2M3_SIZE((code) % 32) : -E2M3_SIZE((code) % 32))
#define E2M3_CPU_VALUE(code) (((const int8_t[]){SIX_BIT_BASES})[(code) % 16] + 8 * ((code) / 16))

// 16 entries of the E2M3 table, for instruction sets that can look a byte up among 64.
INLINE byte_table e2m3_table(bool is_tile, int first, int bias) {
    byte_table table;
    UNROLL
    for (int i = 0; i < PIECE_BYTES; i++)
        table[i] = (is_tile ? E2M3_TILE_VALUE(first + i) : E2M3_CPU_VALUE(first + i)) + bias;
    return table;
}

#define SAME_WORDS(i) 0, 1, 2, 3
INLINE words in_every_piece(byte_table table) {
    return __builtin_shufflevector((piece)table, (piece)table, EACH_PIECE(SAME_WORDS));
}

INLINE words load_widened_bytes(const void *from) { return __builtin_convertvector(LOAD(lane_bytes, from), words); }

// Decodes one E8M0 code in each 32 bits. Code 0 is the subnormal 2^-127.
INLINE floats e8m0_values(words codes) {
    return (floats)__builtin_elementwise_max((ints)(codes << 23), (ints){0} + (1 << 22));
}

// Decodes one unsigned E4M3 code in the high byte of each 16 bits. Shifted down one bit, it is an F16 of 1 /
// E4M3_AS_HALF times the value, subnormals included.
enum { E4M3_AS_HALF = 256 };
INLINE floats e4m3_as_halves(halves codes) { return from_f16(codes >> 1); }

INLINE floats add_scaled(floats sum, words whole, floats scales) {
    return __builtin_elementwise_fma(__builtin_convertvector((ints)whole, floats), scales, sum);
}

enum { NO_BYTE = 0x80 };

// `pick_bytes`, for an instruction set that has nothing better.
INLINE words pick_by_shifts(words v, uint32_t picks) {
#define PICKED(i) (picks >> 8 * i & NO_BYTE ? (words){0} : (v >> (picks >> 8 * i & 3) * 8 & 0xff) << 8 * i)
    return PICKED(0) | PICKED(1) | PICKED(2) | PICKED(3);
#undef PICKED
}

// `look_up_pairs`, for an instruction set that has nothing better. Loads are its limit, so one takes two indices.
INLINE words look_up_one_by_one(const uint16_t *table, const words *indices) {
    shorts found;
    UNROLL
    for (int i = 0; i < 2 * LANES; i += 2) {
        uint32_t two = LOAD(uint32_t, (const uint16_t *)indices + i);
        __asm__("" : "+r"(two));
        found[i] = table[two & 0xffff], found[i + 1] = table[two >> 16];
    }
    return (words)found;
}
