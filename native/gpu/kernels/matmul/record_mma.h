// Multiplies a warp's packed tile by its block's records, 16 tokens per MMA, for each type of activations.
#pragma once
#include "rounding.h"

// Loads the b operand that multiplies one block of weight bytes.
INLINE Operand load_block(const Record *records, int block) {
    Operand b = {0};
    UNROLL
    for (int i = 0; i < OPERAND_PARTS * LANE_ROWS * BLOCK_RUNS; i++) {
        const int part = i / (LANE_ROWS * BLOCK_RUNS), word = i % (LANE_ROWS * BLOCK_RUNS);
        const int column = block * BLOCK + run_column(operand_part(part), word % BLOCK_RUNS);
        b.parts[part][word] = records[lane_column(word / BLOCK_RUNS)].words[column / 4];
    }
    return b;
}

// The results are the sums times RECORD_UNIT, and times the token's scale if it has one.
#if defined(ACTIVATIONS_BF16)
#define RECORD_UNIT INTEGER_UNIT

// The weights with a scale of their own are exact in BF16, and need no rounding.
INLINE uint32_t weight_pair(float low, float high) {
    return FORMAT <= TYPE_BF16 ? permute(bits_of(low), bits_of(high), 0x7632) : pack_bf16(low, high);
}

INLINE void multiply_mma_tiles(float sums[][MMA_SUMS], int squares, const Packed *packed, const Record *records) {
    UNROLL
    for (int step = 0; step < TILE_COLUMNS / MMA_SIZE; step++) {
        const int block = 2 * step / BLOCK_RUNS, run = 2 * step % BLOCK_RUNS;
        const Quad first = run_values(packed, block, run), second = run_values(packed, block, run + 1);
        const Operand a = gather((Words){weight_pair(first.x, first.y), weight_pair(first.z, first.w),
                                         weight_pair(second.x, second.y), weight_pair(second.z, second.w)});
        UNROLL
        for (int mma_tile = 0; mma_tile < squares; mma_tile++) {
            const Words *pairs = (const Words *)records[mma_tile * MMA_SIZE + lane_column(0)].words;
            Operand b;
            UNROLL
            for (int part = 0; part < OPERAND_PARTS; part++)
                b.parts[part] = pairs[(block * BLOCK + run_column(operand_part(part), run)) / 8];
            tile_mma_bf16(sums[mma_tile], a, b);
        }
        if (IN_FIELDS)
            keep_order(); // or their unpacking runs so far ahead that it does not fit in registers
    }
}

#elif defined(ACTIVATIONS_INT8)
#define RECORD_UNIT INTEGER_UNIT

INLINE void multiply_mma_tiles(float sums[][MMA_SUMS], int squares, const Packed *packed, const Record *records) {
    // Integer sums that start from these bits are F32s too. One exact fma takes the offset out and scales them.
    const float offset = 0x1.8p23f;
    Operand a[TILE_BLOCKS];
    UNROLL
    for (int block = 0; block < TILE_BLOCKS; block++)
        a[block] = gather(block_bytes(packed, block, integer_bytes));
    UNROLL
    for (int mma_tile = 0; mma_tile < squares; mma_tile++) {
        const Record *own = records + mma_tile * MMA_SIZE;
        UNROLL
        for (int block = 0; block < TILE_BLOCKS; block++) {
            int products[MMA_SUMS];
            UNROLL
            for (int i = 0; i < MMA_SUMS; i++)
                products[i] = bits_of(offset);
            tile_mma_int8(products, a[block], load_block(own, block), IS_SHORT);
            UNROLL
            for (int i = 0; i < MMA_SUMS; i++) {
                const float scale = packed_scale(packed, block, sum_lower(i));
                sums[mma_tile][i] += __builtin_fmaf(from_bits(products[i]), scale, -offset * scale) *
                                     own[sum_column(i)].tail.scales[block * BLOCK / 32];
            }
        }
#if RDNA
        keep_order(); // otherwise all the MMAs start at once, and their results do not fit in registers
#endif
    }
}

#elif defined(ACTIVATIONS_FP8) && BLOCK_SCALED && !defined(FORMAT_NVFP4)
#define RECORD_UNIT 1.0f

INLINE void multiply_mma_tiles(float sums[][MMA_SUMS], int squares, const Packed *packed, const Record *records) {
    UNROLL
    for (int block = 0; block < TILE_BLOCKS; block++) {
        const Words a = CODE_BITS == 6 ? block_bytes(packed, block, e2m3_bytes) : block_bytes(packed, block, fp8_bytes);
        const uint32_t scale = instruction_scales(packed) >> 8 * block, one = F32_BIAS;
        UNROLL
        for (int mma_tile = 0; mma_tile < squares; mma_tile++) {
            const Words b = load_block(records + mma_tile * MMA_SIZE, block).parts[0];
            UNROLL
            for (int half = 0; half < 2; half++)
                (CODE_BITS == 6 ? mma_mxfp6 : mma_mxfp8)(sums[mma_tile] + 4 * half, a, b[2 * half], b[2 * half + 1],
                                                         scale, one);
        }
    }
}

#elif defined(ACTIVATIONS_FP8)
#define RECORD_UNIT FP8_UNIT

INLINE void multiply_mma_tiles(float sums[][MMA_SUMS], int squares, const Packed *packed, const Record *records) {
    UNROLL
    for (int block = 0; block < TILE_BLOCKS; block++) {
        const Operand a = gather(block_bytes(packed, block, fp8_bytes));
        UNROLL
        for (int mma_tile = 0; mma_tile < squares; mma_tile++) {
            float products[MMA_SUMS] = {0};
            tile_mma_fp8(products, a, load_block(records + mma_tile * MMA_SIZE, block), IS_SHORT);
            UNROLL
            for (int i = 0; i < MMA_SUMS; i++)
                sums[mma_tile][i] += products[i] * packed_scale(packed, block, sum_lower(i));
        }
    }
}

#else
#define RECORD_UNIT 1.0f

// The whole tile is one operand, as it lies in the file.
INLINE void multiply_mma_tiles(float sums[][MMA_SUMS], int squares, const Packed *packed, const Record *records) {
    const Words a = {packed->words[0], packed->words[1], packed->words[2], packed->words[3]};
    UNROLL
    for (int half = 0; half < 2 * squares; half++) {
        const Record *own = records + half / 2 * MMA_SIZE + lane_column(half % 2);
        mma_nvfp4(sums[half / 2] + half % 2 * 4, a, own->words[first_word()], own->words[first_word() + WORD_STEP],
                  instruction_scales(packed), *(const Word *)own->tail.codes);
    }
}
#endif
