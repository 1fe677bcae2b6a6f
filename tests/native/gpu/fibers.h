// What the emulator offers to kernels.
#pragma once
#include <stdint.h>
#pragma GCC visibility push(default)

typedef struct {
    int thread, threads, block[3], grid[3];
    uint8_t *shared;
} Running;
extern Running running;

// One lane's operands and results in an instruction of the whole warp.
typedef struct {
    uint32_t a[4], b[2];
    float *sums;
    const void *row;
} Operands;

typedef enum {
    SYNC_WARP,
    SHUFFLE_XOR,
    MMA_BF16,
    MMA_F16,
    LOAD_MATRICES,
    WARPGROUP_MMA,
    WARPGROUP_COMMIT,
    WARPGROUP_AWAIT
} Instruction;

void emulate_warp(Instruction instruction, Operands *operands);
void emulate_barrier(void);
void emulate_copy(void *shared, const void *global, int bytes);
void emulate_commit(void);
void emulate_await(int groups_left);
void emulate_pause(void);
void emulate_prepare_signal(void *signal, int senders);
void emulate_signal(void *signal);
void emulate_await_signal(void *signal, int round_parity);
float from_f16(uint16_t bits);
uint16_t to_f16(float value);

#pragma GCC visibility pop

static inline float from_bf16(uint16_t bits) { return __builtin_bit_cast(float, (uint32_t)bits << 16); }
