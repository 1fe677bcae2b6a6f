// Gated DeltaNet. A head's state is a matrix [key size][value size] whose columns do not affect each other, so it is
// kept in tiles of a few columns, and a tile stays in L1 through the whole span.
//
// One pass over a tile serves one token: it applies the previous token's update, and multiplies the result by this
// token's key and query. The stored state lags behind: a span's last tokens are only logged, and the next span
// applies those that were not rewound, by the same arithmetic. So a rewind is free and bit-exact.
#include "ops.h"
#include "simd.h"

#include <math.h>

enum {
    TILE_VECTORS = 2,
    TILE = TILE_VECTORS * LANES,
    PADDING = 32, // the widest tile, so that sizes are the same on every target
};

// What a token does to one value head: state = decay x state + key x correction.
typedef struct {
    float decay, rate;
    _Alignas(CACHE_LINE) float correction[]; // holds the value until the state has been read
} head_step;

// A token's step for one key head: its query, its key, and a `head_step` for each value head that reads them.
typedef struct {
    float overlap; // the dot product of query and key
    _Alignas(CACHE_LINE) float query[];
} step;

// A slot holds the states, the log [key head][MX_REWIND_TOKENS] of steps, and a ring of the latest inputs.
typedef struct {
    int repeats, tiles, ring_rows;
    size_t key_floats, head_bytes, step_bytes, log_at, ring_at, bytes;
} layout;

typedef struct {
    const mx_delta_net *op;
    const mx_span *span;
    uint8_t *slot;
    layout sizes;
    uint8_t *steps; // [key head][token]
    int logged;     // how many of the last tokens stay out of the stored state
} delta_job;

static size_t padded(int count) { return (size_t)divide_up(count, PADDING) * PADDING; }

static layout layout_of(const mx_delta_net *op) {
    layout sizes = {
        .repeats = op->value_heads / op->key_heads,
        .tiles = divide_up(op->value_size, TILE),
        .ring_rows = MX_REWIND_TOKENS + op->conv_size - 1,
        .key_floats = padded(op->key_size),
        .head_bytes = sizeof(head_step) + sizeof(float) * padded(op->value_size),
        .log_at = sizeof(float) * op->value_heads * op->key_size * padded(op->value_size),
    };
    sizes.step_bytes = sizeof(step) + 2 * sizeof(float) * sizes.key_floats + sizes.repeats * sizes.head_bytes;
    sizes.ring_at = sizes.log_at + sizes.step_bytes * op->key_heads * MX_REWIND_TOKENS;
    sizes.bytes = sizes.ring_at + sizeof(float) * sizes.ring_rows * padded(op->source.width);
    return sizes;
}

size_t mx_delta_net_state_bytes(const mx_delta_net *op) { return layout_of(op).bytes; }

INLINE step *span_step(const delta_job *job, int key_head, int token) {
    return (step *)(job->steps + ((size_t)key_head * job->span->count + token) * job->sizes.step_bytes);
}

INLINE step *logged_step(const delta_job *job, int key_head, int index) {
    return (step *)(job->slot + job->sizes.log_at +
                    ((size_t)key_head * MX_REWIND_TOKENS + index) * job->sizes.step_bytes);
}

INLINE float *key_of(const delta_job *job, step *of) { return of->query + job->sizes.key_floats; }

INLINE head_step *head_of(const delta_job *job, step *of, int repeat) {
    return (head_step *)((uint8_t *)(of->query + 2 * job->sizes.key_floats) + repeat * job->sizes.head_bytes);
}

INLINE float *ring_row(const delta_job *job, int position) {
    float *ring = (float *)(job->slot + job->sizes.ring_at);
    return ring + (size_t)(position % job->sizes.ring_rows) * job->op->source.width;
}

