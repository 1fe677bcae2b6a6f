// What Python passes to each kernel, and the sizes that both sides must agree on. cffi reads this file too.
#pragma once
#include <stdint.h>

enum {
    WARP = 32,
    TILE_ROWS = 16,
    TILE_COLUMNS = 64,
    MAX_MATRICES = 3,
    ROW_THREADS = 256, // for the kernels that take a row, or a few, to a block

    STREAM_WARPS = 16,       // the most that a block of a chain has
    STREAM_CHUNK = 3584,     // a warp fetches as many tiles at once as these bytes hold, and at least one
    STREAM_MAX_TILES = 4,    // in a chunk
    STREAM_MAX_SLOTS = 8,    // chunks in a warp's ring
    STREAM_MAX_LINKS = 4,    // matmuls (links) in a chain
    STREAM_MAX_STRIPS = 128, // per block, over the whole chain
    FEW_TOKENS = 16,         // the most that multiply_few takes

    BATCH_WARPS = 8,
    BATCH_TOKENS = 128,
    BATCH_SHARED = 98304,
    RECORD_TAIL = 16,    // bytes of scales after a record's activations
    RESULT_PITCH = 132,  // floats for a token's results in a block. The padding spreads a warp's stores over the banks
    RECORD_RESULTS = 64, // tokens whose results multiply_records keeps at once

    TILE_KEYS = 16,    // the positions in one matrix instruction
    QUERY_WARPS = 4,   // attend_batch: each takes TILE_ROWS tokens
    SPLIT_WARPS = 8,   // attend_one
    SPLIT_HEADS = 8,   // attend_one: query heads to a block
    PARTIAL_EXTRA = 4, // attend_one: floats after each partial result
    PAGE_TOKENS = 64,  // in a page of the KV cache, which is read in runs that never leave a page

    LOGGED_TOKENS = 16, // tokens that a recurrent state lags behind, so that they can be rewound
    COLUMN_LANES = 8,   // lanes that share a column of that state
};

// The shared memory of attend_batch and attend_one.
enum { QUERY_SHARED = 65536, RDNA_QUERY_SHARED = 32768, SPLIT_SHARED = 12544, RDNA_SPLIT_SHARED = 20736 };

enum { ACTIVATION_SILU, ACTIVATION_GELU, ACTIVATION_SIGMOID };

// What a product does with its result y.
enum { FINISH_STORE, FINISH_ADD, FINISH_GATE /* out = silu(out) y */ };

// How a product uses experts: not at all, with an output row for each chosen one, or with an input row for each.
enum { EXPERTS_NONE, EXPERTS_FAN_OUT, EXPERTS_FAN_IN };

// Rows of activations. With a gain, they are RMS-normalized as they are read.
typedef struct {
    const float *values;
    const float *gain;
    float epsilon;
    int width;
} Source;

typedef struct {
    const uint8_t *weights;
    const float *scales; // [experts]
    const float *bias;   // [rows], or null
    float *out;
    int rows;
} Matrix;

// A choice is token x top_k + rank.
typedef struct {
    const float *router; // [tokens, experts]
    int *counts;         // [experts]: how many choices fell on each. Zero between ops
    int *choices;        // [experts, tokens]
    float *shares;       // [choice]
    int experts;
    int top_k;
    int tokens;
} Routing;

// A strip is 16 whole rows of one matrix. A group is the strips that make 16 outputs.
typedef struct {
    Source source;
    uint32_t *rounded; // a batch's rounded source, in whole tiles
    Matrix matrices[MAX_MATRICES];
    Routing routing;
    int use_of_experts;
    int paired; // the matrices are a gate and an up, and y = silu(gate) up
    int few;    // the source is rounded for multiply_few
    int groups;
    int tokens;
    int finish;
    float scale;
} Product;

// A product whose source is rounded into records [tile, row], as matmul/rounding.h describes.
typedef struct {
    Product product;
    const float *limits; // [experts]: the largest input that calibration saw, or 0. For FP8 and FP4
    int rows;
    int by_choice; // fanning out, each choice has a row of its own, rounded for its expert
} RecordProduct;

// Products (links) that share a format and run in one kernel. Each may read what those before it wrote. A chain has
// several links only for a single token.
typedef struct {
    Product links[STREAM_MAX_LINKS];
    int first_strips[STREAM_MAX_LINKS]; // where each link's strips start in ChainPlan.strips
    int length;
    int slots;         // in a warp's ring
    int staged_bytes;  // of the longest source
    uint32_t *arrived; // for sync_grid
} Chain;

// A block's descriptor of one strip.
typedef struct {
    const uint8_t *start;
    const float *scale, *bias;
    float *out;
    float factor;
    int columns, all_rows; // of its matrix
    uint8_t rows;          // that exist
    uint8_t source_row, first_warp, last_warp;
} Strip;

// The remaining range of a warp's work in one link.
typedef struct {
    int strip, tile, chunks;
} WarpRange;

typedef uint64_t Signal;

// The start of a chain's shared memory. The rings, the source and the partial sums follow.
typedef struct {
    Strip strips[STREAM_MAX_STRIPS];
    WarpRange ranges[STREAM_MAX_LINKS][STREAM_WARPS];
    Signal signals[STREAM_WARPS][STREAM_MAX_SLOTS];
    int groups[STREAM_MAX_LINKS];
    int chosen[STREAM_MAX_STRIPS];
    float squares[STREAM_WARPS];
    uint8_t padding[48]; // the rings start on a cache line
} ChainPlan;

typedef struct {
    Matrix table;
    const int *tokens;
    int columns;
    float scale;
} Embedding;

typedef struct {
    Source source; // each run of `width` numbers is normalized on its own
    float *out;
    int runs;
} Normalization;

typedef struct {
    const float *source, *gate;
    float *out;
    int width, gate_width;
    int activation;
} Gating;

typedef struct {
    const float *source; // the first number to copy
    float *out;
    int source_pitch, out_pitch, length;
} Copying;

typedef struct {
    Routing routing;
    const float *results; // [choice, width]
    float *out;
    int width;
    float scale;
} Mixture;

// What changes in a span from one launch to the next. native/engine.py defines the members.
typedef struct {
    int position, pending, slot;
    int pages[];
} SpanInputs;

typedef struct {
    Source query, key, value; // `width` is the head size
    float *out;
    const SpanInputs *span;
    const float *frequencies;
    uint32_t *cache;   // [page, key head, PAGE_TOKENS / TILE_KEYS] tiles
    uint32_t *rotated; // a batch's queries after RoPE, as pairs of F16
    float *partials;   // attend_one: [heads, splits] results, each followed by its largest score and its total
    int *arrivals;     // attend_one: how many splits are done. Zero between ops
    int pairs, interleaved;
    int heads, kv_heads;
    int window, tokens;
    float scale;
} Attention;

// A step is what one token does to the state: its queries and keys, each padded to HEAD, then its values, and a decay
// and a rate for each value head.
typedef struct {
    const float *source, *decay, *rate;
    const float *taps, *decay_scale, *decay_bias;
    float *out;
    const SpanInputs *span;
    // Slot 0's state, log and ring. Each further slot is `slot_floats` on.
    float *state; // [value heads x value size, HEAD]
    float *log;   // [LOGGED_TOKENS] steps: the previous span's last ones, not yet applied to the state
    float *ring;  // [ring_rows] rows of the source, by position
    float *steps; // a copy of the log, then the span's
    uint64_t slot_floats;
    int key_heads, key_size, value_heads, value_size;
    int channels, conv_size, ring_rows, step_floats, tokens;
    float epsilon;
} DeltaNet;
