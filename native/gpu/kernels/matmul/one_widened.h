// multiply_one.h's work on a tile, by NVIDIA's BF16 matrix instruction.
#pragma once

enum { STAGED_WORDS = TILE_SHARES, LANE_SUMS = 2 };

// Activations are multiplied by 2^LIFT, so that their products with the tiny unpacked codes are normal F32 numbers.
enum { LIFT = -CODE_EXPONENT / 2 };

INLINE void stage_source(Words *staged, float *squares, Source source, int rows, int tiles) {
    enum { AT_ONCE = 4 };
    const int shares = tiles * TILE_SHARES, thread = afresh(thread_index());
    float sum = 0;
    if (source.gain) {
        ROLLED
        for (int index = thread; index < shares; index += thread_count()) {
            Share share = load_share(source.values, index, source.width);
            staged[index] =
                share_to_bf16(multiply_shares(share, load_share(source.gain, index, source.width)), exact_power(LIFT));
            sum += sum_of_squares(share);
        }
        sum = sum_lanes(sum, WARP);
    } else if (WHOLE_TILES ||
               source.width % TILE_COLUMNS == 0) { // the rows join up, and several loads can be in flight
        ROLLED
        for (int first = thread; first < rows * shares; first += AT_ONCE * thread_count()) {
            Share loaded[AT_ONCE] = {0};
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                if (first + i * thread_count() < rows * shares)
                    loaded[i] = load_share(source.values, first + i * thread_count(), rows * tiles * TILE_COLUMNS);
            }
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                if (first + i * thread_count() < rows * shares)
                    staged[first + i * thread_count()] = share_to_bf16(loaded[i], exact_power(LIFT));
            }
        }
    } else {
        ROLLED
        for (int index = thread; index < rows * shares; index += thread_count())
            staged[index] =
                share_to_bf16(load_share(source.values + index / shares * source.width, index % shares, source.width),
                              exact_power(LIFT));
    }
    if (lane_index() == 0)
        squares[warp_index()] = sum;
}

// The matrix instruction's eight columns keep the blocks apart: column 2b has the activations of block b and zeros
// elsewhere. So lane 4g + b ends up with block b's sums, and has only two scales to apply.
INLINE void multiply_tile(float sums[], Words halves[2], const uint8_t *tile, const Words *shares) {
    Words steps[TILE_STEPS];
    float products[4] = {0};
    UNROLL
    for (int half = 0; half < 2; half++) {
        if (lane_index() / 4 == 2 * lane_block(half))
            halves[half] = shares[half * TILE_SHARES / 2];
    }
    unpack_tile(steps, tile, unpack_codes);
    UNROLL
    for (int step = 0; step < TILE_STEPS; step++)
        mma_bf16(products, steps[step], halves[step / 2][step % 2 * 2], halves[step / 2][step % 2 * 2 + 1]);
    UNROLL
    for (int lower = 0; lower < 2; lower++)
        sums[lower] += products[2 * lower] * exact_power(-CODE_EXPONENT - LIFT) *
                       block_scale(tile, lane_index() % TILE_BLOCKS, lower);
}

INLINE int first_staged(void) { return lane_index() % 4; }

INLINE void store_sums(float *row, const float sums[]) {
    UNROLL
    for (int lower = 0; lower < 2; lower++) {
        float sum = sum_lanes(sums[lower], TILE_BLOCKS);
        if (lane_index() % 4 == 0)
            row[8 * lower + lane_index() / 4] = sum;
    }
}
