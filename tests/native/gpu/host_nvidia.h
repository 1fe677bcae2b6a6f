// NVIDIA's side of primitives.h on the host, as the PTX manual defines its instructions.
#pragma once

INLINE int thread_index(void) { return running.thread; }
INLINE int thread_count(void) { return running.threads; }
INLINE int block_index(int axis) { return running.block[axis]; }
INLINE int block_count(int axis) { return running.grid[axis]; }
INLINE uint8_t *shared_memory(void) { return running.shared; }
INLINE uint32_t shared_offset(const void *shared) { return (const uint8_t *)shared - running.shared; }

INLINE void sync_block(void) { emulate_barrier(); }
INLINE void sync_warps(int barrier, int threads) { emulate_named_barrier(barrier, threads); }
INLINE void sync_warp(void) { emulate_warp(SYNC_WARP, 0); }
INLINE void fence_device(void) {}
INLINE int uniform(int value) { return read_lane(value, 0); }
INLINE int afresh(int value) { return value; }
INLINE int count_up(int *counter) { return (*counter)++; }
INLINE void add_to(float *sum, float value) { *sum += value; }
INLINE void replace_bits(uint32_t *word, uint32_t mask, uint32_t bits) { *word = (*word & ~mask) | bits; }
INLINE void let_next_kernel_start(void) {}
INLINE void await_inputs(void) {}

INLINE uint32_t announce(uint32_t *counter, uint32_t step) { return emulate_progress(), *counter += step; }

INLINE uint32_t poll(const uint32_t *counter) {
    emulate_pause();
    return *counter;
}

INLINE float shuffle_xor(float value, int lanes) {
    return __builtin_bit_cast(float, read_lane(__builtin_bit_cast(uint32_t, value), running.thread % WARP ^ lanes));
}

INLINE int warp_maximum(int value) {
    for (int step = 1; step < WARP; step *= 2) {
        const int other = read_lane(value, running.thread % WARP ^ step);
        value = other > value ? other : value;
    }
    return value;
}

INLINE bool is_first_lane_with(bool condition) {
    return warp_maximum(condition ? -(running.thread % WARP) : -WARP) == -(running.thread % WARP);
}

INLINE void post_word(float *to, uint32_t bits, bool is_wanted) {
    if (is_wanted)
        *(volatile Word *)to = bits, emulate_progress();
}

INLINE float peek_word(const float *from) { return *(const volatile float *)from; }
INLINE Quad peek_quad(const float *from) { return *(const volatile Quad *)from; }
INLINE void idle(void) { emulate_pause(); }

INLINE void copy_16(void *shared, const void *global) { emulate_copy(shared, global, 16); }
INLINE void commit_copies(void) { emulate_commit(); }
INLINE void await_copies(int groups_left) { emulate_await(groups_left); }
INLINE void prefetch(const void *global) { (void)*(const volatile uint8_t *)global; }

INLINE void prepare_signal(Signal *signal, int senders) { emulate_prepare_signal(signal, senders); }
INLINE void send_signal(Signal *signal) { emulate_signal(signal); }
INLINE void signal_copies(Signal *signal) { emulate_signal_copies(signal); }
INLINE bool has_ended(Signal *signal, int round_parity) { return emulate_has_ended(signal, round_parity); }
INLINE void await_signal(Signal *signal, int round_parity) { emulate_await_signal(signal, round_parity); }

#if BULK_COPIES
INLINE void copy_bulk(void *shared, const void *global, int bytes, Signal *signal) {
    if (running.thread % WARP == 0) {
        emulate_copy(shared, global, bytes);
        emulate_signal_copies(signal);
    }
}
#endif

INLINE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        uint8_t byte = ((uint64_t)high << 32 | low) >> 8 * (selector & 7);
        result |= (uint32_t)(selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
    }
    return result;
}

INLINE int dot_int8(uint32_t a, uint32_t b, int sum) { return dot_bytes(a, b, sum); }
INLINE uint32_t pack_bf16(float low, float high) { return to_bf16(low) | (uint32_t)to_bf16(high) << 16; }
INLINE uint32_t pack_f16(float low, float high) { return to_f16(low) | (uint32_t)to_f16(high) << 16; }
INLINE float widen_f16(uint16_t bits) { return from_f16(bits); }

