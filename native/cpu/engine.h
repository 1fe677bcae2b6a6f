// The CPU engine's interface to Python. The ops mirror native/ops/ member by member, which defines them and has
// checked their shapes. The caller owns weights, buffers and state, and keeps them alive while they are in use.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#pragma GCC visibility push(default)

// A format in a layout.
typedef enum {
    MX_F32_PLAIN,
    MX_F16_PLAIN,
    MX_BF16_PLAIN,
    MX_Q8_0_GGML,
    MX_MXFP6_TILE,
    MX_NVFP4_TILE,
    MX_MXFP4_TILE,
    MX_MXFP8_TILE,
    MX_MXFP6_CPU,
    MX_NVFP4_CPU,
    MX_MXFP4_CPU,
    MX_MXFP8_CPU,
    MX_NVFP4_GGML,
    MX_MXFP4_GGML,
    // The types of stock/types.h.
    // clang-format off
    MX_Q4_0_GGML, MX_Q4_1_GGML, MX_Q5_0_GGML, MX_Q5_1_GGML, MX_Q2_K_GGML, MX_Q3_K_GGML,
    MX_Q4_K_GGML, MX_Q5_K_GGML, MX_Q6_K_GGML, MX_IQ4_NL_GGML, MX_IQ4_XS_GGML, MX_IQ3_S_GGML,
    MX_IQ3_XXS_GGML, MX_IQ2_S_GGML, MX_IQ2_XS_GGML, MX_IQ2_XXS_GGML, MX_IQ1_S_GGML, MX_IQ1_M_GGML,
    MX_Q4_0_CPU, MX_Q4_1_CPU, MX_Q5_0_CPU, MX_Q5_1_CPU, MX_Q2_K_CPU, MX_Q3_K_CPU,
    MX_Q4_K_CPU, MX_Q5_K_CPU, MX_Q6_K_CPU, MX_IQ4_NL_CPU, MX_IQ4_XS_CPU, MX_IQ3_S_CPU,
    MX_IQ3_XXS_CPU, MX_IQ2_S_CPU, MX_IQ2_XS_CPU, MX_IQ2_XXS_CPU, MX_IQ1_S_CPU, MX_IQ1_M_CPU,
    // clang-format on
} mx_storage;

enum { MX_GROUP_ROWS = 16, MX_MAX_TARGETS = 4, MX_MAX_CARRIED = 32, MX_REWIND_TOKENS = 16, MX_PAGE_TOKENS = 64 };
enum { MX_MAX_HEAD_SIZE = 1024, MX_MAX_STATE_SIZE = 256, MX_MAX_EXPERTS = 1024 };
enum { MX_MAX_TAPS = 256, MX_MAX_NGRAM = 8, MX_MAX_NGRAM_HEADS = 64 };

typedef enum { MX_LINEAR, MX_SILU, MX_GELU, MX_SIGMOID, MX_RELU2, MX_CLAMPED } mx_activation;

// What a matrix's inputs are rounded to, in imitation of a GPU. MX_OWN leaves that to the kernel.
typedef enum { MX_OWN, MX_FP8, MX_FP4 } mx_activation_dtype;

typedef struct {
    mx_storage storage;
    int rows, columns;
    const uint8_t *body; // after the header
    size_t group_bytes;  // of MX_GROUP_ROWS rows
    size_t expert_bytes;
    const float *scales;      // [experts]
    const uint16_t *codebook; // an i-quant's entries, or NULL
    mx_activation_dtype activation_dtype;
    const float
        *input_limits; // [experts], for that rounding: the largest magnitude expected, or 0 for each token's own
} mx_weight;

typedef struct {
    float *rows; // [batch][width]
    int width;
} mx_buffer;

typedef struct {
    mx_buffer out;
    mx_weight table;
    float scale;
} mx_embed;

typedef struct {
    mx_buffer out;
    mx_weight table;
    uint64_t multipliers[MX_MAX_NGRAM];
    int offsets[MX_MAX_NGRAM_HEADS], sizes[MX_MAX_NGRAM_HEADS];
    int longest, heads, boundary;
} mx_embed_ngrams;

typedef struct {
    mx_buffer out, source;
    const float *gain; // [groups][run]
    int run, groups;
    float epsilon;
    bool accumulate;
} mx_norm;

