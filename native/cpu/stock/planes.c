// Transposes rows of llama.cpp's blocks into planes.
#include "planes.h"

// LANES rows. The last that exists stands in for the rest.
typedef struct {
    const uint8_t *first;
    size_t stride;
    int count;
} row_walk;

INLINE void addresses(row_walk rows, bool is_whole, size_t offset, const uint8_t *at[LANES]) {
    const uint8_t *row = rows.first + (LANES > 8 ? offset : 0);
    UNROLL
    for (int r = 0; r < LANES; r++) {
        if (LANES > 8) // Sixteen addresses do not fit in the registers, and adding them up again beats reloading them.
            __asm__("" : "+r"(row));
        at[r] = row + (LANES > 8 ? 0 : offset);
        row += is_whole || r + 1 < rows.count ? rows.stride : 0;
    }
}

INLINE void transpose_four(const uint8_t *const at[LANES], uint8_t *planes) {
    words columns[4];
    load_columns(at, 0, columns);
    UNROLL
    for (int i = 0; i < 4; i++)
        memcpy(planes + i * PLANE_BYTES, &columns[i], VECTOR_BYTES);
}

#if LANES == 16
// The even (0) or odd (1) pieces of `a`, then those of `b`.
INLINE words every_other_piece(words a, words b, int odd) {
#define PIECE(i) 4 * (i), 4 * (i) + 1, 4 * (i) + 2, 4 * (i) + 3
    return odd ? __builtin_shufflevector(a, b, PIECE(1), PIECE(3), PIECE(5), PIECE(7))
               : __builtin_shufflevector(a, b, PIECE(0), PIECE(2), PIECE(4), PIECE(6));
}

// Whole vectors take little more than half the instructions that pieces do.
INLINE void transpose_sixteen(const uint8_t *const at[LANES], uint8_t *planes, prefetches *ahead) {
    words fours[4][4]; // [word of a piece][four rows]
    UNROLL
    for (int i = 0; i < LANES; i++) {
        const uint8_t *const *own = at + i / 4 * 4;
        prefetch_lines(ahead, 4, i, LANES);
        fours[i % 4][i / 4] = zip_pairs(zip_words(LOAD(words, own[0]), LOAD(words, own[1]), i % 4 / 2),
                                        zip_words(LOAD(words, own[2]), LOAD(words, own[3]), i % 4 / 2), i % 2);
    }
    UNROLL
    for (int i = 0; i < LANES; i++) {
        const words *own = fours[i % 4];
        prefetch_lines(ahead, 4, i, LANES);
        const words plane = every_other_piece(every_other_piece(own[0], own[1], i / 4 % 2),
                                              every_other_piece(own[2], own[3], i / 4 % 2), i / 8);
        memcpy(planes + i * PLANE_BYTES, &plane, VECTOR_BYTES);
    }
}
#endif

INLINE void transpose_block(stock_facts facts, row_walk rows, bool is_whole, uint8_t *planes, int part,
                            prefetches *ahead) {
    const int count = facts.bytes / 4, lead = facts.scale_is_first ? sizeof(uint16_t) : 0;
    const uint8_t *at[LANES];
    int done = 0; // A last step may overlap the one before.
#if LANES == 16
    ROLLED
    for (; count >= LANES && count - done > 4; done += LANES) {
        const int word = min_int(done, count - LANES);
        addresses(rows, is_whole, lead + 4 * word, at);
        transpose_sixteen(at, planes + word * PLANE_BYTES, ahead);
    }
#endif
    ROLLED
    for (; done < count; done += 4) {
        const int word = min_int(done, count - 4);
        addresses(rows, is_whole, lead + 4 * word, at);
        prefetch_lines(ahead, 2 / PARTS, 0, 1);
        transpose_four(at, planes + word * PLANE_BYTES + part * VECTOR_BYTES);
    }
    if (facts.bytes % 4) {
        words columns[4];
        addresses(rows, is_whole, lead ? 0 : facts.bytes - PIECE_BYTES, at);
        load_columns(at, 0, columns);
        const halves scales = __builtin_convertvector(lead ? columns[0] : columns[3] >> 16, halves);
        memcpy(planes + count * PLANE_BYTES + part * sizeof scales, &scales, sizeof scales);
    }
}

void mx_transpose_units(const mx_group *group, int first, int count, uint8_t *scratch, uintptr_t next) {
    const stock_type type = type_of(group->storage);
    const stock_facts facts = STOCK[type];
    const size_t stride = divide_up(facts.bytes, 4) * PLANE_BYTES;
    prefetches ahead = {next, 2 * CACHE_LINE * TRANSPOSING_EIGHTHS / 8}; // One for every two lines that are transposed.
    ROLLED
    for (int i = 0; i < count * PARTS; i++) {
        const int unit = i / PARTS, part = i % PARTS;
        const row_walk rows = {group_row(group, part * LANES) + (size_t)(first + unit) * facts.bytes,
                               group->size / MX_GROUP_ROWS, group->rows - part * LANES};
        if (rows.count >= LANES)
            transpose_block(facts, rows, true, scratch + unit * stride, part, &ahead);
        else
            transpose_block(facts, rows, false, scratch + unit * stride, part, &ahead);
    }
}
