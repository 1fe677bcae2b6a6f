// multiply_one.h's work on a tile, for packed weights: by dot products of bytes, by the block-scaled FP8 instruction,
// or in F32.
#pragma once
#include "rounding.h"

#ifdef ACTIVATIONS_FP8
// The instruction has eight columns for one token. So an activation is two E4M3s, the value and its rounding residual,
// under an E8M0 scale for each 32. That is as precise as a BF16, and needs no input scale.
typedef struct {
    _Alignas(16) Word terms[2][TILE_COLUMNS / 4];
    Tail tail;
} Staged;

enum { LANE_SUMS = 4 };

INLINE void stage_share(Staged *staged, int index, Share share) {
    enum { TOP_EXPONENT = 7 }; // the largest exponent at which no E4M3 rounds past 448
    const int code = larger((int)(bits_of(largest_in_shares(share, 4)) >> F32_MANTISSA) - TOP_EXPONENT, 1);
    if (!staged)
        return;
    UNROLL
    for (int run = 0; run < 2; run++) {
        Quad values = (run ? share.second : share.first) * exact_power(F32_BIAS - code);
        const uint32_t first = staged->terms[0][2 * index + run] = encode_run(E4M3, values);
        UNROLL
        for (int i = 0; i < 4; i++)
            values[i] -= e4m3_value(first >> 8 * i);
        staged->terms[1][2 * index + run] = encode_run(E4M3, values);
    }
    if (index % 4 == 0)
        staged->tail.codes[index / 4] = code;
}

INLINE void multiply_block(float sums[], const Packed *packed, const Staged *staged, int block) {
    const Word *term = staged->terms[lane_column(0) % 2] + block * BLOCK / 4 + first_word();
    mma_mxfp6(sums, block_bytes(packed, block, e2m3_bytes), term[0], term[WORD_STEP],
              instruction_scales(packed) >> 8 * block, staged->tail.codes[block]);
}

INLINE float row_result(const float sums[], int lower) { return sums[2 * lower] + sums[2 * lower + 1]; }
#else
typedef Record Staged;

enum { LANE_SUMS = LANE_ROWS };

INLINE void stage_share(Staged *staged, int index, Share share) { round_share(staged, index, share, 0); }

INLINE void multiply_block(float sums[], const Packed *packed, const Staged *staged, int block) {
    const Word *words = staged->words + block * BLOCK * ACTIVATION_BITS / 32;
#ifdef ACTIVATIONS_INT8
    UNROLL
    for (int lower = 0; lower < LANE_ROWS; lower++) {
        int sum = 0;
        UNROLL
        for (int run = 0; run < BLOCK_RUNS; run++)
            sum = dot_int8(integer_bytes(packed, block, a_word(lower, run)), words[run_column(lane_part(), run) / 4],
                           sum);
        sums[lower] += sum * packed_scale(packed, block, lower) * staged->tail.scales[block * BLOCK / 32];
    }
#else
    UNROLL
    for (int run = 0; run < BLOCK_RUNS; run++) {
        const Quad weights = run_values(packed, block, run);
        const Word *pairs = words + run_column(lane_part(), run) / 2;
        UNROLL
        for (int i = 0; i < 4; i++)
            sums[0] += weights[i] * from_bits(pairs[i / 2] >> i % 2 * 16 << 16);
    }
#endif
}

INLINE float row_result(const float sums[], int lower) { return sum_of_row(sums[lower]) * INTEGER_UNIT; }
#endif

enum { STAGED_WORDS = sizeof(Staged) / sizeof(Words) };

INLINE void stage_source(Words *staged, float *squares, Source source, int rows, int tiles) {
    const int shares = tiles * TILE_SHARES;
    float sum = 0;
    ROLLED
    for (int index = thread_index(); index - lane_index() < rows * shares; index += thread_count()) {
        const bool exists = index < rows * shares;
        const int row = rows > 1 && exists ? (unsigned)index / shares : 0;
        const Share share = gained_share(source, source.values + row * source.width, index - row * shares, &sum);
        stage_share(exists ? (Staged *)staged + index / TILE_SHARES : NULL, index % TILE_SHARES, share);
    }
    sum = sum_lanes(sum, WARP);
    if (lane_index() == 0)
        squares[warp_index()] = sum;
}

INLINE int first_staged(void) { return 0; }

INLINE void multiply_tile(float sums[], Words kept[2], const uint8_t *tile, const Words *staged) {
    (void)kept;
    const Packed packed = load_packed(tile);
    UNROLL
    for (int block = 0; block < TILE_BLOCKS; block++)
        multiply_block(sums, &packed, (const Staged *)staged, block);
}

INLINE void store_sums(float *row, const float sums[]) {
    UNROLL
    for (int lower = 0; lower < LANE_ROWS; lower++) {
        const float result = row_result(sums, lower);
        if (lane_part() == 0)
            row[lane_row(lower)] = result;
    }
}
