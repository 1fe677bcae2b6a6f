// The tuned back ends. Activations are rounded to 8 bits for weights of up to 6 bits, to 16 for Q8_0, and otherwise
// not.
#include "cpu/stock/types.h"
#include "tuned.h"
#include "unpack.h"

static mx_kernel prefill_kernel(mx_storage storage) {
#if defined(MX_BF16)
    return mx_bf16_prefill(storage);
#elif defined(MX_I8MM)
    return mx_i8mm_prefill(storage);
#else
    return mx_lane_prefill(storage);
#endif
}

mx_kernel mx_kernel_for(mx_storage storage, bool is_prefill) {
    switch (storage) {
    case MX_F32_PLAIN:
    case MX_F16_PLAIN:
    case MX_BF16_PLAIN:
        return is_prefill ? mx_float_prefill : mx_float_decode;
        STOCK_CASES
        return mx_stock_kernel(storage, is_prefill);
    case MX_Q8_0_GGML:
        return mx_q8_0_kernel(is_prefill);
    case MX_MXFP8_TILE:
    case MX_MXFP8_CPU:
        return mx_mxfp8_kernel(storage, is_prefill);
    case MX_MXFP6_TILE:
    case MX_NVFP4_TILE:
    case MX_MXFP4_TILE:
    case MX_MXFP6_CPU:
    case MX_NVFP4_CPU:
    case MX_MXFP4_CPU:
    case MX_NVFP4_GGML:
    case MX_MXFP4_GGML:
        if (is_prefill)
            return prefill_kernel(storage);
        return IN_QUADS(storage) ? mx_quad_decode() : mx_lane_decode(storage);
    }
    __builtin_unreachable(); // With no default, a storage that lacks a case does not compile.
}

double mx_repeat_integer_products(int rounds) {
#if defined(MX_I8MM)
    return mx_repeat_i8mm_products(rounds);
#else
    enum { SUMS = 12 };
    words sums[SUMS] = {0}, weights = {0}, x = opaque(weights + 1);
    for (int round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < SUMS; i++)
            sums[i] = opaque(add_dot(sums[i], weights = opaque(weights), x));
    }
    UNROLL
    for (int i = 1; i < SUMS; i++)
        sums[0] += sums[i];
    volatile uint32_t kept = __builtin_reduce_add(sums[0]);
    (void)kept;
    return (double)rounds * SUMS * VECTOR_BYTES;
#endif
}
