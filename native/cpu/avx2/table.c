// The AVX2 back end: integer kernels with 8-bit activations where the format has one, and floats elsewhere.
#include "avx2.h"

const mx_kernel *mx_decode_kernel(mx_storage storage) {
    switch (storage) {
    case MX_MXFP6_TILE:
        return &mx_mxfp6_decode;
    case MX_NVFP4_TILE:
        return &mx_nvfp4_decode;
    case MX_MXFP4_TILE:
        return &mx_mxfp4_decode;
    default:
        return &mx_float_decode;
    }
}

const mx_kernel *mx_prefill_kernel(mx_storage storage) {
    switch (storage) {
    case MX_MXFP6_TILE:
        return &mx_mxfp6_prefill;
    case MX_NVFP4_TILE:
        return &mx_nvfp4_prefill;
    case MX_MXFP4_TILE:
        return &mx_mxfp4_prefill;
    default:
        return &mx_float_prefill;
    }
}
