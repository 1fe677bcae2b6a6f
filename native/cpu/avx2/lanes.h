// Reads a block of 32 columns of any 4- or 6-bit storage into vectors that have a row in each 32-bit lane.
//
// `half` picks rows 0-7 or 8-15, except from tiles, where it picks rows 0, 8, 1, 9 ... 3, 11 or those plus 4.
// `storage` must be a constant, so that each reader folds down to its one case.
#pragma once
#include "activations.h"

INLINE bool is_tile(mx_storage s) { return s == MX_MXFP6_TILE || s == MX_NVFP4_TILE || s == MX_MXFP4_TILE; }
INLINE bool is_ggml(mx_storage s) { return s == MX_NVFP4_GGML || s == MX_MXFP4_GGML; }
INLINE bool is_mxfp6(mx_storage s) { return s == MX_MXFP6_TILE || s == MX_MXFP6_CPU; }
INLINE bool is_nvfp4(mx_storage s) { return s == MX_NVFP4_TILE || s == MX_NVFP4_CPU || s == MX_NVFP4_GGML; }

// Of 16 rows x 64 columns.
INLINE size_t unit_bytes(mx_storage storage) {
    if (is_mxfp6(storage))
        return is_tile(storage) ? 2 * MXFP6_FRAGMENT_BYTES : MXFP6_CPU_BYTES;
    return is_nvfp4(storage) ? NVFP4_TILE_BYTES : MXFP4_TILE_BYTES;
}

INLINE const uint8_t *unit_of(mx_storage storage, const mx_group *group, size_t block) {
    return group->bytes + block / 2 * unit_bytes(storage);
}

// Rows that lie one after another are 16 short streams, so there it is the next group that is fetched, in order.
INLINE void prefetch_block(mx_storage storage, const mx_group *group, size_t block) {
    size_t bytes = unit_bytes(storage) / 2, distance = is_ggml(storage) ? group->size : MX_PREFETCH_BYTES;
    UNROLL
    for (size_t at = 0; at < bytes; at += CACHE_LINE)
        prefetch_past(group->bytes, block * bytes + distance + at);
}

// words[i] is the i-th word of the 16 bytes at `offset` in each of eight rows.
INLINE void words_of_rows(const mx_group *group, int half, size_t offset, __m256i words[4]) {
    __m256i rows[4];
    UNROLL
    for (int r = 0; r < 4; r++)
        rows[r] = load_halves(group_row(group, 8 * half + r) + offset, group_row(group, 8 * half + r + 4) + offset);
    __m256i low[2] = {_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3])};
    __m256i high[2] = {_mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3])};
    words[0] = _mm256_unpacklo_epi64(low[0], low[1]);
    words[1] = _mm256_unpackhi_epi64(low[0], low[1]);
    words[2] = _mm256_unpacklo_epi64(high[0], high[1]);
    words[3] = _mm256_unpackhi_epi64(high[0], high[1]);
}

// The two bytes at `offset` in each of eight rows.
INLINE __m128i pairs_of_rows(const mx_group *group, int half, size_t offset) {
    u16x8 pairs;
    UNROLL
    for (int r = 0; r < LANES; r++) {
        uint16_t pair;
        memcpy(&pair, group_row(group, 8 * half + r) + offset, sizeof pair);
        pairs[r] = pair;
    }
    return (__m128i)pairs;
}

// The same lane of quads g and g + 2.
INLINE __m256i e2m3_tile_lanes(e2m3_constants k, const uint8_t *fragment, int g, int t) {
    const uint8_t *lane = fragment + (4 * g + t) * MXFP6_LANE_BYTES;
    __m256i spread = e2m3_spread(k, e2m3_pairs(k, load_halves(lane - 4, lane + 2 * 4 * MXFP6_LANE_BYTES)));
    return _mm256_add_epi8(_mm256_sign_epi8(e2m3_magnitudes(spread), spread), _mm256_set1_epi8(BIAS));
}

