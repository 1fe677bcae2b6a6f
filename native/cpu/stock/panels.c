// Unpacks llama.cpp's types into panels: of integers for the tuned kernels, and of floats for the exact ones.
#include "scales.h"

INLINE void unpack_block(stock_type type, bool is_prefill, const stock_rows *rows, unsigned b, int part,
                         panel_block *out) {
    const bool mixes = mixes_runs(type, is_prefill);
    words codes[WORDS];
    UNROLL
    for (int w = 0; w < WORDS; w += words_together(type))
        read_words(type, rows, b, w, codes);
    UNROLL
    for (int w = 0; w < WORDS / 2; w++) {
        const words first = codes[w], second = codes[w + WORDS / 2];
        out->weights[w][part] = mixes ? (first & 0xffff) | second << 16 : first;
        out->weights[w + WORDS / 2][part] = mixes ? first >> 16 | (second & 0xffff0000) : second;
    }
    UNROLL
    for (int r = 0; r < stock_runs(type); r++) {
        out->scales[r][part] = sum_scale(type, rows, run_of(type, b, r));
        if (SUMS_ARE_NARROW)
            out->factors[r][part] = narrow_factors(type, rows, run_of(type, b, r), run_of(type, b, r | mixes));
        if (STOCK[type].has_minimum)
            out->minimums[r][part] = run_minimum(type, rows, run_of(type, b, r));
    }
}

INLINE void unpack_units(stock_type type, const mx_group *group, int first, int count, bool is_prefill,
                         panel_block *restrict panel) {
    const unsigned blocks = STOCK[type].columns / MX_BLOCK;
    _Alignas(CACHE_LINE) uint8_t scratch[MOST_PLANE_BYTES];
    const unit_planes planes = planes_of(type, group, first, count, scratch);
    ROLLED
    for (int i = 0; i < count / STOCK[type].columns * PARTS; i++) {
        const int unit = i / PARTS, part = i % PARTS;
        stock_rows rows;
        read_unit(type, planes.bytes + unit * planes.stride, part, group->codebook, &rows);
        prefetches ahead = planes.ahead;
        ahead.next += i * stock_unit_bytes(type) / PARTS * ahead.step / CACHE_LINE;
        ROLLED
        for (unsigned b = 0; b < blocks; b++) {
            prefetch_lines(&ahead, divide_up(unit_lines(type), PARTS * blocks), 0, 1);
            unpack_block(type, is_prefill, &rows, b, part, &panel[unit * blocks + b]);
        }
    }
}

// Each type has a function of its own: unrolled in one, they take three times as long to compile.
#define UNPACK(name)                                                                                                   \
    static void unpack_##name(const mx_group *group, int first, int count, bool is_prefill, panel_block *panel) {      \
        if (HAS_TYPE(name))                                                                                            \
            unpack_units(name, group, first, count, is_prefill, panel);                                                \
    }
EACH_STOCK_TYPE(UNPACK)

void mx_unpack_stock(const mx_group *group, int first, int count, bool is_prefill, panel_block *panel) {
#define ENTRY(name) unpack_##name,
    static __typeof__(mx_unpack_stock) *const functions[] = {EACH_STOCK_TYPE(ENTRY)};
    functions[type_of(group->storage)](group, first, count, is_prefill, panel);
}

void mx_decode_stock(const mx_group *group, int first, int count, float *out) {
    const stock_type type = type_of(group->storage);
    panel_block panel[PANEL_BLOCKS];
    mx_unpack_stock(group, first, count, false, panel);
    for (int i = 0; i < count / 4 * PARTS; i++) {
        const int b = i / PARTS / WORDS, w = i / PARTS % WORDS, part = i % PARTS, run = w * STOCK[type].runs / WORDS;
        const words codes = (words)((bytes)panel[b].weights[w][part] - (uint8_t)stock_bias(type));
        floats scale = panel[b].scales[run][part];
        if (SUMS_ARE_NARROW)
            scale *= as_floats((words)((ints)panel[b].factors[run][part] >> 16));
        for (int byte = 0; byte < 4; byte++) {
            floats value = as_floats((words)((ints)(codes << (24 - 8 * byte)) >> 24)) * scale;
            if (STOCK[type].has_minimum)
                value += panel[b].minimums[run][part];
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
