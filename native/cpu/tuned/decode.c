// Decode kernels for 4- and 6-bit weights: a row in each 32-bit lane, times broadcast words of activations.
#include "activations.h"
#include "lanes.h"
#include "tuned.h"

enum { TOGETHER = 4 }; // tokens that share one unpacking

INLINE int run_count(mx_storage storage) { return is_mxfp6(storage) ? 1 : 2; }

INLINE void add_block(mx_storage storage, int tokens, const mx_group *group, size_t block, const void *const *x,
                      floats (*totals)[PARTS]) {
    const int runs = run_count(storage);
    words stored[PARTS][4];
    UNROLL
    for (int part = 0; part < PARTS; part++) {
        if (!is_mxfp6(storage))
            read_e2m1(storage, group, block, part, stored[part]);
    }
    UNROLL
    for (int run = 0; run < runs; run++) {
        words sums[TOGETHER][PARTS];
        UNROLL
        for (int i = 0; i < tokens * PARTS; i++)
            sums[i / PARTS][i % PARTS] = first_sums(input_at(x[i / PARTS], runs, block), run);
        UNROLL
        for (int w = run * WORDS / runs; w < (run + 1) * WORDS / runs; w++) {
            prefetch_for_word(storage, group, block, w);
            words weights[PARTS];
            UNROLL
            for (int part = 0; part < PARTS; part++)
                weights[part] = is_mxfp6(storage) ? read_e2m3(storage, group, block, part, w)
                                                  : e2m1_weights(stored[part][w / 2], w % 2);
            UNROLL
            for (int t = 0; t < tokens; t++)
                add_word(sums[t], weights, input_at(x[t], runs, block), w);
        }
        UNROLL
        for (int i = 0; i < tokens * PARTS; i++) {
            int t = i / PARTS, part = i % PARTS;
            floats scales[2];
            read_scales(storage, group, block, part, scales);
            float step = input_at(x[t], runs, block)->runs[run].step;
            totals[t][part] = add_scaled(totals[t][part], widened(sums[t][part]), scales[run] * step);
        }
    }
}

INLINE void multiply_together(mx_storage storage, int tokens, const mx_group group, const void *const *x, float *out) {
    floats totals[TOGETHER][PARTS] = {0};
    for (size_t block = 0; block < (size_t)group.columns / MX_BLOCK; block++)
        add_block(storage, tokens, &group, block, x, totals);
    UNROLL
    for (int i = 0; i < tokens * PARTS; i++)
        store(out + i * LANES, totals[i / PARTS][i % PARTS] * scale_shortfall(storage));
}

INLINE void multiply_all(mx_storage storage, const mx_group *group, const mx_inputs *inputs, float *out) {
    if (HAS_QUAD_DECODE && is_tile(storage))
        return;
    for (int first = 0; first < inputs->count; first += TOGETHER, out += TOGETHER * MX_GROUP_ROWS) {
        const void *x[TOGETHER];
        input_rows(inputs, first, TOGETHER, x);
        WITH_CONSTANT(TOKENS, inputs->count - first, TOGETHER, multiply_together(storage, TOKENS, *group, x, out));
    }
}

static void multiply(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    (void)scratch;
    WITH_STORAGE(storage, group->storage, multiply_all(storage, group, inputs, out));
}

mx_kernel mx_lane_decode(mx_storage storage) {
    mx_kernel kernel = mx_lane_kernel(storage, run_count(storage));
    kernel.multiply = multiply;
    return kernel;
}
