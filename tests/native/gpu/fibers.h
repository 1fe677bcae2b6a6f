// What the emulator offers to kernels.
#pragma once
#include <stdint.h>
#pragma GCC visibility push(default)

typedef struct {
    int thread, threads, block[3], grid[3];
    uint8_t *shared;
} Running;
extern Running running;

typedef enum { UNSCALED, F16, BF16, S8, FLOAT_E4M3, FLOAT_E2M3, FLOAT_E2M1, UE4M3, UE8M0 } Number;

typedef struct {
    Number a, b;
    int k;
    Number scales;
} MatrixProduct;

// One lane's operands and results in an instruction of the whole warp.
typedef struct {
    MatrixProduct product;
    uint32_t a[8], b[8], scales[2];
    float *sums;
    const void *row;
} Operands;

typedef enum {
    SYNC_WARP,
    READ_LANE,
    MMA,
    WMMA_RDNA3,
    WMMA_RDNA4,
    LOAD_MATRICES,
    WARPGROUP_MMA,
    WARPGROUP_COMMIT,
    WARPGROUP_AWAIT
} Instruction;

void emulate_warp(Instruction instruction, Operands *operands);
void emulate_barrier(void);
void emulate_named_barrier(int barrier, int threads);
void emulate_copy(void *shared, const void *global, int bytes);
void emulate_commit(void);
void emulate_await(int groups_left);
void emulate_pause(void);
void emulate_progress(void); // something has happened that a paused thread may be waiting for
void emulate_prepare_signal(void *signal, int senders);
void emulate_signal(void *signal);
void emulate_signal_copies(void *signal);
int emulate_has_ended(const void *signal, int round_parity);
void emulate_await_signal(void *signal, int round_parity);
float from_f16(uint16_t bits);
uint16_t to_f16(float value);
float number_value(Number number, uint32_t code);

#pragma GCC visibility pop

static inline float from_bf16(uint16_t bits) { return __builtin_bit_cast(float, (uint32_t)bits << 16); }

static inline uint16_t to_bf16(float value) {
    uint32_t bits = __builtin_bit_cast(uint32_t, value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline uint32_t read_lane(uint32_t value, int lane) {
    Operands operands;
    operands.a[0] = value, operands.a[1] = lane;
    emulate_warp(READ_LANE, &operands);
    return operands.b[0];
}

static inline int dot_bytes(uint32_t a, uint32_t b, int sum) {
    for (int at = 0; at < 32; at += 8)
        sum += (int8_t)(a >> at) * (int8_t)(b >> at);
    return sum;
}