typedef struct {
    mx_buffer out;
    mx_weight weight;
    const float *bias; // [rows], or NULL
} mx_target;

typedef struct {
    mx_buffer source;
    mx_target targets[MX_MAX_TARGETS];
    int target_count;
    float scale;
    bool accumulate;
} mx_project;

typedef struct {
    mx_buffer out, source;
    mx_weight weight;
    int heads;
} mx_project_heads;

typedef struct {
    mx_buffer out, source;
    mx_weight gate, up; // A gate that is absent has no rows.
    mx_activation activation;
} mx_gated;

typedef struct {
    mx_buffer out, source, gate;
    mx_activation activation;
} mx_gate;

typedef struct {
    mx_buffer out, source;
    int start, runs;
} mx_copy;

typedef struct {
    const float *frequencies; // [pairs]
    int pairs;
    bool interleaved;
    float magnitude;
} mx_rope;

typedef enum { MX_F16, MX_Q8_0, MX_Q4_0 } mx_cache_type;

typedef struct {
    mx_buffer out, query, key, value;
    int heads, kv_heads, head_size, value_size, window;
    mx_cache_type cache_type;
    int ring_pages;
    float scale;
    mx_rope rope;
    float soft_cap, temperature;
    int temperature_period;
    const float *sinks; // [heads], or NULL
    bool borrows_cache;
    mx_buffer blocks; // without rows, unless it is sparse
    int block_size;
} mx_attention;

typedef struct {
    mx_buffer out, query, key;
    const float *gain;
    float epsilon;
    mx_rope rope;
    int block_size;
} mx_indexer;

typedef struct {
    mx_buffer out, source, decay, rate;
    int key_heads, value_heads, key_size, value_size, conv_size;
    const float *taps;                     // [conv_size][source.width]
    const float *decay_scale, *decay_bias; // [value_heads]
    float epsilon;
} mx_delta_net;

typedef struct {
    mx_buffer out, source;
    int conv_size;
    const float *taps; // [conv_size][source.width]
    const float *bias; // or NULL
    mx_activation activation;
    bool accumulate;
} mx_convolution;

typedef struct {
    mx_buffer out, source, step;
    int heads, groups, state_size;
    const float *decay_scale, *step_bias, *skip; // [heads]
} mx_state_space;

typedef struct {
    mx_buffer out, source;
    const float *bias;
    int top_k, groups, used_groups;
} mx_route;

enum { MX_EXPERT_GATE, MX_EXPERT_UP, MX_EXPERT_DOWN, MX_EXPERT_MATRICES };

typedef struct {
    int expert, tokens;
    bool is_dropped; // The router chose the expert, but it is not to be read.
} mx_expert_request;

typedef struct {
    int expert;
    const uint8_t *bodies[MX_EXPERT_MATRICES];
} mx_held_expert;

// Where experts that are not in memory come from. Only the thread that runs the engine calls it.
typedef struct mx_store mx_store;
struct mx_store {
    bool (*holds)(mx_store *store, int layer, int expert);
    // Requests the distinct experts that a batch of `tokens` chose.
    void (*request)(mx_store *store, int layer, const mx_expert_request *requests, int count, int tokens);
    // After a request, prefetches distinct experts that the next layer is likely to choose.
    void (*prefetch_experts)(mx_store *store, const int *experts, int count);
    // Fills `wave` with requested experts, valid until the next call. Returns how many: 0 at the end, -1 on an error.
    int (*next)(mx_store *store, mx_held_expert *wave);
};

typedef struct {
    mx_buffer out, source, router;
    mx_weight gate, up, down; // With a store, their bodies are not read. A gate that is absent has no rows.
    const float *gate_bias, *up_bias, *down_bias; // [experts][rows], or NULL
    mx_activation activation;
    bool accumulate;
    int top_k;
    float scale;
    mx_store *store; // or NULL
    int layer;       // as the store counts them
    mx_buffer next_router;
    int prefetch_count;
} mx_experts;

typedef struct {
    mx_buffer buffer;
    mx_buffer carried[MX_MAX_CARRIED]; // The unused ones have no rows.
} mx_keep_outputs;

typedef struct {
    mx_buffer buffer;
    float factor;
} mx_scale;

typedef struct {
    mx_buffer out, source;
    float limit;
} mx_soft_cap;

typedef struct {
    mx_buffer out, source, gate;
} mx_mix_streams;

