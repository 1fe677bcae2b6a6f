"""Stores formats that stock llama.cpp lacks as Q8_0 tensors, which are called carriers.

The elements of MXFP6 and MXFP4 are whole multiples of their smallest, and those multiples fit Q8_0's bytes. So only
the scales can cause a loss: smallest element x block scale x weight scale has to be an F16 number, or an F16 number
times one F32 for the whole matrix.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Blocks, Bytes, Codes
from mxtile.formats.quant.elements import E8M0, INT8
from mxtile.formats.quant.q8_rounding import nearest_scales
from mxtile.formats.quant.table import BlockFormat
from mxtile.native.packing.binding import translate

Counts = NDArray[np.int64]
"""For each scale byte, how many blocks of a matrix have it and hold a weight other than zero."""

HALF_EXPONENTS = (-24, 15)
SAFE_EXPONENT = 10
"""Up to this scale, a block's weights are within F16's range too, which matters where a GPU decodes to F16."""
INVALID = 0xFF
"""Neither an E8M0 scale nor a code of 4 or 6 bits."""
SCALES = np.arange(256, dtype=np.uint8)
ORDINARY_QUANTILE, NEGLIGIBLE = 0.9, 1 / 32
"""An error is not worth a scale tensor if its RMS is at most `NEGLIGIBLE` of a typical block's step.

Rounding to MXFP6 has already changed the weights by about half a step. A quantile, because one outlier must not excuse
the loss of all else.
"""


def _step(format: BlockFormat) -> float:
    return float(format.element.values[1])


@cache
def _integers(format: BlockFormat) -> Bytes:
    """The Q8_0 byte of each code."""
    return np.resize(format.element.values / _step(format), 64).astype(np.int8).view(np.uint8)


@cache
def _codes(format: BlockFormat) -> Bytes:
    """The code of each Q8_0 byte."""
    wanted = INT8.values * _step(format)
    codes = format.element.encode(wanted)
    return np.where(format.element.decode(codes) == wanted, codes, INVALID).astype(np.uint8)


def _nonzero(format: BlockFormat, codes: Codes) -> NDArray[np.bool_]:
    """A mask of the blocks that hold a weight other than zero. The others' scales do not matter."""
    words = translate(_integers(format), codes).view(np.uint64).reshape(len(codes), -1, format.block // 8)
    return np.asarray(reduce(np.bitwise_or, np.moveaxis(words, 2, 0)) != 0)


@dataclass(frozen=True)
class Carrier:
    """Converts between a matrix with E8M0 scales and its Q8_0 form, whose scale tensor holds `sibling_scale`."""

    format: BlockFormat
    weight_scale: float
    sibling_scale: float = 1.0
    floor: int = 0
    """The scale byte to which smaller ones are raised."""

    def steps(self, scales: Codes) -> NDArray[np.float64]:
        """The exact Q8_0 block scales for these E8M0 scale bytes."""
        return E8M0.decode(scales).astype(np.float64) * (_step(self.format) * self.weight_scale / self.sibling_scale)

    @cached_property
    def _halves(self) -> tuple[NDArray[np.uint16], Bytes]:
        """For each scale byte, the nearest F16, and whether that is inexact."""
        steps = self.steps(SCALES)
        halves = nearest_scales(np.nan_to_num(steps[SCALES.clip(self.floor)]))
        return halves.view(np.uint16), (halves != steps).astype(np.uint8)

    def inexact(self, scales: Codes) -> NDArray[np.bool_]:
        """A mask of the blocks whose scales F16 cannot hold."""
        return translate(self._halves[1], scales).view(np.bool_)

    def is_exact(self, blocks: Blocks) -> bool:
        codes, scales = blocks
        missed = self.inexact(scales)
        return not missed.any() or not (missed & _nonzero(self.format, codes)).any()

    def widen(self, blocks: Blocks) -> Blocks:
        """Converts blocks to Q8_0. An out-of-range scale is clamped, and the block's codes are rounded again to it."""
        codes, scales = blocks
        halves = self._halves[0].take(scales)
        if (missed := self.inexact(scales)).any():
            codes, element = codes.reshape(*scales.shape, -1).copy(), self.format.element
            ratios = np.nan_to_num(self.steps(scales[missed])) / halves[missed].view(np.float16)
            moved = missed.copy()
            moved[missed] = far = np.abs(ratios - 1) > np.finfo(np.float16).eps
            codes[moved] = element.encode(element.decode(codes[moved]) * ratios[far, None])
        return translate(_integers(self.format), codes).reshape(len(scales), -1), halves

    def narrow(self, blocks: Blocks) -> Blocks | None:
        """The inverse of `widen`; None if these blocks are not an exact result of it."""
        integers, halves = blocks
        codes = translate(_codes(self.format), integers)
        if codes.max() == INVALID:
            return None
        exact = np.flatnonzero(self._halves[1] == 0)
        table = np.full(1 << 16, INVALID, np.uint8)
        table[self._halves[0][exact]] = exact
        scales = table.take(halves)
        if (missed := scales == INVALID).any():
            if (missed & _nonzero(self.format, codes)).any():
                return None
            scales[missed] = E8M0.encode(1)
        return codes, scales


def count_scales(format: BlockFormat, slices: Iterable[Blocks]) -> Counts:
    counts = np.zeros(256, np.int64)
    for codes, scales in slices:
        counts += np.bincount(scales[_nonzero(format, codes)], minlength=256)
    return counts


def floored_carriers(carriers: Sequence[Carrier], counts: Sequence[Counts]) -> list[Carrier] | None:
    """Carriers that raise too small scales into F16's range, if only negligible blocks are inexact; otherwise None."""
    floors = [int(np.argmin(carrier.inexact(SCALES))) for carrier in carriers]
    squared_error = 0.0
    for carrier, used, floor in zip(carriers, counts, floors, strict=True):
        if used[floor:][carrier.inexact(SCALES)[floor:]].any() or used[INVALID]:
            return None
        steps, units = carrier.steps(SCALES), carrier.format.element.largest / _step(carrier.format)
        squared_error += float(used[:floor] @ np.minimum(steps[floor] / 2, units * steps[:floor]) ** 2)
    steps, blocks = np.concatenate([carrier.steps(SCALES) for carrier in carriers]), np.concatenate(counts)
    order = np.argsort(steps)
    ordinary = steps[order][np.searchsorted(np.cumsum(blocks[order]), ORDINARY_QUANTILE * blocks.sum())]
    if squared_error > blocks.sum() * (NEGLIGIBLE * ordinary) ** 2:
        return None
    return [replace(carrier, floor=floor) for carrier, floor in zip(carriers, floors, strict=True)]


def shifted_carrier(format: BlockFormat, weight_scale: float, counts: Counts) -> Carrier:
    """Moves the weight scale to the scale tensor, with a power of two that brings block scales into F16's range.

    Where they span more than that range, the largest are kept.
    """
    exponents = np.log2(E8M0.values[:INVALID][counts[:INVALID] > 0].astype(np.float64) * _step(format))
    lowest, highest = (int(exponents.min()), int(exponents.max())) if exponents.size else (0, 0)
    shift = min(max(HALF_EXPONENTS[0] - lowest, min(0, SAFE_EXPONENT - highest)), HALF_EXPONENTS[1] - highest)
    sibling, limits = math.ldexp(weight_scale, -shift), np.finfo(np.float32)
    return Carrier(format, weight_scale, float(np.float32(np.clip(sibling, limits.smallest_subnormal, limits.max))))
