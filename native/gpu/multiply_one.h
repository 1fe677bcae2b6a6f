// A product for one token, bound by the reading of the weights.
//
// A block takes a run of groups and deals their tiles out evenly, a consecutive stretch to each warp. A warp streams
// its stretch through a ring in shared memory, which it fills while the kernel before is still at work.
#pragma once
#include "groups.h"
#include "routing.h"
#include "weights.h"

enum { RING_TILES = STREAM_RING / TILE_BYTES < 2 ? 2 : STREAM_RING / TILE_BYTES, RING_BYTES = RING_TILES * TILE_BYTES };

// Activations are multiplied by 2^LIFT, so that their products with the tiny unpacked codes are normal F32 numbers.
enum { LIFT = -CODE_EXPONENT / 2 };

// A warp's place in its stretch.
typedef struct {
    int strip, tile, left;
} Cursor;

INLINE int parts_of_group(const Product *product) {
    return product->use_of_experts == EXPERTS_FAN_IN ? product->routing.top_k : 1 + product->paired;
}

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
        .rows = place.matrix.rows - place.row,
        .scale = place.matrix.scales + expert,
        .source_row = fans_in ? part : 0,
    };
}

// The part that waits for memory, and so comes after the weights have been asked for.
INLINE void complete_strip(Strip *strip, const Product *product, const int *chosen) {
    if (strip->bias)
        prefetch(strip->bias);
    strip->factor = *strip->scale;
    if (product->use_of_experts == EXPERTS_FAN_IN)
        strip->factor *= expert_share(chosen, product->routing.router, product->routing.top_k, strip->source_row);
}

// Starts to copy the warp's next tile, if it has one.
INLINE void fetch_next(uint8_t *slot, Cursor *ahead, const Strip *strips, int tiles, int columns) {
    if (ahead->left > 0) {
        if (ahead->tile == tiles) {
            ahead->tile = 0;
            ahead->strip++;
        }
        fetch_tile(slot, strips[ahead->strip].start, ahead->tile++, strips[ahead->strip].rows, columns);
        ahead->left--;
    }
    commit_copies();
}

// The norm's gain goes in here; its factor waits for the results, so that one pass over the source is enough.
INLINE void stage_source(Words *staged, float *squares, Source source, int rows, int tiles) {
    enum { AT_ONCE = 4 };
    int shares = tiles * TILE_SHARES;
    float sum = 0;
    if (source.gain) {
        for (int index = thread_index(); index < shares; index += thread_count()) {
            Share share = load_share(source.values, index, source.width);
            staged[index] =
                narrow_share(multiply_shares(share, load_share(source.gain, index, source.width)), exact_power(LIFT));
            sum += sum_of_squares(share);
        }
        sum = sum_lanes(sum, WARP);
    } else if (source.width % TILE_COLUMNS == 0) { // the rows join up, and several loads can be in flight
        for (int first = thread_index(); first < rows * shares; first += AT_ONCE * thread_count()) {
            Share loaded[AT_ONCE];
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                if (first + i * thread_count() < rows * shares)
                    loaded[i] = load_share(source.values, first + i * thread_count(), rows * tiles * TILE_COLUMNS);
            }
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                if (first + i * thread_count() < rows * shares)
                    staged[first + i * thread_count()] = narrow_share(loaded[i], exact_power(LIFT));
            }
        }
    } else {
        for (int index = thread_index(); index < rows * shares; index += thread_count())
            staged[index] =
                narrow_share(load_share(source.values + index / shares * source.width, index % shares, source.width),
                             exact_power(LIFT));
    }
    if (lane_index() == 0)
        squares[warp_index()] = sum;
}

// Adds this lane's part of a tile's product to the sums of rows g and g + 8.
//
// The matrix instruction's eight columns keep the blocks apart: column 2b has the activations of block b and zeros
// elsewhere. So lane 4g + b ends up with block b's sums, and has only two scales to apply.
INLINE void multiply_tile(float sums[2], const uint8_t *tile, const Words halves[2]) {
    Words steps[TILE_STEPS];
    float products[4] = {0};
    unpack_tile(steps, tile, unpack_codes);
    UNROLL
    for (int step = 0; step < TILE_STEPS; step++)
        mma_bf16(products, steps[step], halves[step / 2][step % 2 * 2], halves[step / 2][step % 2 * 2 + 1]);
    UNROLL
    for (int lower = 0; lower < 2; lower++)
        sums[lower] += products[2 * lower] * exact_power(-CODE_EXPONENT - LIFT) *
                       block_scale(tile, lane_index() % TILE_BLOCKS, lower);
}

// Warp w leaves its part of strip s in row s + w of the partial sums, which no other pair shares.
INLINE float strip_result(const float *partials, const Strip *strips, int strip, int row) {
    float sum = 0;
    UNROLL_BY(4)
    for (int warp = strips[strip].first_warp; warp <= strips[strip].last_warp; warp++)
        sum += partials[(strip + warp) * TILE_ROWS + row];
    return sum * strips[strip].factor;
}

