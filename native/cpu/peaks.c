// Loops that only read memory, or only multiply: the peak rates that benchmarks compare the kernels with.
#include "kernels.h"
#include "ops.h"

#include <stdatomic.h>

enum { MAX_STREAMS = 8, UNITS_PER_THREAD = 64 };

typedef struct {
    const uint8_t *bytes;
    int streams;
    size_t prefetch;
    _Atomic uint32_t *parity;
} read_job;

INLINE void read_streams(int streams, const uint8_t *bytes, size_t size, size_t prefetch, words *parity) {
    size_t length = size / streams / CACHE_LINE * CACHE_LINE;
    words sums[MAX_STREAMS] = {0};
    for (size_t at = 0; at < length; at += CACHE_LINE) {
        UNROLL
        for (int s = 0; s < streams; s++) {
            prefetch_past(bytes + s * length + at, prefetch);
            UNROLL
            for (int i = 0; i < CACHE_LINE; i += VECTOR_BYTES)
                sums[s] ^= LOAD(words, bytes + s * length + at + i);
        }
    }
    for (size_t at = streams * length; at < size; at += VECTOR_BYTES)
        *parity ^= LOAD(words, bytes + at);
    UNROLL
    for (int s = 0; s < streams; s++)
        *parity ^= sums[s];
}

static void read_blocks(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const read_job *job = argument;
    words parity = {0};
    WITH_CONSTANT(STREAMS, job->streams, MAX_STREAMS,
                  read_streams(STREAMS, job->bytes + (size_t)begin * MX_READ_BLOCK,
                               (size_t)(end - begin) * MX_READ_BLOCK, job->prefetch, &parity));
    atomic_fetch_xor(job->parity, __builtin_reduce_xor(parity));
}

uint32_t mx_read_memory(mx_engine *engine, const uint8_t *bytes, int blocks, int streams) {
    _Atomic uint32_t parity = 0;
    mx_share_by(engine, read_blocks, &(read_job){bytes, streams, mx_prefetch_distance(engine), &parity}, blocks, 1);
    return parity;
}

typedef struct {
    double (*repeat)(int rounds);
    int rounds;
    _Atomic int64_t *products;
} repeat_job;

static void repeat_units(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const repeat_job *job = argument;
    for (int unit = begin; unit < end; unit++)
        atomic_fetch_add(job->products, (int64_t)job->repeat(job->rounds));
}

double mx_repeat_products(mx_engine *engine, bool integers, int rounds) {
    _Atomic int64_t products = 0;
    repeat_job job = {integers ? mx_repeat_integer_products : mx_repeat_float_products, rounds / UNITS_PER_THREAD,
                      &products};
    mx_share_by(engine, repeat_units, &job, UNITS_PER_THREAD * mx_threads(engine), 1);
    return (double)products;
}
