// One kernel that takes a token through a chain of products and attentions, often a whole model's. NVIDIA only.
// Compiled once for each padded head size HEAD and list of FORMATS.
//
// A block stays on its multiprocessor throughout. Its workers go through the rounds in order. Two more warps run ahead
// of them, one that plans and one that fetches weights, so memory stays busy while results pass between the blocks.
#define IN_CHAIN 1
#define CACHE_BITS 16
#include "fetching.h"
#include "multiplying.h"
#include "planning.h"

_Static_assert(WORKERS >= ROUND_GROUPS * TILE_ROWS && WORKING_WARPS >= (int)SPLIT_WARPS, "each task has its threads");

INLINE void prepare_signals(void) {
    ChainShared *shared = chain_shared();
    const int index = lane_index();
    if (warp_index() == 0 && index < CHAIN_MAX_SLOTS) {
        prepare_signal(shared->filled + index, BULK_COPIES ? 1 : WARP);
        prepare_signal(shared->emptied + index, TEAM_WARPS * WARP);
    }
    if (warp_index() == 1 && index < CHAIN_ROUNDS) {
        prepare_signal(shared->described + index, WARP);
        prepare_signal(shared->located + index, WARP);
        prepare_signal(shared->planned + index, WARP);
        prepare_signal(shared->begun + index, WORKING_WARPS);
        prepare_signal(shared->finished + index, WORKERS + WARP);
    }
    if (thread_index() == 2 * WARP)
        prepare_signal(&shared->opened, 1);
    sync_block();
}

// Empties the mailboxes, and posts the inputs. No step reads a buffer after this, so any step may write one.
INLINE void open_mailboxes(const Chain *chain) {
    const int first = block_index(X) * WORKERS + thread_index(), stride = block_count(X) * WORKERS;
    await_inputs();
    ROLLED
    for (int at = first; at < chain->mailbox_floats / 4; at += stride)
        ((Quad *)chain->mailboxes)[at] = 0;
    UNROLL
    for (int i = 0; i < CHAIN_MAX_INPUTS; i++) {
        ROLLED
        for (int at = first; at < chain->inputs[i].floats; at += stride)
            deliver(chain->inputs[i].mailbox, NULL, at, chain->inputs[i].buffer[at]);
    }
    sync_workers();
    if (thread_index() == 0) {
        meet_grid(chain->arrived);
        send_signal(&chain_shared()->opened);
    }
    sync_workers();
}

INLINE void run_attention(const Chain *chain, Turn turn) {
    const Round *round = &chain_shared()->rounds[turn.index];
    if (warp_index() < SPLIT_WARPS)
        attend_split(&round->step.attention, (const SplitStart *)round->pieces, (SplitShared *)staged_source(chain),
                     round->step.mailboxes);
    sync_workers();
    signal_for_warp(chain_shared()->begun + turn.index);
}

INLINE void run_rounds(const Chain *chain) {
    ChainShared *shared = chain_shared();
    open_mailboxes(chain);
    ROLLED
    for (Turn turn = {0};; turn = advanced(turn, 1, CHAIN_ROUNDS)) {
        await_turn(shared->described, turn);
        const int kind = shared->rounds[turn.index].step.kind;
        if (kind == STEP_END)
            return;
        if (kind == STEP_PRODUCT)
            run_product(chain, turn);
        else
            run_attention(chain, turn);
        send_signal(shared->finished + turn.index);
    }
}

KERNEL(run_chain, (PLANNING_WARP + 1) * WARP, 1, Chain) {
    prepare_signals();
    let_next_kernel_start();
    if (warp_index() == PLANNING_WARP)
        plan_rounds(args);
    else if (warp_index() == FETCHING_WARP)
        fetch_rounds(args);
    else
        run_rounds(args);
}