// Convolves `count` channels from `first`, and returns the sum of the results' squares. `out` is padded with zeros.
static float convolve(const delta_job *job, int token, int first, int count, float *out) {
    const mx_delta_net *op = job->op;
    int conv_size = op->conv_size, position = job->span->position;
    memset(out, 0, sizeof *out * padded(count));
    for (int tap = max_int(0, conv_size - 1 - position - token); tap < conv_size; tap++) {
        int row = token + tap - (conv_size - 1);
        const float *x = (row < 0 ? ring_row(job, position + row) : buffer_row(op->source, row)) + first;
        const float *weights = op->taps + (size_t)tap * op->source.width + first;
        for (int i = 0; i < count; i += LANES)
            store(out + i, load_some(x + i, count - i) * load_some(weights + i, count - i) + load(out + i));
    }
    floats squares = {0};
    for (int i = 0; i < count; i += LANES) {
        floats y = silu(load(out + i));
        store(out + i, y);
        squares += y * y;
    }
    return sum_lanes(squares);
}

// A unit is one token of one key head, key heads running fastest.
static void prepare_steps(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const delta_job *job = argument;
    const mx_delta_net *op = job->op;
    int heads = op->key_heads, size = op->key_size, value_size = op->value_size;
    for (int unit = begin; unit < end; unit++) {
        int token = unit / heads, key_head = unit % heads;
        step *own = span_step(job, key_head, token);
        float *query = own->query, *key = key_of(job, own);
        float query_scale = 1 / sqrtf((convolve(job, token, key_head * size, size, query) + op->epsilon) * size);
        float key_scale = 1 / sqrtf(convolve(job, token, (heads + key_head) * size, size, key) + op->epsilon);
        floats overlap = {0};
        for (int i = 0; i < size; i += LANES) {
            floats q = load(query + i) * query_scale, k = load(key + i) * key_scale;
            store(query + i, q);
            store(key + i, k);
            overlap += q * k;
        }
        own->overlap = sum_lanes(overlap);
        for (int repeat = 0, head = key_head; repeat < job->sizes.repeats; repeat++, head += heads) {
            head_step *part = head_of(job, own, repeat);
            convolve(job, token, 2 * heads * size + head * value_size, value_size, part->correction);
            float log_decay =
                op->decay_scale[head] * softplus(buffer_row(op->decay, token)[head] + op->decay_bias[head]);
            part->decay = decay_of(log_decay);
            part->rate = sigmoid(splat(buffer_row(op->rate, token)[head]))[0];
        }
    }
}

typedef struct {
    int key_head, repeat, column;
} tile_place;

typedef struct {
    floats by_key[TILE_VECTORS], by_query[TILE_VECTORS];
} readings;

// Applies the step `applied` to the tile `from`, writes it to `to`, and multiplies it by `reader`'s key and query.
// `applies` and `reads` enable each part. It also prefetches from `upcoming`, `upcoming_step` bytes for each row.
INLINE readings pass(const delta_job *job, tile_place place, const float *from, float *to, bool applies, step *applied,
                     bool reads, step *reader, const void *upcoming, size_t upcoming_step) {
    const float *added = applies ? key_of(job, applied) : NULL, *key = reads ? key_of(job, reader) : NULL;
    floats decay = {0}, correction[TILE_VECTORS] = {0};
    if (applies) {
        const head_step *part = head_of(job, applied, place.repeat);
        decay = splat(part->decay);
        memcpy(correction, part->correction + place.column, sizeof correction);
    }
    readings found = {0};
    for (int row = 0, rows = job->op->key_size; row < rows; row++, from += TILE, to += TILE) {
        floats k = splat(reads ? key[row] : 0), q = splat(reads ? reader->query[row] : 0);
        floats weight = splat(applies ? added[row] : 0);
        prefetch_past(upcoming, row * upcoming_step);
        UNROLL
        for (int i = 0; i < TILE_VECTORS; i++) {
            floats state = load(from + i * LANES);
            if (applies) {
                floats decayed = state * decay;
                state = weight * correction[i] + decayed;
                store(to + i * LANES, state);
            }
            found.by_key[i] += state * k;
            found.by_query[i] += state * q;
        }
    }
    return found;
}

