"""Choosing the next token from logits."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats
from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer.keys import NEUTRAL, PENALTY_WINDOW, SAMPLING
from mxtile.system.errors import MxtileError

GROUPS = 1024
"""Top-k first finds the largest logit in each of this many groups, to avoid sorting the vocabulary."""
MIN_TEMPERATURE = 1e-6
"""A lower temperature is greedy."""

_KEYS = {name.replace("repetition", "repeat"): key for name, key in SAMPLING.items()}
_NEUTRAL = {name.replace("repetition", "repeat"): value for name, value in NEUTRAL.items()}
_OTHER_SAMPLERS = ("general.sampling.mirostat", "general.sampling.xtc_probability", "general.sampling.sequence")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    """Applied in the order of transformers: the penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 0.8
    top_k: int = 40
    """0 keeps all."""
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    """How many recent tokens are penalized; -1 means all so far."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """As in OpenAI's API, these are taken off the logits of the reply's tokens: once, and for each occurrence."""

    def __post_init__(self) -> None:
        ranges = {
            "temperature": (0 <= self.temperature <= 1e6, "from 0 to a million"),
            "top_k": (self.top_k >= 0, "0 or more"),
            "top_p": (0 <= self.top_p <= 1, "from 0 to 1"),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
            "repeat_penalty": (1e-3 <= self.repeat_penalty <= 1e3, "from 0.001 to 1000"),
            "repeat_last_n": (self.repeat_last_n >= -1, "-1 or more"),
            "presence_penalty": (-2 <= self.presence_penalty <= 2, "from -2 to 2"),
            "frequency_penalty": (-2 <= self.frequency_penalty <= 2, "from -2 to 2"),
        }
        for name, (holds, wanted) in ranges.items():
            if not holds:
                raise MxtileError(f"the sampling setting {name} is {getattr(self, name)}, and must be {wanted}")

    @classmethod
    def for_model(cls, model: ModelFile, **chosen: float | None) -> Self:
        """The settings in `chosen` that are not None, and then the model's own.

        If the model has any, the rest are neutral, and its penalty falls on all tokens so far, as in transformers.
        """
        given: dict[str, Any] = dict(_NEUTRAL) if any(key in model.metadata for key in _KEYS.values()) else {}
        if np.any(model.metadata.get(_KEYS["repeat_penalty"], 1) != 1):
            given["repeat_last_n"] = -1
        given |= {name: value for name, value in chosen.items() if value is not None}
        settings = cls(**given)
        if unused := [key for key in _OTHER_SAMPLERS if np.any(model.metadata.get(key, 0) != 0)]:
            log.warning("%s sets %s, which mxtile does not apply", model.path, " and ".join(unused))
        for name, key in (*_KEYS.items(), ("repeat_last_n", PENALTY_WINDOW)):
            if key in model.metadata and chosen.get(name) is None:
                try:
                    value = type(getattr(cls, name))(round(model.metadata[key], 6))
                    settings = replace(settings, **{name: max(value, -1 if key == PENALTY_WINDOW else 0)})
                except (MxtileError, TypeError, ValueError, OverflowError) as error:
                    raise MxtileError(f"{model.path}: {key} is unusable ({error}); override it by option") from error
        return settings


def require_finite(logits: Floats, name: object) -> None:
    if not math.isfinite(float(logits.max()) - float(logits.min())):
        raise MxtileError(f"{name} computed logits that are not finite; its weights are damaged or overflow")


def _largest(logits: Floats, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest above minus infinity, in falling order. The lower index wins a tie."""
    whole = len(logits) - len(logits) % GROUPS
    peaks = logits[:whole].reshape(-1, GROUPS).max(axis=0) if whole and 2 * count <= GROUPS else logits
    # At least `count` logits reach the count-th highest peak, so nothing below it is wanted.
    found = np.flatnonzero(logits >= max(np.partition(peaks, -count)[-count], np.finfo(np.float32).min))
    return found[np.argsort(-logits[found], kind="stable")[:count]]


