// MXFP8 kernels. E4M3 spans more than 16-bit integers do, so codes become floats. Moved into a float's own fields, a
// code is worth 2^-120 times its value, subnormals included; the activations make up for most of that beforehand.
#include "tuned.h"
#include "unpack.h"

enum { TOGETHER = 4 };

static const float UNSHRINK = 0x1p120f, ON_ACTIVATIONS = 0x1p90f, ON_SUMS = 0x1p30f;

// weights[j] is byte j of each 32-bit lane.
INLINE void shrunken_weights(words codes, floats weights[4]) {
    UNROLL
    for (int odd = 0; odd < 2; odd++) {
        // Two BF16: the shift repeats the sign, and the mask keeps one copy.
        signed_shorts shifted = (signed_shorts)(odd ? (shorts)codes : (shorts)codes << 8) >> 4;
        words both = opaque((words)shifted & 0x87f087f0);
        weights[odd] = (floats)(both << 16);
        weights[odd + 2] = (floats)(both & 0xffff0000);
    }
}

// A block's codes as the cpu layout's planes, in `room` if they have to be made.
static const uint8_t *read_block(const mx_group *group, size_t block, words room[WORDS][PARTS], floats scales[PARTS]) {
    const uint8_t *unit = group->bytes + block / 2 * MXFP8_TILE_BYTES, *codes = unit + block % 2 * FRAGMENT_BYTES;
    prefetch_share(group, false, block, MXFP8_TILE_BYTES / 2, 0, 1);
    UNROLL
    for (int part = 0; part < PARTS; part++)
        scales[part] = unit_scales(is_tile(group->storage), unit + 2 * FRAGMENT_BYTES, block, part);
    if (!is_tile(group->storage))
        return codes;
    UNROLL
    for (int i = 0; i < WORDS * PARTS; i++) {
        int part = i / WORDS, t = i / 2 % 4, right = i % 2;
        room[4 * right + t][part] = across_quads(codes + t * LANE_BYTES, LANE_BYTES, part, right);
    }
    return (const uint8_t *)room;
}

static void prepare(const float *from, int columns, void *to) {
    for (int i = 0; i < columns; i += LANES)
        store((float *)to + i, load(from + i) * ON_ACTIVATIONS);
}

INLINE void multiply_together(int tokens, const mx_group *group, const void *const *x, float *out) {
    const int chains = tokens == 1 ? PARTS : 1; // parts of the rows at once
    floats totals[TOGETHER][PARTS] = {0}, scales[PARTS];
    words room[WORDS][PARTS];
    for (size_t block = 0; block < (size_t)group->columns / MX_BLOCK; block++) {
        const uint8_t *planes = read_block(group, block, room, scales);
        UNROLL
        for (int first = 0; first < PARTS; first += chains) {
            floats sums[TOGETHER][PARTS][2] = {0}, weights[4];
            for (int w = 0; w < WORDS; w++) {
                UNROLL
                for (int part = first; part < first + chains; part++) {
                    shrunken_weights(load_plane(planes, w, part), weights);
                    UNROLL
                    for (int i = 0; i < 4 * tokens; i++)
                        sums[i / 4][part][i % 2] +=
                            weights[i % 4] * ((const float *)x[i / 4])[block * MX_BLOCK + 4 * w + i % 4];
                }
            }
            UNROLL
            for (int part = first; part < first + chains; part++) {
                UNROLL
                for (int t = 0; t < tokens; t++)
                    totals[t][part] += (sums[t][part][0] + sums[t][part][1]) * ON_SUMS * scales[part];
            }
        }
    }
    memcpy(out, totals, tokens * sizeof *totals);
}

static void multiply_directly(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    (void)scratch;
    for (int first = 0; first < inputs->count; first += TOGETHER, out += TOGETHER * MX_GROUP_ROWS) {
        const void *x[TOGETHER];
        input_rows(inputs, first, TOGETHER, x);
        WITH_CONSTANT(TOKENS, inputs->count - first, TOGETHER, multiply_together(TOKENS, group, x, out));
    }
}

static void add_panel(const mx_group *group, int first, int count, const mx_inputs *inputs, float *out, void *scratch) {
    float *panel = scratch;
    for (int block = first / MX_BLOCK; block < (first + count) / MX_BLOCK; block++) {
        words room[WORDS][PARTS];
        floats scales[PARTS], weights[4];
        const uint8_t *planes = read_block(group, block, room, scales);
        for (int w = 0; w < WORDS; w++, panel += 4 * MX_GROUP_ROWS) {
            UNROLL
            for (int part = 0; part < PARTS; part++) {
                shrunken_weights(load_plane(planes, w, part), weights);
                UNROLL
                for (int j = 0; j < 4; j++)
                    store(panel + j * MX_GROUP_ROWS + part * LANES, weights[j] * UNSHRINK * scales[part]);
            }
        }
    }
    mx_add_float_panel(scratch, first, count, inputs, out);
}

mx_kernel mx_mxfp8_kernel(mx_storage storage, bool is_prefill) {
    if (!HAS_STORAGE(MX_MXFP8_TILE) && !HAS_STORAGE(MX_MXFP8_CPU))
        return (mx_kernel){0};
    if (is_prefill)
        return (mx_kernel){.add_panel = add_panel, .in_tile_order = is_tile(storage)};
    return (mx_kernel){prepare, TILE_COLUMNS * sizeof(float), multiply_directly, .in_tile_order = is_tile(storage)};
}
