#include "instructions.h"
#include <math.h>
#include <string.h>

enum { M = 16, K = 16, WARPGROUP_N = 64, MOST_PENDING = 16 };

float from_f16(uint16_t bits) {
    int exponent = bits >> 10 & 31, mantissa = bits & 1023;
    float size = exponent == 31 ? (mantissa ? NAN : INFINITY)
                 : exponent     ? (1024 + mantissa) * 0x1p-25f * (1 << exponent)
                                : mantissa * 0x1p-24f;
    return bits >> 15 ? -size : size;
}

uint16_t to_f16(float value) {
    int sign = signbit(value) ? 0x8000 : 0, exponent;
    if (!(fabsf(value) < 65520))
        return sign | (isnan(value) ? 0x7FFF : 0x7C00);
    frexpf(fmaxf(fabsf(value), 0x1p-14f), &exponent);
    // The rounded significand's leading bit, or its carry, adds to the exponent field.
    return sign | (((exponent + 13) << 10) + (int)rintf(ldexpf(fabsf(value), 11 - exponent)));
}

static float number(uint32_t pair, int index, bool is_f16) {
    uint16_t bits = pair >> 16 * index;
    return is_f16 ? from_f16(bits) : from_bf16(bits);
}

static inline void multiply(const Operands lanes[LANES], float b[K][WARPGROUP_N], int columns, bool is_f16) {
    float a[M][K], product[M][WARPGROUP_N];
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < 8; i++)
            a[lane / 4 + (i & 2) * 4][lane % 4 * 2 + (i & 1) + (i & 4) * 2] =
                number(lanes[lane].a[i / 2], i & 1, is_f16);
    for (int row = 0; row < M; row++) {
        memset(product[row], 0, columns * sizeof(float));
        for (int k = 0; k < K; k++)
            for (int column = 0; column < columns; column++)
                product[row][column] += a[row][k] * b[k][column];
    }
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < columns / 2; i++)
            lanes[lane].sums[i] += product[lane / 4 + (i & 2) * 4][i / 4 * 8 + lane % 4 * 2 + (i & 1)];
}

static void mma(Operands *lanes[LANES], bool is_f16) {
    Operands copies[LANES];
    float b[K][WARPGROUP_N];
    for (int lane = 0; lane < LANES; lane++) {
        copies[lane] = *lanes[lane];
        for (int i = 0; i < 4; i++)
            b[lane % 4 * 2 + (i & 1) + (i & 2) * 4][lane / 4] = number(lanes[lane]->b[i / 2], i & 1, is_f16);
    }
    multiply(copies, b, 8, is_f16);
}

// Only K-major operands with the 128-byte swizzle, in which address bits 7 to 9 are xored into bits 4 to 6.
static bool warpgroup_mma(const Operands lanes[LANES]) {
    const unsigned field = 0x3FFF, start = (lanes[0].b[0] & field) << 4, stride = (lanes[0].b[1] & field) << 4;
    float b[K][WARPGROUP_N];
    if (lanes[0].b[1] >> 30 != 1)
        return false;
    for (int column = 0; column < WARPGROUP_N; column++) {
        for (int k = 0; k < K; k++) {
            unsigned address = start + column / 8 * stride + column % 8 * 128 + 2 * k;
            b[k][column] = from_bf16(*(const uint16_t *)(running.shared + (address ^ (address >> 3 & 0x70))));
        }
    }
    multiply(lanes, b, WARPGROUP_N, false);
    return true;
}

// A warp's warpgroup products happen at the last moment, when they are awaited.
typedef struct {
    Operands operands[MOST_PENDING][LANES];
    unsigned groups[MOST_PENDING], group, issued, done;
} Pending;

bool execute(Instruction instruction, Operands *lanes[LANES]) {
    static Pending of_warps[LANES];
    Pending *pending = &of_warps[running.thread / LANES];
    bool valid = true;
    switch (instruction) {
    case SYNC_WARP:
        break;
    case SHUFFLE_XOR:
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane]->b[0] = lanes[lane ^ lanes[lane]->a[1]]->a[0];
        break;
    case MMA_BF16:
    case MMA_F16:
        mma(lanes, instruction == MMA_F16);
        break;
    case LOAD_MATRICES:
        for (int lane = 0; lane < LANES; lane++) {
            valid &= (uintptr_t)lanes[lane]->row % 16 == 0;
            for (int i = 0; i < 4; i++)
                lanes[lane]->a[i] = ((const uint32_t *)lanes[8 * i + lane / 4]->row)[lane % 4];
        }
        break;
    case WARPGROUP_MMA:
        valid = pending->issued - pending->done < MOST_PENDING;
        for (int lane = 0; lane < LANES; lane++)
            pending->operands[pending->issued % MOST_PENDING][lane] = *lanes[lane];
        pending->groups[pending->issued++ % MOST_PENDING] = pending->group;
        break;
    case WARPGROUP_COMMIT:
        pending->group++;
        break;
    case WARPGROUP_AWAIT:
        while (pending->done != pending->issued &&
               pending->group - pending->groups[pending->done % MOST_PENDING] > lanes[0]->a[0])
            valid &= warpgroup_mma(pending->operands[pending->done++ % MOST_PENDING]);
        break;
    }
    return valid;
}