// Turns the token's value into its correction, and writes its output as if the state already included that correction.
INLINE void conclude(const delta_job *job, tile_place place, int token, const readings *found) {
    const mx_delta_net *op = job->op;
    step *own = span_step(job, place.key_head, token);
    head_step *part = head_of(job, own, place.repeat);
    float *out = buffer_row(op->out, token) + (place.repeat * op->key_heads + place.key_head) * op->value_size;
    UNROLL
    for (int i = 0; i < TILE_VECTORS; i++) {
        int column = place.column + i * LANES;
        floats correction = (load(part->correction + column) - found->by_key[i] * part->decay) * part->rate;
        store(part->correction + column, correction);
        if (column < op->value_size)
            store_some(out + column, found->by_query[i] * part->decay + correction * own->overlap,
                       op->value_size - column);
    }
}

// A unit is one tile, in the order in which they are stored: [key head][repeat][column].
static void run_tiles(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const delta_job *job = argument;
    int count = job->span->count, pending = job->span->pending, tiles = job->sizes.tiles;
    size_t tile_floats = (size_t)job->op->key_size * TILE;
    _Alignas(CACHE_LINE) float ahead[MX_MAX_STATE_SIZE * TILE]; // the state past what is stored
    for (int unit = begin; unit < end; unit++) {
        tile_place place = {unit / tiles / job->sizes.repeats, unit / tiles % job->sizes.repeats, unit % tiles * TILE};
        float *stored = (float *)job->slot + unit * tile_floats, *state = stored;
        if (!job->span->position)
            memset(stored, 0, sizeof *stored * tile_floats);
        for (int i = 0; i < pending - 1; i++)
            pass(job, place, stored, stored, true, logged_step(job, place.key_head, i), false, NULL, stored, 0);
        step *before = pending ? logged_step(job, place.key_head, pending - 1) : NULL;
        for (int token = 0; token < count; token++) {
            step *own = span_step(job, place.key_head, token);
            float *next = token <= count - job->logged ? stored : ahead;
            bool is_last = token == count - 1;
            const void *upcoming = is_last ? (void *)(stored + tile_floats) : (uint8_t *)own + job->sizes.step_bytes;
            size_t stride = is_last ? sizeof(float) * TILE : job->sizes.step_bytes / job->op->key_size + 1;
            readings found = before ? pass(job, place, state, next, true, before, true, own, upcoming, stride)
                                    : pass(job, place, state, next, false, NULL, true, own, upcoming, stride);
            conclude(job, place, token, &found);
            state = next;
            before = own;
        }
    }
}

// Saves the last steps and inputs. A work unit is one key head's log, and an equal share of the ring's channels.
static void remember(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const delta_job *job = argument;
    int count = job->span->count, share = job->op->source.width / job->op->key_heads;
    for (int key_head = begin; key_head < end; key_head++)
        memcpy(logged_step(job, key_head, 0), span_step(job, key_head, count - job->logged),
               job->logged * job->sizes.step_bytes);
    for (int token = max_int(0, count - job->sizes.ring_rows); token < count; token++)
        memcpy(ring_row(job, job->span->position + token) + begin * share,
               buffer_row(job->op->source, token) + begin * share, sizeof(float) * (end - begin) * share);
}

bool mx_run_delta_net(mx_engine *engine, const mx_op *any, const mx_span *span) {
    mx_delta_net own = any->delta_net, *op = &own;
    own.out = rows_of(own.out, span), own.source = rows_of(own.source, span);
    own.decay = rows_of(own.decay, span), own.rate = rows_of(own.rate, span);
    layout sizes = layout_of(op);
    delta_job job = {op,    span, any->state + span->slot * sizes.bytes,
                     sizes, NULL, min_int(span->count, MX_REWIND_TOKENS)};
    if (!(job.steps = mx_scratch_alloc(engine, job.sizes.step_bytes * op->key_heads * span->count)))
        return false;
    size_t channels = op->source.width / op->key_heads;
    mx_share(engine, prepare_steps, &job, span->count * op->key_heads, 2 * channels * op->conv_size);
    mx_share(engine, run_tiles, &job, op->value_heads * job.sizes.tiles, (size_t)span->count * op->key_size * TILE);
    mx_share(engine, remember, &job, op->key_heads, 2 * channels * job.logged);
    return true;
}
