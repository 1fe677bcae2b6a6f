// The reference back end: every storage is decoded to floats, and activations are never rounded.
#include "cpu/kernels.h"

mx_kernel_pair mx_kernels_for(mx_storage storage) {
    (void)storage;
    return (mx_kernel_pair){&mx_float_decode, &mx_float_prefill};
}
