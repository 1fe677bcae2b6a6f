// Attention over the blocks that an indexer chose, and the token's own unfinished block. They are gathered into pages
// of F16, a piece at a time, for the dense kernels. The pieces' results are merged in order.
#include "attention.h"

enum { PIECE_PAGES = 2, PIECE = PIECE_PAGES * MX_PAGE_TOKENS, TOKENS_AT_ONCE = 8 };

typedef struct {
    mx_kv_cache cache;
    mx_attention gathered; // the op, with one key head in F16
    int first;             // the span's first token that is being worked on
    int sets, pieces;      // of one token's key head
    mx_private scratch;    // scores, then a piece's pages
    uint8_t *partials;     // [token][key head][set][piece]
} sparse_job;

typedef struct {
    const uint16_t *keys, *values;
    int place;
} source_block;

INLINE void copy_block(const mx_attention *op, int count, source_block from, uint16_t *keys, uint16_t *values) {
    const int size = op->head_size, padded = padded_size(op->value_size);
    const uint16_t *own = from.keys + from.place / STRIP * STRIP * size + from.place % STRIP;
    for (int i = 0; i < size * STRIP; i += STRIP)
        memcpy(keys + i, own + i, count * sizeof *keys);
    memcpy(values, from.values + from.place * padded, count * padded * sizeof *values);
}

// As strips.h reads a code: at the top of its word, with the codes below it as its fraction.
INLINE floats decoded(words packed, int field, int bits) {
    return __builtin_convertvector((ints)(packed << (32 - (field + 1) * bits)), floats) * (0x1p-32f * (1 << bits));
}

static void decode_block(const mx_attention *op, source_block from, uint16_t *keys, uint16_t *values) {
    const int bits = cache_bits(op), fields = 32 / bits, padded = padded_size(op->value_size), count = op->block_size;
    const uint32_t *key_codes = (const uint32_t *)(from.keys + scale_count(op));
    key_codes += from.place / STRIP * (key_strip_bytes(op) / sizeof *key_codes);
    for (int at = 0; at < count; at += LANES) {
        const int place = from.place + at, lane = place % LANES;
        for (int i = 0; i < op->head_size; i++) {
            const words packed = LOAD(words, key_codes + i / fields * STRIP + place % STRIP - lane);
            const floats scales = load_bf16(from.keys + i / SCALE_BLOCK * MX_PAGE_TOKENS + place - lane);
            const halves found = to_f16(decoded(packed, i % fields, bits) * scales);
            for (int own = 0; own < min_int(count, LANES); own++)
                keys[i * STRIP + at + own] = found[lane + own];
        }
    }
    for (int place = from.place; place < from.place + count; place++, values += padded) {
        const uint32_t *codes = (const uint32_t *)(from.values + scale_count(op)) + place / fields * padded;
        for (int i = 0; i < padded; i += LANES) {
            const uint32_t scale = (uint32_t)from.values[i / SCALE_BLOCK * MX_PAGE_TOKENS + place] << 16;
            const halves found =
                to_f16(decoded(LOAD(words, codes + i), place % fields, bits) * __builtin_bit_cast(float, scale));
            memcpy(values + i, &found, sizeof found);
        }
    }
}

// Gathers the first `count` positions of a piece, in whole blocks.
static void gather(const sparse_job *job, int token, int kv_head, int piece, int count, mx_kv_cache into) {
    const mx_attention *op = job->cache.op;
    const float *chosen = buffer_row(op->blocks, job->cache.span->first + token);
    const int position = job->cache.span->position + token, unfinished = position / op->block_size;
    for (int at = 0; at < count; at += op->block_size) {
        const int index = (piece * PIECE + at) / op->block_size, page = at / MX_PAGE_TOKENS;
        // A number that no indexer wrote still leads to a page of this sequence.
        const bool is_named = index < op->blocks.width && chosen[index] >= 0 && chosen[index] < unfinished;
        const int first = (is_named ? (int)chosen[index] : unfinished) * op->block_size, place = at % MX_PAGE_TOKENS;
        const source_block from = {page_keys(job->cache, first / MX_PAGE_TOKENS, kv_head),
                                   page_values(job->cache, first / MX_PAGE_TOKENS, kv_head), first % MX_PAGE_TOKENS};
        uint16_t *keys = page_keys(into, page, 0) + place / STRIP * STRIP * op->head_size + place % STRIP;
        uint16_t *values = page_values(into, page, 0) + place * padded_size(op->value_size);
        if (is_quantized(op))
            decode_block(op, from, keys, values);
        else if (op->block_size == 4)
            copy_block(op, 4, from, keys, values);
        else
            copy_block(op, op->block_size, from, keys, values);
    }
}

