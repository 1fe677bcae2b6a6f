// The primitives of tuned/isa.h for AVX2 and AVX-512, with VNNI and VBMI where the target has them.
#pragma once
#include "cpu/tuned/integers.h"

// The whole of <immintrin.h> takes longer to read than most of these files take to compile. Its parts ask for its
// guard.
#if !defined(__IMMINTRIN_H)
#define __IMMINTRIN_H
// clang-format off
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#if defined(MX_AVX512) || defined(MX_VNNI)
#include <avx512fintrin.h>
#include <avx512vlvnniintrin.h> // Also serves AVX-VNNI.
#endif
#if defined(MX_AVX512)
#include <avx512bwintrin.h>
#include <avx512vbmiintrin.h>
#include <avx512vnniintrin.h>
#include <avx512bf16intrin.h>
#endif
// clang-format on
#endif

#if defined(MX_AVX512)
#define X86(name) _mm512_##name
typedef __m512i x86_vector;
enum { PANEL_TOKENS = 8 };
#else
#define X86(name) _mm256_##name
typedef __m256i x86_vector;
#if defined(MX_VNNI)
enum { PANEL_TOKENS = 6 }; // 12 sums, two vectors of weights and one of activations
#else
enum { PANEL_TOKENS = 5 }; // Products wait in registers too.
#endif
#endif

#define BINARY(name, a, b) ((words)X86(name)((x86_vector)(a), (x86_vector)(b)))
#define TERNARY(name, a, b, c) ((words)X86(name)((x86_vector)(a), (x86_vector)(b), (x86_vector)(c)))

enum { BIAS = 64, WIDE_IS_SPLIT = false };

#if defined(__AVX512F__) || (defined(__AVX__) && LANES == 8)
#define IN_REGISTER(v) "+v"(v)
#else
#define IN_REGISTER(v) // An emulation has no register of this size.
#endif

INLINE words opaque(words v) {
    __asm__("" : IN_REGISTER(v));
    return v;
}

INLINE words in_turn(words v) {
    __asm__ volatile("" : IN_REGISTER(v));
    return v;
}

INLINE words broadcast_word(const void *from) { return (words){0} + LOAD(uint32_t, from); }
INLINE words look_up(byte_table table, words indices) { return BINARY(shuffle_epi8, in_every_piece(table), indices); }

INLINE words pick_bytes(words v, uint32_t picks) {
    return BINARY(shuffle_epi8, v, in_every_piece((byte_table)(piece){0, 0x04040404, 0x08080808, 0x0c0c0c0c}) + picks);
}

#if defined(MX_AVX512)
// A permutation finds an entry among 64, and the index's higher bits choose among such results. Gathers are slower.
INLINE words look_up_pairs(const uint16_t *table, int entries, const words *stored) {
    const words indices = *stored;
    enum { PER_PERMUTATION = 64, MOST_LEVELS = 6 };
    words waiting[MOST_LEVELS];
    const int count = entries / PER_PERMUTATION;
    UNROLL
    for (int i = 0; i < count; i++) {
        const uint16_t *own = table + i * PER_PERMUTATION;
        words found = TERNARY(permutex2var_epi16, LOAD(words, own), indices, LOAD(words, own + PER_PERMUTATION / 2));
        const int merges = __builtin_ctz(~i); // As in counting, each trailing 1 of i completes a pair of halves.
        UNROLL
        for (int level = 0; level < MOST_LEVELS - 1; level++) {
            const words is_upper = (words)(((shorts)indices & (uint16_t)(PER_PERMUTATION << level)) != 0);
            if (level < merges)
                found = (found & is_upper) | (waiting[level] & ~is_upper);
        }
        waiting[merges] = found;
    }
    return waiting[__builtin_ctz(count)];
}
#else
// Gathers take nearly twice as long as this on Zen 3.
INLINE words look_up_pairs(const uint16_t *table, int entries, const words *indices) {
    (void)entries;
    return look_up_one_by_one(table, indices);
}
#endif

#if defined(MX_VNNI)
enum { SUMS_ARE_NARROW = false };

INLINE words add_dot(words sums, words weights, words x) { return TERNARY(dpbusd_epi32, sums, weights, x); }
INLINE words add_wide_dot(words sums, words weights, words x) { return TERNARY(dpwssd_epi32, sums, weights, x); }

INLINE words whole_sums(words sums, words factors) {
    (void)factors;
    return sums;
}
#else
// The sums may wrap on the way: the starting value takes the bias out, and the true totals fit.
enum { SUMS_ARE_NARROW = true };

