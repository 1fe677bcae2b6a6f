// Everything that the kernels ask of a GPU. A platform defines these in one header, named by PLATFORM.
// RDNA is AMD's generation, or 0 for NVIDIA. targets.py describes the other switches.
#pragma once
#include "arguments.h"
#include <stdbool.h>
#include <stddef.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define PRAGMA(words) _Pragma(#words)
#ifdef __OPTIMIZE_SIZE__
#define UNROLL
#define UNROLL_BY(count)
#else
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)
#endif
#define ROLLED PRAGMA(nounroll)
#define INFINITE __builtin_inff()
#define LOG2_E 1.44269504f

typedef uint32_t Words __attribute__((ext_vector_type(4), may_alias));
typedef uint32_t Pair __attribute__((ext_vector_type(2), may_alias));
typedef float Quad __attribute__((ext_vector_type(4), may_alias));
typedef uint32_t Word __attribute__((may_alias));
typedef uint32_t UnalignedWord __attribute__((may_alias, aligned(1))); // which only AMD loads at once
typedef uint16_t Half __attribute__((may_alias));

enum { X, Y, Z };
enum { F32_BIAS = 127, F32_MANTISSA = 23 };
enum { CACHE_LINE = 128, PANEL_TOKENS = 64, PANEL_SUMS = TILE_ROWS * PANEL_TOKENS / WARP };

// A platform also defines KERNEL(name, most threads, fewest blocks to a multiprocessor, type that `args` points to).
INLINE int thread_index(void);
INLINE int thread_count(void);
INLINE int block_index(int axis);
INLINE int block_count(int axis);
INLINE uint8_t *shared_memory(void); // aligned to 1024 bytes

INLINE void sync_block(void);
INLINE void sync_warp(void);
INLINE void fence_device(void);
INLINE float shuffle_xor(float value, int lanes);
INLINE int uniform(int value);     // tells the compiler that the whole warp has the same value
INLINE int afresh(int value);      // keeps values derived from it from staying in registers across a loop
INLINE int count_up(int *counter); // atomic; returns the count before
INLINE void add_to(float *sum, float value);
INLINE void replace_bits(uint32_t *word, uint32_t mask, uint32_t bits); // while others replace the rest

// Where kernels can overlap, one may start before the last has ended. Until await_inputs it may read only what no
// running kernel writes, and may write no global memory.
INLINE void let_next_kernel_start(void);
INLINE void await_inputs(void);

// Copies from global to shared memory, on NVIDIA in the background. A thread waits for its own, in the groups it
// committed.
INLINE void copy_16(void *shared, const void *global);
INLINE void commit_copies(void);
INLINE void await_copies(int groups_left);
INLINE void prefetch(const void *global);

// Byte i of the result is byte (nibble i of `selector`) of high:low. On NVIDIA, 8 added to a nibble spreads that byte's
// sign.
INLINE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector);
INLINE int dot_int8(uint32_t a, uint32_t b, int sum);
INLINE uint32_t pack_bf16(float low, float high);
INLINE uint32_t pack_f16(float low, float high);
INLINE float widen_f16(uint16_t bits);
INLINE uint32_t scale_f16(uint32_t pair, uint32_t zeros, uint32_t factors); // (pair - zeros) x factors
INLINE float power_of_2(float x);
INLINE float reciprocal(float x);
INLINE float inverse_root(float x);
INLINE float sine(float x); // for |x| <= pi
INLINE float cosine(float x);

// A lane's share of 16 x 16 numbers of 16 bits. On RDNA3 both halves of the warp hold all of them.
enum { OPERAND_PARTS = RDNA == 3 ? 2 : 1 };
typedef struct {
    Words parts[OPERAND_PARTS];
} Operand;

#if RDNA
INLINE const uint8_t *in_global_memory(const uint8_t *address); // tells the compiler the address space
INLINE void keep_order(void);                                   // the compiler moves no instruction across this point

// sums[16 x 16] += a[16 x 16] b[16 x 16]. Lane 16h + n holds row n of a, and column n of b and of the sums:
//   RDNA3: all 16 numbers of a and b; sums[i] is row 2i + h
//   RDNA4: 8 of them, the same 8 in a as in b, in x and y if they are bytes; sums[i] is row 8h + i
INLINE void wmma_bf16(float sums[8], Operand a, Operand b);
INLINE void wmma_f16(float sums[8], Operand a, Operand b);
INLINE void wmma_int8(int sums[8], Words a, Words b);
#if RDNA == 4
INLINE void wmma_fp8(float sums[8], Words a, Words b);
#endif

#else
INLINE uint32_t shared_offset(const void *shared);
INLINE void sync_warps(int barrier, int threads); // for some of a block's warps. Barrier 0 is sync_block's
INLINE int warp_maximum(int value);
INLINE bool is_first_lane_with(bool condition);
INLINE uint32_t multiply_bf16(uint32_t pair, uint32_t factors); // subnormal numbers are kept

// `announce` is an acquire-release atomic add that returns the new sum. `poll` is an acquire load.
INLINE uint32_t announce(uint32_t *counter, uint32_t step);
INLINE uint32_t poll(const uint32_t *counter);

// Words that pass between running blocks, each on its own and in no order. A loop that waits for one calls `idle`.
INLINE void post_word(float *to, uint32_t bits, bool is_wanted); // a condition here costs no branch
INLINE float peek_word(const float *from);
INLINE Quad peek_quad(const float *from);
INLINE void idle(void);

