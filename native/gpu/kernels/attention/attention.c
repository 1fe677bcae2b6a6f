// The attention kernels. Compiled once for each padded head size HEAD and each CACHE_BITS.
#define IN_CHAIN 0
#include "attend_batch.h"
#include "attend_split.h"
#include "storing.h"

// A launch takes one span, or several of one token each (axis Z).
INLINE Attention of_span(const Attention *all) {
    Attention op = *all;
    const size_t span = block_index(Z), heads = span * op.heads, kv_heads = span * op.kv_heads;
    op.query.values += heads * op.value.width, op.out += heads * op.out_width;
    op.key.values += kv_heads * op.value.width, op.value.values += kv_heads * op.value.width;
    op.span = (const SpanInputs *)((const int *)op.span + span * op.span_pitch);
    op.rotated += heads * HEAD_PAIRS, op.partials += heads * op.splits * PARTIAL_PITCH, op.arrivals += heads;
    return op;
}

// A warp for each head (axis Y) of each token (X): the queries, then the keys, then the values.
KERNEL(store_heads, ROW_THREADS, 1, Attention) {
    const Attention own = of_span(args), *op = &own;
    const int index = block_index(Y) * (ROW_THREADS / WARP) + warp_index(), size = op->value.width;
    const size_t token = block_index(X);
    const unsigned position = op->span->position + token;
    const bool is_query = index < op->heads, is_value = index >= op->heads + op->kv_heads;
    const int kv_head = index - op->heads - is_value * op->kv_heads;
    let_next_kernel_start();
    const Head rotation = rotation_at(op, position);
    await_inputs();
    if (kv_head >= op->kv_heads)
        return;
    Head head = is_query   ? rotated_head(op, op->query, token * op->heads + index, rotation)
                : is_value ? load_head(op->value.values + (token * op->kv_heads + kv_head) * size, size, 0)
                           : rotated_head(op, op->key, token * op->kv_heads + kv_head, rotation);
    if (IS_QUANTIZED)
        head = hadamard(head);
    if (is_query)
        return store_packed_head(op->rotated + (token * op->heads + index) * HEAD_PAIRS, pack_head(head));
    uint8_t *tile = tile_of(op, kv_head, position / TILE_KEYS);
    if (!IS_QUANTIZED)
        return store_in_cache(tile, is_value, position, pack_head(head));
    const size_t first_query = token * op->heads + kv_head * (op->heads / op->kv_heads);
    store_quantized(tile, is_value, position, head, is_value ? (Head){0} : query_direction(op, first_query, rotation),
                    (float *)shared_memory() + warp_index() * 2 * HEAD);
}

// Attention for one token outside a chain. Splits that a short context does not need exit at once.
KERNEL(attend_one, SPLIT_THREADS, HEAD > 128 ? 1 : 2, Attention) {
    const Attention own = of_span(args), *op = &own;
    const Split split = split_of(op, block_index(X));
    let_next_kernel_start();
    if (split.index >= split.count)
        return;
    SplitShared *shared = (SplitShared *)shared_memory();
    if (warp_index() == 0)
        prepare_split((SplitStart *)(shared + 1), op, split);
    sync_block();
    attend_split(op, (const SplitStart *)(shared + 1), shared, NULL);
}

#if CACHE_BITS < 16
// Takes the Hadamard transform out of the results, a warp for each head.
KERNEL(restore_heads, ROW_THREADS, 1, Restoring) {
    const size_t index = block_index(X) * (ROW_THREADS / WARP) + warp_index();
    let_next_kernel_start();
    await_inputs();
    if (index >= (size_t)args->heads)
        return;
    const Head head = hadamard(load_head(args->source + index * HEAD, HEAD, 0));
    UNROLL
    for (int i = 0; i < 2 * LANE_PAIRS; i++) {
        const int number = paired_number(i / 2, i % 2, 0);
        if (number < args->size)
            args->out[index * args->size + number] = (i % 2 ? head.second : head.first)[i / 2];
    }
}
#endif
