"""The `tile` layout: 16 x 64 weights in the order of the A operand of NVIDIA's matrix instructions.

A warp's lane 4g + t holds four registers: rows g and g + 8 of the left half of a fragment, then of the right half.
A register is the t-th quarter of that half row. A fragment is 32 columns of 6- or 8-bit codes, or 64 of 4-bit codes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Bytes
from mxtile.formats.quant.layouts import PADDING_SCALE, GroupedLayout, join_nibbles, split_nibbles

Words = NDArray[np.integer[Any]]
"""32-bit words."""

LANES = 32


def _to_lanes(registers: Words) -> Words:
    """Reorders [rows, 8 x fragments] from row-major order to [fragments of all row groups, 128] in lane order."""
    groups = len(registers) // 16
    split = registers.reshape(groups, 2, 8, -1, 2, 4)  # group, lower rows, g, fragment, right half, t
    return np.ascontiguousarray(split.transpose(0, 3, 2, 5, 4, 1)).reshape(-1, 4 * LANES)


def _from_lanes(lanes: Words, groups: int) -> Words:
    split = lanes.reshape(groups, -1, 8, 4, 2, 2)
    return np.ascontiguousarray(split.transpose(0, 5, 2, 1, 4, 3)).reshape(groups * 16, -1)


class SixBitTiles(GroupedLayout):
    """Two fragments, each 32 lanes of 12 bytes and then 32 scale bytes, of which half are unused."""

    name = "tile"
    CODE_BYTES = 12 * LANES

    def _pack_groups(self, codes: Bytes, scales: Bytes) -> Bytes:
        groups = len(codes) // 16
        words = _to_lanes(codes.view(np.uint32))
        # Close the gaps between four 6-bit codes, first within pairs; then join four times 24 bits into three words.
        words = (words & 0x003F003F) | ((words & 0x3F003F00) >> 2)
        words = ((words & 0x00000FFF) | ((words & 0x0FFF0000) >> 4)).reshape(-1, LANES, 4)
        fragments = np.empty((len(words), self.unit_bytes // 2), np.uint8)
        lanes = fragments[:, : self.CODE_BYTES].view(np.uint32).reshape(-1, LANES, 3)
        for word in range(3):
            lanes[..., word] = (words[..., word] >> (8 * word)) | (words[..., word + 1] << (24 - 8 * word))
        slots = fragments[:, self.CODE_BYTES :].reshape(groups, -1, 8, 4)
        slots[..., :2] = scales.reshape(groups, 2, 8, -1).transpose(0, 3, 2, 1)
        slots[..., 2:] = PADDING_SCALE
        return fragments

    def _unpack_codes(self, units: Bytes) -> Bytes:
        fragments = units.reshape(-1, self.unit_bytes // 2)
        lanes = fragments[:, : self.CODE_BYTES].view(np.uint32).reshape(-1, LANES, 3)
        low, middle, high = lanes[..., 0], lanes[..., 1], lanes[..., 2]
        words = np.stack([low, (low >> 24) | (middle << 8), (middle >> 16) | (high << 16), high >> 8], axis=-1)
        words = (words & 0x00000FFF) | ((words << 4) & 0x0FFF0000)
        words = (words & 0x003F003F) | ((words << 2) & 0x3F003F00)
        return _from_lanes(words, len(units)).view(np.uint8)

    def _unpack_scales(self, units: Bytes) -> Bytes:
        slots = units.reshape(-1, self.unit_bytes // 2)[:, self.CODE_BYTES :].reshape(len(units), -1, 8, 4)[..., :2]
        return slots.transpose(0, 3, 2, 1).reshape(len(units) * 16, -1)


class DenseTiles(GroupedLayout):
    """All the lanes of 4- or 8-bit codes, then each row's scales, the rows in the order 0, 8, 1, 9 ... 7, 15."""

    name = "tile"

    def _pack_groups(self, codes: Bytes, scales: Bytes) -> Bytes:
        groups, across = len(codes) // 16, codes.shape[1] // self.unit_columns
        if self.code_bits == 4:
            codes = join_nibbles(codes)
        lanes = _to_lanes(codes.view(np.uint32)).view(np.uint8).reshape(groups * across, -1)
        slots = scales.reshape(groups, 2, 8, across, -1).transpose(0, 3, 2, 1, 4).reshape(groups * across, -1)
        return np.concatenate([lanes, slots], axis=1)

    def _unpack_codes(self, units: Bytes) -> Bytes:
        codes = _from_lanes(units[..., : self._code_bytes].view(np.uint32), len(units)).view(np.uint8)
        return split_nibbles(codes) if self.code_bits == 4 else codes

    def _unpack_scales(self, units: Bytes) -> Bytes:
        groups, across, _ = units.shape
        slots = units[..., self._code_bytes :].reshape(groups, across, 8, 2, -1)
        return slots.transpose(0, 3, 2, 1, 4).reshape(groups * 16, -1)
