// Chooses the blocks that sparse attention reads. Compiled once for each padded key size HEAD.
#include "heads.h"

enum { ROW_WARPS = ROW_THREADS / WARP, TOKEN_WORDS = PAGE_TOKENS * HEAD_PAIRS };

INLINE int page_blocks(const Indexer *op) { return PAGE_TOKENS / op->block_size; }

INLINE uint32_t *page_at(const Indexer *op, int position) {
    const size_t page = op->common.span->pages[position / PAGE_TOKENS];
    return (uint32_t *)op->common.cache + page * (TOKEN_WORDS + page_blocks(op) * HEAD_PAIRS);
}

INLINE uint32_t *token_key(const Indexer *op, int position) {
    return page_at(op, position) + position % PAGE_TOKENS * HEAD_PAIRS;
}

// Its pairs are `page_blocks` apart.
INLINE uint32_t *block_key(const Indexer *op, int block) {
    return page_at(op, block * op->block_size) + TOKEN_WORDS + block % page_blocks(op);
}

INLINE int complete_blocks(const Indexer *op, int token) {
    return (op->common.span->position + token + 1) / op->block_size;
}

// The span's own keys come from the buffer, since other warps are still storing them.
INLINE PackedHead key_at(const Indexer *op, int position) {
    const Source key = op->common.key;
    const int token = position - op->common.span->position;
    if (token < 0)
        return load_packed_head(token_key(op, position));
    return pack_head(load_head(key.values + (size_t)token * key.width, key.width, split_pairs(&op->common)));
}

INLINE void store_block(const Indexer *op, int first) {
    const Attention *common = &op->common;
    Head mean = {0};
    ROLLED
    for (int position = first; position < first + op->block_size; position++) {
        const PackedHead key = key_at(op, position);
        UNROLL
        for (int i = 0; i < LANE_PAIRS; i++)
            mean.first[i] += widen_f16(key.pairs[i]), mean.second[i] += widen_f16(key.pairs[i] >> 16);
    }
    mean = scaled(mean, reciprocal(op->block_size));
    const Head rotated = turned(mean, gain_of(common, common->key), magnified_rotation(common, first, op->magnitude));
    const PackedHead key =
        pack_head(scaled(rotated, norm_factor(common->key, sum_lanes(lane_product(mean, mean), WARP))));
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++)
        block_key(op, first / op->block_size)[(i * WARP + lane_index()) * page_blocks(op)] = key.pairs[i];
}

// A warp for each query (axis Y) of each token (X), and one more for its key.
KERNEL(store_index, ROW_THREADS, 1, Indexer) {
    const Attention *op = &args->common;
    const int head = block_index(Y) * ROW_WARPS + warp_index(), position = op->span->position + block_index(X);
    const size_t index = (size_t)block_index(X) * op->heads + head;
    let_next_kernel_start();
    await_inputs();
    if (head < op->heads) {
        const Head query = load_head(op->query.values + index * op->query.width, op->query.width, split_pairs(op));
        store_numbers(args->turned + index * HEAD, HEAD,
                      turned(query, gain_of(op, op->query), magnified_rotation(op, position, args->magnitude)));
    } else if (head == op->heads) {
        store_packed_head(token_key(args, position), key_at(args, position));
        if ((position + 1) % args->block_size == 0)
            store_block(args, position + 1 - args->block_size);
    }
}

// The threads along axis Y take the blocks of a token (X) in turn.
KERNEL(score_blocks, ROW_THREADS, 1, Indexer) {
    const size_t token = block_index(X);
    const int count = complete_blocks(args, token), heads = args->common.heads;
    let_next_kernel_start();
    await_inputs();
    if (count <= args->chosen)
        return;
    for (int block = block_index(Y) * ROW_THREADS + thread_index(); block < count;
         block += block_count(Y) * ROW_THREADS) {
        const uint32_t *key = block_key(args, block);
        float score = 0;
        ROLLED
        for (int head = 0; head < heads; head++) {
            const float *query = args->turned + (token * heads + head) * HEAD;
            float product = 0;
            UNROLL_BY(16)
            for (int i = 0; i < HEAD_PAIRS; i++) {
                const uint32_t pair = key[i * page_blocks(args)];
                product += query[2 * i] * widen_f16(pair) + query[2 * i + 1] * widen_f16(pair >> 16);
            }
            score += product < 0 ? 0 : product;
        }
        args->scores[token * args->most_blocks + block] = score;
    }
}

// Scores are not negative, so their bits have their order. Comparing those also gives a NaN a place.
INLINE int rank_of(float score) { return bits_of(score) & INT32_MAX; }

// The whole block must call it. `room` has a float for each warp, and must not be that of the call before.
INLINE int count_above(const float *scores, int count, int bound, float *room) {
    int own = 0;
    for (int i = thread_index(); i < count; i += ROW_THREADS)
        own += rank_of(scores[i]) > bound;
    const float of_warp = sum_lanes(own, WARP);
    if (lane_index() == 0)
        room[warp_index()] = of_warp;
    sync_block();
    int all = 0;
    UNROLL
    for (int warp = 0; warp < ROW_WARPS; warp++)
        all += (int)room[warp];
    return all;
}

// A block for each token finds the lowest chosen score bit by bit. Then each thread lists the chosen among some
// neighbours.
KERNEL(choose_blocks, ROW_THREADS, 1, Indexer) {
    const int count = complete_blocks(args, block_index(X)), wanted = args->chosen;
    const float *scores = args->scores + (size_t)block_index(X) * args->most_blocks;
    float *out = args->common.out + (size_t)block_index(X) * wanted;
    int *above = (int *)shared_memory(), *level = above + ROW_THREADS;
    let_next_kernel_start();
    await_inputs();
    if (count <= wanted) {
        for (int i = thread_index(); i < wanted; i += ROW_THREADS)
            out[i] = i < count ? i : -1;
        return;
    }
    int lowest = 0;
    ROLLED
    for (int bit = 30; bit >= 0; bit--) {
        float *room = (float *)(level + ROW_THREADS) + bit % 2 * ROW_WARPS;
        lowest |= (count_above(scores, count, (lowest | 1 << bit) - 1, room) >= wanted) << bit;
    }

    const int each = divide_up(count, ROW_THREADS), first = thread_index() * each, end = smaller(first + each, count);
    above[thread_index()] = level[thread_index()] = 0;
    for (int block = first; block < end; block++)
        above[thread_index()] += rank_of(scores[block]) > lowest,
            level[thread_index()] += rank_of(scores[block]) == lowest;
    sync_block();
    int ties = wanted, earlier = 0, earlier_ties = 0;
    for (int thread = 0; thread * each < count; thread++) {
        ties -= above[thread];
        if (thread < thread_index())
            earlier += above[thread], earlier_ties += level[thread];
    }
    out += earlier + smaller(earlier_ties, ties);
    for (int block = first; block < end; block++) {
        if (rank_of(scores[block]) > lowest || (rank_of(scores[block]) == lowest && earlier_ties++ < ties))
            *out++ = block;
    }
}
