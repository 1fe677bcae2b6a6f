// The warp that fills its block's ring with weights, as far ahead as the ring reaches.
//
// Few bytes are in flight at a time, because a result that passes between blocks queues behind them: on an H100 it
// takes 1.8 microseconds behind 26 kB from each block, which draw 90% of the bandwidth, and 11 behind 160 kB. Only
// weights that the block is waiting for go deeper.
#pragma once
#include "shared_memory.h"

INLINE void fetch_piece(uint8_t *to, const uint8_t *from, int bytes, Signal *signal) {
#if BULK_COPIES
    copy_bulk(to, from, bytes, signal);
#else
    enum { AT_ONCE = 4, STRIDE = WARP * sizeof(Words) };
    ROLLED
    for (int at = sizeof(Words) * lane_index(); at < bytes; at += AT_ONCE * STRIDE) {
        UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            if (at + i * STRIDE < bytes)
                copy_16(to + at + i * STRIDE, from + at + i * STRIDE);
        }
    }
    signal_copies(signal);
#endif
}

typedef struct {
    Turn next, oldest; // slots: the one to fill, and the first that is in flight
    int in_flight;
} Fetcher;

INLINE void await_arrivals(Fetcher *fetcher, const Chain *chain, int left) {
    ROLLED
    for (; fetcher->in_flight > left; fetcher->in_flight--) {
        await_turn(chain_shared()->filled, fetcher->oldest);
        fetcher->oldest = advanced(fetcher->oldest, 1, chain->slots);
    }
}

INLINE void fetch_round(Fetcher *fetcher, const Chain *chain, Turn turn) {
    ChainShared *shared = chain_shared();
    const Round *round = &shared->rounds[turn.index];
    const int count = round->count, due = round->step.pieces_due, unit_bytes = round->facts.unit_bytes;
    int most = round->step.pieces_ahead;
    ROLLED
    for (int index = 0; index < count; index++) {
        const Piece piece = round->pieces[index];
        await_previous(shared->emptied, fetcher->next);
        if (most != due && uniform(has_ended(shared->begun + turn.index, turn.parity)))
            most = due;
        await_arrivals(fetcher, chain, most - 1);
        sync_warp();
        fetch_piece(slot_start(chain, fetcher->next.index), piece.start, piece.units * unit_bytes,
                    shared->filled + fetcher->next.index);
        fetcher->next = advanced(fetcher->next, 1, chain->slots);
        fetcher->in_flight++;
    }
}

INLINE void fetch_rounds(const Chain *chain) {
    ChainShared *shared = chain_shared();
    Fetcher fetcher = {0};
    ROLLED
    for (Turn turn = {0};; turn = advanced(turn, 1, CHAIN_ROUNDS)) {
        await_turn(shared->located, turn);
        const int kind = shared->rounds[turn.index].step.kind;
        if (kind == STEP_END)
            break;
        if (kind == STEP_PRODUCT)
            fetch_round(&fetcher, chain, turn);
        send_signal(shared->finished + turn.index);
    }
    await_arrivals(&fetcher, chain, 0);
}
