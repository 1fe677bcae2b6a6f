// Reads a block of 32 columns of any 4- or 6-bit storage into vectors that have a row in each 32-bit lane.
//
// `part` picks one vector's worth of the 16 rows, which from tiles come in the order 0, 8, 1, 9 and so on.
// `storage` must be a constant, so that each reader folds down to its one case.
#pragma once
#include "isa.h"

INLINE bool is_tile(mx_storage s) { return s >= MX_MXFP6_TILE && s <= MX_MXFP8_TILE; }
INLINE bool is_ggml(mx_storage s) { return s == MX_NVFP4_GGML || s == MX_MXFP4_GGML; }
INLINE bool is_mxfp6(mx_storage s) { return s == MX_MXFP6_TILE || s == MX_MXFP6_CPU; }
INLINE bool is_nvfp4(mx_storage s) { return s == MX_NVFP4_TILE || s == MX_NVFP4_CPU || s == MX_NVFP4_GGML; }

// X(storage, ...) for each 4- or 6-bit storage.
// clang-format off
#define EACH_STORAGE(X, ...)                                                                                           \
    X(MX_MXFP6_TILE, __VA_ARGS__) X(MX_NVFP4_TILE, __VA_ARGS__) X(MX_MXFP4_TILE, __VA_ARGS__)                          \
    X(MX_MXFP6_CPU, __VA_ARGS__) X(MX_NVFP4_CPU, __VA_ARGS__) X(MX_MXFP4_CPU, __VA_ARGS__)                             \
    X(MX_NVFP4_GGML, __VA_ARGS__) X(MX_MXFP4_GGML, __VA_ARGS__)
// clang-format on

// Runs `call`, in which S is such a storage as a constant.
#define WITH_STORAGE(S, storage, call)                                                                                 \
    switch (storage) { EACH_STORAGE(STORAGE_CASE, S, call) default : break; }
#define STORAGE_CASE(value, S, call)                                                                                   \
    case value:                                                                                                        \
        if (HAS_STORAGE(value)) {                                                                                      \
            const mx_storage S = value;                                                                                \
            call;                                                                                                      \
        }                                                                                                              \
        break;

// The bytes of one unit of 16 rows x 64 columns.
INLINE size_t unit_bytes(mx_storage storage) {
    if (is_mxfp6(storage))
        return is_tile(storage) ? 2 * MXFP6_FRAGMENT_BYTES : MXFP6_CPU_BYTES;
    return is_nvfp4(storage) ? NVFP4_TILE_BYTES : MXFP4_TILE_BYTES;
}

INLINE const uint8_t *unit_of(mx_storage storage, const mx_group *group, size_t block) {
    return group->bytes + block / 2 * unit_bytes(storage);
}

// Prefetches part `turn` of `turns` of the data ahead of a block of `size` bytes. Row-major layouts are 16 short
// streams, so for them it prefetches the next group, in order.
INLINE void prefetch_share(const mx_group *group, bool is_by_rows, size_t block, size_t size, int turn, int turns) {
    size_t distance = is_by_rows && group->prefetch ? group->size : group->prefetch;
    const int lines = divide_up(size, CACHE_LINE);
    UNROLL
    for (int line = turn * lines / turns; line < (turn + 1) * lines / turns; line++)
        prefetch_past(group->bytes, block * size + distance + line * CACHE_LINE);
}

// Prefetches one word's share of a block. Requesting all its cache lines at once stalls the loads behind them.
INLINE void prefetch_for_word(mx_storage storage, const mx_group *group, size_t block, int w) {
    prefetch_share(group, is_ggml(storage), block, unit_bytes(storage) / 2, w, WORDS);
}

INLINE words load_plane(const uint8_t *planes, int index, int part) {
    return LOAD(words, planes + index * PLANE_BYTES + part * VECTOR_BYTES);
}

// columns[i] is the i-th word of the 16 bytes at `offset` in each row.
INLINE void words_of_rows(const mx_group *group, int part, size_t offset, words columns[4]) {
    const uint8_t *rows[LANES];
    group_rows(group, part, rows);
    load_columns(rows, offset, columns);
}

// The two bytes at `offset` in each row.
INLINE halves pairs_of_rows(const mx_group *group, int part, size_t offset) {
    halves pairs;
    UNROLL
    for (int r = 0; r < LANES; r++)
        pairs[r] = LOAD(uint16_t, group_row(group, LANES * part + r) + offset);
    return pairs;
}

// The low (0) or high (1) 64 bits of the 16 bytes at `first`, and at that place in each following quad of the part.
INLINE words across_quads(const uint8_t *first, int lane_size, int part, int half) {
    const uint8_t *even[PIECES], *odd[PIECES];
    UNROLL
    for (int i = 0; i < PIECES; i++) {
        even[i] = first + 4 * lane_size * (LANES / 2 * part + 2 * i);
        odd[i] = even[i] + 4 * lane_size;
    }
    return zip_pairs(load_pieces(even), load_pieces(odd), half);
}

