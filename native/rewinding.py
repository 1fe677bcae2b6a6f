"""Tracks the positions that a sequence can resume from, and the snapshots of its state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from mxtile.formats.arrays import Bytes
from mxtile.native.engine import REWIND_TOKENS, StateMemory
from mxtile.native.operands import KvCache, RecurrentState, State


@dataclass
class _Snapshot:
    reach: range
    copies: list[Bytes] | None = None
    """None for as long as the live state reaches those positions too."""


class SavedState(NamedTuple):
    """A copy of a slot, with which any slot can go on from the same pages."""

    reach: range
    copies: Sequence[Bytes]

    @property
    def bytes(self) -> int:
        return sum(copy.nbytes for copy in self.copies)


def _latest(reach: range, position: int) -> int:
    return min(position, reach[-1]) if reach and reach.start <= position else 0


def _up_to(reach: range, position: int) -> range:
    return range(reach.start, min(reach.stop, position + 1))


class ResumePoints:
    """A paged KV cache can be cut to any length, but the state in a sequence's slot of `memories` cannot.

    A ring of pages resumes from the positions whose window it still holds. A recurrent state resumes from the end of
    its last span, or from up to `REWIND_TOKENS` back within that span, whose last tokens it has only logged. Both
    resume from 0, and both give the bits that they would if the dropped tokens had never run.
    """

    def __init__(self, states: Sequence[State], memories: Sequence[StateMemory], slot: int) -> None:
        self._memories, self._slot = memories, slot
        self._rings = {state for state in states if isinstance(state, KvCache)}
        self._recurs = any(isinstance(state, RecurrentState) for state in states)
        self._snapshots: dict[str, _Snapshot] = {}
        self._live = range(0)
        """The positions that the current state can resume from."""

    def require_reach(self, position: int) -> None:
        if position and position not in self._live:
            raise ValueError(f"the sequence cannot go on from position {position}; rewind it first")

    def _forget_after(self, position: int) -> None:
        """The KV cache is about to change from `position` on, and a later state is no use without it."""
        self._live = _up_to(self._live, position)
        for kept in self._snapshots.values():
            kept.reach = _up_to(kept.reach, position)

    @contextmanager
    def advancing(self, position: int, end: int) -> Iterator[int]:
        """Wraps the run of a span. Yields the number of logged tokens before `position`."""
        first_live = position and self._live.start
        pending = position - first_live if self._recurs else 0
        first = max(first_live, *(ring.first_resumable(end) for ring in self._rings), 0)
        first = max(position, end - REWIND_TOKENS) if self._recurs else first
        self._forget_after(position)
        for kept in self._snapshots.values():
            if kept.copies is None and kept.reach and (self._recurs or kept.reach.start < first):
                kept.copies = [memory.read(self._slot) for memory in self._memories]
        self._live = range(0) if self._recurs else range(first, position + 1)  # This is what an interruption leaves.
        yield pending
        self._live = range(first, end + 1)

    def snapshot(self, name: str) -> None:
        if self._live:
            self._snapshots[name] = _Snapshot(self._live[-REWIND_TOKENS - 1 :])

    def save(self) -> SavedState:
        return SavedState(self._live, [memory.read(self._slot) for memory in self._memories])

    def load(self, saved: SavedState) -> None:
        self._live = range(0)  # This is what an interruption leaves.
        for copy, memory in zip(saved.copies, self._memories, strict=True):
            memory.write(self._slot, copy)
        self._live = saved.reach

    def rewind(self, position: int) -> int:
        for kept in sorted(self._snapshots.values(), key=lambda kept: -_latest(kept.reach, position)):
            if kept.copies is not None and _latest(kept.reach, position) > _latest(self._live, position):
                self.load(SavedState(kept.reach, kept.copies))
        self._forget_after(reached := _latest(self._live, position))
        return reached
