// Brings the units of up to MX_PANEL_COLUMNS columns into the form of planes, and prefetches later ones.
#pragma once
#include "types.h"

enum { MOST_PLANE_BYTES = 53 * PLANE_BYTES }; // Q6_K's

// Prefetches are spread evenly over all the work on a unit: memory is idle without them, and a burst of them stalls the
// loads behind it. This many eighths of them go with the transposition, if there is one.
enum { TRANSPOSING_EIGHTHS = 3 };

// The bytes that are still to be prefetched. `prefetch_lines` takes `step` of them for each line.
typedef struct {
    uintptr_t next;
    size_t step;
} prefetches;

// A unit's planes. An F16 scale outside the words follows them, as 16 halves.
typedef struct {
    const uint8_t *bytes;
    size_t stride; // to the next unit
    prefetches ahead;
} unit_planes;

INLINE size_t stock_unit_bytes(stock_type type) { return (size_t)MX_GROUP_ROWS * STOCK[type].bytes; }

// Transposes the blocks from `first` on, of rows in the ggml layout, into `scratch`, and prefetches from `ahead` on.
void mx_transpose_units(const mx_group *group, int first, int count, uint8_t *scratch, uintptr_t ahead);

// A unit is not read in order, so the prefetch distance counts from its end. Rows in the ggml layout are 16 short
// streams, so for them the same share of the next group is prefetched, in order.
INLINE unit_planes planes_of(stock_type type, const mx_group *group, int first, int count, uint8_t *scratch) {
    const size_t size = stock_unit_bytes(type), unit = (unsigned)first / STOCK[type].columns;
    const size_t units = (unsigned)count / STOCK[type].columns;
    const uint8_t *start = group->bytes + unit * size;
    if (has_planes(group->storage))
        return (unit_planes){
            start, size, {(uintptr_t)start + (group->prefetch ? size + group->prefetch : 0), CACHE_LINE}};
    const uintptr_t ahead = (uintptr_t)start + (group->prefetch ? group->size : 0);
    mx_transpose_units(group, unit, units, scratch, ahead);
    return (unit_planes){scratch,
                         divide_up(STOCK[type].bytes, 4) * PLANE_BYTES,
                         {ahead + units * size * TRANSPOSING_EIGHTHS / 8, CACHE_LINE * (8 - TRANSPOSING_EIGHTHS) / 8}};
}

// Takes turn `turn` of `turns` at prefetching `lines` lines.
INLINE void prefetch_lines(prefetches *ahead, int lines, int turn, int turns) {
    UNROLL
    for (int line = turn * lines / turns; line < (turn + 1) * lines / turns; line++) {
        __builtin_prefetch((const void *)ahead->next);
        ahead->next += ahead->step;
        __asm__("" : "+r"(ahead->next)); // Otherwise every address is worked out beforehand, and spilled.
    }
}

INLINE int unit_lines(stock_type type) { return divide_up(stock_unit_bytes(type), CACHE_LINE); }
