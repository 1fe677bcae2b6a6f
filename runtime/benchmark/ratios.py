"""How much faster one series of samples is than another, and whether the difference can be believed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import NormalDist, median
from typing import Literal

import numpy as np

RESAMPLES = 4000
TAIL = 0.025
"""How often the true ratio may lie beyond each end of an interval."""
MOST_EXACT_PAIRS = 2500
FEWEST_SAMPLES = 5
"""With four samples, all fall on one side of the true median one time in eight, so no 95% interval exists."""
SAMPLES_TO_FAIL = 15
"""The samples needed to fail `--fail-below`. A few slow ones are more often a busy machine than a slower program."""
MOST_SAMPLES = 40
"""Sampling goes on this long while `--fail-below` is undecided: enough for an interval against a baseline of one."""

Decision = Literal["passed", "failed", "undecided"]


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: tuple[float, float] | None
    """The 95% confidence interval, or None with too few samples."""

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return "too few runs"
        return "faster" if self.interval[0] > 1 else "slower" if self.interval[1] < 1 else "no difference"

    def reaches(self, least: float, samples: int) -> Decision:
        """Whether the ratio is at least `least`. It fails only on evidence, and is undecided with none either way."""
        if self.interval and self.interval[0] >= least:
            return "passed"
        if self.interval and self.interval[1] < least and samples >= SAMPLES_TO_FAIL:
            return "failed"
        return "undecided"


def _sign_test_interval(values: Sequence[float]) -> tuple[float, float]:
    """The narrowest pair of order statistics that holds the true median often enough, or else the extremes."""
    count, dropped = len(values), 0
    outcomes = 1 + count  # with at most `dropped` + 1 values below the median
    while outcomes / 2**count <= TAIL:
        dropped += 1
        outcomes += math.comb(count, dropped + 1)
    return sorted(values)[dropped], sorted(values)[-1 - dropped]


def paired_ratio(rates: Sequence[float], others: Sequence[float]) -> Ratio:
    """The median ratio of samples that were taken side by side, in which the machine's drift cancels."""
    ratios = [rate / other for rate, other in zip(rates, others, strict=True)]
    if len(ratios) < FEWEST_SAMPLES:
        return Ratio(median(ratios), None)
    medians = np.median(np.random.default_rng(0).choice(ratios, (RESAMPLES, len(ratios))), axis=1)
    # With few samples the bootstrap alone is too sure: at seven, it is wrong one time in eight.
    ends = (*np.quantile(medians, [TAIL, 1 - TAIL]).tolist(), *_sign_test_interval(ratios))
    return Ratio(median(ratios), (min(ends), max(ends)))


def _rank_sum_cutoff(fewer: int, more: int) -> int:
    """How many values of Mann and Whitney's U lie in each tail, for samples of these sizes."""
    pairs = fewer * more
    if pairs > MOST_EXACT_PAIRS:
        return int(NormalDist(pairs / 2, math.sqrt(pairs * (fewer + more + 1) / 12)).inv_cdf(TAIL))
    # The number of orders with each U is a coefficient of the product of (1 - q^(more + i)) / (1 - q^i).
    orders = [1] + [0] * pairs
    for i in range(1, fewer + 1):
        for u in reversed(range(more + i, pairs + 1)):
            orders[u] -= orders[u - more - i]
        for u in range(i, pairs + 1):
            orders[u] += orders[u - i]
    most = TAIL * math.comb(fewer + more, fewer)
    return sum(count <= most for count in accumulate(orders))


def unpaired_ratio(rates: Sequence[float], others: Sequence[float]) -> Ratio:
    """The ratio of the medians of two separate runs. Its interval knows nothing of drift between them.

    That interval is the rank-sum test's, for which more samples on one side make up for few on the other.
    """
    value = median(rates) / median(others)
    if not (cutoff := _rank_sum_cutoff(*sorted((len(rates), len(others))))):
        return Ratio(value, None)
    ratios = sorted(rate / other for rate in rates for other in others)
    return Ratio(value, (min(ratios[cutoff - 1], value), max(ratios[-cutoff], value)))
