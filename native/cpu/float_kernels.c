// Products with F32 activations, for every storage.
#include "kernels.h"
#include "strips.h"

enum {
    DOT_SUMS = 4,
    DOT_COLUMNS = DOT_SUMS * LANES,
};
_Static_assert(2 * MX_PANEL_COLUMNS * MX_GROUP_ROWS * sizeof(float) <= MX_KERNEL_SCRATCH_BYTES, "the panels must fit");

// `count` is a multiple of DOT_COLUMNS.
INLINE float dot(const uint8_t *weights, int weight_bytes, floats (*widen)(const void *), const float *x, int count,
                 size_t prefetch) {
    floats sums[DOT_SUMS] = {0};
    for (int i = 0; i < count; i += DOT_COLUMNS, weights += DOT_COLUMNS * weight_bytes) {
        UNROLL
        for (int at = 0; at < DOT_COLUMNS * weight_bytes; at += CACHE_LINE)
            prefetch_past(weights, prefetch + at);
        UNROLL
        for (int v = 0; v < DOT_SUMS; v++)
            sums[v] += widen(weights + v * LANES * weight_bytes) * load(x + i + v * LANES);
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Adds the dot products over a row's leading columns, if they need no decoding. Returns the number of columns done.
static int multiply_in_place(const mx_group *group, int row, const mx_inputs *inputs, float *out) {
    const uint8_t *weights = group_row(group, row);
    int count = group->columns - group->columns % DOT_COLUMNS;
    for (int token = 0; token < inputs->count; token++, out += MX_GROUP_ROWS) {
        const float *x = input_row(inputs, token);
        if (group->storage == MX_F32_PLAIN)
            *out += dot(weights, sizeof(float), load, x, count, group->prefetch);
        else if (group->storage == MX_F16_PLAIN)
            *out += dot(weights, sizeof(uint16_t), load_f16, x, count, group->prefetch);
        else if (group->storage == MX_BF16_PLAIN)
            *out += dot(weights, sizeof(uint16_t), load_bf16, x, count, group->prefetch);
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
                float sum = dot(scratch, sizeof(float), load, x, whole, 0);
                for (int i = whole; i < count; i++)
                    sum += decoded[i] * x[i];
                out[token * MX_GROUP_ROWS + row] += sum;
            }
        }
    }
}

// Decodes into rows[row][column], after the panel, and transposes that. Rows and columns that do not exist are zero.
static void fill_panel(const mx_group *group, int first, int count, float *panel) {
    float *rows = panel + MX_PANEL_COLUMNS * MX_GROUP_ROWS;
    if (group->rows < MX_GROUP_ROWS || count % 4)
        memset(rows, 0, MX_GROUP_ROWS * MX_PANEL_COLUMNS * sizeof *rows);
    for (int row = 0; row < group->rows; row++)
        mx_decode_row(group, row, first, count, rows + row * MX_PANEL_COLUMNS);
    for (int part = 0; part < PARTS; part++) {
        const uint8_t *starts[LANES];
        for (int r = 0; r < LANES; r++)
            starts[r] = (const uint8_t *)(rows + (LANES * part + r) * MX_PANEL_COLUMNS);
        for (int column = 0; column < count; column += 4) {
            words columns[4];
            load_columns(starts, column * sizeof(float), columns);
            UNROLL
            for (int i = 0; i < 4; i++)
                store(panel + (column + i) * MX_GROUP_ROWS + LANES * part, (floats)columns[i]);
        }
    }
}

void mx_add_float_panel(const float *panel, int first, int count, const mx_inputs *inputs, float *out) {
    for (int token = 0; token < inputs->count; token += STRIP_ROWS) {
        const float *x[STRIP_ROWS];
        for (int i = 0; i < STRIP_ROWS; i++)
            x[i] = (const float *)input_row(inputs, min_int(token + i, inputs->count - 1)) + first;
        WITH_CONSTANT(TOKENS, inputs->count - token, STRIP_ROWS,
                      multiply_strips(TOKENS, x, 1, (mx_strips){.base = panel, .step = MX_GROUP_ROWS, .bits = 32},
                                      count, out + (size_t)token * MX_GROUP_ROWS, MX_GROUP_ROWS, true));
    }
}

static void add_panel(const mx_group *group, int first, int count, const mx_inputs *inputs, float *out, void *scratch) {
    fill_panel(group, first, count, scratch);
    mx_add_float_panel(scratch, first, count, inputs, out);
}

const mx_kernel mx_float_decode = {.multiply = multiply_row_by_row};
const mx_kernel mx_float_prefill = {.add_panel = add_panel};

double mx_repeat_float_products(int rounds) {
    enum { SUMS = STRIP_SUMS * STRIP_VECTORS };
    static volatile float unknown = 0.5f; // The compiler can neither predict the work nor drop it.
    floats sums[SUMS], factor = splat(unknown), total = {0};
    for (int i = 0; i < SUMS; i++)
        sums[i] = splat(unknown);
    for (int round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < SUMS; i++)
            sums[i] = sums[i] * factor + factor;
    }
    for (int i = 0; i < SUMS; i++)
        total += sums[i];
    volatile float kept = sum_lanes(total);
    (void)kept;
    return (double)rounds * SUMS * LANES;
}
