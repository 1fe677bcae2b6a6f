// Prepares activations for the kernels that have a row in each lane.
#include "activations.h"
#include "tuned.h"
#include "unpack.h"

static void prepare_e2m3(const float *from, int columns, void *to) {
    for (int block = 0; block < columns / MX_BLOCK; block++, from += MX_BLOCK) {
        float step = e2m3_step(from);
        fill_input_block(input_at(to, 1, block), 1, round_activations(from, step, step), &step, E2M3_UNITS, BIAS);
    }
}

// With two runs, the words are for the low and the high nibbles of each word of weights in turn, and each run has its
// own step where the weights' order allows. With one, they are in the order of panel.c's `mix_runs`.
INLINE void prepare_e2m1(mx_storage storage, int runs, const float *from, int columns, void *to) {
    for (int block = 0; block < columns / MX_BLOCK; block++, from += MX_BLOCK) {
        float steps[2];
        UNROLL
        for (int run = 0; run < 2; run++)
            steps[run] = runs == 1 || storage == MX_MXFP4_GGML
                             ? rounding_step(from, MX_BLOCK, INT8_MAX)
                             : rounding_step(from + run * NVFP4_BLOCK, NVFP4_BLOCK, INT8_MAX);
        block_codes codes = round_activations(from, steps[0], steps[1]), ordered;
        UNROLL
        for (int i = 0; i < MX_BLOCK; i++) {
            int word = i / 4, byte = i % 4;
            ordered[i] = codes[runs == 2 ? e2m1_column(storage, word / 2, 2 * byte + word % 2)
                                         : e2m1_column(storage, word / 4 + byte / 2 * 2,
                                                       word / 2 % 2 * 4 + byte % 2 * 2 + word % 2)];
        }
        fill_input_block(input_at(to, runs, block), runs, ordered, steps, E2M1_UNITS, BIAS);
    }
}

#define PREPARE_E2M1(name, storage)                                                                                    \
    static void name##_in_one(const float *from, int columns, void *to) {                                              \
        prepare_e2m1(storage, 1, from, columns, to);                                                                   \
    }                                                                                                                  \
    static void name##_in_two(const float *from, int columns, void *to) { prepare_e2m1(storage, 2, from, columns, to); }

PREPARE_E2M1(fp4, MX_NVFP4_CPU)
PREPARE_E2M1(nvfp4_ggml, MX_NVFP4_GGML)
PREPARE_E2M1(mxfp4_ggml, MX_MXFP4_GGML)

mx_kernel mx_lane_kernel(mx_storage storage, int runs) {
    mx_kernel kernel = {.prepared_bytes_per_64 = 2 * INPUT_BYTES(runs), .in_tile_order = is_tile(storage)};
    bool is_one = SUMS_ARE_NARROW && runs == 1;
    if (is_mxfp6(storage))
        kernel.prepare = prepare_e2m3;
    else if (storage == MX_NVFP4_GGML)
        kernel.prepare = is_one ? nvfp4_ggml_in_one : nvfp4_ggml_in_two;
    else if (storage == MX_MXFP4_GGML)
        kernel.prepare = is_one ? mxfp4_ggml_in_one : mxfp4_ggml_in_two;
    else
        kernel.prepare = is_one ? fp4_in_one : fp4_in_two;
    return kernel;
}
