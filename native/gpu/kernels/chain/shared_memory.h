// The warps of a chain's block, and the parts of the shared memory through which they work together.
#pragma once
#include "../primitives.h"

enum {
    WORKING_WARPS = TEAMS * TEAM_WARPS,
    WORKERS = WORKING_WARPS * WARP,
    FETCHING_WARP = WORKING_WARPS,
    PLANNING_WARP
};
enum { WORKERS_BARRIER = 1, ATTENTION_BARRIER };

INLINE void sync_workers(void) { sync_warps(WORKERS_BARRIER, WORKERS); }

INLINE ChainShared *chain_shared(void) { return (ChainShared *)shared_memory(); }

INLINE uint8_t *slot_start(const Chain *chain, int slot) {
    return shared_memory() + (divide_up(sizeof(ChainShared), CACHE_LINE) * CACHE_LINE + slot * chain->slot_bytes);
}

INLINE Words *staged_source(const Chain *chain) { return (Words *)slot_start(chain, chain->slots); }

// For each piece of a round and each row, the sums of a team's warps.
INLINE Quad *partial_sums(const Chain *chain) {
    return (Quad *)(slot_start(chain, chain->slots) + chain->staged_bytes);
}

INLINE Turn advanced(Turn turn, int steps, int size) {
    const bool wraps = turn.index + steps >= size;
    return (Turn){turn.index + steps - (wraps ? size : 0), turn.parity ^ wraps};
}

INLINE void await_turn(Signal *signals, Turn turn) { await_signal(signals + turn.index, turn.parity); }

// Waits for the signal of the place's previous use, if it has had one.
INLINE void await_previous(Signal *signals, Turn turn) { await_signal(signals + turn.index, turn.parity ^ 1); }

// The whole warp must call it, and counts as one sender. That will do only for a signal that guards no memory.
INLINE void signal_for_warp(Signal *signal) {
    sync_warp();
    if (lane_index() == 0)
        send_signal(signal);
}
