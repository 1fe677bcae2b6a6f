// Kernels that make a mistake or not, as their arguments say, to show that the emulator notices.
#include "primitives.h"

typedef struct {
    float *values;
    int size, careful;
} Trial;

KERNEL(write_at, WARP, 1, Trial) { args->values[args->size] = 1; }
KERNEL(write_shared_at, WARP, 1, Trial) { ((float *)shared_memory())[args->size] = 1; }
KERNEL(write_four_at, WARP, 1, Trial) { *(Quad *)(args->values + args->size) = 1; }

KERNEL(shuffle_below, WARP, 1, Trial) {
    if (lane_index() < args->size)
        args->values[lane_index()] = shuffle_xor(1, 1);
}

KERNEL(reverse, 2 * WARP, 1, Trial) {
    float *shared = (float *)shared_memory();
    shared[thread_index()] = args->values[thread_index()];
    if (args->careful)
        sync_block();
    args->values[thread_index()] = shared[thread_count() - 1 - thread_index()];
}

KERNEL(reverse_by_copy, 2 * WARP, 1, Trial) {
    float *shared = (float *)shared_memory();
    if (thread_index() % 4 == 0)
        copy_16(shared + thread_index(), args->values + thread_index());
    commit_copies();
    await_copies(!args->careful);
    sync_block();
    args->values[thread_index()] = shared[thread_count() - 1 - thread_index()];
    await_copies(0);
}

// `size` is the round that the warp waits for.
KERNEL(reverse_by_signal, WARP, 1, Trial) {
    Signal *signal = (Signal *)shared_memory();
    float *shared = (float *)shared_memory() + 4;
    if (lane_index() == 0)
        prepare_signal(signal, 1);
    sync_warp();
    copy_bulk(shared, args->values, WARP * sizeof(float), signal);
    const float early = shared[WARP - 1 - lane_index()];
    await_signal(signal, args->size);
    args->values[lane_index()] = args->careful ? shared[WARP - 1 - lane_index()] : early;
}

// Each block reads what the next has written. The first value is the barrier's counter.
KERNEL(pass_on, WARP, 1, Trial) {
    if (lane_index() == 0)
        args->values[1 + block_index(X)] = -1;
    if (args->careful && lane_index() == 0)
        meet_grid((uint32_t *)args->values);
    if (lane_index() == 0)
        args->values[WARP + block_index(X)] = args->values[1 + (block_index(X) + 1) % block_count(X)];
}
