// Which experts a token goes to.
#pragma once
#include "primitives.h"

// An integer that orders as the number does. NaN gets a place too, so the ranks are always a permutation.
INLINE int sort_key(float value) {
    int bits = __builtin_bit_cast(int, value);
    return bits < 0 ? -(bits & INT32_MAX) : bits;
}

INLINE float key_value(int key) { return from_bits(key < 0 ? (uint32_t)-key | 1u << 31 : (uint32_t)key); }

// Selects the top-k experts. The whole block must call it. `keys` [experts] and `chosen` [top_k] are in shared memory.
INLINE void choose_experts(int *chosen, int *keys, const float *router, int experts, int top_k) {
    for (int expert = thread_index(); expert < experts; expert += thread_count())
        keys[expert] = sort_key(router[expert]);
    sync_block();
    for (int expert = thread_index(); expert < experts; expert += thread_count()) {
        int key = keys[expert], rank = 0;
        UNROLL_BY(8)
        for (int other = 0; other < experts; other++)
            rank += keys[other] > key - (other < expert);
        if (rank < top_k)
            chosen[rank] = expert;
    }
    sync_block();
}

INLINE float expert_share(const int *chosen, const float *router, int top_k, int rank) {
    float best = router[chosen[0]], total = 0;
    for (int other = 0; other < top_k; other++)
        total += exponential(router[chosen[other]] - best);
    return exponential(router[chosen[rank]] - best) * reciprocal(total);
}