INLINE uint32_t multiply_bf16(uint32_t pair, uint32_t factors) {
    return pack_bf16(from_bf16(pair) * from_bf16(factors), from_bf16(pair >> 16) * from_bf16(factors >> 16));
}

INLINE uint32_t scale_f16(uint32_t pair, uint32_t zeros, uint32_t factors) {
    return pack_f16((widen_f16(pair) - widen_f16(zeros)) * widen_f16(factors),
                    (widen_f16(pair >> 16) - widen_f16(zeros >> 16)) * widen_f16(factors >> 16));
}

INLINE float power_of_2(float x) { return __builtin_exp2f(x); }
INLINE float reciprocal(float x) { return 1 / x; }
INLINE float inverse_root(float x) { return 1 / __builtin_sqrtf(x); }
INLINE float sine(float x) { return __builtin_sinf(x); }
INLINE float cosine(float x) { return __builtin_cosf(x); }

#define MATRIX(instruction, b0, b1, a_scale, b_scale, ...)                                                             \
    emulate_warp(instruction,                                                                                          \
                 &(Operands){{__VA_ARGS__}, {a.x, a.y, a.z, a.w}, {b0, b1}, {a_scale, b_scale}, (float *)sums, 0})
#define PLAIN_MMA(b1, number, k) MATRIX(MMA, b0, b1, 0, 0, number, number, k, UNSCALED)
#define SCALED_MMA(...) MATRIX(MMA, b0, b1, a_scale, b_scale, __VA_ARGS__)

INLINE void mma_bf16(float sums[4], Words a, uint32_t b0, uint32_t b1) { PLAIN_MMA(b1, BF16, 16); }
INLINE void mma_f16(float sums[4], Words a, uint32_t b0, uint32_t b1) { PLAIN_MMA(b1, F16, 16); }
INLINE void mma_int8(int sums[4], Words a, uint32_t b0, uint32_t b1) { PLAIN_MMA(b1, S8, 32); }
INLINE void mma_int8_short(int sums[4], Words a, uint32_t b0) { PLAIN_MMA(0, S8, 16); }

#if BLOCK_SCALED
INLINE void mma_fp8_short(float sums[4], Words a, uint32_t b0) { PLAIN_MMA(0, FLOAT_E4M3, 16); }

INLINE void mma_mxfp6(float sums[4], Words a, uint32_t b0, uint32_t b1, uint32_t a_scale, uint32_t b_scale) {
    SCALED_MMA(FLOAT_E2M3, FLOAT_E4M3, 32, UE8M0);
}

INLINE void mma_mxfp8(float sums[4], Words a, uint32_t b0, uint32_t b1, uint32_t a_scale, uint32_t b_scale) {
    SCALED_MMA(FLOAT_E4M3, FLOAT_E4M3, 32, UE8M0);
}

INLINE void mma_nvfp4(float sums[4], Words a, uint32_t b0, uint32_t b1, uint32_t a_scale, uint32_t b_scale) {
    SCALED_MMA(FLOAT_E2M1, FLOAT_E2M1, 64, UE4M3);
}
#endif

#if WARPGROUPS
INLINE void publish_to_warpgroups(void) {}
INLINE void warpgroup_begin(void) {}
INLINE void warpgroup_commit(void) { emulate_warp(WARPGROUP_COMMIT, 0); }
INLINE void warpgroup_await(int groups_left) { emulate_warp(WARPGROUP_AWAIT, &(Operands){.a = {groups_left}}); }
INLINE void hold_sum(float *sum) { (void)sum; }
INLINE void hold_operand(Words a) { (void)a; }

INLINE void warpgroup_mma(float sums[PANEL_SUMS], Words a, uint64_t descriptor) {
    MATRIX(WARPGROUP_MMA, descriptor, descriptor >> 32, 0, 0, BF16, BF16, 16, UNSCALED);
}
#else
INLINE Words load_matrices(const void *shared) {
    Operands operands = {.row = shared};
    emulate_warp(LOAD_MATRICES, &operands);
    return (Words){operands.a[0], operands.a[1], operands.a[2], operands.a[3]};
}
#endif
