// What Python passes to each kernel, and the sizes that both sides must agree on. cffi reads this file too.
#pragma once
#include <stdint.h>

enum {
    WARP = 32,
    TILE_ROWS = 16,
    TILE_COLUMNS = 64,
    MAX_MATRICES = 3,
    ROW_THREADS = 256, // for the kernels that take a row, or a few, to a block

    STREAM_WARPS = 16,       // the most that a block of multiply_one or multiply_few has
    STREAM_CHUNK = 3584,     // a warp fetches as many tiles at once as these bytes hold, and at least one unit
    STREAM_MAX_TILES = 4,    // in a chunk
    STREAM_MAX_SLOTS = 8,    // chunks in a warp's ring
    STREAM_MAX_STRIPS = 128, // per block
    FEW_TOKENS = 16,         // the most that multiply_few takes

    TEAMS = 3,            // in a block of a chain: as many as leave a thread 128 registers
    TEAM_WARPS = 4,       // that share a piece, one for each of a multiprocessor's schedulers
    CHAIN_MAX_SLOTS = 32, // pieces in a block's ring
    CHAIN_MAX_INPUTS = 8, // buffers that a chain reads and has not written itself
    CHAIN_MAX_EXPERTS = 512,
    CHAIN_ROUNDS = 5,  // that a block plans ahead
    ROUND_GROUPS = 16, // the most in a round
    ROUND_PIECES = 64,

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

    GENERAL_WARPS = 8, // attend_general

    CONVOLVED_TOKENS = 16, // the fewest that a thread of a convolution takes
    LOGGED_TOKENS = 16,    // tokens that a recurrent state lags behind, so that they can be rewound
    COLUMN_LANES = 8,      // lanes that share a column of that state
};

// The shared memory of attend_batch, of attend_one, and of attend_general besides its queries.
enum { QUERY_SHARED = 65536, RDNA_QUERY_SHARED = 32768, SPLIT_SHARED = 11136, GENERAL_SHARED = 5440 };

// The tiled formats, then the floats, then llama.cpp's types.
// clang-format off
typedef enum {
    TYPE_MXFP6, TYPE_NVFP4, TYPE_MXFP8, TYPE_MXFP4, TYPE_BF16, TYPE_F16, TYPE_F32, TYPE_Q8_0, TYPE_Q4_0, TYPE_Q4_1,
    TYPE_Q5_0, TYPE_Q5_1, TYPE_IQ4_NL, TYPE_Q2_K, TYPE_Q3_K, TYPE_Q4_K, TYPE_Q5_K, TYPE_Q6_K, TYPE_IQ4_XS, TYPE_IQ3_S,
    TYPE_IQ3_XXS, TYPE_IQ2_S, TYPE_IQ2_XS, TYPE_IQ2_XXS, TYPE_IQ1_S, TYPE_IQ1_M
} Format;
// clang-format on

// weights/formats.h has these for each format.
typedef struct {
    int unit_bytes, unit_tiles, tile_blocks, lane_columns, zero;
} FormatFacts;

// `activate` has the first three, and so have the matmuls.
enum { ACTIVATION_SILU, ACTIVATION_GELU, ACTIVATION_SIGMOID, ACTIVATION_LINEAR, ACTIVATION_RELU2, ACTIVATION_CLAMPED };

// What a product does with its result y.
enum { FINISH_STORE, FINISH_ADD, FINISH_GATE /* out = activation(out) y */ };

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
    const uint8_t *weights, *codebook;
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
    int paired; // the matrices are a gate and an up, and y = activation(gate) up
    int few;    // the source is rounded for multiply_few
    int groups;
    int tokens;
    int finish, activation;
    float scale;
} Product;

// A product whose source is rounded into records [tile, row], as matmul/rounding.h describes.
typedef struct {
    Product product;
    const float *limits; // [experts]: the largest input that calibration saw, or 0. For FP8 and FP4
    int rows;
    int by_choice; // fanning out, each choice has a row of its own, rounded for its expert
} RecordProduct;

