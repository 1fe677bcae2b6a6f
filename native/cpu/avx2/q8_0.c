// Q8_0 kernels. Full bytes leave no room for 16-bit sums, so the weights are widened, and the activations get 16 bits
// at no further cost.
#include "lanes.h"

enum { TOGETHER = 6, PANEL_BLOCKS = 16, PAIRS = MX_BLOCK / 2, SCALE_BYTES = sizeof(uint16_t) };

typedef struct {
    int16_t codes[MX_BLOCK];
    float step;
} wide_input;

// Each 32-bit lane holds two neighbouring weights of one row. The arrays are indexed last by the half of the rows.
typedef struct {
    __m256i weights[PAIRS][2];
    __m256 scales[2];
} panel_block;
_Static_assert(PANEL_BLOCKS * sizeof(panel_block) <= MX_KERNEL_SCRATCH_BYTES, "the panel must fit");

static void prepare(const float *from, int columns, void *to) {
    for (wide_input *input = to; columns; columns -= MX_BLOCK, from += MX_BLOCK, input++) {
        input->step = rounding_step(from, MX_BLOCK, INT16_MAX);
        UNROLL
        for (int i = 0; i < MX_BLOCK; i += 2 * LANES) {
            __m256i codes = _mm256_packs_epi32(_mm256_cvtps_epi32(load(from + i) * (1 / input->step)),
                                               _mm256_cvtps_epi32(load(from + i + LANES) * (1 / input->step)));
            _mm256_storeu_si256((void *)(input->codes + i), _mm256_permute4x64_epi64(codes, _MM_SHUFFLE(3, 1, 2, 0)));
        }
    }
}

// A block's first (0) or last (1), in 16 bits each.
INLINE __m256i sixteen_weights(const uint8_t *block, int part) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(block + SCALE_BYTES) + part));
}

INLINE void multiply_row(int tokens, const uint8_t *block, int blocks, const void *const *x, float *out) {
    __m256 totals[TOGETHER] = {0};
    for (int b = 0; b < blocks; b++, block += Q8_0_BLOCK_BYTES) {
        prefetch_past(block, MX_PREFETCH_BYTES);
        __m256i first = sixteen_weights(block, 0), last = sixteen_weights(block, 1);
        int16_t half;
        memcpy(&half, block, sizeof half);
        __m256 scale = _mm256_cvtph_ps(_mm_set1_epi16(half));
        UNROLL
        for (int t = 0; t < tokens; t++) {
            const wide_input *input = (const wide_input *)x[t] + b;
            __m256i whole = _mm256_add_epi32(_mm256_madd_epi16(first, load_bytes(input->codes)),
                                             _mm256_madd_epi16(last, load_bytes(input->codes + PAIRS)));
            totals[t] = add_scaled(totals[t], whole, scale * input->step);
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++)
        out[t * MX_GROUP_ROWS] = sum_lanes(totals[t]);
}

static void multiply_by_rows(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    (void)scratch;
    for (int first = 0; first < inputs->count; first += TOGETHER, out += TOGETHER * MX_GROUP_ROWS) {
        const void *x[TOGETHER];
        input_rows(inputs, first, TOGETHER, x);
        for (int row = 0; row < MX_GROUP_ROWS; row++)
            WITH_CONSTANT(TOKENS, inputs->count - first, TOGETHER,
                          multiply_row(TOKENS, group_row(group, row), group->columns / MX_BLOCK, x, out + row));
    }
}

static void unpack_block(const mx_group *group, size_t block, panel_block *out) {
    size_t offset = block * Q8_0_BLOCK_BYTES;
    for (int at = 0; at < MX_GROUP_ROWS * Q8_0_BLOCK_BYTES; at += CACHE_LINE)
        prefetch_past(group->bytes, group->size + MX_GROUP_ROWS * offset + at);
    for (int half = 0; half < 2; half++) {
        out->scales[half] = _mm256_cvtph_ps(pairs_of_rows(group, half, offset));
        for (int part = 0; part < 2; part++) {
            f32x8 square[LANES];
            UNROLL
            for (int r = 0; r < LANES; r++)
                square[r] = (f32x8)sixteen_weights(group_row(group, LANES * half + r) + offset, part);
            transpose(square);
            UNROLL
            for (int i = 0; i < LANES; i++)
                out->weights[LANES * part + i][half] = (__m256i)square[i];
        }
    }
}

INLINE void multiply_panel(int tokens, const panel_block *panel, int first, int end, const void *const *x,
                           __m256 (*totals)[2]) {
    for (int b = first; b < end; b++, panel++) {
        __m256i sums[TOGETHER][2] = {0};
        UNROLL
        for (int pair = 0; pair < PAIRS; pair++) {
            __m256i weights[2] = {panel->weights[pair][0], panel->weights[pair][1]};
            UNROLL
            for (int t = 0; t < tokens; t++) {
                __m256i two = broadcast_word(((const wide_input *)x[t])[b].codes + 2 * pair);
                UNROLL
                for (int h = 0; h < 2; h++)
                    sums[t][h] = opaque(_mm256_add_epi32(sums[t][h], _mm256_madd_epi16(weights[h], two)));
            }
        }
        __asm__("" : : : "memory"); // The totals stay in memory: there are no registers left for them.
        UNROLL
        for (int t = 0; t < tokens; t++) {
            float step = ((const wide_input *)x[t])[b].step;
            UNROLL
            for (int h = 0; h < 2; h++)
                totals[t][h] = add_scaled(totals[t][h], sums[t][h], panel->scales[h] * step);
        }
    }
}

static void multiply_by_panels(const mx_group *group, const mx_inputs *inputs, float *out, void *scratch) {
    panel_block *panel = scratch;
    __m256(*totals)[2] = (void *)out;
    memset(totals, 0, inputs->count * sizeof *totals);
    for (int first = 0; first < group->columns / MX_BLOCK; first += PANEL_BLOCKS) {
        int end = min_int(first + PANEL_BLOCKS, group->columns / MX_BLOCK);
        for (int block = first; block < end; block++)
            unpack_block(group, block, &panel[block - first]);
        for (int token = 0; token < inputs->count; token += TOGETHER) {
            const void *x[TOGETHER];
            input_rows(inputs, token, TOGETHER, x);
            WITH_CONSTANT(TOKENS, inputs->count - token, TOGETHER,
                          multiply_panel(TOKENS, panel, first, end, x, totals + token));
        }
    }
}

const mx_kernel mx_q8_0_decode = {prepare, 2 * sizeof(wide_input), multiply_by_rows};
const mx_kernel mx_q8_0_prefill = {prepare, 2 * sizeof(wide_input), multiply_by_panels};
