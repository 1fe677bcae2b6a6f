// Packs and unpacks units of 16 x 64 weights. `GroupedLayout` in formats/quant/ is the reference.
#pragma once
#include <stddef.h>
#include <stdint.h>
#pragma GCC visibility push(default)

typedef struct {
    int code_bits;  // 4, 6 or 8
    int word_bytes; // 4, or 3 for four 6-bit codes with no gaps
    int blocks;     // scales in a row of a unit: 2 or 4
    size_t unit_bytes;
    uint16_t words[16][16], scales[16][4];  // [row]: the byte offsets in a unit
    const uint8_t *to_stored, *from_stored; // between E2M3's 64 codes and the cpu layout's
} MxPacking;

// Only the bytes of `units` that the offsets name are written.
// Codes are [16 groups, 64 across] and scales [16 groups, blocks x across], each in a byte of its own.
void mx_pack(const MxPacking *packing, const uint8_t *codes, const uint8_t *scales, size_t groups, size_t across,
             uint8_t *units);
void mx_unpack(const MxPacking *packing, const uint8_t *units, size_t groups, size_t across, uint8_t *codes,
               uint8_t *scales);

// Rewrites `count` units in another layout of the same format. Only the bytes that `to`'s offsets name are written.
void mx_convert(const MxPacking *from, const MxPacking *to, const uint8_t *units, size_t count, uint8_t *results);

// Looks each byte up in a table of 256.
void mx_translate(const uint8_t *table, const uint8_t *bytes, size_t count, uint8_t *results);

// A faster mx_translate, for a table of 64 and a multiple of 16 codes.
void mx_recode(const uint8_t *table, const uint8_t *codes, size_t count, uint8_t *results);

enum { MX_STRIPE_BYTES = 64 };

// mx_fold reduces one or more stripes to one, whose CRC-32 from a zero register equals theirs after `checksum`.
// Call it only if mx_can_fold returns true.
int mx_can_fold(void);
void mx_fold(const uint8_t *bytes, size_t stripes, uint32_t checksum, uint8_t *folded);

#pragma GCC visibility pop
