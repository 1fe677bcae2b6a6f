"""Which positions a recurrent state can go on from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.native.program import REWIND_TOKENS


class Recurrence:
    """The memory of a program's `DeltaNet` ops: a state, and a log of the few tokens that come after it.

    An empty range means that nothing is usable, as after an interrupted batch.
    """

    def __init__(self, memories: Sequence[Bytes]) -> None:
        self._memories = memories
        self._copies: list[Bytes] = []
        self._live = self._kept = range(0)
        """The positions that the memories reach, and those that the copies do."""

    @contextmanager
    def advancing(self, position: int, count: int) -> Iterator[int]:
        """Around a batch of `count` tokens a text. Gives the number of logged tokens that lie before `position`."""
        if not self._memories:
            yield 0
            return
        if position and position not in self._live:
            raise ValueError(f"the recurrent state cannot go on from position {position}; rewind it first")
        pending, end = position and position - self._live.start, position + count
        # The KV cache is about to change from here on, and a later state is no use without it.
        self._live, self._kept = range(0), range(self._kept.start, min(self._kept.stop, position + 1))
        yield pending
        self._live = range(max(position, end - REWIND_TOKENS), end + 1)

    def snapshot(self) -> None:
        if self._live:
            self._kept = range(0)
            self._copies = self._copies or [np.empty_like(memory) for memory in self._memories]
            for copy, memory in zip(self._copies, self._memories, strict=True):
                copy[:] = memory
            self._kept = self._live

    def rewind(self, position: int) -> int:
        if not self._memories:
            return position
        live, kept = (min(position, r[-1]) if r and r.start <= position else 0 for r in (self._live, self._kept))
        if kept > live:
            self._live = range(0)
            for copy, memory in zip(self._copies, self._memories, strict=True):
                memory[:] = copy
            self._live = self._kept
        return max(live, kept)