// A format with larger rings gets half the warps, and so twice the registers.
KERNEL(multiply_one, (STREAM_WARPS * WARP) >> (RING_BYTES > STREAM_RING), 1, Product) {
    const int columns = args.source.width, tiles = divide_up(columns, TILE_COLUMNS), warps = thread_count() / WARP;
    const int source_rows = args.use_of_experts == EXPERTS_FAN_IN ? args.routing.top_k : 1;
    const int first_group = (unsigned)args.groups * block_index(X) / block_count(X);
    const int groups = (unsigned)args.groups * (block_index(X) + 1) / block_count(X) - first_group;
    const int parts = parts_of_group(&args), strips = groups * parts;

    StreamNotes *notes = (StreamNotes *)shared_memory();
    uint8_t *rings = (uint8_t *)(notes + 1), *ring = rings + warp_index() * RING_BYTES;
    Words *staged = (Words *)(rings + warps * RING_BYTES);
    float *partials = (float *)(staged + source_rows * tiles * TILE_SHARES);

    // Fanning out waits for the router before it lets the next kernel start, so fanning in finds the router ready.
    if (args.use_of_experts == EXPERTS_FAN_OUT)
        await_inputs();
    let_next_kernel_start();
    if (args.use_of_experts != EXPERTS_NONE)
        choose_experts(notes->chosen, (int *)rings, args.routing.router, args.routing.experts, args.routing.top_k);
    const unsigned stretch = divide_up(strips * tiles, warps), begin = warp_index() * stretch;
    ROLLED
    for (unsigned index = thread_index(); (int)index < strips; index += thread_count()) {
        Strip strip = describe_strip(&args, notes->chosen, first_group + index / parts, index % parts);
        strip.first_warp = index * tiles / stretch, strip.last_warp = ((index + 1) * tiles - 1) / stretch;
        notes->strips[index] = strip;
    }
    sync_block();

    Cursor at = {begin / tiles, begin % tiles, smaller(stretch, strips * tiles - begin)}, ahead = at;
    ROLLED
    for (int slot = 0; slot < RING_BYTES; slot += TILE_BYTES)
        fetch_next(ring + slot, &ahead, notes->strips, tiles, columns);
    if (args.source.gain)
        prefetch_all(args.source.gain, columns * sizeof(float));
    ROLLED
    for (int index = thread_index(); index < strips; index += thread_count())
        complete_strip(&notes->strips[index], &args, notes->chosen);
    await_inputs();
    stage_source(staged, notes->squares, args.source, source_rows, tiles);
    sync_block();

    const float squares =
        sum_lanes(lane_index() % STREAM_WARPS < warps ? notes->squares[lane_index() % STREAM_WARPS] : 0, STREAM_WARPS);
    const float norm = norm_factor(args.source, squares);
    for (int slot = 0; at.left > 0; at.strip++, at.tile = 0) {
        const Words *shares =
            staged + (notes->strips[at.strip].source_row * tiles + at.tile) * TILE_SHARES + lane_index() % 4;
        int count = smaller(at.left, tiles - at.tile);
        float sums[2] = {0};
        Words halves[2] = {0};
        at.left -= count;
        ROLLED
        for (; count > 0; count--, shares += TILE_SHARES) {
            UNROLL
            for (int half = 0; half < 2; half++) {
                if (lane_index() / 4 == 2 * lane_block(half))
                    halves[half] = shares[half * TILE_SHARES / 2];
            }
            await_copies(RING_TILES - 1);
            sync_warp();
            multiply_tile(sums, ring + slot, halves);
            sync_warp();
            fetch_next(ring + slot, &ahead, notes->strips, tiles, columns);
            slot = slot + TILE_BYTES == RING_BYTES ? 0 : slot + TILE_BYTES;
        }
        UNROLL
        for (int lower = 0; lower < 2; lower++) {
            float sum = sum_lanes(sums[lower], TILE_BLOCKS);
            if (lane_index() % 4 == 0)
                partials[(at.strip + warp_index()) * TILE_ROWS + 8 * lower + lane_index() / 4] = sum;
        }
    }
    sync_block();

    ROLLED
    for (int output = thread_index(); output < groups * TILE_ROWS; output += thread_count()) {
        const int first = (unsigned)output / TILE_ROWS * parts, row = output & (TILE_ROWS - 1);
        const Strip *strip = &notes->strips[first];
        if (row >= strip->rows)
            continue;
        float result = strip->bias ? strip->bias[row] : 0;
        ROLLED
        for (int part = 0; part < parts; part++) {
            float sum = strip_result(partials, notes->strips, first + part, row) * norm;
            result = args.paired && part ? silu(result) * sum : result + sum;
        }
        finish(&args, strip->out + row, result);
    }
}
