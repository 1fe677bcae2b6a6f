"""The interface of a source of draft tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.progress import Progress
from mxtile.runtime.generation.sampling import Sampler


class DraftToken(NamedTuple):
    token: int
    confidence: float
    """The rough chance of acceptance, if the earlier draft tokens are accepted. `HitRates` calibrates it."""


def draft_token(logits: Floats, sampler: Sampler, history: Sequence[int], ahead: int) -> DraftToken:
    token = sampler.sample_ahead(logits, history, ahead)
    weights = np.exp(logits - logits.max())
    return DraftToken(token, float(weights[token] / weights.sum()))


class Drafter(Protocol):
    def begin(self, prompt: Sequence[int], progress: Progress) -> None:
        """Gets ready for a reply."""

    def propose(self, tokens: Sequence[int], sampler: Sampler) -> Iterator[DraftToken]:
        """Yields draft tokens to follow the prompt and the reply so far. Each is computed only on demand."""
