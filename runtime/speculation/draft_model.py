"""Guesses from a smaller model with the same tokens."""

from collections.abc import Iterator, Sequence

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.progress import Progress
from mxtile.runtime.model import Context
from mxtile.runtime.sampling import Sampler, require_finite
from mxtile.runtime.speculation.drafter import Guess


def guess_from(logits: Floats, sampler: Sampler, history: Sequence[int], ahead: int) -> Guess:
    token = sampler.foresee(logits, history, ahead)
    weights = np.exp(logits - logits.max())
    return Guess(token, float(weights[token] / weights.sum()))


class ModelDrafter:
    """Models of one family pad their vocabularies differently, so the two may have different numbers of rows."""

    def __init__(self, context: Context, own_rows: int, target_rows: int) -> None:
        self._context, self._rows = context, min(own_rows, target_rows)
        self._logits = np.full(target_rows, -np.inf, np.float32)
        self._tokens: list[int] = []

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [token if token < self._rows else 0 for token in tokens]

    def begin(self, prompt: Sequence[int], progress: Progress) -> None:
        self._tokens = self._known(prompt)
        self._context.extend(self._context.rewind_for(self._tokens), progress)

    def guesses(self, tokens: Sequence[int], sampler: Sampler) -> Iterator[Guess]:
        self._tokens += self._known(tokens[len(self._tokens) :])
        fresh = self._context.rewind_for(self._tokens)
        while True:
            logits = self._context.extend(fresh)[: self._rows]
            require_finite(logits, self._context.name)
            self._logits[: self._rows] = logits
            guess = guess_from(self._logits, sampler, self._context.tokens, len(self._context.tokens) - len(tokens))
            yield guess
            fresh = self._known([guess.token])
