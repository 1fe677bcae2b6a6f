"""Damps measured second moments (Hessians) into error metrics that generalize to other text.

The fewer tokens there were for each channel, the more of the diagonal is added, and the less errors are fed forward.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.quant.codec import Metric
from mxtile.recipes.calibration.metric import diagonal_metric, full_metric

DEAD = 1e-10
"""A channel whose second moment is below this fraction of the median was never active."""
RETRY_FACTOR = 10


@dataclass(frozen=True)
class Damping:
    own: float
    """The fraction of each diagonal entry that is added to that entry."""
    median: float
    """The fraction of the diagonal's median that is added. The mean would follow a few huge channels."""
    scarcity: float
    """Both fractions grow by this times channels / tokens."""


INPUTS = Damping(0.05, 0.04, 0.3)
WIDE_COLUMNS = 2048
WIDE_INPUTS, WIDE_GATED_INPUTS = Damping(0.05, 0.04, 0.9), Damping(1.4, 0.9, 0.9)
"""The inputs of a wide, dense matrix are nearly uncorrelated, so most of the correlation in its sample is chance. That
holds above all for a gated activation, which is sparse. Narrower matrices and experts lose by so much damping."""
OUTPUTS = Damping(0.45, 0.15, 1.0)


@dataclass(frozen=True)
class Damped:
    metric: Metric
    unit: float
    """The factor that converts a cost under the metric into a cost under the moments."""
    dead_channels: int = 0
    singular: bool = False
    """Whether the moments were unusable, and were replaced by their diagonal or by equal weights."""


def diagonal_prior(channels: int, importance: Floats | None = None) -> Metric:
    """The metric to use when no moments were measured. `importance` has a mean of 1."""
    if importance is None:
        return diagonal_metric(np.ones(channels, np.float32))
    return diagonal_metric(importance + np.float32(INPUTS.median * np.median(importance[importance > 0])))


def damp(
    moments: Floats,
    tokens: int,
    damping: Damping,
    importance: Floats | None = None,
    nesting: Sequence[int] = (1,),
    strip: int = 1,
) -> Damped:
    """`importance` is another estimate of the diagonal, with a mean of 1. It gives half of what is added.

    `nesting` and `strip` are `full_metric`'s.
    """
    diagonal = np.diagonal(moments)
    mean = float(diagonal.mean(dtype=np.float64))
    if not np.finfo(np.float32).tiny < mean < np.finfo(np.float32).max:
        return Damped(diagonal_prior(len(moments), importance), 0.0, singular=True)
    own = diagonal / np.float32(mean)
    median, extra = float(np.median(own[own > 0])), damping.scarcity * len(own) / tokens
    dead = int(np.count_nonzero(own < DEAD * median))
    guess = own if importance is None else (own + importance) / 2
    added = np.asarray((damping.own + extra) * guess + (damping.median + extra) * median, np.float32)
    for factor in (1, RETRY_FACTOR):
        try:
            metric = full_metric(moments, mean, factor * added, nesting, strip)
        except np.linalg.LinAlgError:
            continue
        return Damped(metric, mean / (1 + factor * float(added.mean())), dead)
    return Damped(diagonal_metric(own + added), mean / (1 + float(added.mean())), dead, singular=True)
