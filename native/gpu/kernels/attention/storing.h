// Prepares a token's queries and keys for the cache.
#pragma once
#include "cache_rounding.h"

INLINE Head rotated_head(const Attention *op, Source source, size_t index, Head rotation) {
    const Head head = load_head(source.values + index * source.width, source.width, split_pairs(op));
    return scaled(turned(head, gain_of(op, source), rotation),
                  norm_factor(source, sum_lanes(lane_product(head, head), WARP)));
}

// Later queries resemble a key's own, so the key's error matters most along those. This is their sum, at a length that
// counts as much as all the other directions together.
INLINE Head query_direction(const Attention *op, size_t first, Head rotation) {
    Head sum = {0};
    ROLLED
    for (int head = 0; head < op->heads / op->kv_heads; head++) {
        const Head query = rotated_head(op, op->query, first + head, rotation);
        UNROLL
        for (int i = 0; i < LANE_PAIRS; i++)
            sum.first[i] += query.first[i], sum.second[i] += query.second[i];
    }
    const float squares = sum_lanes(lane_product(sum, sum), WARP) + 0x1p-100f;
    return hadamard(scaled(sum, inverse_root(squares * reciprocal(op->value.width))));
}
