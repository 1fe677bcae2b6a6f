// Stands in for the compiler's header, so that the x86 kernels build on SIMDe's portable versions of the intrinsics.
#pragma once
#pragma clang system_header

// SIMDe takes what the host does have from the real header.
#if defined(__x86_64__)
#include_next <immintrin.h>
#else
#define __IMMINTRIN_H
#endif

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 gives this alias the arguments of the masked form.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe lacks this one: to nearest with ties to even, subnormal numbers as zero, and `low` first.
#define _mm512_cvtne2ps_pbh(high, low)                                                                                 \
    ({                                                                                                                 \
        const __typeof__(low) both[2] = {low, high};                                                                   \
        uint16_t __attribute__((vector_size(64))) rounded;                                                             \
        for (int lane = 0; lane < 32; lane++) {                                                                        \
            float value = both[lane / 16][lane % 16];                                                                  \
            uint32_t bits = __builtin_bit_cast(uint32_t, value);                                                       \
            rounded[lane] = value != value         ? bits >> 16 | 0x40                                                 \
                            : !(bits & 0x7f800000) ? bits >> 16 & 0x8000                                               \
                                                   : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;                         \
        }                                                                                                              \
        rounded;                                                                                                       \
    })
