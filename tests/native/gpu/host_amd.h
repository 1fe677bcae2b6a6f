// The compiler's builtins for RDNA, as AMD's manuals define their instructions, so that amd.h itself runs on the host.
#pragma once

#define dynamic_shared (*shared_of_block())
static __attribute__((unused, aligned(1024), address_space(3))) uint8_t (*shared_of_block(void))
    [] { return (__attribute__((address_space(3))) uint8_t (*)[])(uintptr_t)running.shared; }

INLINE uintptr_t hidden_arguments(void) {
    static uint32_t words[5]; // three counts of blocks, then a block's three sizes in 16 bits each
    for (int axis = 0; axis < 3; axis++)
        words[axis] = running.grid[axis];
    words[3] = running.threads | 1 << 16, words[4] = 1;
    return (uintptr_t)words;
}

// v_perm_b32. Choices from 8 on give signs and constants, which the kernels have no use for.
INLINE uint32_t pick_bytes(uint32_t first, uint32_t second, uint32_t choices) {
    uint32_t result = 0;
    if (choices & 0xF8F8F8F8)
        __builtin_trap();
    for (int i = 0; i < 4; i++)
        result |= (uint32_t)(uint8_t)(((uint64_t)first << 32 | second) >> 8 * (choices >> 8 * i & 7)) << 8 * i;
    return result;
}

INLINE uint32_t from_other_row(uint32_t value, uint64_t choices) {
    const int lane = running.thread % WARP;
    return read_lane(value, (~lane & 16) + (choices >> lane % 16 * 4 & 15));
}

#define __builtin_amdgcn_workitem_id_x() running.thread
#define __builtin_amdgcn_workgroup_id_x() running.block[0]
#define __builtin_amdgcn_workgroup_id_y() running.block[1]
#define __builtin_amdgcn_workgroup_id_z() running.block[2]
#define __builtin_amdgcn_implicitarg_ptr hidden_arguments
#define __builtin_amdgcn_fence(order, scope) (void)0
#define __builtin_amdgcn_sched_barrier(mask) (void)0
#define __builtin_amdgcn_s_barrier emulate_barrier
#define __builtin_amdgcn_wave_barrier() emulate_warp(SYNC_WARP, 0)
#define __builtin_amdgcn_readfirstlane(value) read_lane(value, 0)
#define __builtin_amdgcn_ds_bpermute(address, value) read_lane(value, (address) / 4 % WARP)
#define __builtin_amdgcn_permlanex16(old, value, low, high, inactive, bound)                                           \
    from_other_row(value, (uint64_t)(high) << 32 | (low))
#define __builtin_amdgcn_perm pick_bytes
#define __builtin_amdgcn_sudot4(a_signed, a, b_signed, b, sum, clamp)                                                  \
    ((a_signed) && (b_signed) && !(clamp) ? dot_bytes(a, b, sum) : 0)
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_rcpf(x) (1 / (x))
#define __builtin_amdgcn_rsqf(x) (1 / __builtin_sqrtf(x))
#define __builtin_amdgcn_sinf(turns) __builtin_sinf((turns) * 6.28318531f)
#define __builtin_amdgcn_cosf(turns) __builtin_cosf((turns) * 6.28318531f)

#define EMULATE_WMMA(number, left, right, start)                                                                       \
    ({                                                                                                                 \
        const __typeof__(left) a_ = left, b_ = right;                                                                  \
        __typeof__(start) sums_ = start;                                                                               \
        Operands operands = {.product = {number, number, 16, UNSCALED}, .sums = (float *)&sums_};                      \
        __builtin_memcpy(operands.a, &a_, sizeof a_), __builtin_memcpy(operands.b, &b_, sizeof b_);                    \
        emulate_warp(RDNA == 3 ? WMMA_RDNA3 : WMMA_RDNA4, &operands);                                                  \
        sums_;                                                                                                         \
    })
#define EMULATE_INTEGER_WMMA(a_signed, a, b_signed, b, sums, clamp)                                                    \
    ((a_signed) && (b_signed) && !(clamp) ? EMULATE_WMMA(S8, a, b, sums) : sums)

#if RDNA == 3
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(...) EMULATE_WMMA(BF16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(...) EMULATE_WMMA(F16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32 EMULATE_INTEGER_WMMA
#else
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(...) EMULATE_WMMA(BF16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(...) EMULATE_WMMA(F16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(...) EMULATE_WMMA(FLOAT_E4M3, __VA_ARGS__)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12 EMULATE_INTEGER_WMMA
#endif

#include "vendor/amd.h"

// What the host's compiler calls for amd.h's conversions. A number of 16 bits travels in the low half of a float.
float __truncsfbf2(float value) { return __builtin_bit_cast(float, (uint32_t)to_bf16(value)); }
float __truncsfhf2(float value) { return __builtin_bit_cast(float, (uint32_t)to_f16(value)); }
float __extendhfsf2(float half) { return from_f16(__builtin_bit_cast(uint32_t, half)); }
