// Gated DeltaNet. Compiled once for each padded key size HEAD.
//
// The stored state lags behind: a span's last tokens are only logged, and the next span applies those that were not
// rewound, by the same arithmetic. So a rewind costs nothing. `prepare_steps` only reads the log and the ring, and
// `recur` only writes them.
#include "primitives.h"

enum { ROW_WARPS = ROW_THREADS / WARP, LANE_QUADS = HEAD / COLUMN_LANES / 4 };

INLINE int values_at(const DeltaNet *op) { return 2 * op->key_heads * HEAD; }
INLINE int decays_at(const DeltaNet *op) { return values_at(op) + op->value_heads * op->value_size; }
INLINE float *step_of(const DeltaNet *op, int index) { return op->steps + (size_t)index * op->step_floats; }
INLINE size_t slot_at(const DeltaNet *op) { return op->span->slot * op->slot_floats; }
INLINE float *ring_row(const DeltaNet *op, int position) {
    return op->ring + slot_at(op) + (size_t)(position % op->ring_rows) * op->channels;
}

INLINE float convolve(const DeltaNet *op, int token, int channel) {
    const int position = op->span->position;
    float sum = 0;
    ROLLED
    for (int tap = larger(0, op->conv_size - 1 - position - token); tap < op->conv_size; tap++) {
        const int row = token + tap - (op->conv_size - 1);
        const float *inputs = row < 0 ? ring_row(op, position + row) : op->source + (size_t)row * op->channels;
        sum += inputs[channel] * op->taps[(size_t)tap * op->channels + channel];
    }
    return activate(ACTIVATION_SILU, sum);
}

// `head` counts through the queries, then the keys.
INLINE void prepare_key(const DeltaNet *op, float *step, int token, int head) {
    float values[HEAD / WARP], squares = 0;
    UNROLL
    for (int i = 0; i < HEAD / WARP; i++) {
        const int number = i * WARP + lane_index();
        values[i] = number < op->key_size ? convolve(op, token, head * op->key_size + number) : 0;
        squares += values[i] * values[i];
    }
    const float factor =
        inverse_root((sum_lanes(squares, WARP) + op->epsilon) * (head < op->key_heads ? op->key_size : 1));
    UNROLL
    for (int i = 0; i < HEAD / WARP; i++)
        step[head * HEAD + i * WARP + lane_index()] = values[i] * factor;
}

INLINE void prepare_value(const DeltaNet *op, float *step, int token, int head) {
    for (int column = head * op->value_size + lane_index(); column < (head + 1) * op->value_size; column += WARP)
        step[values_at(op) + column] = convolve(op, token, 2 * op->key_heads * op->key_size + column);
    if (lane_index() == 0) {
        const size_t at = (size_t)token * op->value_heads + head;
        step[decays_at(op) + 2 * head] =
            exponential(op->decay_scale[head] * softplus(op->decay[at] + op->decay_bias[head]));
        step[decays_at(op) + 2 * head + 1] = sigmoid(op->rate[at]);
    }
}

// A warp for each head (axis Y) of each step (X).
KERNEL(prepare_steps, ROW_THREADS, 1, DeltaNet) {
    const int token = block_index(X) - LOGGED_TOKENS, head = block_index(Y) * ROW_WARPS + warp_index();
    float *step = step_of(args, block_index(X));
    let_next_kernel_start();
    await_inputs();
    if (token < 0) {
        const int count = block_index(X) < args->span->pending ? args->step_floats : 0;
        for (int i = block_index(Y) * ROW_THREADS + thread_index(); i < count; i += block_count(Y) * ROW_THREADS)
            step[i] = args->log[slot_at(args) + (size_t)block_index(X) * args->step_floats + i];
    } else if (head < 2 * args->key_heads) {
        prepare_key(args, step, token, head);
    } else if (head < 2 * args->key_heads + args->value_heads) {
        prepare_value(args, step, token, head - 2 * args->key_heads);
    }
}

