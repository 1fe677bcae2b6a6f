// Unpacks llama.cpp's types into panels: of integers for the tuned kernels, and of floats for the exact ones.
#include "unpack.h"

INLINE void unpack_units(stock_type type, const mx_group *group, int first, int count, int term,
                         panel_block *restrict panel, floats (*restrict minimums)[2][PARTS]) {
    const int blocks = STOCK[type].columns / MX_BLOCK;
    _Alignas(CACHE_LINE) uint8_t scratch[MOST_PLANE_BYTES];
    const unit_planes planes = planes_of(type, group, first, count, scratch);
    ROLLED
    for (int i = 0; i < count / STOCK[type].columns * PARTS; i++) {
        const int unit = i / PARTS, part = i % PARTS;
        const stock_rows rows = rows_of_unit(type, planes.bytes + unit * planes.stride, part, group->codebook);
        ROLLED
        for (int b = 0; b < blocks; b++) {
            const prefetches ahead = prefetches_of(type, group, first / STOCK[type].columns + unit, part, b);
            const stock_block block = read_block(type, &rows, b, term);
            panel_block *out = &panel[unit * blocks + b];
            UNROLL
            for (int w = 0; w < WORDS; w++) {
                prefetch_for(type, ahead, w);
                out->weights[w][part] = block.codes[w];
            }
            if (SUMS_ARE_NARROW && STOCK[type].runs == 1)
                out->factors[part] = unit_factors();
            UNROLL
            for (int r = 0; r < STOCK[type].runs; r++) {
                out->scales[r][part] = block.scales[r];
                if (STOCK[type].has_minimum)
                    minimums[unit * blocks + b][r][part] = block.minimums[r];
            }
        }
    }
}

void mx_unpack_stock(const mx_group *group, int first, int count, int term, panel_block *panel,
                     panel_minimums minimums) {
#define UNPACK(name)                                                                                                   \
    case name:                                                                                                         \
        return unpack_units(name, group, first, count, term, panel, minimums);
    switch (type_of(group->storage)) {
        EACH_STOCK_TYPE(UNPACK)
    case STOCK_TYPES:
        break;
    }
}

void mx_decode_stock(const mx_group *group, int first, int count, float *out) {
    const stock_type type = type_of(group->storage);
    panel_block panel[PANEL_BLOCKS];
    panel_minimums minimums;
    for (int term = 0; term < stock_terms(type); term++) {
        mx_unpack_stock(group, first, count, term, panel, minimums);
        for (int i = 0; i < count / 4 * PARTS; i++) {
            const int b = i / PARTS / WORDS, w = i / PARTS % WORDS, part = i % PARTS,
                      run = w * STOCK[type].runs / WORDS;
            const words codes = (words)((bytes)panel[b].weights[w][part] - (uint8_t)stock_bias(type));
            for (int byte = 0; byte < 4; byte++) {
                float *to = out + (b * MX_BLOCK + stock_column(type, w, byte)) * MX_GROUP_ROWS + part * LANES;
                floats value = as_floats((words)((ints)(codes << (24 - 8 * byte)) >> 24)) * panel[b].scales[run][part];
                if (STOCK[type].has_minimum)
                    value += minimums[b][run][part];
                store(to, term ? value + load(to) : value);
            }
        }
    }
}

static void add_float_panel(const mx_group *group, int first, int count, const mx_inputs *inputs, float *out,
                            void *scratch) {
    mx_decode_stock(group, first, count, scratch);
    mx_add_float_panel(scratch, first, count, inputs, out);
}

const mx_kernel mx_stock_floats = {.add_panel = add_float_panel};

void mx_decode_stock_row(const mx_group *group, int row, int first, int count, float *out) {
    _Alignas(CACHE_LINE) float panel[MX_PANEL_COLUMNS][MX_GROUP_ROWS];
    for (int done = 0, step; done < count; done += step) {
        mx_decode_stock(group, first + done, step = min_int(MX_PANEL_COLUMNS, count - done), *panel);
        for (int column = 0; column < step; column++)
            out[done + column] = panel[column][row];
    }
}