// A product whose weights stream past a few tokens.
typedef struct {
    Product product;
    int slots;        // in a warp's ring
    int staged_bytes; // of one token's source
} Stream;

// A block's descriptor of one strip.
typedef struct {
    const uint8_t *start;
    const float *scale, *bias;
    float *out;
    float factor;
    int all_rows; // of its matrix
    uint8_t rows; // that exist
    uint8_t source_row, first_warp, last_warp;
} Strip;

// The remaining range of a warp's work.
typedef struct {
    int strip, tile, chunks;
} WarpRange;

typedef uint64_t Signal;

// The start of a stream's shared memory. The rings or the source follow, and then the partial sums.
typedef struct {
    Strip strips[STREAM_MAX_STRIPS];
    WarpRange ranges[STREAM_WARPS];
    Signal signals[STREAM_WARPS][STREAM_MAX_SLOTS];
    int chosen[STREAM_MAX_STRIPS];
    float squares[STREAM_WARPS];
    int groups;
    uint8_t padding[124]; // the rings start on a cache line
} StreamPlan;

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
    const float *source;
    float *out;
    int width;
    float limit;
} Capping;

typedef struct {
    const float *source; // the first number to copy
    float *out;
    int source_pitch, out_pitch, length;
} Copying;

typedef struct {
    const uint8_t *source;
    uint32_t *out;
    const uint32_t *sources; // for each byte of a strip, the index of the source's byte in the same strip
    int words;               // in a strip
} Gathering;

typedef struct {
    Routing routing;
    const float *results; // [choice, width]
    float *out;
    int width;
    float scale;
} Mixture;

// What a `Mixture` is added to: the chosen experts' biases, and with `accumulate` what `out` holds.
typedef struct {
    Mixture mixture;
    const float *bias; // [experts, width], or null
    int accumulate;
} MixtureStart;

// out = activation(gate + its bias) x (up + its bias). With a bias, which is [experts, width], a row is a choice.
typedef struct {
    const float *gate, *up, *gate_bias, *up_bias; // all but the first may be null
    float *out;
    Routing routing;
    int width, gate_width, activation;
} Activating;

typedef struct {
    const float *source, *bias;
    float *out;
    int experts, top_k, groups, used_groups;
} Route;

typedef struct {
    Normalization norm; // the runs take the parts of the gain in turn
    int groups, accumulate;
} GroupedNorm;

typedef struct {
    float *out;
    int width;
    float factor;
} Scale;

// For MixStreams, Inject and MatchStreams, whose query and key are `source` and `gate`. `width` is one stream's.
typedef struct {
    const float *source, *gate;
    float *out;
    int streams, width, accumulate;
    float scale, least;
} Streams;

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
    uint8_t *cache;    // [page, key head, PAGE_TOKENS / TILE_KEYS] tiles
    uint32_t *rotated; // a batch's queries after RoPE, as pairs of F16
    float *partials;   // attend_one: [heads, splits] results, each followed by its largest score and its total
    int *arrivals;     // attend_one: how many splits are done. Zero between ops
    int pairs, interleaved;
    int heads, kv_heads;
    int window, tokens;
    int out_width;  // of a head: the padded size for a quantized cache
    int span_pitch; // ints from one span's inputs to the next one's
    int splits;     // attend_one: the most blocks that share a sequence
    float scale;
} Attention;

// Attention with any of the op's options. A row is a token, counted through the launch's spans.
typedef struct {
    Attention common;
    const float *sinks;  // [heads], or null
    const float *blocks; // [rows, chosen], or null
    int chosen, block_size;
    int skipped;      // of each span's tokens, before its first row
    int run;          // neighbouring rows that may share a block
    int stored_heads; // the queries, and unless the cache is borrowed, the keys and values
    int temperature_period;
    float magnitude, soft_cap, temperature;
} GeneralAttention;

