#include "panel.h"

// The low 16 bits of each lane get the first two words' codes and the high ones the others', so that each narrow sum
// keeps to one NVFP4 scale.
INLINE void mix_runs(words packed[4]) {
    words mixed[4];
    UNROLL
    for (int w = 0; w < 2; w++) {
        mixed[2 * w] = (packed[w] & 0xffff) | packed[w + 2] << 16;
        mixed[2 * w + 1] = packed[w] >> 16 | (packed[w + 2] & 0xffff0000);
    }
    memcpy(packed, mixed, sizeof mixed);
}

// Two neighbouring E4M3 scales become 15-bit factors and one power of two. That is exact unless one is over 2^11 times
// the other; then the smaller is off by at most 2^-15 of the larger, far below the activations' rounding.
INLINE floats split_scales(const floats both[2], words *factors) {
    const float ROUNDER = 0x1.8p23f; // adding it leaves the nearest integer in the low bits
    words power = (words)larger(larger(both[0], both[1]), splat(0x1p-24f)) & 0x7f800000;
    floats to_factor = (floats)(((2 * 127 + 14u) << 23) - power); // 2^14 / power
    *factors = ((words)(both[0] * to_factor + ROUNDER) & 0xffff) | (words)(both[1] * to_factor + ROUNDER) << 16;
    return (floats)power * (E4M3_AS_HALF * 0x1p-14f);
}

INLINE void unpack_part(mx_storage storage, const mx_group *group, size_t block, int part, panel_block *out) {
    words stored[4];
    floats scales[2];
    if (!is_mxfp6(storage)) {
        read_e2m1(storage, group, block, part, stored);
        if (panel_runs(storage) == 1)
            mix_runs(stored);
    }
    words weights[WORDS];
    UNROLL
    for (int w = 0; w < WORDS; w++)
        weights[w] = is_mxfp6(storage) ? read_e2m3(storage, group, block, part, w) : e2m1_weights(stored[w / 2], w % 2);
    UNROLL
    for (int w = 0; w < WORDS; w++)
        out->weights[w][part] = weights[w];
    read_scales(storage, group, block, part, scales);
    if (!SUMS_ARE_NARROW) {
        UNROLL
        for (int run = 0; run < 2; run++)
            out->scales[run][part] = scales[run] * scale_shortfall(storage);
    } else if (is_nvfp4(storage)) {
        out->scales[0][part] = split_scales(scales, &out->factors[0][part]);
    } else {
        out->scales[0][part] = scales[0];
        out->factors[0][part] = unit_factors();
    }
}

INLINE void unpack_blocks(mx_storage storage, const mx_group group, size_t first, size_t end, panel_block *out) {
    for (size_t block = first; block < end; block++, out++) {
        prefetch_share(&group, is_ggml(storage), block, unit_bytes(storage) / 2, 0, 1);
        UNROLL
        for (int part = 0; part < PARTS; part++)
            unpack_part(storage, &group, block, part, out);
    }
}

void mx_unpack_panel(const mx_group *group, int first_block, int blocks, panel_block *panel) {
    WITH_STORAGE(storage, group->storage, unpack_blocks(storage, *group, first_block, first_block + blocks, panel));
}
