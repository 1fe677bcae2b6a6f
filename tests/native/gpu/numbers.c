#include "fibers.h"
#include <math.h>

static float small_float(uint32_t code, int exponent_bits, int mantissa_bits) {
    const int exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1),
              mantissa = code & ((1 << mantissa_bits) - 1);
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const float unit = __builtin_bit_cast(float, (127 + (exponent ? exponent : 1) - bias - mantissa_bits) << 23);
    const float size = (exponent ? mantissa + (1 << mantissa_bits) : mantissa) * unit;
    return code >> (exponent_bits + mantissa_bits) & 1 ? -size : size;
}

float from_f16(uint16_t bits) {
    if ((bits & 0x7C00) == 0x7C00)
        return bits & 1023 ? NAN : bits >> 15 ? -INFINITY : INFINITY;
    return small_float(bits, 5, 10);
}

uint16_t to_f16(float value) {
    int sign = signbit(value) ? 0x8000 : 0, exponent;
    if (!(fabsf(value) < 65520))
        return sign | (isnan(value) ? 0x7FFF : 0x7C00);
    frexpf(fmaxf(fabsf(value), 0x1p-14f), &exponent);
    // The rounded significand's leading bit, or its carry, adds to the exponent field.
    return sign | (((exponent + 13) << 10) + (int)rintf(ldexpf(fabsf(value), 11 - exponent)));
}

float number_value(Number number, uint32_t code) {
    switch (number) {
    case F16:
        return from_f16(code);
    case BF16:
        return from_bf16(code);
    case S8:
        return (int8_t)code;
    case FLOAT_E4M3:
        return (code & 0x7F) == 0x7F ? NAN : small_float(code, 4, 3);
    case FLOAT_E2M3:
        return code & 0xC0 ? NAN : small_float(code, 2, 3); // the manual wants its padding to be zero
    case FLOAT_E2M1:
        return small_float(code, 2, 1);
    case UE4M3:
        return code & 0x80 ? NAN : number_value(FLOAT_E4M3, code);
    case UE8M0:
        return code == 0xFF ? NAN : ldexpf(1, (int)code - 127);
    case UNSCALED:
        break;
    }
    return 1;
}
