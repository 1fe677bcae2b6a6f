// CRC-32 by carry-less multiplication. A CRC is a remainder of polynomials, so 16 bytes can be dropped once their
// product with the right power of x has been added to the 16 that lie a stripe further on.
#include <string.h>

#include "packing.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <wmmintrin.h>

int mx_can_fold(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_PCLMUL;
}

__attribute__((target("pclmul"))) void mx_fold(const uint8_t *bytes, size_t stripes, uint32_t checksum,
                                               uint8_t *folded) {
    enum { LANES = MX_STRIPE_BYTES / sizeof(__m128i) };
    // x^(512 + 32) and x^(512 - 32) modulo CRC-32's polynomial, each as 33 bits in reverse.
    const __m128i powers = {0x154442BD4, 0x1C6E41596};
    __m128i sums[LANES];
    memcpy(sums, bytes, sizeof sums);
    sums[0][0] ^= ~checksum;
    for (size_t stripe = 1; stripe < stripes; stripe++)
        for (int lane = 0; lane < LANES; lane++) {
            __m128i next = _mm_loadu_si128((const __m128i_u *)bytes + stripe * LANES + lane), sum = sums[lane];
            sums[lane] = next ^ _mm_clmulepi64_si128(sum, powers, 0x00) ^ _mm_clmulepi64_si128(sum, powers, 0x11);
        }
    memcpy(folded, sums, sizeof sums);
}
#else
int mx_can_fold(void) { return 0; }
#endif
