"""Drafts tokens with a smaller model that has the same vocabulary."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mxtile.formats.progress import Progress
from mxtile.runtime.generation.context import Context
from mxtile.runtime.generation.sampling import Sampler, require_finite
from mxtile.runtime.speculation.drafter import DraftToken, draft_token

MOST_BEHIND = 24
"""After a pause the draft model reads only this many of the latest tokens, so that retrying it stays cheap."""


class ModelDrafter:
    """Drafts with a smaller model. Its vocabulary may be padded to another size than the target model's."""

    def __init__(self, context: Context, own_rows: int, target_rows: int) -> None:
        self._context, self._rows = context, min(own_rows, target_rows)
        self._logits = np.full(target_rows, -np.inf, np.float32)
        self._tokens: list[int] = []
        self._seen = 0

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [token if token < self._rows else 0 for token in tokens]

    def begin(self, prompt: Sequence[int], progress: Progress) -> None:
        self._tokens, self._seen = self._known(prompt), len(prompt)
        self._context.extend(self._context.rewind_for(self._tokens), progress)

    def propose(self, tokens: Sequence[int], sampler: Sampler) -> Iterator[DraftToken]:
        self._tokens += self._known(tokens[self._seen :][-MOST_BEHIND:])
        self._seen = len(tokens)
        logits = self._context.extend(self._context.rewind_for(self._tokens, is_prompt=False))
        self._context.snapshot("before the draft")
        for ahead in itertools.count():
            require_finite(logits, self._context.name)
            self._logits[: self._rows] = logits[: self._rows]
            yield (proposal := draft_token(self._logits, sampler, self._context.tokens, ahead))
            logits = self._context.extend(self._known([proposal.token]))