// Columns 4w to 4w + 3, in E2M3_UNITS and plus BIAS.
INLINE words read_e2m3(mx_storage storage, const mx_group *group, size_t block, int part, int w) {
    if (is_tile(storage)) {
        // From two bytes before a lane, its left columns end the first 64 bits and its right ones begin the second.
        const uint8_t *before = group->bytes + block * MXFP6_FRAGMENT_BYTES + w % 4 * MXFP6_LANE_BYTES - 2;
        return e2m3_of_tile_codes(across_quads(before, MXFP6_LANE_BYTES, part, w / 4), w / 4 ? 0 : 2);
    }
    words planes[4] = {0};
    UNROLL
    for (int i = 0; i < 3; i++) {
        planes[i] = load_plane(unit_of(storage, group, block), block % 2 * 6 + w / 4 * 3 + i, part);
        planes[3] ^= (words)((shorts)planes[i] >> (uint16_t)(2 * i + 2));
    }
    return e2m3_of_cpu_codes(planes[w % 4]);
}

// Which column of the block nibble i of word w of `read_e2m1` is. For NVFP4, words 0 and 1 share the first scale.
INLINE int e2m1_column(mx_storage storage, int w, int i) {
    if (storage == MX_NVFP4_GGML)
        return 16 * (w / 2) + 4 * (w % 2) + i / 2 + 8 * (i % 2);
    return storage == MX_MXFP4_GGML ? 4 * w + i / 2 + 16 * (i % 2) : 8 * w + i;
}

// Four words of eight packed codes for each row.
INLINE void read_e2m1(mx_storage storage, const mx_group *group, size_t block, int part, words packed[4]) {
    const uint8_t *unit = unit_of(storage, group, block);
    if (storage == MX_NVFP4_GGML) {
        words_of_rows(group, part, block / 2 * NVFP4_GGML_BYTES + 4 + block % 2 * 16, packed);
    } else if (storage == MX_MXFP4_GGML) {
        words_of_rows(group, part, block * MXFP4_GGML_BYTES + 1, packed);
    } else {
        // From a tile's second block a load runs 8 bytes into the next lane, or into the scales.
        UNROLL
        for (int w = 0; w < 4; w++)
            packed[w] = is_tile(storage) ? across_quads(unit + w * LANE_BYTES + block % 2 * 8, LANE_BYTES, part, 0)
                                         : load_plane(unit, block % 2 * 4 + w, part);
    }
}

// The E8M0 scales at the end of a unit, for the storages that keep them there.
INLINE floats unit_scales(bool is_tile, const uint8_t *scales, size_t block, int part) {
    if (is_tile)
        return e8m0_values(load_widened(scales + part * sizeof(halves)) >> (uint32_t)(block % 2 * 8) & 0xff);
    return e8m0_values(load_widened_bytes(scales + block % 2 * MX_GROUP_ROWS + LANES * part));
}

// The scales of an MX format.
INLINE floats read_e8m0(mx_storage storage, const mx_group *group, size_t block, int part) {
    if (storage == MX_MXFP6_TILE) {
        typedef VECTOR_OF(uint32_t, LANES / 2) quad_words;
        typedef VECTOR_OF(uint16_t, LANES / 2) quad_pairs;
        const uint8_t *scales = group->bytes + block * MXFP6_FRAGMENT_BYTES + MXFP6_CODE_BYTES;
        quad_pairs used = __builtin_convertvector(LOAD(quad_words, scales + part * sizeof(quad_words)), quad_pairs);
        return e8m0_values(load_widened_bytes(&used));
    }
    if (storage == MX_MXFP4_GGML)
        return e8m0_values(__builtin_convertvector(pairs_of_rows(group, part, block * MXFP4_GGML_BYTES), words) & 0xff);
    const uint8_t *end = unit_of(storage, group, block) + unit_bytes(storage);
    return unit_scales(is_tile(storage), end - 2 * MX_GROUP_ROWS, block, part);
}

// The scale of each run of 16 columns, divided by `scale_shortfall`.
INLINE void read_scales(mx_storage storage, const mx_group *group, size_t block, int part, floats scales[2]) {
    if (!is_nvfp4(storage)) {
        scales[0] = scales[1] = read_e8m0(storage, group, block, part);
        return;
    }
    const uint8_t *stored = unit_of(storage, group, block) + FRAGMENT_BYTES;
    halves pairs;
    if (is_ggml(storage))
        pairs = pairs_of_rows(group, part, block / 2 * NVFP4_GGML_BYTES + block % 2 * 2);
    else if (is_tile(storage))
        pairs =
            __builtin_convertvector(LOAD(words, stored + part * VECTOR_BYTES) >> (uint32_t)(block % 2 * 16), halves);
    else
        pairs = LOAD(halves, stored + (block % 2 * PARTS + part) * sizeof(halves));
    scales[0] = e4m3_as_halves(pairs << 8);
    scales[1] = e4m3_as_halves(pairs & 0xff00);
}

INLINE float scale_shortfall(mx_storage storage) { return is_nvfp4(storage) ? E4M3_AS_HALF : 1; }