// weights[w] is columns 4w to 4w + 3, in E2M3_UNITS and plus BIAS.
INLINE void read_e2m3(mx_storage storage, const mx_group *group, size_t block, int half, __m256i weights[WORDS]) {
    if (is_tile(storage)) {
        const uint8_t *fragment = group->bytes + block * MXFP6_FRAGMENT_BYTES;
        const e2m3_constants k = make_e2m3_constants();
        UNROLL
        for (int t = 0; t < 4; t++) {
            __m256i even = e2m3_tile_lanes(k, fragment, 4 * half, t),
                    odd = e2m3_tile_lanes(k, fragment, 4 * half + 1, t);
            weights[t] = _mm256_unpacklo_epi64(even, odd);
            weights[t + 4] = _mm256_unpackhi_epi64(even, odd);
        }
        return;
    }
    // Averaging code x with entry x % 16 of this table gives its base, plus BIAS, plus half of its upper bits' worth.
    const __m256i indices = BOTH_HALVES(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const __m256i bases = _mm256_add_epi8(BOTH_HALVES(SIX_BIT_BASES), _mm256_set1_epi8(BIAS));
    const __m256i table = _mm256_sub_epi8(_mm256_add_epi8(bases, bases), indices);
    const uint8_t *planes = unit_of(storage, group, block) + block % 2 * 6 * PLANE_BYTES + half * sizeof(__m256i);
    UNROLL
    for (int w = 0; w < WORDS; w += 4, planes += 3 * PLANE_BYTES) {
        __m256i packed[4];
        packed[3] = _mm256_setzero_si256();
        UNROLL
        for (int i = 0; i < 3; i++) {
            packed[i] = opaque(load_bytes(planes + i * PLANE_BYTES));
            packed[3] = _mm256_xor_si256(packed[3], _mm256_srli_epi16(packed[i], 2 * i + 2));
        }
        UNROLL
        for (int i = 0; i < 4; i++) {
            __m256i codes = _mm256_and_si256(packed[i], _mm256_set1_epi8(63));
            weights[w + i] = _mm256_avg_epu8(codes, _mm256_shuffle_epi8(table, codes));
        }
    }
}

// Which column of the block nibble i of word w of `read_e2m1` is. For NVFP4, words 0 and 1 share the first scale.
INLINE int e2m1_column(mx_storage storage, int w, int i) {
    if (storage == MX_NVFP4_GGML)
        return 16 * (w / 2) + 4 * (w % 2) + i / 2 + 8 * (i % 2);
    return storage == MX_MXFP4_GGML ? 4 * w + i / 2 + 16 * (i % 2) : 8 * w + i;
}

// Four words of eight packed codes for each row.
INLINE void read_e2m1(mx_storage storage, const mx_group *group, size_t block, int half, __m256i words[4]) {
    const uint8_t *unit = unit_of(storage, group, block);
    if (storage == MX_NVFP4_GGML) {
        words_of_rows(group, half, block / 2 * NVFP4_GGML_BYTES + 4 + block % 2 * 16, words);
    } else if (storage == MX_MXFP4_GGML) {
        words_of_rows(group, half, block * MXFP4_GGML_BYTES + 1, words);
    } else if (is_tile(storage)) {
        UNROLL
        for (int t = 0; t < 4; t++) {
            // From the second block's registers a load runs 8 bytes into the next lane, or into the tile's scales.
            const uint8_t *lane = unit + (16 * half + t) * LANE_BYTES + block % 2 * 8;
            words[t] = _mm256_unpacklo_epi64(load_halves(lane, lane + 8 * LANE_BYTES),
                                             load_halves(lane + 4 * LANE_BYTES, lane + 12 * LANE_BYTES));
        }
    } else {
        UNROLL
        for (int w = 0; w < 4; w++)
            words[w] = load_bytes(unit + (block % 2 * 4 + w) * PLANE_BYTES + half * sizeof(__m256i));
    }
}

// The scales of an MX format.
INLINE __m256 read_e8m0(mx_storage storage, const mx_group *group, size_t block, int half) {
    const uint8_t *unit = unit_of(storage, group, block);
    if (storage == MX_MXFP6_TILE) {
        __m256 scales[2];
        mxfp6_scales(group->bytes + block * MXFP6_FRAGMENT_BYTES, scales);
        return half ? _mm256_permute2f128_ps(scales[0], scales[1], 0x31)
                    : _mm256_permute2f128_ps(scales[0], scales[1], 0x20);
    }
    if (storage == MX_MXFP4_TILE)
        return e8m0_values(
            (__m256i)(load_widened(unit + FRAGMENT_BYTES + half * sizeof(u16x8)) >> block % 2 * 8 & 0xff));
    if (storage == MX_MXFP4_GGML)
        return e8m0_values(
            (__m256i)((u32x8)_mm256_cvtepu16_epi32(pairs_of_rows(group, half, block * MXFP4_GGML_BYTES)) & 0xff));
    const uint8_t *scales = unit + unit_bytes(storage) - (2 - block % 2) * MX_GROUP_ROWS + 8 * half;
    return e8m0_values(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)scales)));
}

// NVFP4's two scales, over E4M3_AS_HALF.
INLINE void read_e4m3(mx_storage storage, const mx_group *group, size_t block, int half, __m256 scales[2]) {
    const uint8_t *stored = unit_of(storage, group, block) + FRAGMENT_BYTES;
    __m128i pairs;
    if (is_ggml(storage))
        pairs = pairs_of_rows(group, half, block / 2 * NVFP4_GGML_BYTES + block % 2 * 2);
    else if (is_tile(storage))
        pairs = (__m128i) __builtin_convertvector((u32x8)load_bytes(stored + half * sizeof(u32x8)) >> block % 2 * 16,
                                                  u16x8);
    else
        pairs = _mm_loadu_si128((const __m128i *)stored + block % 2 * 2 + half);
    scales[0] = e4m3_as_halves(_mm_slli_epi16(pairs, 8));
    scales[1] = e4m3_as_halves(_mm_and_si128(pairs, _mm_set1_epi16(-256)));
}