// A signal is an mbarrier in shared memory that a warp can wait for. Each round (phase) ends when `senders` threads
// have arrived and their copies have completed.
INLINE void prepare_signal(Signal *signal, int senders);
INLINE void send_signal(Signal *signal);
INLINE void signal_copies(Signal *signal);
INLINE bool has_ended(Signal *signal, int round_parity);
INLINE void await_signal(Signal *signal, int round_parity);
#if BULK_COPIES
// Copies bytes that are read once, in multiples of 16. The whole warp must call it, and counts as one sender.
INLINE void copy_bulk(void *shared, const void *global, int bytes, Signal *signal);
#endif

// sums[16 x 8] += a b, where a row of a and a column of b are 8 words of 2, 4 or 8 numbers each. Lane 4g + t holds:
//   a.x, a.y: word t of rows g and g + 8; a.z, a.w: word t + 4 of those rows
//   b0, b1:   words t and t + 4 of column g
//   sums:     columns 2t, 2t + 1 of row g, then of row g + 8
// The short ones take only the first four words.
INLINE void mma_bf16(float sums[4], Words a, uint32_t b0, uint32_t b1);
INLINE void mma_f16(float sums[4], Words a, uint32_t b0, uint32_t b1);
INLINE void mma_int8(int sums[4], Words a, uint32_t b0, uint32_t b1);
INLINE void mma_int8_short(int sums[4], Words a, uint32_t b0);
#if BLOCK_SCALED
INLINE void mma_fp8_short(float sums[4], Words a, uint32_t b0);
// Lane 4g has the scales of row g and of column g, and lane 4g + 1 those of row g + 8: an E8M0 in the low byte, or four
// E4M3s. For the first two, b is E4M3. An E2M3 fills the low bits of a byte.
INLINE void mma_mxfp6(float sums[4], Words a, uint32_t b0, uint32_t b1, uint32_t a_scale, uint32_t b_scale);
INLINE void mma_mxfp8(float sums[4], Words a, uint32_t b0, uint32_t b1, uint32_t a_scale, uint32_t b_scale);
INLINE void mma_nvfp4(float sums[4], Words a, uint32_t b0, uint32_t b1, uint32_t a_scale, uint32_t b_scale);
#endif

#if WARPGROUPS
// Four warps, each with its own a: sums[16 x 64] += a b, in the background, with b described in shared memory.
INLINE void publish_to_warpgroups(void); // makes this thread's copies visible to warpgroup instructions
INLINE void warpgroup_begin(void);
INLINE void warpgroup_mma(float sums[PANEL_SUMS], Words a, uint64_t descriptor);
INLINE void warpgroup_commit(void);
INLINE void warpgroup_await(int groups_left);
INLINE void hold_sum(float *sum); // keeps the compiler from moving or reusing a register before this point
INLINE void hold_operand(Words a);
#else
// Lanes 8i to 8i + 7 name the 16-byte rows of matrix i. Lane 4g + t gets word t of each matrix's row g.
INLINE Words load_matrices(const void *shared);
#endif
#endif

#include PLATFORM

INLINE int lane_index(void) { return thread_index() & (WARP - 1); }
INLINE int warp_index(void) { return (unsigned)thread_index() / WARP; }
INLINE int warp_count(void) { return (unsigned)thread_count() / WARP; }
INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (unsigned)(a + b - 1) / (unsigned)b; }
INLINE float exact_power(int exponent) { return __builtin_bit_cast(float, (F32_BIAS + exponent) << F32_MANTISSA); }
INLINE float exponential(float x) { return power_of_2(x * LOG2_E); }
INLINE float sigmoid(float x) { return reciprocal(1 + exponential(-x)); }
INLINE uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
INLINE float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

INLINE float activate(int activation, float x) {
    const float twice_root = 1.59576912f; // 2 sqrt(2 / pi), as (1 + tanh y) / 2 is the sigmoid of 2y
    const float gate = sigmoid(activation == ACTIVATION_GELU ? twice_root * (x + 0.044715f * x * x * x) : x);
    return activation == ACTIVATION_SIGMOID ? gate : x * gate;
}

INLINE float activate_any(int activation, float x) {
    if (activation == ACTIVATION_RELU2)
        return x < 0 ? 0 : x * x;
    return activation == ACTIVATION_LINEAR ? x : activate(activation, x);
}

// ln(1 + e) for e from 0 to 1. It is 2 atanh(e / (2 + e)), whose series keeps its precision for a small e.
INLINE float small_logarithm(float e) {
    const float z = e * reciprocal(2 + e);
    float series = 0;
    UNROLL
    for (int odd = 15; odd > 0; odd -= 2)
        series = series * z * z + 2.0f / odd;
    return z * series;
}

INLINE float softplus(float x) {
    const float rest = small_logarithm(exponential(-__builtin_fabsf(x)));
    return __builtin_fmaxf(x, 0) + rest;
}

// Sums `value` over each run of `lanes` neighbouring lanes.
INLINE float sum_lanes(float value, int lanes) {
    UNROLL
    for (int step = 1; step < lanes; step *= 2)
        value += shuffle_xor(value, step);
    return value;
}

INLINE float norm_factor(Source source, float squares) {
    return source.gain ? inverse_root(squares * reciprocal(source.width) + source.epsilon) : 1;
}

#if !RDNA
// One thread of each block waits here for the others, which all run at once. Their steps add up to the counter's top
// bit, so it needs no reset.
INLINE void meet_grid(uint32_t *counter) {
    const uint32_t top = 1u << 31, step = block_index(X) ? 1 : top - (block_count(X) - 1);
    uint32_t now = announce(counter, step);
    for (const uint32_t before = now - step; !((now ^ before) & top);)
        now = poll(counter);
}
#endif

// Prefetches a range of bytes. The whole warp must call it.
INLINE void prefetch_all(const void *start, int bytes) {
    ROLLED
    for (int at = lane_index() * CACHE_LINE; at < bytes; at += WARP * CACHE_LINE)
        prefetch((const uint8_t *)start + at);
}
