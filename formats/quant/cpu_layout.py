"""The `cpu` layout: 16 x 64 weights with a row in each 32-bit lane, so that nothing is summed across a vector.

A unit is planes of 16 words, one word for each row, and then for each 32 columns every row's scales.
"""

import numpy as np

from mxtile.formats.arrays import Bytes, Codes, Indices
from mxtile.formats.quant.elements import E2M3
from mxtile.formats.quant.layouts import GroupedLayout

SIX_BIT_BASES = (-60, -56, -28, -24, 4, 0, 36, 32, -30, -26, 2, 6, -15, -13, -11, -9)
"""A 6-bit code x stands for (SIX_BIT_BASES[x % 16] + 8 (x // 16)) / 8, which a kernel gets with one shuffle and one
average. These are E2M3's 64 values; of the two zeros, the one from the negative base is -0."""


def _six_bit_codes() -> Bytes:
    bases = np.tile(SIX_BIT_BASES, 4)
    eighths = bases + 8 * (np.arange(64) // 16)
    return E2M3.encode(np.where(eighths == 0, np.copysign(0, bases), eighths / 8)).astype(np.uint8)


SIX_BIT_CODES = _six_bit_codes()
"""Maps each of this layout's 6-bit codes to its E2M3 code."""
STORED_CODES = np.argsort(SIX_BIT_CODES).astype(np.uint8)


class Interleaved(GroupedLayout):
    name = "cpu"

    def _places(self, row: Indices, word: Indices, block: Indices) -> tuple[Indices, Indices]:
        per_half = self.blocks // 2
        slot = (self.unit_rows * (block // per_half) + row) * per_half + block % per_half
        return 4 * (self.unit_rows * word + row), self.unit_bytes - self.unit_rows * self.blocks + slot


def _fourth_word(words: Codes) -> Codes:
    """Decodes a fourth word of codes from the top bits of [n, 3, 2] half words. XORing saves a kernel two masks."""
    return np.asarray((words[:, 0] >> 2 ^ words[:, 1] >> 4 ^ words[:, 2] >> 6) & 0x3F3F, np.uint16)


class SixBitInterleaved(Interleaved):
    """Stores four words of codes in three: the fourth is spread over the top two bits of the others' bytes."""

    def _join(self, codes: Bytes) -> Bytes:
        fours = STORED_CODES.take(codes).view(np.uint16).reshape(-1, 4, 2)
        missing = fours[:, 3] ^ _fourth_word(fours)
        threes = [fours[:, word] | (missing << 2 * word + 2 & 0xC0C0) for word in range(3)]
        return np.stack(threes, axis=1).reshape(len(codes), -1).view(np.uint8)

    def _split(self, words: Bytes) -> Bytes:
        threes = words.view(np.uint16).reshape(-1, 3, 2)
        fours = np.concatenate([threes & 0x3F3F, _fourth_word(threes)[:, None]], axis=1)
        return SIX_BIT_CODES.take(fours.reshape(len(words), -1).view(np.uint8))
