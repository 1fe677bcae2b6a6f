"""Chooses the weight scale of one matrix: a dense tensor, or one expert."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats
from mxtile.formats.quant.elements import E8M0
from mxtile.formats.quant.table import MXFP4, BlockFormat
from mxtile.native.search.block_formats import ScaleSearch
from mxtile.recipes.parallel import raise_if_cancelled

FACTORS = 1 + np.arange(16) / 16
"""One octave of candidates. With so few bits, their products with power-of-two block scales are exact in F16."""
SAMPLE_SHARE = 64
MIN_SAMPLE, MAX_SAMPLE = 1 << 15, 1 << 20
"""Candidates are compared on one weight in `SAMPLE_SHARE`, within these bounds."""
LARGEST_SHARE = 4
"""One of the largest blocks is included per this many sampled ones, since outliers can decide the error."""
ORDINARY_EXPONENTS = 40
SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


def starting_scale(format: BlockFormat, maximum: float) -> float:
    """The weight scale that follows from a matrix's largest magnitude alone."""
    if maximum == 0:
        return 1.0
    if format.scale is not E8M0:
        return max(maximum / format.largest, SMALLEST_SCALE)
    # E8M0 spans F32's range by itself. Only extreme matrices are moved, to keep block scales away from its ends.
    exponent = math.frexp(maximum)[1]
    beyond = max(abs(exponent) - ORDINARY_EXPONENTS, 0)
    return math.ldexp(1, beyond if exponent > 0 else -beyond)


@dataclass(frozen=True)
class SampledBlocks:
    maximum: float
    largest: Floats
    others: Floats
    stride: int
    """How many blocks each block in `others` represents."""


def _largest(maxima: Floats, count: int) -> NDArray[np.intp]:
    """The first of equals win. Which ones `argpartition` picks depends on the CPU and on numpy's build."""
    candidates = np.flatnonzero(maxima >= np.partition(maxima, -count)[-count])
    return np.sort(candidates[np.argsort(-maxima[candidates], kind="stable")[:count]])


def sample_blocks(search: ScaleSearch, slices: Iterable[Floats], weights: int) -> SampledBlocks | None:
    """Samples a matrix of `weights` values, given as `slices` of rows. None if a value is not finite."""
    stride = max(weights // min(max(weights // SAMPLE_SHARE, MIN_SAMPLE), MAX_SAMPLE), 1) | 1
    maximum, largest, others = 0.0, [], []
    for values in slices:
        raise_if_cancelled()
        maxima, blocks = search.maxima(values), values.reshape(-1, search.format.block)
        if not math.isfinite(highest := float(maxima.max())):
            return None
        maximum = max(maximum, highest)
        top = _largest(maxima, -(-len(blocks) // (stride * LARGEST_SHARE)))
        spread = np.zeros(len(blocks), bool)
        spread[::stride] = True
        spread[top] = False
        largest.append(blocks[top])
        others.append(blocks[spread])
    return SampledBlocks(maximum, np.concatenate(largest), np.concatenate(others), stride)


def choose_weight_scale(search: ScaleSearch, sample: SampledBlocks) -> float:
    """The candidate with the least squared error, each with its best block scales.

    MXFP4 keeps a power of two, which its stock type holds with no scale tensor. The best candidate would save 1%.
    """

    def error(scale: float) -> float:
        raise_if_cancelled()
        exact, sampled = (search.errors(blocks, scale).sum() for blocks in (sample.largest, sample.others))
        return float(exact + sample.stride * sampled)

    start = starting_scale(search.format, sample.maximum)
    if search.format is MXFP4:
        return start
    return min((float(np.float32(start * factor)) for factor in FACTORS), key=error)