typedef struct {
    mx_buffer out, source, gate;
    float scale;
    bool accumulate;
} mx_inject;

typedef struct {
    mx_buffer out, query, key;
    float least;
} mx_match_streams;

typedef enum {
    MX_EMBED,
    MX_EMBED_NGRAMS,
    MX_NORM,
    MX_PROJECT,
    MX_PROJECT_HEADS,
    MX_GATED,
    MX_GATE,
    MX_COPY,
    MX_ATTENTION,
    MX_INDEXER,
    MX_DELTA_NET,
    MX_CONVOLUTION,
    MX_STATE_SPACE,
    MX_ROUTE,
    MX_EXPERTS,
    MX_KEEP_OUTPUTS,
    MX_SCALE,
    MX_SOFT_CAP,
    MX_MIX_STREAMS,
    MX_INJECT,
    MX_MATCH_STREAMS
} mx_op_kind;

typedef struct {
    mx_op_kind kind;
    uint8_t *state; // the op's KV pages or recurrent slots, aligned to a cache line, or NULL if it keeps no state
    union {
        mx_embed embed;
        mx_embed_ngrams embed_ngrams;
        mx_norm norm;
        mx_project project;
        mx_project_heads project_heads;
        mx_gated gated;
        mx_gate gate;
        mx_copy copy;
        mx_attention attention;
        mx_indexer indexer;
        mx_delta_net delta_net;
        mx_convolution convolution;
        mx_state_space state_space;
        mx_route route;
        mx_experts experts;
        mx_keep_outputs keep_outputs;
        mx_scale scale;
        mx_soft_cap soft_cap;
        mx_mix_streams mix_streams;
        mx_inject inject;
        mx_match_streams match_streams;
    };
} mx_op;

// Consecutive tokens of one sequence, which are the rows from `first` of each buffer. native/engine.py defines the
// rest.
typedef struct {
    int first, count, position, outputs, slot, pending;
    bool is_prefill;
    const int32_t *pages;
    float drop_below; // A streamed expert is skipped if it is not cached and its weight is below drop_below / top_k.
} mx_span;

// MX_KEEP_OUTPUTS shortens the spans to their outputs.
typedef struct {
    const int32_t *tokens;
    int count; // the rows of all spans
    mx_span *spans;
    int span_count;
    const uint8_t *stop_flag; // or NULL. Once any thread sets it, the run is abandoned, even in the middle of an op.
} mx_batch;

typedef struct mx_engine mx_engine;

// The size of one KV page, one ring of them or one recurrent slot of an op that keeps state.
size_t mx_attention_state_bytes(const mx_attention *op);
size_t mx_indexer_state_bytes(const mx_indexer *op);
size_t mx_embed_ngrams_state_bytes(const mx_embed_ngrams *op);
size_t mx_delta_net_state_bytes(const mx_delta_net *op);
size_t mx_convolution_state_bytes(const mx_convolution *op);
size_t mx_state_space_state_bytes(const mx_state_space *op);

// Asks the system to page in a mapped file's bytes now: faulting them in on first use stalls every thread.
void mx_map_in(const uint8_t *bytes, size_t size);

// Replaces each number, which must be below 88, by its exponential.
void mx_exponentiate(float *values, size_t count);

// NULL if memory or threads cannot be had. Weights are fetched `prefetch` bytes before they are needed, and for a
// single token each thread reads them from up to `streams` places at once.
mx_engine *mx_engine_open(int threads, size_t prefetch, int streams);
void mx_engine_close(mx_engine *engine);

// Executes `count` ops on a batch. False if working memory cannot be had, a store has a fault, or it was stopped.
bool mx_engine_run(mx_engine *engine, const mx_op *ops, int count, mx_batch *batch);
// Whether the stop flag ended the last run.
bool mx_engine_stopped(const mx_engine *engine);

// Peak bandwidth and peak compute loops on all the engine's threads, for the caller to time. mx_read_memory reads whole
// blocks, each as several parallel streams, and returns the XOR of all their 32-bit words. mx_repeat_products returns
// its number of multiplications.
enum { MX_READ_BLOCK = 1 << 20 };
uint32_t mx_read_memory(mx_engine *engine, const uint8_t *bytes, int blocks, int streams);
double mx_repeat_products(mx_engine *engine, bool integers, int rounds);

#pragma GCC visibility pop