class Logprobs(NamedTuple):
    """Natural logarithms of the model's own probabilities, before any sampling setting or constraint."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens at its position, in falling order."""

    @classmethod
    def of(cls, logits: Floats, token: int, count: int) -> Self:
        offset = float(peak := logits.max()) + math.log(np.exp(logits - peak).sum(dtype=np.float64))
        top = _largest(logits, min(count, len(logits))).tolist() if count else []
        return cls(token, float(logits[token]) - offset, [(index, float(logits[index]) - offset) for index in top])


def _splitmix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 generator's output after that many steps."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))


class Sampler:
    """Samples by an exponential race (Gumbel-max): the token with the least exponential variate / weight wins.

    The variates depend only on the seed, the draw's number and the token. So a draft model can use the same ones in
    advance, and whatever it drafts, the tokens drawn are those that would have been drawn without it.
    """

    def __init__(
        self, settings: Sampling, seed: int, banned: Collection[int] = (), bias: Mapping[int, float] | None = None
    ) -> None:
        """`bias` is added to those tokens' logits."""
        self._settings, self._bias = settings, bias and (np.array(list(bias)), np.array([*bias.values()], np.float32))
        self._key = _splitmix64(np.array([seed % 2**64], np.uint64))
        self._draws = 0
        self._banned = np.fromiter(banned, np.intp)

    def _adjusted(self, logits: Floats, history: Sequence[int]) -> Floats:
        penalty, window = self._settings.repeat_penalty, self._settings.repeat_last_n
        penalized = penalty != 1 and window != 0
        presence, frequency = self._settings.presence_penalty, self._settings.frequency_penalty
        if penalized or self._banned.size or self._bias or presence or frequency:
            logits = logits.copy()
            logits[self._banned] = -np.inf
        if penalized:
            recent = np.array(history[-window:] if window > 0 else history, np.intp)
            logits[recent] *= np.where(logits[recent] > 0, 1 / penalty, penalty)
        if (presence or frequency) and self._draws:
            drawn, counts = np.unique(history[-self._draws :], return_counts=True)
            logits[drawn] -= presence + frequency * counts
        if self._bias:
            logits[self._bias[0]] += self._bias[1]
        return logits

    def distribution(self, logits: Floats, history: Sequence[int]) -> tuple[NDArray[np.intp], Floats]:
        """The tokens that may follow `history`, and weights in proportion to their probabilities."""
        settings = self._settings
        logits = self._adjusted(logits, history)
        if settings.temperature < MIN_TEMPERATURE:
            return np.array([logits.argmax()]), np.ones(1, np.float32)
        ids = _largest(logits, settings.top_k) if 0 < settings.top_k < len(logits) else None
        kept = logits if ids is None else logits[ids]
        with np.errstate(over="ignore"):
            weights = np.exp((kept - kept.max()) / np.float32(settings.temperature))
        total = float(weights.sum())
        # The largest weight is 1. Those below the second bound sum to less than the tail that top-p cuts off.
        floor = max(settings.min_p, (1 - settings.top_p) * total / len(weights) / 2, 1e-30)
        if settings.top_p < 1:
            falling = np.sort(weights[np.flatnonzero(weights >= floor)])[::-1]
            needed = int(falling.cumsum(dtype=np.float64).searchsorted(settings.top_p * total))
            floor = falling[min(needed, len(falling) - 1)]
        chosen = np.flatnonzero(weights >= floor)
        return chosen if ids is None else ids[chosen], weights[chosen]

    def sample_ahead(self, logits: Floats, history: Sequence[int], ahead: int) -> int:
        """What `sample` would give for these logits after `ahead` other draws."""
        ids, weights = self.distribution(logits, history)
        if len(ids) == 1:
            return int(ids[0])
        bits = _splitmix64(_splitmix64(self._key + np.uint64(self._draws + ahead)) + ids.astype(np.uint64))
        uniform = ((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52
        return int(ids[(np.log(uniform) / weights).argmax()])

    def sample(self, logits: Floats, history: Sequence[int]) -> int:
        token = self.sample_ahead(logits, history, 0)
        self._draws += 1
        return token