// Saves the last steps in the log and the last inputs in the ring. The whole grid must call it.
INLINE void remember(const DeltaNet *op, int logged) {
    const int thread = block_index(X) * ROW_THREADS + thread_index(), threads = block_count(X) * ROW_THREADS;
    const float *last = step_of(op, LOGGED_TOKENS + op->tokens - logged);
    float *log = op->log + slot_at(op);
    for (size_t i = thread; i < (size_t)logged * op->step_floats; i += threads)
        log[i] = last[i];
    for (int token = larger(op->tokens - op->ring_rows, 0); token < op->tokens; token++) {
        for (int channel = thread; channel < op->channels; channel += threads)
            ring_row(op, op->span->position + token)[channel] = op->source[(size_t)token * op->channels + channel];
    }
}

// What a lane needs of a step.
typedef struct {
    Quad query[LANE_QUADS], key[LANE_QUADS];
    float value, decay, rate;
} Step;

INLINE Step load_step(const DeltaNet *op, int index, int column) {
    const int head = column / op->value_size, pending = op->span->pending;
    const float *from = step_of(op, index < pending ? index : LOGGED_TOKENS + index - pending);
    const Quad *query = (const Quad *)(from + head % op->key_heads * HEAD) + thread_index() % COLUMN_LANES;
    Step step = {.value = from[values_at(op) + column],
                 .decay = from[decays_at(op) + 2 * head],
                 .rate = from[decays_at(op) + 2 * head + 1]};
    UNROLL
    for (int i = 0; i < LANE_QUADS; i++)
        step.query[i] = query[i * COLUMN_LANES], step.key[i] = query[op->key_heads * HEAD / 4 + i * COLUMN_LANES];
    return step;
}

INLINE float read_column(const Quad state[LANE_QUADS], const Quad by[LANE_QUADS]) {
    Quad sums = 0;
    UNROLL
    for (int i = 0; i < LANE_QUADS; i++)
        sums += state[i] * by[i];
    return sum_lanes(sums.x + sums.y + sums.z + sums.w, COLUMN_LANES);
}

// The state's columns do not affect each other, so each stays in the registers of a few lanes through the whole span.
KERNEL(recur, ROW_THREADS, 1, DeltaNet) {
    const int columns = args->value_heads * args->value_size, logged = smaller(args->tokens, LOGGED_TOKENS);
    const int own_column = (block_index(X) * ROW_THREADS + thread_index()) / COLUMN_LANES;
    const bool exists = own_column < columns; // the others repeat the last, since shuffles need every lane
    const int column = smaller(own_column, columns - 1);
    Quad *stored = (Quad *)(args->state + slot_at(args) + (size_t)column * HEAD) + thread_index() % COLUMN_LANES,
         state[LANE_QUADS] = {0};
    let_next_kernel_start();
    await_inputs();
    const int pending = args->span->pending, count = pending + args->tokens;
    UNROLL
    for (int i = 0; i < LANE_QUADS; i++) {
        if (exists && args->span->position)
            state[i] = stored[i * COLUMN_LANES];
    }

    Step next = load_step(args, 0, column);
    ROLLED
    for (int index = 0; index < count; index++) {
        const Step step = next;
        next = load_step(args, smaller(index + 1, count - 1), column);
        UNROLL
        for (int i = 0; i < LANE_QUADS; i++) {
            if (exists && index == count - logged)
                stored[i * COLUMN_LANES] = state[i];
            state[i] *= step.decay;
        }
        const float correction = (step.value - read_column(state, step.key)) * step.rate;
        UNROLL
        for (int i = 0; i < LANE_QUADS; i++)
            state[i] += step.key[i] * correction;
        const float result = read_column(state, step.query);
        if (exists && index >= pending && thread_index() % COLUMN_LANES == 0)
            args->out[(size_t)(index - pending) * columns + column] = result;
    }
    remember(args, logged);
}