INLINE words add_dot(words sums, words weights, words x) {
    return opaque((words)((shorts)sums + (shorts)BINARY(maddubs_epi16, weights, x)));
}

INLINE words add_wide_dot(words sums, words weights, words x) { return opaque(sums + BINARY(madd_epi16, weights, x)); }
INLINE words whole_sums(words sums, words factors) { return BINARY(madd_epi16, sums, factors); }
#endif

#if defined(MX_VBMI)
// Looks up E2M3 codes with a byte permutation, which ignores the top two bits of each byte.
INLINE words e2m3_of_codes(bool is_tile, words codes) {
    byte_table table[PIECES];
    UNROLL
    for (int i = 0; i < PIECES; i++)
        table[i] = e2m3_table(is_tile, i * PIECE_BYTES, BIAS);
    return BINARY(permutexvar_epi8, codes, LOAD(words, table));
}

INLINE words e2m3_of_cpu_codes(words codes) { return e2m3_of_codes(false, codes); }

INLINE words e2m3_of_tile_codes(words packed, int lead) {
    const byte_table first_bits = {0, 6, 12, 18, 24, 30, 36, 42, 0, 6, 12, 18, 24, 30, 36, 42};
    return e2m3_of_codes(true, BINARY(multishift_epi64_epi8, in_every_piece(first_bits + (uint8_t)(8 * lead)), packed));
}
#else
// Averaging code x with entry x % 16 of the table gives its base, plus BIAS, plus half of its upper bits' worth.
INLINE words e2m3_of_cpu_codes(words packed) {
    const byte_table indices = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    words codes = packed & 0x3f3f3f3f;
    return BINARY(avg_epu8, codes, look_up(((byte_table){SIX_BIT_BASES} + (uint8_t)BIAS) * 2 - indices, codes));
}

// Made once, outside the loops: each `opaque` copy of a constant costs an instruction.
typedef struct {
    words low_bytes, excess;          // An instruction needs these in registers,
    words shifts, five_bits, sixteen; // and can take these from memory.
} e2m3_constants;

INLINE e2m3_constants make_e2m3_constants(void) {
    const byte_table excess = {0, 1, 2, 3, 4, 5, 6, 7, 8, 11, 14, 17, 20, 23, 26, 29};
    const words zero = {0};
    return (e2m3_constants){opaque(zero + 0x00ff00ff), opaque(in_every_piece(excess)), opaque(zero + 0x00010010),
                            zero + 0x1f1f1f1f, zero + 0x10101010};
}

// Where to find the pairs of codes in three packed bytes: at bits 0-11 of the first two, and 4-15 of the last two.
#define PAIRS_AT(byte) byte, byte + 1, byte + 1, byte + 2

// Two codes end up in the top 12 of each 16 bits.
INLINE words e2m3_pairs(e2m3_constants k, words packed, words order) {
    return BINARY(mullo_epi16, BINARY(shuffle_epi8, packed, order), k.shifts);
}

// Each code at the top of a byte, so that the byte's sign is its sign.
INLINE words e2m3_spread(e2m3_constants k, words pairs) {
    words lower = (words)((shorts)pairs >> 2);
#if defined(MX_AVX512)
    return (lower & k.low_bytes) | (pairs & ~k.low_bytes);
#else
    return TERNARY(blendv_epi8, pairs, lower, k.low_bytes);
#endif
}

// E2M3_UNITS x the magnitudes of spread codes: the 5-bit code itself, plus a table's entry from 16 up.
INLINE words e2m3_magnitudes(e2m3_constants k, words spread) {
    bytes code = (bytes)((words)((shorts)spread >> 2) & k.five_bits);
    // Below 16 the index is negative, and the shuffle gives zero.
    return (words)(code + (bytes)BINARY(shuffle_epi8, k.excess, code - (bytes)k.sixteen));
}

INLINE words e2m3_of_tile_codes(words packed, int lead) {
    const byte_table order = {PAIRS_AT(0), PAIRS_AT(3), PAIRS_AT(8), PAIRS_AT(11)};
    const e2m3_constants k = make_e2m3_constants();
    words spread = e2m3_spread(k, e2m3_pairs(k, packed, in_every_piece(order + (uint8_t)lead)));
#if defined(MX_AVX512)
    bytes sizes = (bytes)e2m3_magnitudes(k, spread), negative = (bytes)((bytes)spread >= 128);
    return (words)((negative & -sizes) + (~negative & sizes) + (uint8_t)BIAS);
#else
    return (words)((bytes)BINARY(sign_epi8, e2m3_magnitudes(k, spread), spread) + (uint8_t)BIAS);
#endif
}
#endif
