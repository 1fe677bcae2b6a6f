// The primitives of tuned/isa.h that unpacking needs, in portable C. Nothing here multiplies integers.
#pragma once
#include "cpu/tuned/integers.h"

enum { BIAS = 0, SUMS_ARE_NARROW = false };

INLINE words opaque(words v) { return v; }

static inline words look_up(byte_table table, words indices) {
    uint8_t entries[PIECE_BYTES], found[VECTOR_BYTES];
    memcpy(entries, &table, sizeof entries);
    memcpy(found, &indices, sizeof found);
    ROLLED
    for (int i = 0; i < VECTOR_BYTES; i++)
        found[i] = entries[found[i]];
    return LOAD(words, found);
}

INLINE words pick_bytes(words v, uint32_t picks) { return pick_by_shifts(v, picks); }

INLINE words look_up_pairs(const uint16_t *table, int entries, const words *indices) {
    (void)entries;
    return look_up_one_by_one(table, indices);
}

INLINE words whole_sums(words sums, words factors) {
    (void)factors;
    return sums;
}
