// MXFP8 kernels. E4M3 spans more than 16-bit integers do, so codes become floats. Moved into a float's own fields, a
// code is worth 2^-120 times its value, subnormals included; the activations make up for most of that beforehand.
#include "avx2.h"

enum { TOGETHER = 4, VECTORS = FRAGMENT_BYTES / sizeof(__m256i) };

static const float UNSHRINK = 0x1p120f, ON_ACTIVATIONS = 0x1p90f, ON_SUMS = 0x1p30f;

// weights[j] is byte j of each 32-bit lane.
INLINE void shrunken_weights(const uint8_t *codes, f32x8 weights[4]) {
    __m256i bytes = load_bytes(codes);
    UNROLL
    for (int odd = 0; odd < 2; odd++) {
        // Two BF16: the shift repeats the sign, and the mask keeps one copy.
        __m256i shifted = _mm256_srai_epi16(odd ? bytes : _mm256_slli_epi16(bytes, 8), 4);
        u32x8 both = (u32x8)opaque(_mm256_and_si256(shifted, _mm256_set1_epi16((short)0x87f0)));
        weights[odd] = (f32x8)(both << 16);
        weights[odd + 2] = (f32x8)(both & 0xffff0000);
    }
}

INLINE const uint8_t *block_codes(const mx_group *group, size_t block) {
    const uint8_t *codes = group->bytes + block / 2 * MXFP8_TILE_BYTES + block % 2 * FRAGMENT_BYTES;
    UNROLL
    for (int at = 0; at < MXFP8_TILE_BYTES / 2; at += CACHE_LINE)
        prefetch_past(codes, MX_PREFETCH_BYTES + at);
    return codes;
}

// A block's scales, for rows 0-7 and 8-15.
INLINE void block_scales(bool is_tile, const mx_group *group, size_t block, f32x8 scales[2]) {
    const uint8_t *stored = group->bytes + block / 2 * MXFP8_TILE_BYTES + 2 * FRAGMENT_BYTES;
    UNROLL
    for (int half = 0; half < 2; half++) {
        __m256i codes = is_tile
                            ? (__m256i)((u32x8)load_bytes(stored) >> (16 * half + block % 2 * 8) & 0xff)
                            : _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(stored + block % 2 * 16 + 8 * half)));
        scales[half] = e8m0_values(codes);
    }
}

// Rewrites a fragment's words as the cpu layout has them: planes[2q + half] is columns 4q to 4q + 3 of eight rows.
INLINE void planes_of_fragment(const uint8_t *fragment, f32x8 planes[VECTORS]) {
    UNROLL
    for (int part = 0; part < 2; part++) {
        f32x8 square[QUADS];
        UNROLL
        for (int g = 0; g < QUADS; g++)
            square[g] = load(fragment + (4 * g + 2 * part) * LANE_BYTES);
        transpose(square);
        UNROLL
        for (int i = 0; i < LANES; i++) {
            int t = 2 * part + i / 4, right = i / 2 % 2, half = i % 2;
            planes[2 * (4 * right + t) + half] = square[i];
        }
    }
}

static void prepare(const float *from, int columns, void *to) {
    for (int i = 0; i < columns; i += LANES)
        store((float *)to + i, load(from + i) * ON_ACTIVATIONS);
}

// A block's planes, in `room` if they have to be made.
static const uint8_t *read_block(const mx_group *group, size_t block, f32x8 room[VECTORS], f32x8 scales[2]) {
    if (group->storage == MX_MXFP8_CPU) {
        block_scales(false, group, block, scales);
        return block_codes(group, block);
    }
    block_scales(true, group, block, scales);
    planes_of_fragment(block_codes(group, block), room);
    return (const uint8_t *)room;
}

INLINE void multiply_together(int tokens, const mx_group *group, const void *const *x, float *out) {
    const int chains = tokens == 1 ? 2 : 1; // halves of the rows at once
    f32x8 totals[TOGETHER][2] = {0}, room[VECTORS], scales[2];
    for (size_t block = 0; block < (size_t)group->columns / MX_BLOCK; block++) {
        const uint8_t *planes = read_block(group, block, room, scales);
        UNROLL
        for (int first = 0; first < 2; first += chains) {
            f32x8 sums[TOGETHER][2][2] = {0}, weights[4];
            for (int q = 0; q < MX_BLOCK / 4; q++) {
                UNROLL
                for (int half = first; half < first + chains; half++) {
                    shrunken_weights(planes + q * PLANE_BYTES + half * sizeof(f32x8), weights);
                    UNROLL
                    for (int i = 0; i < 4 * tokens; i++)
                        sums[i / 4][half][i % 2] +=
                            weights[i % 4] * ((const float *)x[i / 4])[block * MX_BLOCK + 4 * q + i % 4];
                }
            }
            UNROLL
            for (int half = first; half < first + chains; half++) {
                UNROLL
                for (int t = 0; t < tokens; t++)
                    totals[t][half] += (sums[t][half][0] + sums[t][half][1]) * ON_SUMS * scales[half];
            }
        }
    }
    memcpy(out, totals, tokens * sizeof *totals);
}

static void multiply_directly(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    (void)scratch;
    for (int first = 0; first < inputs->count; first += TOGETHER, out += TOGETHER * MX_GROUP_ROWS) {
        const void *x[TOGETHER];
        input_rows(inputs, first, TOGETHER, x);
        WITH_CONSTANT(TOKENS, inputs->count - first, TOGETHER, multiply_together(TOKENS, group, x, out));
    }
}

static void fill_panel(const mx_group *group, int first, int count, float *panel) {
    for (int block = first / MX_BLOCK; block < (first + count) / MX_BLOCK; block++) {
        f32x8 room[VECTORS], scales[2], weights[4];
        const uint8_t *planes = read_block(group, block, room, scales);
        for (int q = 0; q < MX_BLOCK / 4; q++, panel += 4 * MX_GROUP_ROWS) {
            UNROLL
            for (int half = 0; half < 2; half++) {
                shrunken_weights(planes + q * PLANE_BYTES + half * sizeof(f32x8), weights);
                UNROLL
                for (int j = 0; j < 4; j++)
                    store(panel + j * MX_GROUP_ROWS + half * LANES, weights[j] * UNSHRINK * scales[half]);
            }
        }
    }
}

static void multiply_by_panels(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    mx_multiply_by_panels(fill_panel, group, inputs, out, scratch);
}

const mx_kernel mx_mxfp8_decode = {prepare, TILE_COLUMNS * sizeof(float), multiply_directly};
const mx_kernel mx_mxfp8_prefill = {.multiply = multiply_by_panels};
