// The AVX2 back end. Activations are rounded to 8 bits for 4- and 6-bit weights, to 16 for Q8_0, and otherwise not.
#include "avx2.h"

mx_kernel_pair mx_kernels_for(mx_storage storage) {
    static const mx_kernel_pair TABLE[] = {
        [MX_F32_PLAIN] = {&mx_float_decode, &mx_float_prefill},
        [MX_F16_PLAIN] = {&mx_float_decode, &mx_float_prefill},
        [MX_BF16_PLAIN] = {&mx_float_decode, &mx_float_prefill},
        [MX_Q8_0_GGML] = {&mx_q8_0_decode, &mx_q8_0_prefill},
        [MX_MXFP6_TILE] = {&mx_mxfp6_tile_decode, &mx_mxfp6_prefill},
        [MX_NVFP4_TILE] = {&mx_nvfp4_tile_decode, &mx_fp4_prefill},
        [MX_MXFP4_TILE] = {&mx_mxfp4_tile_decode, &mx_fp4_prefill},
        [MX_MXFP8_TILE] = {&mx_mxfp8_decode, &mx_mxfp8_prefill},
        [MX_MXFP6_CPU] = {&mx_mxfp6_cpu_decode, &mx_mxfp6_prefill},
        [MX_NVFP4_CPU] = {&mx_nvfp4_cpu_decode, &mx_fp4_prefill},
        [MX_MXFP4_CPU] = {&mx_mxfp4_cpu_decode, &mx_fp4_prefill},
        [MX_MXFP8_CPU] = {&mx_mxfp8_decode, &mx_mxfp8_prefill},
        [MX_NVFP4_GGML] = {&mx_nvfp4_ggml_decode, &mx_nvfp4_ggml_prefill},
        [MX_MXFP4_GGML] = {&mx_mxfp4_ggml_decode, &mx_mxfp4_ggml_prefill},
    };
    return TABLE[storage];
}
