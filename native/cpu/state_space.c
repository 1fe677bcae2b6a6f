// Mamba2's selective scan. The heads of a group differ only in each channel's decay and input, so the group's state is
// one matrix [state size][channels]. It is kept in tiles of a few channels, and a tile stays in L1 through the span.
//
// As in delta_net.c, the stored state lags behind a log of the last steps, so that a rewind is free and bit-exact. One
// pass over a tile applies the previous token's step, and multiplies the result by this token's C.
#include "ops.h"
#include "simd.h"

enum {
    TILE_VECTORS = 4,
    TILE = TILE_VECTORS * LANES,
    PADDING = 64, // the widest tile, so that sizes are the same on every target
};

// What a token does to a tile: state = decay x state + B x input.
typedef struct {
    float decay[TILE], input[TILE];
} step;

// A slot holds the states [tile], their logs [tile][MX_REWIND_TOKENS], and the log [MX_REWIND_TOKENS] of all groups' B.
typedef struct {
    int channels, tiles; // of one group
    size_t steps_at, vectors_at, bytes;
} layout;

// What all the channels of a head share for one token.
typedef struct {
    float decay, size, overlap; // The last is the dot product of B and C.
} head_step;

typedef struct {
    const mx_state_space *op;
    const mx_span *span;
    uint8_t *slot;
    layout sizes;
    head_step *heads; // [token][head]
    int logged;       // how many of the last tokens stay out of the stored state
} scan_job;

static size_t padded(int count) { return (size_t)divide_up(count, PADDING) * PADDING; }

static layout layout_of(const mx_state_space *op) {
    layout sizes = {.channels = op->out.width / op->groups};
    size_t row_bytes = sizeof(float) * op->groups * padded(sizes.channels);
    sizes.tiles = divide_up(sizes.channels, TILE);
    sizes.steps_at = row_bytes * op->state_size;
    sizes.vectors_at = sizes.steps_at + 2 * row_bytes * MX_REWIND_TOKENS;
    sizes.bytes = sizes.vectors_at + sizeof(float) * MX_REWIND_TOKENS * padded(op->groups * op->state_size);
    return sizes;
}

size_t mx_state_space_state_bytes(const mx_state_space *op) { return layout_of(op).bytes; }

// A group's B. Those of the groups are followed by their C.
INLINE const float *vector_of(const scan_job *job, int token, int group) {
    return buffer_row(job->op->source, job->span->first + token) + job->op->out.width + group * job->op->state_size;
}

INLINE float *logged_vector(const scan_job *job, int index, int group) {
    return (float *)(job->slot + job->sizes.vectors_at) + (index * job->op->groups + group) * job->op->state_size;
}

static void prepare_heads(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const scan_job *job = argument;
    const mx_state_space *op = job->op;
    for (int token = begin, head = 0; token < end; token++, head = 0) {
        for (int group = 0; group < op->groups; group++) {
            const float *b = vector_of(job, token, group), *c = vector_of(job, token, op->groups + group);
            floats products = {0};
            for (int i = 0; i < op->state_size; i += LANES)
                products += load_some(b + i, op->state_size - i) * load_some(c + i, op->state_size - i);
            for (float overlap = sum_lanes(products); head < (group + 1) * (op->heads / op->groups); head++) {
                float size = softplus(buffer_row(op->step, job->span->first + token)[head] + op->step_bias[head]);
                job->heads[(size_t)token * op->heads + head] =
                    (head_step){decay_of(size * op->decay_scale[head]), size, overlap};
            }
        }
    }
}

// Applies a step to the tile `from`, writes it to `to`, and adds its product with `c`, if there is one, to `sums`.
INLINE void pass(int rows, const float *from, float *to, const step *applied, const float *b, const float *c,
                 floats sums[TILE_VECTORS], const float *upcoming) {
    floats decay[TILE_VECTORS], input[TILE_VECTORS];
    memcpy(decay, applied->decay, sizeof decay);
    memcpy(input, applied->input, sizeof input);
    for (int row = 0; row < rows; row++, from += TILE, to += TILE) {
        floats added = splat(b[row]), read = splat(c ? c[row] : 0);
        UNROLL
        for (int i = 0; i < TILE_VECTORS; i++) {
            if (upcoming && i * LANES * sizeof(float) % CACHE_LINE == 0)
                prefetch_past(upcoming, sizeof(float) * (row * TILE + i * LANES));
            floats decayed = load(from + i * LANES) * decay[i], state = added * input[i] + decayed;
            store(to + i * LANES, state);
            if (c)
                sums[i] += state * read;
        }
    }
}

