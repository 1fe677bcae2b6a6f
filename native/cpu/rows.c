// Decodes part of one row of any storage to floats: the plain reading of each layout.
#include "kernels.h"
#include "layouts.h"
#include "stock/types.h"

#define MINIFLOAT(code, exponent_bits, mantissa_bits)                                                                  \
    (((code) >> ((exponent_bits) + (mantissa_bits)) ? -1.0f : 1.0f) *                                                  \
     MAGNITUDE((code) >> (mantissa_bits) & ((1 << (exponent_bits)) - 1), (code) & ((1 << (mantissa_bits)) - 1),        \
               mantissa_bits) /                                                                                        \
     (1 << ((1 << ((exponent_bits) - 1)) - 1 + (mantissa_bits))))
#define MAGNITUDE(exponent, mantissa, mantissa_bits)                                                                   \
    ((exponent) ? ((1 << (mantissa_bits)) + (mantissa)) << (exponent) : 2 * (mantissa))
#define CODES_4(from, ...)                                                                                             \
    MINIFLOAT(from, __VA_ARGS__), MINIFLOAT(from + 1, __VA_ARGS__), MINIFLOAT(from + 2, __VA_ARGS__),                  \
        MINIFLOAT(from + 3, __VA_ARGS__)
#define CODES_16(from, ...)                                                                                            \
    CODES_4(from, __VA_ARGS__), CODES_4(from + 4, __VA_ARGS__), CODES_4(from + 8, __VA_ARGS__),                        \
        CODES_4(from + 12, __VA_ARGS__)
#define CODES_64(from, ...)                                                                                            \
    CODES_16(from, __VA_ARGS__), CODES_16(from + 16, __VA_ARGS__), CODES_16(from + 32, __VA_ARGS__),                   \
        CODES_16(from + 48, __VA_ARGS__)

static const float E2M1[] = {CODES_16(0, 2, 1)};
static const float E2M3[] = {CODES_64(0, 2, 3)};
static const float E4M3[] = {CODES_64(0, 4, 3), CODES_64(64, 4, 3), CODES_64(128, 4, 3), CODES_64(192, 4, 3)};

static float e8m0(uint8_t code) {
    uint32_t bits = code ? (uint32_t)code << 23 : 1u << 22;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float f16(const uint8_t *bytes) { return from_f16((halves){LOAD(uint16_t, bytes)})[0]; }

// Which of its lanes' four registers holds a row's left or right half of a fragment.
static int register_of(int row, int half) { return 2 * half + row / QUADS; }
static int lane_of(int row, int quarter) { return 4 * (row % QUADS) + quarter; }
static int scale_slot(int row) { return 2 * (row % QUADS) + row / QUADS; }

static void mxfp6_fragment(const uint8_t *fragment, int row, float *out) {
    float scale = e8m0(fragment[MXFP6_CODE_BYTES + lane_of(row, 0) + row / QUADS]);
    UNROLL
    for (int column = 0; column < MX_BLOCK; column += 4) {
        const uint8_t *at =
            fragment + MXFP6_LANE_BYTES * lane_of(row, column / 4 % 4) + 3 * register_of(row, column / 16);
        uint32_t codes = at[0] | at[1] << 8 | at[2] << 16;
        UNROLL
        for (int i = 0; i < 4; i++)
            out[column + i] = E2M3[codes >> 6 * i & 63] * scale;
    }
}

INLINE float fp4_scale(uint8_t code, int block) { return block == NVFP4_BLOCK ? E4M3[code] : e8m0(code); }

INLINE void eight_fp4(const uint8_t *word, float scale, float *out) {
    UNROLL
    for (int i = 0; i < 8; i++)
        out[i] = E2M1[word[i / 2] >> 4 * (i % 2) & 15] * scale;
}

INLINE void fp4_tile(const uint8_t *tile, int row, int block, float *out) {
    const uint8_t *scales = tile + FRAGMENT_BYTES + scale_slot(row) * (TILE_COLUMNS / block);
    UNROLL
    for (int column = 0; column < TILE_COLUMNS; column += 8) {
        const uint8_t *word = tile + LANE_BYTES * lane_of(row, column / 8 % 4) + 4 * register_of(row, column / 32);
        eight_fp4(word, fp4_scale(scales[column / block], block), out + column);
    }
}

static void mxfp8_tile(const uint8_t *tile, int row, float *out) {
    const uint8_t *scales = tile + 2 * FRAGMENT_BYTES + 2 * scale_slot(row);
    UNROLL
    for (int column = 0; column < TILE_COLUMNS; column += 4) {
        float scale = e8m0(scales[column / MX_BLOCK]);
        const uint8_t *at = tile + column / MX_BLOCK * FRAGMENT_BYTES + LANE_BYTES * lane_of(row, column / 4 % 4) +
                            4 * register_of(row, column / 16 % 2);
        UNROLL
        for (int i = 0; i < 4; i++)
            out[column + i] = E4M3[at[i]] * scale;
    }
}

static void mxfp6_interleaved(const uint8_t *unit, int row, float *out) {
    static const int8_t BASES[] = {SIX_BIT_BASES};
    for (int column = 0; column < TILE_COLUMNS; column += 16, out += 16) {
        float scale = e8m0(unit[MXFP6_CPU_CODE_BYTES + column / MX_BLOCK * MX_GROUP_ROWS + row]);
        uint32_t words[4];
        UNROLL
        for (int i = 0; i < 3; i++)
            memcpy(&words[i], unit + (column / 16 * 3 + i) * PLANE_BYTES + 4 * row, 4);
        // The format shifts 16 bits at a time; what 32 bits bring across is masked off.
        words[3] = (words[0] >> 2) ^ (words[1] >> 4 & 0x0fff0fff) ^ (words[2] >> 6 & 0x03ff03ff);
        UNROLL
        for (int i = 0; i < 16; i++) {
            int code = words[i / 4] >> 8 * (i % 4) & 63;
            out[i] = (BASES[code % 16] + 8 * (code / 16)) * 0.125f * scale;
        }
    }
}

INLINE void fp4_interleaved(const uint8_t *unit, int row, int block, float *out) {
    UNROLL
    for (int column = 0; column < TILE_COLUMNS; column += 8) {
        int slot = (column / MX_BLOCK * MX_GROUP_ROWS + row) * (MX_BLOCK / block) + column % MX_BLOCK / block;
        float scale = fp4_scale(unit[FRAGMENT_BYTES + slot], block);
        eight_fp4(unit + column / 8 * PLANE_BYTES + 4 * row, scale, out + column);
    }
}

static void mxfp8_interleaved(const uint8_t *unit, int row, float *out) {
    UNROLL
    for (int column = 0; column < TILE_COLUMNS; column += 4) {
        float scale = e8m0(unit[2 * FRAGMENT_BYTES + column / MX_BLOCK * MX_GROUP_ROWS + row]);
        UNROLL
        for (int i = 0; i < 4; i++)
            out[column + i] = E4M3[unit[column / 4 * PLANE_BYTES + 4 * row + i]] * scale;
    }
}

INLINE void fp4_ggml(const uint8_t *unit, int blocks, int block, float *out) {
    for (int b = 0; b < blocks; b++, out += block) {
        float scale = fp4_scale(unit[b], block);
        UNROLL
        for (int i = 0; i < block / 2; i++) {
            uint8_t both = unit[blocks + b * block / 2 + i];
            out[i] = E2M1[both & 15] * scale;
            out[i + block / 2] = E2M1[both >> 4] * scale;
        }
    }
}

static void q8_0_block(const uint8_t *block, float *out) {
    float scale = f16(block);
    for (int i = 0; i < MX_BLOCK; i++)
        out[i] = (int8_t)block[sizeof(uint16_t) + i] * scale;
}

INLINE void widen_all(const uint8_t *from, int count, floats (*widen)(const void *), float *out) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        store(out + i, widen(from + 2 * i));
    uint16_t last[LANES] = {0};
    if (i < count)
        store_some(out + i, widen(memcpy(last, from + 2 * i, 2 * (count - i))), count - i);
}

