// The reference back end: every storage is decoded to floats, and activations are never rounded.
#include "cpu/kernels.h"

const mx_kernel *mx_decode_kernel(mx_storage storage) {
    (void)storage;
    return &mx_float_decode;
}

const mx_kernel *mx_prefill_kernel(mx_storage storage) {
    (void)storage;
    return &mx_float_prefill;
}