// Makes the token's step for `count` channels from `first`, and writes their outputs as if it had been applied.
INLINE void conclude(const scan_job *job, int token, int first, int count, const float *sums, step *own) {
    const mx_state_space *op = job->op;
    const int size = op->out.width / op->heads;
    const float *restrict x = buffer_row(op->source, job->span->first + token) + first;
    float *restrict out = buffer_row(op->out, job->span->first + token) + first;
    for (int head = first / size, i = 0; i < count; head++) {
        const head_step shared = job->heads[(size_t)token * op->heads + head];
        const float direct = shared.size * shared.overlap + op->skip[head];
        for (int end = min_int(count, (head + 1) * size - first); i < end; i++) {
            const float passed = direct * x[i];
            own->decay[i] = shared.decay, own->input[i] = shared.size * x[i];
            out[i] = sums[i] * shared.decay + passed;
        }
    }
}

// A unit is one tile, in the order in which they are stored: [group][channel].
static void run_tiles(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const scan_job *job = argument;
    const int count = job->span->count, pending = job->span->pending, rows = job->op->state_size;
    _Alignas(CACHE_LINE) float ahead[MX_MAX_STATE_SIZE * TILE]; // the state past what is stored
    for (int unit = begin; unit < end; unit++) {
        const int group = unit / job->sizes.tiles, column = unit % job->sizes.tiles * TILE;
        float *stored = (float *)job->slot + (size_t)unit * rows * TILE, *state = stored;
        step *log = (step *)(job->slot + job->sizes.steps_at) + (size_t)unit * MX_REWIND_TOKENS;
        if (!job->span->position)
            memset(stored, 0, sizeof *stored * rows * TILE);
        for (int i = 0; i < pending - 1; i++)
            pass(rows, stored, stored, &log[i], logged_vector(job, i, group), NULL, NULL, NULL);
        _Alignas(CACHE_LINE) step before = {0};
        const float *b = logged_vector(job, max_int(pending - 1, 0), group);
        if (pending) {
            before = log[pending - 1];
        } else { // This step changes nothing, whatever B is, so long as that is finite.
            for (int i = 0; i < TILE; i++)
                before.decay[i] = 1;
            b = vector_of(job, 0, group);
        }
        for (int token = 0; token < count; token++) {
            float *next = token <= count - job->logged ? stored : ahead;
            const float *c = vector_of(job, token, job->op->groups + group);
            __builtin_assume(c != NULL);
            floats sums[TILE_VECTORS] = {0};
            if (token == count - 1)
                pass(rows, state, next, &before, b, c, sums, stored + rows * TILE);
            else
                pass(rows, state, next, &before, b, c, sums, NULL);
            _Alignas(CACHE_LINE) float read[TILE];
            memcpy(read, sums, sizeof read);
            conclude(job, token, group * job->sizes.channels + column, min_int(TILE, job->sizes.channels - column),
                     read, &before);
            if (token >= count - job->logged)
                log[token - (count - job->logged)] = before;
            state = next, b = vector_of(job, token, group);
        }
    }
}

bool mx_run_state_space(mx_engine *engine, const mx_op *any, const mx_span *span) {
    const mx_state_space *op = &any->state_space;
    const layout sizes = layout_of(op);
    scan_job job = {op,    span, any->state + span->slot * sizes.bytes,
                    sizes, NULL, min_int(span->count, MX_REWIND_TOKENS)};
    if (!(job.heads = mx_scratch_alloc(engine, sizeof *job.heads * op->heads * span->count)))
        return false;
    mx_share(engine, prepare_heads, &job, span->count, (size_t)op->heads * PADDING);
    mx_share(engine, run_tiles, &job, op->groups * sizes.tiles, (size_t)span->count * op->state_size * TILE);
    for (int i = 0; i < job.logged; i++)
        memcpy(logged_vector(&job, i, 0), vector_of(&job, span->count - job.logged + i, 0),
               sizeof(float) * op->groups * op->state_size);
    return true;
}