// Runs `call` for each wanted unit of the layout. Units lie `bytes` apart from `base`, and hold `columns` weights each.
#define EACH_UNIT(storage, base, columns, bytes, call)                                                                 \
    case storage:                                                                                                      \
        for (const uint8_t *unit = (base) + (size_t)(first / (columns)) * (bytes); HAS_STORAGE(storage) && count > 0;  \
             count -= (columns), out += (columns), unit += (bytes)) {                                                  \
            call;                                                                                                      \
        }                                                                                                              \
        break

void mx_decode_row(const mx_group *group, int row, int first, int count, float *out) {
    const uint8_t *all = group->bytes, *own = group_row(group, row);
    switch (group->storage) {
        STOCK_CASES
        mx_decode_stock_row(group, row, first, count, out);
        break;
    case MX_F32_PLAIN:
        memcpy(out, own + sizeof(float) * first, sizeof(float) * count);
        break;
    case MX_F16_PLAIN:
        widen_all(own + sizeof(uint16_t) * first, count, load_f16, out);
        break;
    case MX_BF16_PLAIN:
        widen_all(own + sizeof(uint16_t) * first, count, load_bf16, out);
        break;
        EACH_UNIT(MX_Q8_0_GGML, own, MX_BLOCK, Q8_0_BLOCK_BYTES, q8_0_block(unit, out));
        EACH_UNIT(MX_NVFP4_GGML, own, TILE_COLUMNS, NVFP4_GGML_BYTES, fp4_ggml(unit, 4, NVFP4_BLOCK, out));
        EACH_UNIT(MX_MXFP4_GGML, own, MX_BLOCK, MXFP4_GGML_BYTES, fp4_ggml(unit, 1, MX_BLOCK, out));
        EACH_UNIT(MX_MXFP6_TILE, all, MX_BLOCK, MXFP6_FRAGMENT_BYTES, mxfp6_fragment(unit, row, out));
        EACH_UNIT(MX_NVFP4_TILE, all, TILE_COLUMNS, NVFP4_TILE_BYTES, fp4_tile(unit, row, NVFP4_BLOCK, out));
        EACH_UNIT(MX_MXFP4_TILE, all, TILE_COLUMNS, MXFP4_TILE_BYTES, fp4_tile(unit, row, MX_BLOCK, out));
        EACH_UNIT(MX_MXFP8_TILE, all, TILE_COLUMNS, MXFP8_TILE_BYTES, mxfp8_tile(unit, row, out));
        EACH_UNIT(MX_MXFP6_CPU, all, TILE_COLUMNS, MXFP6_CPU_BYTES, mxfp6_interleaved(unit, row, out));
        EACH_UNIT(MX_NVFP4_CPU, all, TILE_COLUMNS, NVFP4_TILE_BYTES, fp4_interleaved(unit, row, NVFP4_BLOCK, out));
        EACH_UNIT(MX_MXFP4_CPU, all, TILE_COLUMNS, MXFP4_TILE_BYTES, fp4_interleaved(unit, row, MX_BLOCK, out));
        EACH_UNIT(MX_MXFP8_CPU, all, TILE_COLUMNS, MXFP8_TILE_BYTES, mxfp8_interleaved(unit, row, out));
    }
}