// A page holds its tokens' keys [PAGE_TOKENS, HEAD / 2] and then its blocks' [HEAD / 2, block], as pairs of F16.
typedef struct {
    Attention common; // the gain of `key` is for a block's mean
    float *turned;    // [tokens, heads, HEAD]: the queries after RoPE
    float *scores;    // [tokens, most_blocks]
    int chosen, block_size, most_blocks;
    float magnitude;
} Indexer;

typedef struct {
    const float *source;
    float *out;
    int heads, size; // of all the tokens together, and of one in `out`
} Restoring;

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

typedef struct {
    const float *source, *taps, *bias;
    float *out;
    const SpanInputs *span;
    float *rings; // [slot, ring_rows] rows of the source, by position
    int channels, conv_size, ring_rows, tokens, activation, accumulate;
    int chunk; // tokens for each thread: so many that only the first thread reads the ring
} Convolution;

// A slot holds the state [heads x head_size, HEAD], and then a log of LOGGED_TOKENS rows of `source`, each with its row
// of `step`.
typedef struct {
    const float *source, *step;
    const float *decay_scale, *step_bias, *skip;
    float *out;
    const SpanInputs *span;
    float *slots;
    uint64_t slot_floats;
    int heads, head_size, groups, state_size, tokens;
} StateSpace;

enum { STEP_PRODUCT, STEP_ATTENTION, STEP_END };

// One product or attention of a chain. All that it reads lies in mailboxes. Each result goes to its mailbox and to its
// `out`, either of which may be null.
typedef struct {
    union {
        Product product;
        Attention attention;
    };
    float *mailboxes[MAX_MATRICES];
    const float *earlier[MAX_MATRICES]; // what `out` held, for FINISH_ADD and FINISH_GATE
    int kind;
    int first_block; // the blocks take their shares of the work in turn, from this one on
    int format;
    int round_groups;
    int strip_pieces;
    int pieces_ahead, pieces_due; // the most in flight, before and after the block has begun to multiply
} ChainStep;

typedef struct {
    const float *buffer;
    float *mailbox;
    int floats;
} ChainInput;

// The steps that one kernel runs for a single token.
typedef struct {
    const ChainStep *steps;
    ChainInput inputs[CHAIN_MAX_INPUTS];
    float *mailboxes; // the steps' own, which are emptied first
    int mailbox_floats;
    int slots, slot_bytes; // of the ring
    int staged_bytes;      // of the longest source, or for attention
    uint32_t *arrived;     // for meet_grid
} Chain;

// A place in a ring, and the parity of the number of times that the ring has wrapped.
typedef struct {
    int index, parity;
} Turn;

// Neighbouring units of one strip, which are fetched together.
typedef struct {
    const uint8_t *start;
    float factor;
    uint16_t first_tile; // in the staged source
    uint16_t units;
} Piece;

// Where a group's 16 outputs go.
typedef struct {
    int matrix, first_row, first_output, rows;
} Outlet;

// As much of a block's share of a step as it has room for.
typedef struct {
    Piece pieces[ROUND_PIECES];
    Outlet outlets[ROUND_GROUPS];
    ChainStep step;
    FormatFacts facts;
    Turn first_slot;
    int count, groups; // of pieces, and of groups
    int is_first;      // of the block's rounds of the step
} Round;

// The start of a chain's shared memory. The ring, the source and the partial sums follow, from the next cache line.
typedef struct {
    float squares[WARP]; // each worker warp's part of the source's
    Round rounds[CHAIN_ROUNDS];
    // A round is described, then its pieces are located, and then it is planned to the last factor.
    Signal described[CHAIN_ROUNDS], located[CHAIN_ROUNDS], planned[CHAIN_ROUNDS];
    Signal begun[CHAIN_ROUNDS], finished[CHAIN_ROUNDS];
    Signal filled[CHAIN_MAX_SLOTS], emptied[CHAIN_MAX_SLOTS];
    Signal opened;
    int chosen[WARP], keys[WARP]; // the experts, and their `sort_key`
} ChainShared;
