// Unpacks llama.cpp's types into panels: of integers for the tuned kernels, and of floats for the exact ones.
#include "unpack.h"

INLINE void put_block(stock_type type, bool is_prefill, stock_block block, int part, panel_block *out) {
    const bool mixes = mixes_runs(type, is_prefill);
    UNROLL
    for (int w = 0; w < WORDS / 2; w++) {
        const words first = block.codes[w], second = block.codes[w + WORDS / 2];
        out->weights[w][part] = mixes ? (first & 0xffff) | second << 16 : first;
        out->weights[w + WORDS / 2][part] = mixes ? first >> 16 | (second & 0xffff0000) : second;
    }
    out->scales[0][part] = mixes ? block.unit : block.scales[0];
    if (mixes)
        out->factors[part] = (block.factors[0] & 0xffff) | block.factors[1] << 16;
    else if (stock_runs(type) == 2)
        out->scales[1][part] = block.scales[1];
    else if (SUMS_ARE_NARROW)
        out->factors[part] = unit_factors();
}

INLINE void unpack_units(stock_type type, const mx_group *group, int first, int count, bool is_prefill,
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
            UNROLL
            for (int w = 0; w < WORDS; w++)
                prefetch_for(type, ahead, w);
            const stock_block block = read_block(type, &rows, b);
            put_block(type, is_prefill, block, part, &panel[unit * blocks + b]);
            UNROLL
            for (int r = 0; r < STOCK[type].runs * STOCK[type].has_minimum; r++)
                minimums[unit * blocks + b][r][part] = block.minimums[r];
        }
    }
}

void mx_unpack_stock(const mx_group *group, int first, int count, bool is_prefill, panel_block *panel,
                     panel_minimums minimums) {
#define UNPACK(name)                                                                                                   \
    case name:                                                                                                         \
        return unpack_units(name, group, first, count, is_prefill, panel, minimums);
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
    mx_unpack_stock(group, first, count, false, panel, minimums);
    for (int i = 0; i < count / 4 * PARTS; i++) {
        const int b = i / PARTS / WORDS, w = i / PARTS % WORDS, part = i % PARTS, run = w * STOCK[type].runs / WORDS;
        const words codes = (words)((bytes)panel[b].weights[w][part] - (uint8_t)stock_bias(type));
        for (int byte = 0; byte < 4; byte++) {
            floats value = as_floats((words)((ints)(codes << (24 - 8 * byte)) >> 24)) * panel[b].scales[run][part];
            if (STOCK[type].has_minimum)
                value += minimums[b][run][part];
            store(out + (b * MX_BLOCK + stock_column(type, w, byte)) * MX_GROUP_ROWS + part * LANES, value);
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
