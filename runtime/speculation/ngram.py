"""N-gram drafting (prompt lookup): proposes what followed an earlier occurrence of the last tokens."""

import itertools
from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from mxtile.formats.progress import Progress
from mxtile.runtime.generation.sampling import Sampler
from mxtile.runtime.speculation.drafter import DraftToken

LONGEST_MATCH = 32
EVEN_MATCH = 3
"""The match length at which the next token is expected to be accepted half the time."""


class NgramDrafter:
    def __init__(self) -> None:
        self._tokens = array("i")
        self._offset = 0
        """The distance back to the last long match."""

    def begin(self, prompt: Sequence[int], progress: Progress) -> None:
        self._tokens, self._offset = array("i", prompt), 0

    def _match(self) -> tuple[int, int]:
        """How far back the longest match lies, and its length.

        Ties go to the distance nearest the last long match's, since a rewrite resumes there after an edit.
        """
        tokens = np.frombuffer(self._tokens, np.intc)
        ends, length = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
        if not ends.size:
            return 0, 0
        while length < min(LONGEST_MATCH, len(tokens) - 1):
            longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
            if not longer.size:
                break
            ends, length = longer, length + 1
        offsets = len(tokens) - 1 - ends
        return int(offsets[np.abs(offsets - self._offset).argmin()]), length

    def propose(self, tokens: Sequence[int], sampler: Sampler) -> Iterator[DraftToken]:
        self._tokens.extend(tokens[len(self._tokens) :])
        offset, length = self._match()
        if length > EVEN_MATCH:
            self._offset = offset
        for ahead in itertools.count() if length else ():
            odds = ((length + ahead) / EVEN_MATCH) ** 1.5
            yield DraftToken(tokens[ahead % offset - offset], odds / (1 + odds))
