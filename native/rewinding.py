"""Tracks the positions that a sequence can resume from, and the snapshots of its recurrent state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mxtile.formats.arrays import Bytes
from mxtile.native.engine import REWIND_TOKENS, StateMemory


@dataclass
class _Snapshot:
    copies: list[Bytes]
    reach: range


def _latest(reach: range, position: int) -> int:
    return min(position, reach[-1]) if reach and reach.start <= position else 0


def _up_to(reach: range, position: int) -> range:
    return range(reach.start, min(reach.stop, position + 1))


class ResumePoints:
    """A KV cache can be cut to any length, but a recurrent state in `memories` cannot.

    That resumes from 0, from the end of its last span, or from up to `REWIND_TOKENS` back within that span, whose last
    tokens it has only logged. It then gives the bits that it would if the dropped tokens had never run.
    """

    def __init__(self, memories: Sequence[StateMemory], slot: int) -> None:
        self._memories, self._slot = memories, slot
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
        pending = position and position - self._live.start
        self._forget_after(position)
        self._live = range(0) if self._memories else self._live  # This is what an interruption leaves.
        yield pending
        self._live = range(max(position, end - REWIND_TOKENS) if self._memories else 0, end + 1)

    def snapshot(self, name: str) -> None:
        if self._live:
            self._snapshots.pop(name, None)  # Its memory is free before the new copy is made.
            self._snapshots[name] = _Snapshot([memory.read(self._slot) for memory in self._memories], self._live)

    def rewind(self, position: int) -> int:
        for kept in sorted(self._snapshots.values(), key=lambda kept: -_latest(kept.reach, position)):
            if _latest(kept.reach, position) > _latest(self._live, position):
                self._live = range(0)
                for copy, memory in zip(kept.copies, self._memories, strict=True):
                    memory.write(self._slot, copy)
                self._live = kept.reach
        self._forget_after(reached := _latest(self._live, position))
        return reached
