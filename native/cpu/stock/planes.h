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

// Prefetches part `turn` of `turns` of what lies ahead of a unit. Rows in the ggml layout are 16 short streams, so for
// them that is the same share of the next group.
INLINE void prefetch_unit(stock_type type, const mx_group *group, size_t unit, int turn, int turns) {
    const size_t size = stock_unit_bytes(type);
    const size_t distance = !has_planes(group->storage) && group->prefetch ? group->size : group->prefetch;
    const int each = divide_up(divide_up(size, CACHE_LINE), turns);
    UNROLL
    for (int line = 0; line < each; line++)
        prefetch_past(group->bytes, unit * size + distance + turn * size / turns + line * CACHE_LINE);
}
