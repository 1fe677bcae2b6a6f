"""How much faster one series of samples is than another, and whether the difference can be believed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 4000
CONFIDENCE = 0.95
FEWEST_SAMPLES = 5
"""With four, all fall on one side of the true median one time in eight, and no interval can say otherwise."""


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: tuple[float, float] | None
    """By the percentile bootstrap. None with too few samples."""

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return "too few runs"
        return "faster" if self.interval[0] > 1 else "slower" if self.interval[1] < 1 else "no difference"


def _resampled_medians(values: Sequence[float], random: np.random.Generator) -> list[float]:
    medians: list[float] = np.median(random.choice(values, (RESAMPLES, len(values))), axis=1).tolist()
    return medians


def _ratio(value: float, resampled: Sequence[float], samples: int) -> Ratio:
    low, high = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return Ratio(value, (low, high) if samples >= FEWEST_SAMPLES else None)


def _sign_test_interval(values: Sequence[float]) -> tuple[float, float]:
    """The narrowest pair of order statistics that holds the true median often enough, or else the extremes."""
    count, dropped = len(values), 0
    outcomes = 1 + count  # with at most `dropped` + 1 values below the median
    while 2 * outcomes / 2**count <= 1 - CONFIDENCE:
        dropped += 1
        outcomes += math.comb(count, dropped + 1)
    return sorted(values)[dropped], sorted(values)[-1 - dropped]


def paired_ratio(rates: Sequence[float], others: Sequence[float]) -> Ratio:
    """The median ratio of samples that were taken side by side, in which the machine's drift cancels."""
    ratios = [rate / other for rate, other in zip(rates, others, strict=True)]
    found = _ratio(float(np.median(ratios)), _resampled_medians(ratios, np.random.default_rng(0)), len(ratios))
    if found.interval is None:
        return found
    # With few samples the bootstrap alone is too sure: at seven, it is wrong one time in eight.
    ends = (*found.interval, *_sign_test_interval(ratios))
    return Ratio(found.value, (min(ends), max(ends)))


def unpaired_ratio(rates: Sequence[float], others: Sequence[float]) -> Ratio:
    """The ratio of the medians of two separate runs. Its interval knows nothing of drift between them."""
    random = np.random.default_rng(0)
    resampled = np.divide(_resampled_medians(rates, random), _resampled_medians(others, random)).tolist()
    return _ratio(float(np.median(rates) / np.median(others)), resampled, min(len(rates), len(others)))
