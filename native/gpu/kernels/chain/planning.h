// The warp that works out its block's share of each step, several rounds ahead, and chooses the experts.
#pragma once
#include "../attention/attend_split.h"
#include "../matmul/groups.h"
#include "../routing.h"
#include "mailboxes.h"
#include "shared_memory.h"

typedef struct {
    Turn turn, slot;     // of the next round, and of its first piece
    const float *router; // the one that `ChainShared.chosen` is for
} Planner;

// Waits for the router, and lists its `top_k` largest. A lane has `quads` x 4 neighbouring experts.
INLINE void choose_in_warp(const Routing *routing, const int quads) {
    const int first = lane_index() * 4 * quads, experts = routing->experts, top_k = routing->top_k;
    const float *router = routing->router;
    int keys[CHAIN_MAX_EXPERTS / WARP];
    for (bool is_whole = false; !is_whole;) {
        is_whole = true;
        UNROLL
        for (int at = 0; at < 4 * quads; at += 4) {
            const int left = experts - first - at;
            const Quad values = left > 0 ? peek_quad(router + mailbox_place(first + at)) : (Quad)0;
            UNROLL
            for (int i = 0; i < 4; i++) {
                is_whole &= i >= left || !is_empty(values[i]);
                keys[at + i] = i < left ? sort_key(values[i]) : INT32_MIN;
            }
        }
        if (!is_whole)
            idle();
    }
    // Each four are sorted first, so that a rank takes little more than a look across the warp.
    int places[CHAIN_MAX_EXPERTS / WARP];
    UNROLL
    for (int i = 0; i < 4 * quads; i++) {
        places[i] = first + i;
        UNROLL
        for (int at = i; at % 4; at--) {
            const int key = keys[at], place = places[at];
            const bool rises = key > keys[at - 1];
            keys[at] = rises ? keys[at - 1] : key, places[at] = rises ? places[at - 1] : place;
            keys[at - 1] = rises ? key : keys[at - 1], places[at - 1] = rises ? place : places[at - 1];
        }
    }
    ROLLED
    for (int rank = 0; rank < top_k; rank++) {
        int best = keys[0], expert = places[0];
        UNROLL
        for (int at = 4; at < 4 * quads; at += 4)
            expert = keys[at] > best ? places[at] : expert, best = larger(best, keys[at]);
        const bool wins = is_first_lane_with(best == warp_maximum(best));
        if (wins)
            chain_shared()->chosen[rank] = expert, chain_shared()->keys[rank] = best;
        UNROLL
        for (int at = 0; at < 4 * quads; at += 4) {
            const bool is_taken = wins && (quads == 1 || places[at] == expert);
            UNROLL
            for (int i = at; i < at + 3; i++)
                keys[i] = is_taken ? keys[i + 1] : keys[i], places[i] = is_taken ? places[i + 1] : places[i];
            keys[at + 3] = is_taken ? INT32_MIN : keys[at + 3];
        }
    }
    sync_warp();
}

INLINE void route(Planner *planner, const Routing *routing) {
    if (planner->router == routing->router)
        return;
    planner->router = routing->router;
    await_signal(&chain_shared()->opened, 0);
    if (routing->experts <= 4 * WARP)
        choose_in_warp(routing, 1);
    else
        choose_in_warp(routing, CHAIN_MAX_EXPERTS / WARP / 4);
}

// The share of the chosen expert of that rank. The whole warp must call it.
INLINE float share_of_rank(int top_k, int rank) {
    const int *keys = chain_shared()->keys;
    const float best = key_value(keys[0]),
                own = lane_index() < top_k ? exponential(key_value(keys[lane_index()]) - best) : 0;
    return exponential(key_value(keys[rank]) - best) * reciprocal(sum_lanes(own, WARP));
}

// Takes the next round, with a copy of the step.
INLINE Round *open_round(const Planner *planner, const ChainStep *step) {
    Round *round = &chain_shared()->rounds[planner->turn.index];
    await_previous(chain_shared()->finished, planner->turn);
    UNROLL
    for (unsigned at = 0; at < sizeof(ChainStep) / sizeof(Pair); at += WARP) {
        if (at + lane_index() < sizeof(ChainStep) / sizeof(Pair))
            ((Pair *)&round->step)[at + lane_index()] = ((const Pair *)step)[at + lane_index()];
    }
    sync_warp();
    return round;
}

INLINE void announce_round(const Planner *planner, Signal *signals) { send_signal(signals + planner->turn.index); }

INLINE void close_round(Planner *planner) {
    announce_round(planner, chain_shared()->planned);
    planner->turn = advanced(planner->turn, 1, CHAIN_ROUNDS);
}

// A piece, as far as it is known before the experts are chosen.
typedef struct {
    const uint8_t *start;
    const float *scales;
    size_t expert_bytes;
    int rank;
} Pending;

