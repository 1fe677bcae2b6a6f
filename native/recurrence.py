"""Tracks the positions that a sequence's recurrent state can resume from, and its snapshots."""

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


class Recurrence:
    """One slot of the recurrent ops' memories: a state, and a log of the few tokens that come after it.

    Unlike a KV cache, it cannot be cut to any length. It resumes from 0, from the end of its last span, or from up to
    `REWIND_TOKENS` back within that span, with the bits that it would give if the dropped tokens had never run.
    """

    def __init__(self, memories: Sequence[StateMemory], slot: int) -> None:
        self._memories, self._slot = memories, slot
        self._snapshots: dict[str, _Snapshot] = {}
        self._live = range(0)
        """The positions that the current state can resume from. There are none after an interrupted call."""

    def require_reach(self, position: int) -> None:
        if self._memories and position and position not in self._live:
            raise ValueError(f"the recurrent state cannot go on from position {position}; rewind it first")

    def forget_after(self, position: int) -> None:
        """Call it when the KV cache changes from `position` on, since a later state is no use without that."""
        self._live = _up_to(self._live, position)
        for kept in self._snapshots.values():
            kept.reach = _up_to(kept.reach, position)

    @contextmanager
    def advancing(self, position: int, end: int) -> Iterator[int]:
        """Wraps the run of a span. Yields the number of logged tokens before `position`."""
        pending = position and position - self._live.start
        self.forget_after(position)
        self._live = range(0)
        yield pending
        self._live = range(max(position, end - REWIND_TOKENS), end + 1)

    def snapshot(self, name: str) -> None:
        if self._live:
            self._snapshots.pop(name, None)  # Its memory is free before the new copy is made.
            self._snapshots[name] = _Snapshot([memory.read(self._slot) for memory in self._memories], self._live)

    def rewind(self, position: int) -> int:
        if not self._memories:
            return position
        for kept in sorted(self._snapshots.values(), key=lambda kept: -_latest(kept.reach, position)):
            if _latest(kept.reach, position) > _latest(self._live, position):
                self._live = range(0)
                for copy, memory in zip(kept.copies, self._memories, strict=True):
                    memory.write(self._slot, copy)
                self._live = kept.reach
        return _latest(self._live, position)
