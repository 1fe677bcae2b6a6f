// Brings a product's source from its mailbox into shared memory, as shares of BF16.
//
// A norm's gain goes in here; its factor waits for the results, so that one pass over the source is enough. For
// llama.cpp's types, the sum of each 16 or 32 activations follows the shares: a block's zero and minimum multiply that.
#pragma once
#include "../weights/widened.h"
#include "mailboxes.h"
#include "shared_memory.h"

// Activations are multiplied by 2^lift, so that their products with the tiny unpacked codes are normal F32 numbers.
INLINE int lift(Format format) { return code_exponent(format) ? 63 : 0; }

INLINE int source_rows(const Product *product) {
    return product->use_of_experts == EXPERTS_FAN_IN ? product->routing.top_k : 1;
}

INLINE int source_shares(const Product *product) {
    return source_rows(product) * tiles_in(product->source.width) * TILE_SHARES;
}

INLINE float *block_sums(const Chain *chain, const Product *product) {
    return (float *)(staged_source(chain) + source_shares(product));
}

// For a source of whole tiles. A thread waits for `at_once` shares together. Returns its part of the sum of squares.
INLINE float stage_tiles(const Chain *chain, const Round *round, int shares, const int at_once, const bool has_gain) {
    enum { MOST_AT_ONCE = 5, STRIDE = WORKERS * TILE_COLUMNS / TILE_SHARES };
    const Source source = round->step.product.source;
    const int lane_columns = round->facts.lane_columns, column = share_column(lane_columns, thread_index());
    const float *firsts = source.values + mailbox_place(column);
    const float *seconds = source.values + mailbox_place(column + pair_distance(lane_columns));
    const float factor = exact_power(lift(round->step.format));
    float squares = 0;
    ROLLED
    for (int start = thread_index(); start < shares; start += at_once * WORKERS) {
        Share values[MOST_AT_ONCE], gains[MOST_AT_ONCE];
        bool lacks[MOST_AT_ONCE];
        UNROLL
        for (int i = 0; i < at_once; i++) {
            values[i] = gains[i] = (Share){0}, lacks[i] = start + i * WORKERS < shares;
            if (has_gain && lacks[i])
                gains[i] = read_share(source.gain, start + i * WORKERS, source.width, lane_columns, true);
        }
        // Until one word has come, a warp asks for no other: all of them would delay the writers.
        collect(source.values + (start & ~(WARP - 1)) * 8, 0);
        for (;; idle()) {
            bool is_waiting = false;
            UNROLL
            for (int i = 0; i < at_once; i++) {
                if (lacks[i])
                    values[i] = (Share){peek_quad(firsts + i * STRIDE), peek_quad(seconds + i * STRIDE)};
            }
            UNROLL
            for (int i = 0; i < at_once; i++)
                is_waiting |= lacks[i] &= lacks_any(values[i]);
            if (!is_waiting)
                break;
        }
        UNROLL
        for (int i = 0; i < at_once; i++) {
            if (has_gain)
                squares += sum_of_squares(values[i]), values[i] = multiply_shares(values[i], gains[i]);
            if (start + i * WORKERS < shares)
                staged_source(chain)[start + i * WORKERS] = share_to_bf16(values[i], factor);
        }
        firsts += at_once * STRIDE, seconds += at_once * STRIDE;
    }
    return squares;
}

// For rows that end within a tile.
INLINE float stage_ragged(const Chain *chain, const Round *round, int shares) {
    const Source source = round->step.product.source;
    const unsigned in_row = tiles_in(source.width) * TILE_SHARES, lane_columns = round->facts.lane_columns;
    float squares = 0;
    ROLLED
    for (int index = thread_index(); index < shares; index += WORKERS) {
        const int start = index / in_row * source.width, column = share_column(lane_columns, index % in_row);
        const int beyond = column + pair_distance(lane_columns);
        Share share;
        for (;; idle()) {
            share = (Share){peek_some(source.values, start + column, source.width - column),
                            peek_some(source.values, start + beyond, source.width - beyond)};
            if (!lacks_any(share))
                break;
        }
        squares += sum_of_squares(share);
        if (source.gain)
            share = multiply_shares(share, read_share(source.gain, index, source.width, lane_columns, false));
        staged_source(chain)[index] = share_to_bf16(share, exact_power(lift(round->step.format)));
    }
    return squares;
}

// Each thread reads back the shares that it has staged.
INLINE void sum_blocks(const Chain *chain, const Round *round, int shares) {
    enum { AT_ONCE = 2 };
    const bool is_long = round->facts.tile_blocks == 2;
    float *sums = block_sums(chain, &round->step.product);
    ROLLED
    for (int start = thread_index(); start - lane_index() < shares; start += AT_ONCE * WORKERS) {
        UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            const unsigned index = start + i * WORKERS;
            const Words pairs = (int)index < shares ? staged_source(chain)[index] : (Words)0;
            const Quad both = (Quad)(pairs << 16) + (Quad)(pairs & 0xFFFF0000);
            const float sum = sum_lanes((both.x + both.y) + (both.z + both.w), 2), other = shuffle_xor(sum, 2);
            if ((int)index < shares && index % 2 == 0)
                sums[index / 2] = (is_long ? sum + other : sum) * exact_power(-lift(TYPE_Q8_0));
        }
    }
}

INLINE void stage_source(const Chain *chain, const Round *round) {
    const Source source = round->step.product.source;
    const int shares = source_shares(&round->step.product);
    float squares = 0;
    if (source.width % TILE_COLUMNS)
        squares = stage_ragged(chain, round, shares);
    else if (source.gain && shares <= WORKERS)
        squares = stage_tiles(chain, round, shares, 1, true);
    else if (source.gain)
        squares = stage_tiles(chain, round, shares, 2, true);
    else if (shares <= 2 * WORKERS)
        stage_tiles(chain, round, shares, 2, false);
    else
        stage_tiles(chain, round, shares, 5, false);
    if (is_stock(round->step.format))
        sum_blocks(chain, round, shares);
    if (source.gain) {
        squares = sum_lanes(squares, WARP);
        if (lane_index() == 0)
            chain_shared()->squares[warp_index()] = squares;
    }
}
