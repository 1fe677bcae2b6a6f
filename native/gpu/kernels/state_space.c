// Mamba2's selective scan. Compiled once for each padded state size HEAD.
//
// As in delta_net.c, the stored state lags behind a log of the last tokens, so that a rewind costs nothing. `scan` only
// reads the log, and `log_tokens` then writes it.
#include "primitives.h"

enum { LANE_NUMBERS = HEAD / COLUMN_LANES };

INLINE int columns_of(const StateSpace *op) { return op->heads * op->head_size; }
INLINE int width_of(const StateSpace *op) { return columns_of(op) + 2 * op->groups * op->state_size; }
INLINE float *slot_of(const StateSpace *op) { return op->slots + op->span->slot * op->slot_floats; }

INLINE float *log_row(const StateSpace *op, size_t index) {
    return slot_of(op) + (size_t)columns_of(op) * HEAD + index * (width_of(op) + op->heads);
}

// What a lane needs of a token.
typedef struct {
    float added[LANE_NUMBERS], read[LANE_NUMBERS]; // its parts of B and C
    float input, step;
} Token;

// The pending tokens come first.
INLINE Token load_token(const StateSpace *op, int index, int column) {
    const int head = column / op->head_size, own = index - op->span->pending;
    const float *row = own < 0 ? log_row(op, index) : op->source + (size_t)own * width_of(op);
    const float *added = row + columns_of(op) + head / (op->heads / op->groups) * op->state_size;
    Token token = {.input = row[column],
                   .step = (own < 0 ? row + width_of(op) : op->step + (size_t)own * op->heads)[head]};
    UNROLL
    for (int i = 0; i < LANE_NUMBERS; i++) {
        const int number = i * COLUMN_LANES + thread_index() % COLUMN_LANES;
        if (number < op->state_size)
            token.added[i] = added[number], token.read[i] = added[op->groups * op->state_size + number];
    }
    return token;
}

// Each column of the state stays in the registers of a few lanes through the whole span.
KERNEL(scan, ROW_THREADS, 1, StateSpace) {
    const int own_column = (block_index(X) * ROW_THREADS + thread_index()) / COLUMN_LANES, columns = columns_of(args);
    const bool exists = own_column < columns; // shuffles need every lane, so the others repeat the last column
    const int column = smaller(own_column, columns - 1), head = column / args->head_size;
    const int pending = args->span->pending, count = pending + args->tokens;
    const float decay_scale = args->decay_scale[head], step_bias = args->step_bias[head], skip = args->skip[head];
    float *stored = slot_of(args) + (size_t)column * HEAD + thread_index() % COLUMN_LANES, state[LANE_NUMBERS];
    let_next_kernel_start();
    await_inputs();
    UNROLL
    for (int i = 0; i < LANE_NUMBERS; i++)
        state[i] = exists && args->span->position ? stored[i * COLUMN_LANES] : 0;

    Token next = load_token(args, 0, column);
    ROLLED
    for (int index = 0; index < count; index++) {
        const Token token = next;
        next = load_token(args, smaller(index + 1, count - 1), column);
        const float size = softplus(token.step + step_bias), decay = exponential(decay_scale * size);
        const bool is_stored = exists && index == count - smaller(args->tokens, LOGGED_TOKENS);
        float sum = 0;
        UNROLL
        for (int i = 0; i < LANE_NUMBERS; i++) {
            if (is_stored)
                stored[i * COLUMN_LANES] = state[i];
            state[i] = __builtin_fmaf(token.added[i], size * token.input, state[i] * decay);
            sum += state[i] * token.read[i];
        }
        sum = sum_lanes(sum, COLUMN_LANES);
        if (exists && index >= pending && thread_index() % COLUMN_LANES == 0)
            args->out[(size_t)(index - pending) * columns + column] = sum + skip * token.input;
    }
}

// A thread for each number (axis Y) of each logged token (X).
KERNEL(log_tokens, ROW_THREADS, 1, StateSpace) {
    const int number = block_index(Y) * ROW_THREADS + thread_index(), width = width_of(args);
    const size_t token = args->tokens - block_count(X) + block_index(X);
    let_next_kernel_start();
    await_inputs();
    if (number < width + args->heads)
        log_row(args, block_index(X))[number] =
            number < width ? args->source[token * width + number] : args->step[token * args->heads + number - width];
}
