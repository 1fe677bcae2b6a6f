// The workers multiply a round's pieces as they arrive, a team to a piece, and then write the round's results.
#pragma once
#include "../matmul/groups.h"
#include "staging.h"

// What a warp reads for a tile, and what it has summed so far.
typedef struct {
    const uint8_t *unit, *codebook;
    const Words *shares;
    const float *block_sum;
    Words halves[2]; // start as zeros
    float sums[2];
} Chunk;

// The matrix instruction's eight columns keep the blocks apart: column 2b has the activations of block b and zeros
// elsewhere. So lane 4g + b ends up with block b's sums, and has only two scales to apply.
INLINE void multiply_tile(Format format, Chunk *chunk, int index) {
    const FormatFacts facts = FACTS[format];
    const Tile tile = {chunk->unit + index / facts.unit_tiles * facts.unit_bytes, index % facts.unit_tiles,
                       chunk->codebook};
    Words steps[TILE_STEPS], *halves = chunk->halves;
    float products[4] = {0};
    UNROLL
    for (int half = 0; half < 2; half++) {
        if (lane_index() / 4 == 2 * lane_block(format, half))
            halves[half] = chunk->shares[index * TILE_SHARES + half * TILE_SHARES / 2];
    }
    unpack_tile(steps, format, tile, unpack_codes);
    UNROLL
    for (int step = 0; step < TILE_STEPS; step++)
        mma_bf16(products, steps[step], halves[step / 2][step % 2 * 2], halves[step / 2][step % 2 * 2 + 1]);
    UNROLL
    for (int lower = 0; lower < 2; lower++) {
        const Affine affine = block_affine(format, tile, lane_index() % facts.tile_blocks, lower);
        float product = products[2 * lower] * exact_power(-code_exponent(format) - lift(format));
        if (is_stock(format) && has_minimum(format))
            chunk->sums[lower] += affine.minimum * chunk->block_sum[4 * index];
        else if (is_stock(format))
            product -= facts.zero * chunk->block_sum[4 * index];
        chunk->sums[lower] += product * affine.scale;
    }
}

INLINE void multiply_units(Format format, Chunk *chunk, const int units) {
    const int tiles = units * FACTS[format].unit_tiles;
    UNROLL
    for (int index = 0; index < tiles; index++)
        multiply_tile(format, chunk, index);
    chunk->unit += units * FACTS[format].unit_bytes, chunk->shares += tiles * TILE_SHARES,
        chunk->block_sum += 4 * tiles;
}

// A scheduler has only TEAMS warps to choose from, so each must have several tiles under way.
INLINE void multiply_chunk(const Format format, Chunk *chunk, int units) {
    const FormatFacts facts = FACTS[format];
    const int most = facts.unit_tiles > 1 ? 1 : is_tiled(format) ? 4 : 2;
    ROLLED
    for (; units >= most && (most < 4 || (units != 5 && units != 6)); units -= most)
        multiply_units(format, chunk, most);
    ROLLED
    for (; most > 3 && units >= 3; units -= 3)
        multiply_units(format, chunk, 3);
    if (most > 2 && units == 2)
        multiply_units(format, chunk, 2);
    else if (most > 1 && units)
        multiply_units(format, chunk, 1);

    // The first two of a row's lanes end up with the sums of the row and of the lower one.
    const bool lower = lane_index() % 2, has_sums = facts.tile_blocks > 1 || !lower;
    const float own = chunk->sums[0], other = chunk->sums[1];
    chunk->sums[0] = (!has_sums ? 0 : lower ? other : own) + shuffle_xor(!has_sums ? 0 : lower ? own : other, 1);
    if (facts.tile_blocks == 4)
        chunk->sums[0] += shuffle_xor(chunk->sums[0], 2);
}

// A warp's way through a round's pieces.
typedef struct {
    Chunk chunk;
    Format format;
    int index, count, units, warp;
    Turn slot;
    const Words *shares;
    const float *block_sums;
    float *partial;
} Worker;

// Finds the warp's chunk of the piece that it has come to. Chunks can differ by a unit, so warps take turns at each.
INLINE void find_chunk(Worker *worker, FormatFacts facts, const Chain *chain, const Round *round) {
    const Piece *piece = &round->pieces[worker->index % (unsigned)ROUND_PIECES];
    const unsigned quarters = (unsigned)(worker->warp + worker->index) % TEAM_WARPS * piece->units;
    const int begin = quarters / TEAM_WARPS, tile = piece->first_tile + begin * facts.unit_tiles;
    worker->units = (quarters + piece->units) / TEAM_WARPS - begin;
    worker->chunk.unit = slot_start(chain, worker->slot.index) + begin * facts.unit_bytes;
    worker->chunk.shares = worker->shares + tile * TILE_SHARES, worker->chunk.block_sum = worker->block_sums + 4 * tile;
}

INLINE Worker start_worker(const Chain *chain, const Round *round) {
    const Product *product = &round->step.product;
    const unsigned warp = warp_index(), lane = lane_index(), team = warp / TEAM_WARPS;
    Worker worker = {
        .chunk.codebook = product->matrices[0].codebook,
        .format = round->step.format,
        .index = team,
        .count = round->count,
        .warp = warp,
        .slot = advanced(round->first_slot, team, chain->slots),
        .shares = staged_source(chain) + lane % 4,
        .block_sums = block_sums(chain, product) + (round->facts.tile_blocks == 4 ? lane % 4 : lane % 2 * 2),
        .partial = (float *)(partial_sums(chain) + team * TILE_ROWS + lane % 2 * 8 + lane / 4) + warp % TEAM_WARPS,
    };
    find_chunk(&worker, round->facts, chain, round);
    return worker;
}

