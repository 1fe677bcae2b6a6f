"""Each position's loss and KL divergence, and their statistics over all positions."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mxtile.formats import logits_file
from mxtile.formats.arrays import Floats, Ids

SCORE = np.dtype([("loss", "f4"), ("reference_loss", "f4"), ("divergence", "f4"), ("same_top", "?")])
"""The scores of one position. A loss is the negative log-probability of the actual next token."""

Scores = NDArray[np.void]

_UNBOUNDED = np.float32(1e30)


@dataclass(frozen=True)
class Prediction:
    """Distributions over the next token, [rows, vocabulary]."""

    logs: Floats
    probabilities: Floats
    top: NDArray[np.intp]

    @classmethod
    def from_logits(cls, logits: Floats) -> Self:
        top = logits.argmax(axis=1)
        logs = logits - np.take_along_axis(logits, top[:, None], axis=1)
        probabilities = np.exp(logs)
        total = probabilities.sum(axis=1, keepdims=True)
        logs -= np.log(total)
        probabilities *= 1 / total
        return cls(logs, probabilities, top)


@dataclass(frozen=True)
class StoredPrediction:
    """Distributions from a logits file, as bounds: it clamps the least likely tokens' log-probabilities to a floor."""

    lowest: Floats
    highest: Floats
    top: NDArray[np.intp]

    @classmethod
    def from_records(cls, records: logits_file.Records, vocabulary: int) -> Self:
        logs, cut = logits_file.decode(records, vocabulary)
        return cls(logs - cut.astype(np.float32) * _UNBOUNDED, logs, logs.argmax(axis=1))

    def nearest(self, other: Prediction) -> Prediction:
        """The distribution within the bounds that is nearest to `other`."""
        logs = np.maximum(other.logs, self.lowest)
        np.minimum(logs, self.highest, out=logs)
        return Prediction(logs, np.exp(logs), self.top)


def score(model: Prediction, reference: Prediction | StoredPrediction | None, following: Ids) -> Scores:
    scores, chosen = np.zeros(len(following), SCORE), (np.arange(len(following)), following)
    scores["loss"] = -model.logs[chosen]
    if reference is None:
        return scores
    if isinstance(reference, StoredPrediction):
        reference = reference.nearest(model)
    # The terms p log(p / q) - p + q have the same sum as p log(p / q), but each is of second order in p - q. So
    # neither the rounding of a stored p nor the terms lost below its floor shift the sum at first order.
    terms = reference.logs - model.logs
    terms -= 1
    terms *= reference.probabilities
    terms += model.probabilities
    scores["divergence"] = np.maximum(terms.sum(axis=1), 0)
    scores["reference_loss"] = -reference.logs[chosen]
    scores["same_top"] = reference.top == model.top
    return scores


def _mean(values: Floats) -> tuple[float, float]:
    """The mean and its standard error."""
    error = values.std(ddof=1, dtype=np.float64) / math.sqrt(len(values)) if len(values) > 1 else 0
    return float(values.mean(dtype=np.float64)), float(error)


def _exp_mean(values: Floats) -> tuple[float, float]:
    mean, error = _mean(values)
    with np.errstate(over="ignore"):
        found = float(np.exp(mean))
    return found, found * error


@dataclass(frozen=True)
class Figures:
    """A model's metrics. `_error` fields are standard errors. All after the first two need a reference."""

    ppl: float
    ppl_error: float
    reference_ppl: float | None = None
    ppl_ratio: float | None = None
    ppl_ratio_error: float | None = None
    kld_mean: float | None = None
    kld_mean_error: float | None = None
    kld_median: float | None = None
    kld_p99: float | None = None
    kld_p999: float | None = None
    kld_max: float | None = None
    delta_p_rms: float | None = None
    """The root mean square change in the probability of the token that really follows."""
    same_top: float | None = None

    @classmethod
    def from_scores(cls, scores: Scores, compared: bool) -> Self:
        loss, reference_loss, divergence = scores["loss"], scores["reference_loss"], scores["divergence"]
        ppl, ppl_error = _exp_mean(loss)
        if not compared:
            return cls(ppl, ppl_error)
        ratio, ratio_error = _exp_mean(loss - reference_loss)
        mean, mean_error = _mean(divergence)
        median, p99, p999, most = np.quantile(divergence, (0.5, 0.99, 0.999, 1)).tolist()
        return cls(
            ppl=ppl,
            ppl_error=ppl_error,
            reference_ppl=_exp_mean(reference_loss)[0],
            ppl_ratio=ratio,
            ppl_ratio_error=ratio_error,
            kld_mean=mean,
            kld_mean_error=mean_error,
            kld_median=median,
            kld_p99=p99,
            kld_p999=p999,
            kld_max=most,
            delta_p_rms=math.sqrt(_mean((np.exp(-loss) - np.exp(-reference_loss)) ** 2)[0]),
            same_top=float(scores["same_top"].mean()),
        )
