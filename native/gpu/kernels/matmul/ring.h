// A warp's ring buffer of chunks in shared memory. Weights depend on no result, so it prefetches across links.
// AMD cannot copy in the background. There a ring has no slots, and lanes read their codes from global memory.
#pragma once
#include "partition.h"

enum { CHUNK_BYTES = CHUNK_TILES * TILE_BYTES };
_Static_assert(sizeof(ChainPlan) % CACHE_LINE == 0, "the rings follow");

typedef struct {
    uint8_t *chunks;
    Signal *signals;
    int warp;
    int slot, parity; // of the oldest chunk
    int link;         // the link that `ahead` lies in
    WarpRange ahead;
} Ring;

INLINE uint8_t *after_rings(ChainPlan *plan, const Chain *chain) {
    return (uint8_t *)(plan + 1) + warp_count() * chain->slots * CHUNK_BYTES;
}

#if RDNA
INLINE Ring start_ring(ChainPlan *plan, const Chain *chain) {
    (void)plan, (void)chain;
    return (Ring){.warp = uniform(warp_index())};
}

INLINE const uint8_t *await_chunk(const Ring *ring, const Strip *strip, int tile) {
    (void)ring;
    return in_global_memory(strip->start + (size_t)(unsigned)tile * TILE_BYTES);
}

INLINE void replace_chunk(Ring *ring, const ChainPlan *plan, const Chain *chain) {
    (void)ring, (void)plan, (void)chain;
}
#else
INLINE void fetch_chunk(uint8_t *to, const Strip *strip, int tile, int count, Signal *signal) {
#if BULK_COPIES
    if (WHOLE_TILES) {
        copy_bulk(to, strip->start + (size_t)(unsigned)tile * TILE_BYTES, count * TILE_BYTES, signal);
        return;
    }
#endif
    ROLLED
    for (int i = 0; i < count; i++)
        fetch_tile(to + i * TILE_BYTES, strip->start, tile + i, strip->rows, strip->columns);
    signal_copies(signal);
}

// Starts to copy the warp's next chunk, if it has one.
INLINE void fill_slot(Ring *ring, int slot, const ChainPlan *plan, int links) {
    ROLLED
    while (ring->ahead.chunks <= 0) {
        if (ring->link + 1 == links)
            return;
        ring->ahead = plan->ranges[++ring->link][ring->warp];
    }
    const Strip *strip = &plan->strips[ring->ahead.strip];
    const int left = tiles_in(strip->columns) - ring->ahead.tile;
    fetch_chunk(ring->chunks + slot * CHUNK_BYTES, strip, ring->ahead.tile, smaller(left, CHUNK_TILES),
                ring->signals + slot);
    ring->ahead.chunks--;
    ring->ahead.tile = left > CHUNK_TILES ? ring->ahead.tile + CHUNK_TILES : 0;
    ring->ahead.strip += left <= CHUNK_TILES;
}

INLINE Ring start_ring(ChainPlan *plan, const Chain *chain) {
    const int warp = uniform(warp_index());
    Ring ring = {
        .chunks = (uint8_t *)(plan + 1) + warp * chain->slots * CHUNK_BYTES,
        .signals = plan->signals[warp],
        .warp = warp,
        .link = -1,
    };
    if (lane_index() < chain->slots)
        prepare_signal(ring.signals + lane_index(), BULK_COPIES * WHOLE_TILES ? 1 : WARP);
    sync_warp();
    ROLLED
    for (int slot = 0; slot < chain->slots; slot++)
        fill_slot(&ring, slot, plan, chain->length);
    return ring;
}

INLINE const uint8_t *await_chunk(const Ring *ring, const Strip *strip, int tile) {
    (void)strip, (void)tile;
    await_signal(ring->signals + ring->slot, ring->parity);
    return ring->chunks + ring->slot * CHUNK_BYTES;
}

// A ring has two slots or more, so what lanes store into one directly has passed this barrier before it is read.
INLINE void replace_chunk(Ring *ring, const ChainPlan *plan, const Chain *chain) {
    sync_warp();
    fill_slot(ring, ring->slot, plan, chain->length);
    if (++ring->slot == chain->slots)
        ring->slot = 0, ring->parity ^= 1;
}
#endif
