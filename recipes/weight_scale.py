"""Chooses the weight scale of one matrix: a dense tensor, or one expert."""

import math
from collections.abc import Iterable

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.elements import E8M0
from mxtile.formats.table import BlockFormat
from mxtile.native.search.binding import ScaleSearch

FACTORS = 1 + np.arange(16) / 16
"""One octave of candidates. With so few bits, their products with power-of-two block scales are exact in F16."""
SAMPLE_SHARE = 64
MIN_SAMPLE, MAX_SAMPLE = 1 << 15, 1 << 20
"""Candidates are compared on one weight in `SAMPLE_SHARE`, within these bounds."""
LARGEST_SHARE = 4
"""For every so many sampled blocks, one of the largest is included, since outliers can decide the error."""
ORDINARY_EXPONENTS = 40
SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


def starting_scale(format: BlockFormat, maximum: float) -> float:
    """The weight scale that follows from a matrix's largest magnitude alone."""
    if maximum == 0:
        return 1.0
    if format.scale is not E8M0:
        return max(maximum / (format.element.largest * format.scale.largest), SMALLEST_SCALE)
    # E8M0 spans F32's range by itself. Only extreme matrices are moved, to keep block scales away from its ends.
    exponent = math.frexp(maximum)[1]
    beyond = max(abs(exponent) - ORDINARY_EXPONENTS, 0)
    return math.ldexp(1, beyond if exponent > 0 else -beyond)


def choose_weight_scale(search: ScaleSearch, slices: Iterable[Floats], weights: int) -> float:
    """The candidate with the least squared error, each with its best block scales; NaN if a weight is not finite.

    `slices` are the matrix's rows, `weights` numbers in all. Only a sample of them is kept.
    """
    stride = max(weights // min(max(weights // SAMPLE_SHARE, MIN_SAMPLE), MAX_SAMPLE), 1) | 1
    maximum, largest, others = 0.0, [], []
    for values in slices:
        maxima, blocks = search.maxima(values), values.reshape(-1, search.format.block)
        if not math.isfinite(highest := float(maxima.max())):
            return math.nan
        maximum = max(maximum, highest)
        count = -(-len(blocks) // (stride * LARGEST_SHARE))
        top = np.sort(np.argpartition(maxima, -count)[-count:])
        spread = np.zeros(len(blocks), bool)
        spread[::stride] = True
        spread[top] = False
        largest.append(blocks[top])
        others.append(blocks[spread])
    exact, sampled = np.concatenate(largest), np.concatenate(others)

    def error(scale: float) -> float:
        return float(search.errors(exact, scale).sum() + stride * search.errors(sampled, scale).sum())

    return min((float(np.float32(starting_scale(search.format, maximum) * factor)) for factor in FACTORS), key=error)
