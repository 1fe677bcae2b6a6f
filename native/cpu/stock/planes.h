// Brings the units of up to MX_PANEL_COLUMNS columns into the form of planes.
#pragma once
#include "types.h"

enum { MOST_PLANE_BYTES = 53 * PLANE_BYTES }; // Q6_K's

// A unit's planes. An F16 scale outside the words follows them, as 16 halves.
typedef struct {
    const uint8_t *bytes;
    size_t stride; // to the next unit
} unit_planes;

INLINE size_t stock_unit_bytes(stock_type type) { return (size_t)MX_GROUP_ROWS * STOCK[type].bytes; }

// Transposes the blocks from `first` on, of rows in the ggml layout, into `scratch`.
unit_planes mx_transpose_units(const mx_group *group, int first, int count, uint8_t *scratch);

INLINE unit_planes planes_of(stock_type type, const mx_group *group, int first, int count, uint8_t *scratch) {
    const int columns = STOCK[type].columns;
    if (has_planes(group->storage))
        return (unit_planes){group->bytes + first / columns * stock_unit_bytes(type), stock_unit_bytes(type)};
    return mx_transpose_units(group, first / columns, count / columns, scratch);
}

// The bytes to prefetch while a unit is in work. Rows in the ggml layout are 16 short streams, so for them that is the
// same share of the next group, in order.
INLINE const uint8_t *ahead_of_unit(stock_type type, const mx_group *group, size_t unit) {
    const size_t distance = group->prefetch + (!has_planes(group->storage) && group->prefetch ? group->size : 0);
    return (const uint8_t *)((uintptr_t)group->bytes + unit * stock_unit_bytes(type) + distance);
}

// Prefetches are spread evenly over the work, as a burst of them stalls the loads behind it. So the transposition asks
// for the first half of a unit's, and the rest is shared out among the parts' blocks of 32 columns.
typedef struct {
    const uint8_t *start;
    size_t step;
} prefetches;

INLINE prefetches prefetches_of(stock_type type, const mx_group *group, size_t unit, int part, int b) {
    const int blocks = STOCK[type].columns / MX_BLOCK, halved = !has_planes(group->storage);
    const size_t size = stock_unit_bytes(type) >> halved;
    return (prefetches){ahead_of_unit(type, group, unit) + halved * size +
                            (part * blocks + b) * (size / (PARTS * blocks)),
                        CACHE_LINE >> halved};
}

// Asks for word `w`'s share of a block's lines, and returns whether it has any.
INLINE bool prefetch_for(stock_type type, prefetches block, int w) {
    const int lines = divide_up(stock_unit_bytes(type) * MX_BLOCK / STOCK[type].columns / PARTS, CACHE_LINE);
    const bool has_line = (w + 1) * lines / WORDS > w * lines / WORDS;
    if (has_line)
        prefetch_past(block.start, w * lines / WORDS * block.step);
    return has_line;
}
