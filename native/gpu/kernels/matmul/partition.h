// Partitions one matmul: each thread block takes consecutive 16-row groups, and each warp a range of their chunks.
// A chunk is a few neighbouring tiles of one strip.
#pragma once
#include "../routing.h"
#include "../weights/weights.h"
#include "groups.h"

enum {
    FITTING_TILES = STREAM_CHUNK < UNIT_BYTES ? 1 : STREAM_CHUNK / UNIT_BYTES * UNIT_TILES,
    CHUNK_TILES = FITTING_TILES < (int)STREAM_MAX_TILES ? FITTING_TILES : STREAM_MAX_TILES,
};

INLINE Strip describe_strip(const Product *product, const int *chosen, unsigned group, int part) {
    // When fanning out, the groups repeat for each chosen expert.
    int rank = product->use_of_experts == EXPERTS_FAN_OUT ? group / strips_in(product->matrices[0]) : 0;
    bool fans_in = product->use_of_experts == EXPERTS_FAN_IN;
    Place place = locate(product, group - rank * strips_in(product->matrices[0]), part);
    int expert = product->use_of_experts == EXPERTS_NONE ? 0 : chosen[fans_in ? part : rank];
    return (Strip){
        .start = strip_start(place.matrix, expert, place.row, product->source.width),
        .bias = place.matrix.bias ? place.matrix.bias + place.row : NULL,
        .out = place.matrix.out + rank * place.matrix.rows + place.row,
        .rows = smaller(place.matrix.rows - place.row, TILE_ROWS),
        .all_rows = place.matrix.rows,
        .scale = place.matrix.scales + expert,
        .source_row = fans_in ? part : 0,
    };
}

// Records the block's strips and each warp's range. One warp calls it.
INLINE void partition_matmul(StreamPlan *plan, const Product *product) {
    const int first_group = (unsigned)product->groups * block_index(X) / block_count(X);
    const int groups = (unsigned)product->groups * (block_index(X) + 1) / block_count(X) - first_group;
    const int parts = parts_of_group(product), strips = groups * parts;
    const unsigned chunks = divide_up(tiles_in(product->source.width), CHUNK_TILES);
    const unsigned per_warp = divide_up(strips * chunks, warp_count()), begin = lane_index() * per_warp;
    if (lane_index() == 0)
        plan->groups = groups;
    if (lane_index() < warp_count())
        plan->ranges[lane_index()] =
            (WarpRange){begin / chunks, begin % chunks * CHUNK_TILES, smaller(per_warp, strips * chunks - begin)};
    ROLLED
    for (unsigned index = lane_index(); (int)index < strips; index += WARP) {
        Strip strip = describe_strip(product, plan->chosen, first_group + index / parts, index % parts);
        strip.first_warp = index * chunks / per_warp, strip.last_warp = ((index + 1) * chunks - 1) / per_warp;
        plan->strips[index] = strip;
    }
}

// Loads the strips' scales. One warp calls it, after the weights have been requested, since it waits for memory.
INLINE void complete_strips(StreamPlan *plan, const Product *product) {
    ROLLED
    for (int index = lane_index(); index < plan->groups * parts_of_group(product); index += WARP) {
        Strip *strip = &plan->strips[index];
        if (strip->bias)
            prefetch(strip->bias);
        strip->factor = *strip->scale;
        if (product->use_of_experts == EXPERTS_FAN_IN)
            strip->factor *=
                expert_share(plan->chosen, product->routing.router, product->routing.top_k, strip->source_row);
    }
}
