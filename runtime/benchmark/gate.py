"""`--fail-below`: a gate that fails only on evidence, and asks for more samples while it has none either way."""

from dataclasses import dataclass
from typing import Literal

from mxtile.runtime.benchmark.ratios import Ratio

SAMPLES_TO_FAIL = 15
"""The samples needed to fail. A few slow ones in a row are more often a busy machine than a slower program."""
MOST_SAMPLES = 40
"""Just enough for an interval against a baseline of one sample."""

Decision = Literal["passed", "failed", "undecided"]


@dataclass(frozen=True)
class Gate:
    least: float
    """The share of the baseline's speed to keep."""

    def decide(self, ratio: Ratio, samples: int) -> Decision:
        if ratio.interval and ratio.interval[0] >= self.least:
            return "passed"
        if ratio.interval and ratio.interval[1] < self.least and samples >= SAMPLES_TO_FAIL:
            return "failed"
        return "undecided"
