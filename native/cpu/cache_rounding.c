// Quantizes keys and values to 8 or 4 bits, with a scale for each 32.
#include "cache.h"

#include <math.h>

void mx_hadamard(float *head, int size) {
    typedef VECTOR_OF(float, 8) eight;
    const int order = size & -size; // The head is transformed in pieces of its largest power of two.
    if (order >= 8) {
        for (int i = 0; i < size; i += 8) {
            eight x = LOAD(eight, head + i);
            x = x * (eight){1, -1, 1, -1, 1, -1, 1, -1} + __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6);
            x = x * (eight){1, 1, -1, -1, 1, 1, -1, -1} + __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5);
            x = x * (eight){1, 1, 1, 1, -1, -1, -1, -1} + __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3);
            memcpy(head + i, &x, sizeof x);
        }
    }
    for (int gap = order >= 8 ? 8 : 1; gap < order; gap *= 2) {
        for (float *low = head; low < head + size; low += 2 * gap) {
            for (int i = 0; i < gap; i++) {
                const float sum = low[i] + low[i + gap];
                low[i + gap] = low[i] - low[i + gap];
                low[i] = sum;
            }
        }
    }
    const float factor = 1 / sqrtf(order);
    for (int i = 0; i < size; i++)
        head[i] *= factor;
}

// Where the numbers of a block go: one after another into the fields of words, or all into the same field of each.
typedef struct {
    uint32_t *words;
    int field; // or -1 for the first way, in which the words are a strip apart
} code_places;

// Each lane tries a scale of its own: one of either sign that takes the largest number to near the end of the codes.
INLINE floats candidate_scales(int bits, float largest, int round) {
    floats ends;
    UNROLL
    for (int i = 0; i < LANES; i++)
        ends[i] = ((1 << (bits - 1)) - 1 + (round * LANES + i) / 2 * 0.125f) * (i % 2 ? -1 : 1);
    return (floats)((words)(largest / ends) & 0xffff0000);
}

// Returns the scale with the least squared error, plus the square of the head's error along `watched`, of which `drift`
// is the part so far. A number's code allows for the fraction that the fields below it add.
INLINE uint16_t round_block(int bits, const float *x, int count, code_places places, const float *watched,
                            float *drift) {
    enum { CANDIDATES = 32 };
    const float ROUNDER = 0x1.8p23f,
                END = 1 << (bits - 1); // Adding the first leaves the nearest integer in the low bits.
    int32_t most = __builtin_bit_cast(int32_t, 0x1p-60f); // Comparing bits lets a NaN through to the scale.
    for (int i = 0; i < count; i++)
        most = max_int(most, LOAD(int32_t, x + i) & INT32_MAX);
    const float largest = __builtin_bit_cast(float, most);
    words packed[CANDIDATES / LANES][SCALE_BLOCK];
    floats scales[CANDIDATES / LANES], errors[CANDIDATES / LANES], drifts[CANDIDATES / LANES];
    for (int round = 0; round < CANDIDATES / LANES; round++) {
        const floats scale = candidate_scales(bits, largest, round), inverse = 1 / scale;
        floats error = {0}, along = {0};
        for (int i = 0; i < count; i++) {
            const int shift = (places.field < 0 ? i % (32 / bits) : places.field) * bits;
            const words below = !shift             ? (words){0}
                                : places.field < 0 ? packed[round][i - 1]
                                                   : (words){0} + (places.words[i] & ((1u << shift) - 1));
            const floats wanted =
                x[i] * inverse - __builtin_convertvector((ints)below, floats) * (1.0f / (1u << shift));
            const floats code = -larger(-larger(wanted, splat(-END)), splat(1 - END)) + ROUNDER;
            error += (code - ROUNDER - wanted) * (code - ROUNDER - wanted);
            if (watched)
                along += (code - ROUNDER - wanted) * watched[i];
            packed[round][i] = below | ((words)code & ((1u << bits) - 1)) << shift;
        }
        scales[round] = scale, drifts[round] = along * scale + (watched ? *drift : 0);
        errors[round] =
            error * (scale / largest) * (scale / largest) + (drifts[round] / largest) * (drifts[round] / largest);
    }
    int best = 0;
    for (int i = 1; i < CANDIDATES; i++)
        best = ((float *)errors)[i] < ((float *)errors)[best] ? i : best;
    for (int i = 0; i < count; i++)
        places.words[places.field < 0 ? i / (32 / bits) * STRIP : i] = packed[best / LANES][i][best % LANES];
    if (watched)
        *drift = ((float *)drifts)[best];
    return LOAD(uint32_t, (float *)scales + best) >> 16;
}

// Later queries resemble a key's own, so the key's error matters most along those. This is their sum, at a length that
// says how much more.
static void query_direction(const mx_attention *op, const float *queries, float *direction) {
    const float SHARED_OVER_OWN = 1; // the variance that two queries have in common, over the rest
    const int size = op->head_size;
    memset(direction, 0, size * sizeof *direction);
    for (int head = 0; head < op->heads / op->kv_heads; head++) {
        for (int i = 0; i < size; i++)
            direction[i] += queries[head * size + i];
    }
    float square = 0x1p-100f;
    for (int i = 0; i < size; i++)
        square += direction[i] * direction[i];
    const float factor = sqrtf(SHARED_OVER_OWN * size / square);
    for (int i = 0; i < size; i++)
        direction[i] *= factor;
}

INLINE void store_blocks(int bits, mx_kv_cache cache, int kv_head, int position, const float *key, const float *value,
                         const float *watched) {
    const mx_attention *op = cache.op;
    const int size = op->head_size, page = position / MX_PAGE_TOKENS, place = position % MX_PAGE_TOKENS;
    const int fields = 32 / bits;
    uint16_t *key_scales = page_keys(cache, page, kv_head), *value_scales = page_values(cache, page, kv_head);
    uint32_t *keys = (uint32_t *)(key_scales + scale_count(op)), *values = (uint32_t *)(value_scales + scale_count(op));
    keys += place / STRIP * (key_strip_bytes(op) / sizeof *keys) + place % STRIP;
    values += place / fields * padded_size(op->value_size);
    float drift = 0;
    for (int i = 0; i < size; i += SCALE_BLOCK) {
        const int count = min_int(SCALE_BLOCK, size - i), at = i / SCALE_BLOCK * MX_PAGE_TOKENS + place;
        key_scales[at] =
            round_block(bits, key + i, count, (code_places){keys + i / fields * STRIP, -1}, watched + i, &drift);
        if (i < op->value_size)
            value_scales[at] = round_block(bits, value + i, min_int(SCALE_BLOCK, op->value_size - i),
                                           (code_places){values + i, (unsigned)place % fields}, NULL, NULL);
    }
}

void mx_store_quantized(mx_kv_cache cache, int kv_head, int position, const float *queries, const float *key,
                        const float *value) {
    float watched[MX_MAX_HEAD_SIZE];
    query_direction(cache.op, queries, watched);
    if (cache.op->cache_type == MX_Q8_0)
        store_blocks(8, cache, kv_head, position, key, value, watched);
    else
        store_blocks(4, cache, kv_head, position, key, value, watched);
}
