"""The `cpu` layout: 16 x 64 weights with a row in each 32-bit lane, so that nothing is summed across a vector.

A unit is planes of 16 words, one word for each row, and then for each 32 columns every row's scales.
"""

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.formats.quant.elements import E2M3
from mxtile.formats.quant.layouts import GroupedLayout, join_nibbles, split_nibbles

SIX_BIT_BASES = (-60, -56, -28, -24, 4, 0, 36, 32, -30, -26, 2, 6, -15, -13, -11, -9)
"""A 6-bit code x stands for (SIX_BIT_BASES[x % 16] + 8 (x // 16)) / 8, which a kernel gets with one shuffle and one
average. These are E2M3's 64 values; of the two zeros, the one from the negative base is -0."""


def _six_bit_codes() -> Bytes:
    bases = np.tile(SIX_BIT_BASES, 4)
    eighths = bases + 8 * (np.arange(64) // 16)
    return E2M3.encode(np.where(eighths == 0, np.copysign(0, bases), eighths / 8)).astype(np.uint8)


SIX_BIT_CODES = _six_bit_codes()
"""Maps each of this layout's 6-bit codes to its E2M3 code."""

# Tables to the layout's codes and back, for two codes at a time.
_PAIRS = np.arange(0x4000, dtype=np.uint16).view(np.uint8) % 64
_TO_STORED, _FROM_STORED = np.argsort(SIX_BIT_CODES).astype(np.uint8)[_PAIRS], SIX_BIT_CODES[_PAIRS]


def _recode(table: Bytes, codes: Bytes) -> Bytes:
    return table.view(np.uint16).take(codes.view(np.uint16)).view(np.uint8)


def _fourth_plane(planes: Bytes) -> Bytes:
    """Decodes the fourth plane from the top bits of [..., 3, 64] bytes. XORing low bits saves a kernel two masks."""
    words = planes.view(np.uint16)
    mixed: Bytes = (((words[..., 0, :] >> 2) ^ (words[..., 1, :] >> 4) ^ (words[..., 2, :] >> 6)) & 0x3F3F).view(
        np.uint8
    )
    return mixed


def _four_planes_to_three(planes: Bytes) -> Bytes:
    fours = planes.reshape(-1, 4, 64)
    threes = fours[:, :3].copy()
    missing, words = (fours[:, 3] ^ _fourth_plane(threes)).view(np.uint16), threes.view(np.uint16)
    for plane in range(3):
        words[:, plane] |= (missing << (2 * plane + 2)) & 0xC0C0
    return threes


def _three_planes_to_four(planes: Bytes) -> Bytes:
    threes = planes.reshape(-1, 3, 64)
    return np.concatenate([threes & 0x3F, _fourth_plane(threes)[:, None]], axis=1, dtype=np.uint8)


class Interleaved(GroupedLayout):
    name = "cpu"

    def _pack_groups(self, codes: Bytes, scales: Bytes) -> Bytes:
        groups, across = len(codes) // 16, codes.shape[1] // self.unit_columns
        if self.code_bits != 8:
            codes = join_nibbles(codes) if self.code_bits == 4 else _recode(_TO_STORED, codes)
        planes = np.ascontiguousarray(codes.view(np.uint32).reshape(groups, 16, -1).transpose(0, 2, 1)).view(np.uint8)
        if self.code_bits == 6:
            planes = _four_planes_to_three(planes)
        slots = scales.reshape(groups, 16, 2 * across, -1).transpose(0, 2, 1, 3)
        return np.concatenate([part.reshape(groups * across, -1) for part in (planes, slots)], axis=1)

    def _unpack_codes(self, units: Bytes) -> Bytes:
        groups, planes = len(units), units[..., : self._code_bytes]
        if self.code_bits == 6:
            planes = _three_planes_to_four(planes)
        words = planes.view(np.uint32).reshape(groups, -1, 16).transpose(0, 2, 1)
        codes = np.ascontiguousarray(words).reshape(groups * 16, -1).view(np.uint8)
        if self.code_bits != 8:
            codes = split_nibbles(codes) if self.code_bits == 4 else _recode(_FROM_STORED, codes)
        return codes

    def _unpack_scales(self, units: Bytes) -> Bytes:
        groups, across, _ = units.shape
        slots = units[..., self._code_bytes :].reshape(groups, 2 * across, 16, -1)
        return slots.transpose(0, 2, 1, 3).reshape(groups * 16, -1)
