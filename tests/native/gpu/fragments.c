#include "fragments.h"
#include <string.h>

enum { M = 16, MOST_K = 64, MOST_N = 64, WARPGROUP_K = 16 };

typedef struct {
    float a[M][MOST_K], b[MOST_K][MOST_N], sums[M][MOST_N];
} Matrices;

static int bits_in(Number number) { return number == F16 || number == BF16 ? 16 : number == FLOAT_E2M1 ? 4 : 8; }

// Number `index` of a lane's registers.
static float element(const uint32_t *words, int index, Number number) {
    const int bits = bits_in(number), at = index * bits;
    return number_value(number, words[at / 32] >> at % 32 & ((1 << bits) - 1));
}

static inline void multiply(Matrices *m, int first, int last, int columns) {
    for (int row = 0; row < M; row++) {
        memset(m->sums[row], 0, columns * sizeof(float));
        for (int k = first; k < last; k++)
            for (int column = 0; column < columns; column++)
                m->sums[row][column] += m->a[row][k] * m->b[k][column];
    }
}

// The sums of bytes are small enough to be exact in an F32.
static void add(const Operands *lane, int index, float sum) {
    if (lane->product.a == S8)
        ((int32_t *)lane->sums)[index] += (int32_t)sum;
    else
        lane->sums[index] += sum;
}

// NVIDIA's: a lane is thread t of group g. Its registers are for rows g and g + 8 in turn, and the second two are for
// the second half of k.
static void read_a(Matrices *m, const Operands *own, int g, int t) {
    const MatrixProduct product = own->product;
    const int each = 32 / bits_in(product.a);
    for (int i = 0; i < M * product.k / LANES; i++)
        m->a[g + i / each % 2 * 8][t * each + i % each + i / each / 2 * product.k / 2] = element(own->a, i, product.a);
}

static int sum_row(int lane, int i) { return lane / 4 + (i & 2) * 4; }
static int sum_column(int lane, int i) { return i / 4 * 8 + lane % 4 * 2 + (i & 1); }

// With the selectors {0, 0}: threads 0 and 1 of a group give a's scales, thread 0 gives b's, and bytes count from 0.
static float scale_of(Operands *lanes[LANES], int row, int column, int block) {
    const Number number = lanes[0]->product.scales;
    const uint32_t a = lanes[row % 8 * 4 + row / 8]->scales[0], b = lanes[column * 4]->scales[1];
    return number_value(number, a >> 8 * block & 0xFF) * number_value(number, b >> 8 * block & 0xFF);
}

bool mma(Operands *lanes[LANES]) {
    const MatrixProduct product = lanes[0]->product;
    const int each = 32 / bits_in(product.b), blocks = product.scales == UE4M3 ? 4 : 1;
    Matrices m;
    for (int lane = 0; lane < LANES; lane++) {
        read_a(&m, lanes[lane], lane / 4, lane % 4);
        for (int i = 0; i < 8 * product.k / LANES; i++)
            m.b[lane % 4 * each + i % each + i / each * product.k / 2][lane / 4] =
                element(lanes[lane]->b, i, product.b);
    }
    for (int block = 0; block < blocks; block++) {
        multiply(&m, block * product.k / blocks, (block + 1) * product.k / blocks, 8);
        for (int i = 0; i < 4 * LANES; i++) {
            const int row = sum_row(i / 4, i % 4), column = sum_column(i / 4, i % 4);
            const float sum = m.sums[row][column];
            add(lanes[i / 4], i % 4, product.scales == UNSCALED ? sum : sum * scale_of(lanes, row, column, block));
        }
    }
    return true;
}

// Only K-major operands with the 128-byte swizzle, in which address bits 7 to 9 are xored into bits 4 to 6.
bool warpgroup_mma(const Operands lanes[LANES]) {
    const unsigned field = 0x3FFF, start = (lanes[0].b[0] & field) << 4, stride = (lanes[0].b[1] & field) << 4;
    Matrices m;
    if (lanes[0].b[1] >> 30 != 1)
        return false;
    for (int lane = 0; lane < LANES; lane++)
        read_a(&m, &lanes[lane], lane / 4, lane % 4);
    for (int column = 0; column < MOST_N; column++) {
        for (int k = 0; k < WARPGROUP_K; k++) {
            unsigned address = start + column / 8 * stride + column % 8 * 128 + 2 * k;
            m.b[k][column] = from_bf16(*(const uint16_t *)(running.shared + (address ^ (address >> 3 & 0x70))));
        }
    }
    multiply(&m, 0, WARPGROUP_K, MOST_N);
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < MOST_N / 2; i++)
            lanes[lane].sums[i] += m.sums[sum_row(lane, i)][sum_column(lane, i)];
    return true;
}

// RDNA3 wants the same operands in both halves of the wave. RDNA4 splits k between them, in runs of 64 bits.
bool wmma(Operands *lanes[LANES], int generation) {
    const Number number = lanes[0]->product.a;
    const int run = 64 / bits_in(number);
    Matrices m;
    for (int lane = 0; lane < LANES; lane++) {
        const Operands *own = lanes[lane], *twin = lanes[lane ^ M];
        if (generation == 3 && (memcmp(own->a, twin->a, sizeof own->a) || memcmp(own->b, twin->b, sizeof own->b)))
            return false;
        for (int i = 0; i < (generation == 4 ? M / 2 : lane < M ? M : 0); i++) {
            const int k = generation == 3 ? i : (i / run * 2 + lane / M) * run + i % run;
            m.a[lane % M][k] = element(own->a, i, number), m.b[k][lane % M] = element(own->b, i, number);
        }
    }
    multiply(&m, 0, M, M);
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < 8; i++)
            add(lanes[lane], i, m.sums[generation == 3 ? 2 * i + lane / M : lane / M * 8 + i][lane % M]);
    return true;
}
