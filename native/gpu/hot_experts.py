"""Which of one layer's experts are worth a slot on the GPU."""

import numpy as np

from mxtile.formats.arrays import Indices

HALF_LIFE = 256
"""The tokens after which a use counts half."""
LEAD, LEAST_LEAD = 1.5, 1.5
"""An expert takes a slot once it has this many times the coldest one's uses, and this many more. A swap costs the bus
as much as several uses cost the CPU."""
ABSENT = -1


class HotExperts:
    """Slot i starts with expert i. All depends on the choices alone, so the same calls give the same results."""

    def __init__(self, experts: int, slots: int) -> None:
        self._uses, self._holders = np.zeros(experts), np.arange(slots)
        self.slots = np.where(np.arange(experts) < slots, np.arange(experts), ABSENT)
        """Each expert's slot, or `ABSENT`."""

    def count(self, chosen: Indices) -> None:
        """Takes note of the experts [token, rank] of a call."""
        self._uses *= 0.5 ** (len(chosen) / HALF_LIFE)
        self._uses += np.bincount(chosen.ravel(), minlength=len(self._uses))

    def evict(self) -> tuple[int, int] | None:
        """Empties a slot if another expert deserves it, and returns both. `fill` must follow before the next call."""
        if not len(self._holders):
            return None
        slot, rivals = int(self._uses[self._holders].argmin()), self._uses * (self.slots == ABSENT)
        expert = int(rivals.argmax())
        if rivals[expert] < LEAD * self._uses[self._holders[slot]] + LEAST_LEAD:
            return None
        self.slots[self._holders[slot]] = ABSENT
        return slot, expert

    def fill(self, slot: int, expert: int) -> None:
        self._holders[slot], self.slots[expert] = expert, slot
