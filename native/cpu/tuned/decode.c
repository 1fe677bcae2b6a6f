// Decode kernels for 4- and 6-bit weights: a row in each 32-bit lane, times broadcast words of activations.
#include "tuned.h"
#include "unpack.h"

typedef struct {
    mx_storage storage;
    const mx_group *group;
    words (*packed)[4]; // of each part
} weight_source;

#include "pipeline.h"

enum { TOGETHER = 4 }; // tokens that share one unpacking
_Static_assert(TOGETHER >= (int)MX_MOST_STREAMS, "streams take the tokens' totals");
enum { ADD_LAG = 2, SCALE_LAG = 4 };

INLINE int run_count(mx_storage storage) { return is_mxfp6(storage) ? 1 : 2; }

INLINE words weights_of(weight_source source, size_t block, int part, int w) {
    if (is_mxfp6(source.storage))
        return read_e2m3(source.storage, source.group, block, part, w);
    if (w == 0 || !(is_ggml(source.storage) || is_tile(source.storage))) // ggml and tile need shuffles: do them once.
        read_e2m1(source.storage, source.group, block, part, source.packed[part]);
    return e2m1_weights(source.packed[part][w / 2], w % 2);
}

INLINE floats scales_of(weight_source source, size_t block, int part, int run) {
    floats scales[2];
    read_scales(source.storage, source.group, block, part, scales);
    return scales[run];
}

INLINE words factors_of(weight_source source, size_t block, int part, int run) {
    (void)source, (void)block, (void)part, (void)run;
    return unit_factors();
}

INLINE floats minimums_of(weight_source source, size_t block, int part, int run) {
    (void)source, (void)block, (void)part, (void)run;
    return splat(0);
}

INLINE void prefetch_at(weight_source source, size_t block, int w) {
    prefetch_for_word(source.storage, source.group, block, w);
}

INLINE void multiply_together(mx_storage storage, int tokens, const mx_group group, const void *const *rows,
                              float *out) {
    const void *x[TOGETHER]; // A copy can stay in registers.
    memcpy(x, rows, tokens * sizeof *x);
    floats totals[TOGETHER][PARTS] = {0}; // by token, or by stream
    words packed[PARTS][4];
    const int blocks = tokens == 1 && !is_ggml(storage) ? MOST_BLOCKS : 1;
    const int streams = tokens == 1 && !is_ggml(storage) ? group.streams : 1;
    for (size_t block = 0; block < (size_t)group.columns / MX_BLOCK; block += blocks) {
        if (tokens > 1 && LANES == 8)
            __asm__("" : : "r"(totals) : "memory"); // The totals stay in memory: there are no registers left for them.
        mx_group own = group;
        ROLLED
        for (int stream = 0; stream < streams; stream++, own.bytes += group.gap)
            add_blocks((weight_source){storage, &own, packed}, block, blocks, run_count(storage), false, tokens, PARTS,
                       x, ADD_LAG, SCALE_LAG, (floats *)(totals + stream));
    }
    for (int i = 0; i < streams * tokens * PARTS; i++)
        store(out + i * LANES, totals[i / PARTS][i % PARTS] * scale_shortfall(storage));
}

// Each storage and number of tokens has a function of its own: unrolled in one, they take minutes to compile.
typedef void together(const mx_group *group, const void *const *x, float *out);

#define TOGETHER_FOR(storage, tokens)                                                                                  \
    static void storage##_##tokens(const mx_group *group, const void *const *x, float *out) {                          \
        if (HAS_STORAGE(storage) && !IN_QUADS(storage))                                                                \
            multiply_together(storage, tokens, *group, x, out);                                                        \
    }
#define FUNCTIONS(storage, ...)                                                                                        \
    TOGETHER_FOR(storage, 1) TOGETHER_FOR(storage, 2) TOGETHER_FOR(storage, 3) TOGETHER_FOR(storage, 4)
#define ENTRY(storage, ...) [storage] = {storage##_1, storage##_2, storage##_3, storage##_4},

EACH_STORAGE(FUNCTIONS, )

static void multiply(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    (void)scratch;
    static together *const functions[][TOGETHER] = {EACH_STORAGE(ENTRY, )};
    for (int first = 0; first < inputs->count; first += TOGETHER, out += TOGETHER * MX_GROUP_ROWS) {
        const void *x[TOGETHER];
        input_rows(inputs, first, TOGETHER, x);
        functions[group->storage][min_int(inputs->count - first, TOGETHER) - 1](group, x, out);
    }
}

mx_kernel mx_lane_decode(mx_storage storage) {
    mx_kernel kernel = mx_lane_kernel(storage, run_count(storage));
    kernel.multiply = multiply;
    kernel.streams = !is_ggml(storage) * MX_MOST_STREAMS;
    return kernel;
}
