"""The `tile` layout: 16 x 64 weights in the order of the A operand of NVIDIA's matrix instructions.

A warp's lane 4g + t holds four registers: rows g and g + 8 of the left half of a fragment, then of the right half.
A register is the t-th quarter of that half row. A fragment is 32 columns of 6- or 8-bit codes, or 64 of 4-bit codes.
"""

import numpy as np

from mxtile.formats.arrays import Bytes, Indices
from mxtile.formats.quant.layouts import GroupedLayout

REGISTERS = 128
"""In a fragment: four in each of 32 lanes."""
_THREE_OF_FOUR = np.dtype([("low", "V3"), ("top", "u1")])


def _register(row: Indices, word: Indices) -> Indices:
    """The register that holds a row's word, within its fragment. Eight words of a row lie in one fragment."""
    return 16 * (row % 8) + 4 * (word % 4) + 2 * (word % 8 // 4) + row // 8


def split_sixes(joined: Bytes) -> Bytes:
    """Three bytes, read as one little-endian integer, hold four codes."""
    words = np.zeros(joined.size // 3, _THREE_OF_FOUR)
    words["low"] = np.ascontiguousarray(joined).ravel().view("V3")
    pairs = words.view(np.uint32) & 0x00000FFF | words.view(np.uint32) << 4 & 0x0FFF0000
    return (pairs & 0x003F003F | pairs << 2 & 0x3F003F00).view(np.uint8).reshape(*joined.shape[:-1], -1)


class SixBitTiles(GroupedLayout):
    """Two fragments, each 128 registers of 3 bytes and then 32 scale bytes, of which half are unused."""

    name = "tile"
    word_bytes = 3

    def _places(self, row: Indices, word: Indices, block: Indices) -> tuple[Indices, Indices]:
        fragment = self.unit_bytes // 2
        scales = fragment * block + 3 * REGISTERS + 4 * (row % 8) + row // 8
        return fragment * (word // 8) + 3 * _register(row, word), scales

    def _join(self, codes: Bytes) -> Bytes:
        # Close the gaps between four codes, first within pairs.
        pairs = codes.view(np.uint32) & 0x003F003F | codes.view(np.uint32) >> 2 & 0x0FC00FC0
        return (pairs & 0x000FFF | pairs >> 4 & 0xFFF000).view(_THREE_OF_FOUR)["low"].copy().view(np.uint8)

    def _split(self, words: Bytes) -> Bytes:
        return split_sixes(words)


class DenseTiles(GroupedLayout):
    """All the lanes of 4- or 8-bit codes, then each row's scales, the rows in the order 0, 8, 1, 9 ... 7, 15."""

    name = "tile"

    def _places(self, row: Indices, word: Indices, block: Indices) -> tuple[Indices, Indices]:
        scales = self.unit_bytes + (2 * (row % 8) + row // 8 - self.unit_rows) * self.blocks + block
        return 4 * (REGISTERS * (word // 8) + _register(row, word)), scales