// Lanes beyond the last piece repeat it.
INLINE Pending describe_piece(Round *round, FormatFacts facts, int first_group, int index, int pieces) {
    const Product *product = &round->step.product;
    const unsigned piece = smaller(index, pieces - 1), in_strip = round->step.strip_pieces;
    const unsigned parts = parts_of_group(product), strip = piece / in_strip, part = strip % parts;
    const unsigned group = first_group + strip / parts, within = piece % in_strip;
    // When fanning out, the groups repeat for each chosen expert.
    const unsigned strips = strips_in(product->matrices[0]), tiles = tiles_in(product->source.width);
    const int rank = product->use_of_experts == EXPERTS_FAN_OUT ? group / strips : 0;
    const int source_row = product->use_of_experts == EXPERTS_FAN_IN ? part : 0;
    const Place place = locate(product, group - rank * strips, part);
    const unsigned units = tiles / facts.unit_tiles, begin = units * within / in_strip;
    if (index < pieces) {
        round->pieces[index].first_tile = source_row * tiles + begin * facts.unit_tiles;
        round->pieces[index].units = units * (within + 1) / in_strip - begin;
    }
    if (index < pieces && !part && !within)
        round->outlets[strip / parts] =
            (Outlet){place.index, place.row, rank * place.matrix.rows + place.row, place.matrix.rows - place.row};
    return (Pending){
        .start = place.matrix.weights + ((size_t)(place.row / TILE_ROWS) * units + begin) * facts.unit_bytes,
        .scales = place.matrix.scales,
        .expert_bytes = (size_t)strips * units * facts.unit_bytes,
        .rank = rank + source_row,
    };
}

// The workers can stage the source before the experts are chosen, and the weights are asked for before their scales.
INLINE void plan_groups(Planner *planner, const Chain *chain, Round *round, int first_group, int groups) {
    enum { LANE_PIECES = ROUND_PIECES / WARP };
    ChainShared *shared = chain_shared();
    const Product *product = &round->step.product;
    const FormatFacts facts = FACTS[round->step.format];
    const int pieces = groups * parts_of_group(product) * round->step.strip_pieces, use = product->use_of_experts;
    Pending pending[LANE_PIECES] = {0};
    UNROLL
    for (int i = 0; i < LANE_PIECES; i++) {
        if (i * WARP < pieces)
            pending[i] = describe_piece(round, facts, first_group, i * WARP + lane_index(), pieces);
    }
    if (lane_index() == 0)
        round->facts = facts, round->groups = groups, round->count = pieces, round->first_slot = planner->slot;
    const unsigned end = planner->slot.index + pieces, laps = end / chain->slots;
    planner->slot = (Turn){end - laps * chain->slots, planner->slot.parity ^ (laps & 1)};
    if (product->source.gain)
        prefetch_all(product->source.gain, product->source.width * sizeof(float));
    announce_round(planner, shared->described);

    if (use != EXPERTS_NONE) {
        prefetch(pending[0].scales + lane_index() * product->routing.experts / WARP);
        route(planner, &product->routing);
    }
    int experts[LANE_PIECES];
    UNROLL
    for (int i = 0; i < LANE_PIECES; i++) {
        experts[i] = use == EXPERTS_NONE ? 0 : shared->chosen[pending[i].rank];
        round->pieces[i * WARP + lane_index()].start = pending[i].start + experts[i] * pending[i].expert_bytes;
    }
    announce_round(planner, shared->located);
    UNROLL
    for (int i = 0; i < LANE_PIECES; i++) {
        if (i * WARP < pieces)
            round->pieces[i * WARP + lane_index()].factor =
                pending[i].scales[experts[i]] *
                (use == EXPERTS_FAN_IN ? share_of_rank(product->routing.top_k, pending[i].rank) : 1);
    }
}

INLINE void plan_product(Planner *planner, const Chain *chain, const ChainStep *step, int place) {
    const unsigned each = (unsigned)step->product.groups / block_count(X);
    const int spare = step->product.groups - each * block_count(X);
    const int first = place * each + smaller(place, spare), count = each + (place < spare), most = step->round_groups;
    ROLLED
    for (int done = 0; done < count; done += most) {
        Round *round = open_round(planner, step);
        if (lane_index() == 0)
            round->is_first = !done;
        plan_groups(planner, chain, round, first + done, smaller(count - done, most));
        close_round(planner);
    }
}

_Static_assert(sizeof(SplitStart) <= sizeof(Piece) * ROUND_PIECES, "it takes the place of a round's pieces");

INLINE void close_without_pieces(Planner *planner, Round *round) {
    if (lane_index() == 0)
        round->count = 0;
    announce_round(planner, chain_shared()->described);
    announce_round(planner, chain_shared()->located);
    close_round(planner);
}

INLINE void plan_attention(Planner *planner, const ChainStep *step, int place) {
    const int parts = parts_of_attention(&step->attention);
    ROLLED
    for (int index = place; index < parts; index += block_count(X)) {
        const Split split = split_of(&step->attention, index);
        if (split.index >= split.count)
            return;
        Round *round = open_round(planner, step);
        prepare_split((SplitStart *)round->pieces, &round->step.attention, split);
        close_without_pieces(planner, round);
    }
}

INLINE void plan_rounds(const Chain *chain) {
    Planner planner = {0};
    const ChainStep *step = chain->steps;
    ROLLED
    for (; step->kind != STEP_END; step++) {
        prefetch_all(step + 1, sizeof(ChainStep));
        const int place =
            block_index(X) - step->first_block + (block_index(X) < step->first_block ? block_count(X) : 0);
        if (step->kind == STEP_PRODUCT)
            plan_product(&planner, chain, step, place);
        else
            plan_attention(&planner, step, place);
    }
    close_without_pieces(&planner, open_round(&planner, step));
}