// The ring has a whole number of slots for each team, so a team never waits for a slot's use after the next.
INLINE void multiply_pieces(const Format format, Worker *worker, const Chain *chain, const Round *round) {
    ChainShared *shared = chain_shared();
    const int lane = lane_index();
    ROLLED
    while (worker->index < worker->count) {
        const float factor = round->pieces[worker->index].factor;
        Signal *emptied = shared->emptied + worker->slot.index;
        worker->chunk.sums[0] = worker->chunk.sums[1] = 0;
        await_turn(shared->filled, worker->slot);
        multiply_chunk(format, &worker->chunk, worker->units);
        worker->index += TEAMS, worker->slot = advanced(worker->slot, TEAMS, chain->slots);
        find_chunk(worker, FACTS[format], chain, round);
        send_signal(emptied);
        if (lane % 4 < 2)
            *worker->partial = worker->chunk.sums[0] * factor;
        worker->partial += TEAMS * TILE_ROWS * TEAM_WARPS;
    }
}

#define MULTIPLY_AS(name)                                                                                              \
    if (worker->format == TYPE_##name)                                                                                 \
        return multiply_pieces(TYPE_##name, worker, chain, round);

// FORMATS(X) is X(name) for each format that the module takes.
INLINE void multiply_round(Worker *worker, const Chain *chain, const Round *round) { FORMATS(MULTIPLY_AS) }

// What a thread needs to write one output. It is worked out while the source is on its way.
typedef struct {
    bool exists, is_paired, is_added;
    const Quad *partials;
    int pieces, activation;
    float bias, scale, seen, inverse_width, epsilon;
    const float *earlier;
    float *mailbox, *out;
} Output;

INLINE Output output_of(const Chain *chain, const Round *round) {
    const ChainStep *step = &round->step;
    const Product *product = &step->product;
    const int group = (unsigned)thread_index() / TILE_ROWS, row = (unsigned)thread_index() % TILE_ROWS;
    const Outlet outlet = round->outlets[group % ROUND_GROUPS];
    if (group >= round->groups || row >= outlet.rows)
        return (Output){0};
    const Matrix *matrix = &product->matrices[outlet.matrix];
    const int group_pieces = parts_of_group(product) * step->strip_pieces;
    const unsigned place = mailbox_place(outlet.first_output + row);
    const float *earlier = step->earlier[outlet.matrix];
    float *mailbox = step->mailboxes[outlet.matrix];
    return (Output){
        .exists = true,
        .is_paired = product->paired,
        .is_added = product->finish == FINISH_ADD,
        .partials = partial_sums(chain) + group * group_pieces * TILE_ROWS + row,
        .pieces = group_pieces >> product->paired,
        .activation = product->activation,
        .bias = matrix->bias ? matrix->bias[outlet.first_row + row] : 0,
        .scale = product->scale,
        .seen = earlier ? peek_word(earlier + place) : 0,
        .inverse_width = product->source.gain ? reciprocal(product->source.width) : 0,
        .epsilon = product->source.epsilon,
        .earlier = earlier ? earlier + place : NULL,
        .mailbox = mailbox ? mailbox + place : NULL,
        .out = matrix->out ? matrix->out + outlet.first_output + row : NULL,
    };
}

INLINE float sum_of_four(Quad values) { return (values.x + values.y) + (values.z + values.w); }

// The loads of a batch are under way together.
INLINE float sum_of_pieces(const Quad *partials, int count, const int at_once) {
    Quad sums[2] = {0};
    ROLLED
    for (; count > 0; count -= at_once, partials += at_once * TILE_ROWS) {
        UNROLL
        for (int i = 0; i < at_once; i++)
            sums[i % 2] += i < count ? partials[i * TILE_ROWS] : (Quad)0;
    }
    return sum_of_four(sums[0] + sums[1]);
}

INLINE void write_output(Output output, float norm) {
    float result = sum_of_pieces(output.partials, output.pieces, 4) * norm + output.bias;
    if (output.is_paired)
        result = activate(output.activation, result) *
                 (sum_of_pieces(output.partials + output.pieces * TILE_ROWS, output.pieces, 4) * norm);
    result *= output.scale;
    if (output.earlier) {
        const float earlier = collect(output.earlier, output.seen);
        result = output.is_added ? earlier + result : activate(output.activation, earlier) * result;
    }
    post(output.mailbox, result, output.mailbox);
    if (output.out)
        *output.out = result;
}

INLINE void run_product(const Chain *chain, Turn turn) {
    ChainShared *shared = chain_shared();
    const Round *round = &shared->rounds[turn.index];
    const bool is_first = round->is_first;
    const Output output = output_of(chain, round);
    Worker worker = start_worker(chain, round);
    if (is_first)
        stage_source(chain, round);
    await_turn(shared->planned, turn);
    signal_for_warp(shared->begun + turn.index);
    sync_workers();
    multiply_round(&worker, chain, round);
    float norm = 1;
    if (output.inverse_width != 0) {
        Quad squares = 0;
        UNROLL
        for (int team = 0; team < TEAMS; team++)
            squares += ((const Quad *)shared->squares)[team];
        norm = inverse_root(sum_of_four(squares) * output.inverse_width + output.epsilon);
    }
    sync_workers();
    if (output.exists)
        write_output(output, norm);
}
