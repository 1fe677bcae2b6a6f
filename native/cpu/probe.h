// What this CPU and its operating system can run. Built for the baseline, so it is safe to call anywhere.
#pragma once
#include <stdint.h>
#pragma GCC visibility push(default)

enum {
    MX_HAS_AVX2 = 1, // with FMA and the rest of x86-64-v3
    MX_HAS_AVXVNNI = 2,
    MX_HAS_AVX512 = 4, // x86-64-v4: F, BW, CD, DQ and VL
    MX_HAS_AVX512VNNI = 8,
    MX_HAS_AVX512VBMI = 16,
    MX_HAS_AVX512BF16 = 32,
    MX_HAS_DOTPROD = 64,
    MX_HAS_I8MM = 128,
};

// The CPUID results, by leaf and register, and which registers the operating system saves (XCR0).
typedef struct {
    uint32_t basic_c, extended_c, structured_b, structured_c, structured_1_a, saved_state;
} mx_x86_report;

int mx_x86_features(mx_x86_report report);
int mx_features(void);
// The family number of an AMD CPU, such as 0x19 for Zen 3 and 4. It is 0 for any other maker's.
int mx_amd_family(void);

#pragma GCC visibility pop
