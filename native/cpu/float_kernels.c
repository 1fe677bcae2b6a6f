// Products with F32 activations, for every storage.
#include "kernels.h"
#include "strips.h"

enum {
    DOT_SUMS = 4,
    DOT_COLUMNS = DOT_SUMS * LANES,
};
_Static_assert(2 * MX_PANEL_COLUMNS * MX_GROUP_ROWS * sizeof(float) <= MX_KERNEL_SCRATCH_BYTES, "the panels must fit");

// `count` is a multiple of DOT_COLUMNS.
INLINE float dot(const uint8_t *weights, int weight_bytes, f32x8 (*widen)(const void *), const float *x, int count) {
    f32x8 sums[DOT_SUMS] = {0};
    for (int i = 0; i < count; i += DOT_COLUMNS, weights += DOT_COLUMNS * weight_bytes) {
        UNROLL
        for (int at = 0; at < DOT_COLUMNS * weight_bytes; at += CACHE_LINE)
            prefetch_past(weights, MX_PREFETCH_BYTES + at);
        UNROLL
        for (int v = 0; v < DOT_SUMS; v++)
            sums[v] += widen(weights + v * LANES * weight_bytes) * load(x + i + v * LANES);
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Adds the products of a row's first columns, where they can be read without decoding. Returns how many those were.
static int multiply_in_place(const mx_group *group, int row, const mx_inputs *inputs, float *out) {
    const uint8_t *weights = group_row(group, row);
    int count = group->columns - group->columns % DOT_COLUMNS;
    for (int token = 0; token < inputs->count; token++, out += MX_GROUP_ROWS) {
        const float *x = input_row(inputs, token);
        if (group->storage == MX_F32_PLAIN)
            *out += dot(weights, sizeof(float), load, x, count);
        else if (group->storage == MX_F16_PLAIN)
            *out += dot(weights, sizeof(uint16_t), load_f16, x, count);
        else if (group->storage == MX_BF16_PLAIN)
            *out += dot(weights, sizeof(uint16_t), load_bf16, x, count);
        else
            return 0;
    }
    return count;
}

static void multiply_row_by_row(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    float *decoded = scratch;
    memset(out, 0, inputs->count * MX_GROUP_ROWS * sizeof *out);
    for (int row = 0; row < group->rows; row++) {
        int first = multiply_in_place(group, row, inputs, out + row);
        for (; first < group->columns; first += MX_PANEL_COLUMNS) {
            int count = min_int(MX_PANEL_COLUMNS, group->columns - first), whole = count - count % DOT_COLUMNS;
            mx_decode_row(group, row, first, count, decoded);
            for (int token = 0; token < inputs->count; token++) {
                const float *x = (const float *)input_row(inputs, token) + first;
                float sum = dot(scratch, sizeof(float), load, x, whole);
                for (int i = whole; i < count; i++)
                    sum += decoded[i] * x[i];
                out[token * MX_GROUP_ROWS + row] += sum;
            }
        }
    }
}

// By way of rows[row][column], which lie after the panel. Rows and columns that do not exist are zero.
static void fill_panel(const mx_group *group, int first, int count, float *panel) {
    float *rows = panel + MX_PANEL_COLUMNS * MX_GROUP_ROWS;
    if (group->rows < MX_GROUP_ROWS || count % LANES)
        memset(rows, 0, MX_GROUP_ROWS * MX_PANEL_COLUMNS * sizeof *rows);
    for (int row = 0; row < group->rows; row++)
        mx_decode_row(group, row, first, count, rows + row * MX_PANEL_COLUMNS);
    for (int column = 0; column < count; column += LANES) {
        for (int row = 0; row < MX_GROUP_ROWS; row += LANES) {
            f32x8 square[LANES];
            UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] = load(rows + (row + i) * MX_PANEL_COLUMNS + column);
            transpose(square);
            UNROLL
            for (int i = 0; i < LANES; i++)
                store(panel + (column + i) * MX_GROUP_ROWS + row, square[i]);
        }
    }
}

void mx_multiply_by_panels(mx_fill_panel *fill, const mx_group *group, const mx_inputs *inputs, float *out,
                           void *scratch) {
    float *panel = scratch;
    for (int first = 0; first < group->columns; first += MX_PANEL_COLUMNS) {
        int count = min_int(MX_PANEL_COLUMNS, group->columns - first);
        fill(group, first, count, panel);
        for (int token = 0; token < inputs->count; token += STRIP_SUMS) {
            const float *x[STRIP_SUMS];
            for (int i = 0; i < STRIP_SUMS; i++)
                x[i] = (const float *)input_row(inputs, min_int(token + i, inputs->count - 1)) + first;
            WITH_CONSTANT(TOKENS, inputs->count - token, STRIP_SUMS,
                          multiply_strips(TOKENS, x, 1, (mx_strips){.base = panel, .step = MX_GROUP_ROWS}, count,
                                          out + (size_t)token * MX_GROUP_ROWS, MX_GROUP_ROWS, first > 0));
        }
    }
}

static void multiply_by_panels(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    mx_multiply_by_panels(fill_panel, group, inputs, out, scratch);
}

const mx_kernel mx_float_decode = {.multiply = multiply_row_by_row};
const mx_kernel mx_float_prefill = {.multiply = multiply_by_panels};
