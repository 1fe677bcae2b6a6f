// Fake-quantizes a matmul's inputs as a GPU's FP8 and FP4 kernels do, leaving them F32, to measure the accuracy loss.
#include "products.h"

#include <math.h>

enum { FP4_BLOCK = 16 };

typedef struct {
    float smallest_normal, largest;
    float rounder; // a power of two times this has a last bit worth one step of the element in that binade
} element;

static const element E4M3 = {0x1p-6f, 448, 0x1p20f}, E2M1 = {1, 6, 0x1p22f};

// Rounds to nearest, ties to even, saturating. NaN stays NaN.
static inline float nearest(element type, float value) {
    float magnitude = fabsf(value) > type.largest ? type.largest : fabsf(value);
    float binade = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, magnitude) & 0x7F800000);
    float big = (binade < type.smallest_normal ? type.smallest_normal : binade) * type.rounder;
    return copysignf((magnitude + big) - big, value);
}

static float largest_magnitude(const float *x, int count) {
    float most = 0;
    for (int i = 0; i < count; i++)
        most = fabsf(x[i]) > most ? fabsf(x[i]) : most;
    return most;
}

static void round_run(element type, const float *x, int count, float scale, float *out) {
    for (int i = 0; i < count; i++)
        out[i] = scale > 0 ? nearest(type, x[i] / scale) * scale : x[i] * 0;
}

typedef struct {
    mx_inputs inputs;
    mx_activation_dtype activation_dtype;
    float limit;
    mx_buffer out;
} rounding_job;

static void round_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const rounding_job *job = argument;
    int columns = job->out.width;
    for (int token = begin; token < end; token++) {
        const float *x = input_row(&job->inputs, token);
        float *out = buffer_row(job->out, token), limit = job->limit > 0 ? job->limit : largest_magnitude(x, columns);
        if (job->activation_dtype == MX_FP8) {
            round_run(E4M3, x, columns, limit / E4M3.largest, out);
            continue;
        }
        float scale = limit / (E4M3.largest * E2M1.largest);
        for (int i = 0; i < columns; i += FP4_BLOCK) {
            float wanted = largest_magnitude(x + i, FP4_BLOCK) / E2M1.largest, block_scale;
            round_run(E4M3, &wanted, 1, scale, &block_scale);
            round_run(E2M1, x + i, FP4_BLOCK, block_scale, out + i);
        }
    }
}

static size_t floats_needed(const mx_factor *factor) {
    const mx_weight *weight = factor->weight;
    return weight && weight->activation_dtype != MX_OWN ? (size_t)factor->inputs.count * weight->columns : 0;
}

// Rounds the factor's inputs into `room`, and returns the end of the space used.
static float *round_inputs(mx_engine *engine, mx_factor *factor, int expert, float *room) {
    if (!floats_needed(factor))
        return room;
    const mx_weight *weight = factor->weight;
    rounding_job job = {
        factor->inputs, weight->activation_dtype, weight->input_limits[expert], {room, weight->columns}};
    mx_share(engine, round_rows, &job, factor->inputs.count, (size_t)weight->columns * LANES);
    factor->inputs = (mx_inputs){(uint8_t *)room, weight->columns * sizeof *room, NULL, factor->inputs.count};
    return room + floats_needed(factor);
}

bool mx_round_inputs(mx_engine *engine, mx_product *products, int count) {
    size_t floats = 0;
    for (int i = 0; i < count; i++)
        floats += floats_needed(&products[i].main) + floats_needed(&products[i].gate);
    if (!floats)
        return true;
    float *room = mx_scratch_alloc(engine, floats * sizeof *room);
    if (!room)
        return false;
    for (int i = 0; i < count; i++) {
        room = round_inputs(engine, &products[i].main, products[i].expert, room);
        room = round_inputs(engine, &products[i].gate, products[i].expert, room);
    }
    return true;
}