static query_set set_of(const sparse_job *job, int unit, int index) {
    const mx_attention *op = job->cache.op;
    const mx_span token = {.first = job->cache.span->first + job->first + unit / op->kv_heads, .count = 1};
    return mx_query_set(op, &token, unit % op->kv_heads, index);
}

static partial *partial_of(const sparse_job *job, int unit, int set, int piece) {
    return (partial *)(job->partials +
                       (((size_t)unit * job->sets + set) * job->pieces + piece) * partial_bytes(job->cache.op));
}

// A work unit is one piece of one token's key head.
static void attend_pieces(const void *argument, int begin, int end, int thread) {
    static const int32_t IN_ORDER[PIECE_PAGES] = {0, 1};
    const sparse_job *job = argument;
    const mx_attention *op = job->cache.op;
    uint8_t *scratch = job->scratch.base + thread * job->scratch.stride;
    const mx_kv_cache own = {&job->gathered, &(mx_span){.pages = IN_ORDER}, scratch + SCORE_BYTES};
    for (int each = begin; each < end; each++) {
        const int unit = each / job->pieces, piece = each % job->pieces, token = job->first + unit / op->kv_heads;
        const int seen = op->blocks.width * op->block_size + (job->cache.span->position + token + 1) % op->block_size;
        const int count = min_int(PIECE, seen - piece * PIECE);
        gather(job, token, unit % op->kv_heads, piece, count, own);
        for (int index = 0; index < job->sets; index++) {
            query_set set = set_of(job, unit, index);
            set.kv_head = 0;
            for (int q = 0; q < set.count; q++)
                set.ends[q] = count;
            mx_attend_chunk(own, false, &set, 0, (float *)scratch, partial_of(job, unit, index, piece));
        }
    }
}

// A work unit is one query set.
static void merge_pieces(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const sparse_job *job = argument;
    for (int each = begin; each < end; each++) {
        const int unit = each / job->sets, index = each % job->sets;
        const query_set set = set_of(job, unit, index);
        partial *all = partial_of(job, unit, index, 0);
        for (int piece = 1; piece < job->pieces; piece++)
            mx_merge_partial(set.count, padded_size(job->gathered.value_size), partial_of(job, unit, index, piece),
                             all);
        mx_write_attended(job->cache.op, &set, all);
    }
}

bool mx_attend_sparsely(mx_engine *engine, mx_kv_cache cache) {
    const mx_attention *op = cache.op;
    sparse_job job = {cache, *op, .sets = divide_up(op->heads / op->kv_heads, STRIP_ROWS),
                      .pieces = divide_up((op->blocks.width + 1) * op->block_size - 1, PIECE)};
    job.gathered.kv_heads = 1;
    job.gathered.cache_type = MX_F16;
    job.scratch = mx_scratch_per_thread(engine, SCORE_BYTES + PIECE_PAGES * head_page_bytes(&job.gathered));
    const size_t most_sets = (size_t)min_int(cache.span->count, TOKENS_AT_ONCE) * op->kv_heads * job.sets;
    job.partials = mx_scratch_alloc(engine, most_sets * job.pieces * partial_bytes(op));
    if (!job.scratch.base || !job.partials)
        return false;
    for (; job.first < cache.span->count; job.first += TOKENS_AT_ONCE) {
        const int units = min_int(TOKENS_AT_ONCE, cache.span->count - job.first) * op->kv_heads;
        mx_share(engine, attend_pieces, &job, units * job.pieces, (size_t)PIECE * op->head_size);
        mx_share(engine, merge_pieces, &job, units * job.sets, (size_t)job.pieces * op->value_size);
    }
    return true;
}
