"""Tracks the positions that a recurrent state can resume from, and its snapshots."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.native.engine import REWIND_TOKENS


class StateMemory(Protocol):
    """One op's recurrent state, on the host or on a GPU."""

    @property
    def size(self) -> int: ...

    def read(self, into: Bytes) -> None: ...

    def write(self, saved: Bytes) -> None: ...


@dataclass(frozen=True)
class HostMemory:
    array: Bytes

    @property
    def size(self) -> int:
        return self.array.size

    def read(self, into: Bytes) -> None:
        into[:] = self.array

    def write(self, saved: Bytes) -> None:
        self.array[:] = saved


@dataclass
class _Snapshot:
    copies: list[Bytes]
    reach: range


def _latest(reach: range, position: int) -> int:
    return min(position, reach[-1]) if reach and reach.start <= position else 0


class Recurrence:
    """The memory of a program's `DeltaNet` ops: a state, and a log of the few tokens that come after it.

    An empty range means that nothing is usable, as after an interrupted batch.
    """

    def __init__(self, memories: Sequence[StateMemory]) -> None:
        self._memories = memories
        self._snapshots: dict[str, _Snapshot] = {}
        self._live = range(0)
        """The positions that the current state can resume from."""

    @contextmanager
    def advancing(self, position: int, count: int) -> Iterator[int]:
        """Wraps a batch of `count` tokens per sequence. Yields the number of logged tokens before `position`."""
        if not self._memories:
            yield 0
            return
        if position and position not in self._live:
            raise ValueError(f"the recurrent state cannot go on from position {position}; rewind it first")
        pending, end = position and position - self._live.start, position + count
        # The KV cache is about to change from here on, and a later state is no use without it.
        for kept in self._snapshots.values():
            kept.reach = range(kept.reach.start, min(kept.reach.stop, position + 1))
        self._live = range(0)
        yield pending
        self._live = range(max(position, end - REWIND_TOKENS), end + 1)

    def snapshot(self, name: str = "") -> None:
        if self._live:
            earlier = self._snapshots.pop(name, None)
            copies = earlier.copies if earlier else [np.empty(memory.size, np.uint8) for memory in self._memories]
            for copy, memory in zip(copies, self._memories, strict=True):
                memory.read(copy)
            self._snapshots[name] = _Snapshot(copies, self._live)

    def rewind(self, position: int) -> int:
        if not self._memories:
            return position
        for kept in sorted(self._snapshots.values(), key=lambda kept: -_latest(kept.reach, position)):
            if _latest(kept.reach, position) > _latest(self._live, position):
                self._live = range(0)
                for copy, memory in zip(kept.copies, self._memories, strict=True):
                    memory.write(copy)
                self._live = kept.reach
        return _latest(self._live, position)
