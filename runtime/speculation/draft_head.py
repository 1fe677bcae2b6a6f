"""Drafts tokens with the model's own multi-token-prediction head.

At position i the head takes token i + 1 and the model's hidden state for token i, and predicts token i + 2.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.progress import Progress
from mxtile.runtime.generation.context import Context
from mxtile.runtime.generation.sampling import Sampler, require_finite
from mxtile.runtime.speculation.drafter import DraftToken, guess_from

MOST_WAITING = 32
"""While no draft is requested, the head catches up in batches of this many tokens."""


class HeadDrafter:
    """Drafts with the MTP head. Hidden states are discarded once the head has consumed them.

    So an edit far back, or an interruption, leaves stale entries in its KV cache. That only lowers acceptance.
    """

    def __init__(self, context: Context) -> None:
        assert context.draft
        self._context, self._head = context, context.draft
        self._first, self._waiting = 0, np.empty((0, self._head.program.hidden.width), np.float32)
        """The hidden states that the head has not consumed yet, starting at position `_first`."""
        context.on_hidden = self._note

    def _take(self, tokens: Sequence[int], own: Floats | None = None) -> Floats:
        """Runs the head up to the last of `tokens`. Given `own`, fills it with the hidden state and returns logits."""
        first, count = self._first, len(tokens) - 1 - self._first
        given, self._waiting, self._first = self._waiting[:count], self._waiting[count:], first + count
        return self._head.forward(tokens[first + 1 :], first, int(own is not None), given=given, hidden=own)

    def _note(self, position: int, hidden: Floats) -> None:
        if not self._first <= position <= self._first + len(self._waiting):  # After an edit, or an interruption.
            self._first = position
        self._waiting = self._waiting[: position - self._first]
        if len(self._waiting) and len(self._waiting) + len(hidden) > min(MOST_WAITING, self._context.batch):
            self._take(self._context.tokens[: position + 1])
        self._waiting = np.concatenate([self._waiting, hidden])

    def begin(self, prompt: Sequence[int], progress: Progress) -> None:
        if len(self._waiting) > 1:
            self._take(prompt)

    def guesses(self, tokens: Sequence[int], sampler: Sampler) -> Iterator[DraftToken]:
        own, history = np.empty((1, self._waiting.shape[1]), np.float32), list(tokens)
        (logits,) = self._take(tokens, own)
        while True:
            require_finite(logits, f"the draft head of {self._context.name}")
            yield (guess := guess_from(logits, sampler, history, len(history) - len(tokens)))
            history.append(guess.token)
            (logits,) = self._head.forward(history[-1:], len(history) - 2, given=own, hidden=own)
