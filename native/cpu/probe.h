// What this CPU and its operating system can run. Built for the baseline, so it is safe to call anywhere.
#pragma once
#pragma GCC visibility push(default)

// AVX2, FMA and the rest of x86-64-v3.
int mx_has_avx2(void);

#pragma GCC visibility pop
