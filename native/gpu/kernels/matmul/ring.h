// A warp's ring buffer of chunks in shared memory. Weights depend on no result, so it fills before the source is there.
#pragma once
#include "partition.h"

enum { CHUNK_BYTES = CHUNK_TILES / UNIT_TILES * UNIT_BYTES };
_Static_assert(sizeof(StreamPlan) % CACHE_LINE == 0, "the rings follow");

typedef struct {
    uint8_t *chunks;
    Signal *signals;
    int warp;
    int slot, parity; // of the oldest chunk
    WarpRange ahead;
} Ring;

INLINE uint8_t *after_rings(StreamPlan *plan, const Stream *stream) {
    return (uint8_t *)(plan + 1) + warp_count() * stream->slots * CHUNK_BYTES;
}

INLINE void fetch_chunk(uint8_t *to, const uint8_t *from, int units, Signal *signal) {
#if BULK_COPIES
    copy_bulk(to, from, units * UNIT_BYTES, signal);
#else
    ROLLED
    for (int unit = 0; unit < units; unit++)
        fetch_unit(to + unit * UNIT_BYTES, from, unit);
    signal_copies(signal);
#endif
}

// Starts to copy the warp's next chunk, if it has one.
INLINE void fill_slot(Ring *ring, int slot, const StreamPlan *plan, const Stream *stream) {
    if (ring->ahead.chunks <= 0)
        return;
    const int left = tiles_in(stream->product.source.width) - ring->ahead.tile;
    fetch_chunk(ring->chunks + slot * CHUNK_BYTES,
                tile_at(plan->strips[ring->ahead.strip].start, ring->ahead.tile, NULL).unit,
                smaller(left, CHUNK_TILES) / UNIT_TILES, ring->signals + slot);
    ring->ahead.chunks--;
    ring->ahead.tile = left > CHUNK_TILES ? ring->ahead.tile + CHUNK_TILES : 0;
    ring->ahead.strip += left <= CHUNK_TILES;
}

INLINE Ring start_ring(StreamPlan *plan, const Stream *stream) {
    const int warp = uniform(warp_index());
    Ring ring = {
        .chunks = (uint8_t *)(plan + 1) + warp * stream->slots * CHUNK_BYTES,
        .signals = plan->signals[warp],
        .warp = warp,
        .ahead = plan->ranges[warp],
    };
    if (lane_index() < stream->slots)
        prepare_signal(ring.signals + lane_index(), BULK_COPIES ? 1 : WARP);
    sync_warp();
    ROLLED
    for (int slot = 0; slot < stream->slots; slot++)
        fill_slot(&ring, slot, plan, stream);
    return ring;
}

INLINE const uint8_t *await_chunk(const Ring *ring) {
    await_signal(ring->signals + ring->slot, ring->parity);
    return ring->chunks + ring->slot * CHUNK_BYTES;
}

INLINE void replace_chunk(Ring *ring, const StreamPlan *plan, const Stream *stream) {
    sync_warp();
    fill_slot(ring, ring->slot, plan, stream);
    if (++ring->slot == stream->slots)
        ring->slot = 0, ring->parity ^= 1;
}
