// The reference back end: every storage is decoded to floats, and activations are never rounded.
#include "cpu/stock/types.h"

mx_kernel mx_kernel_for(mx_storage storage, bool is_prefill) {
    return is_stock(storage) ? mx_stock_floats : is_prefill ? mx_float_prefill : mx_float_decode;
}

double mx_repeat_integer_products(int rounds) { return mx_repeat_float_products(rounds); }
