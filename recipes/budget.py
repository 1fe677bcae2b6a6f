"""Chooses a format for each `auto` tensor: the least loss that fits a size, and comes within 1% of it."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.errors import MxtileError
from mxtile.formats.table import Format

WINDOW = 0.01
BUCKETS = 1 << 14
UNITS = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 1 << 10,
    "mi": 1 << 20,
    "gi": 1 << 30,
    "ti": 1 << 40,
}

Assignment = dict[str, Format]
Losses = Callable[[str, Format], float]


def parse_size(text: str) -> int:
    """Bytes, or a number with a unit such as `800MB` or `4GiB`."""
    if not (match := re.fullmatch(r"\s*(\d{1,20}(?:\.\d*)?|\.\d+)\s*([kmgt]i?|)b?\s*", text.lower(), re.ASCII)):
        raise ValueError(f"{text!r} is not a size. Give bytes, or a number with a unit, as in 800MB or 4GiB")
    return int(Decimal(match[1]) * UNITS[match[2]])


@dataclass(frozen=True)
class Budget:
    options: Mapping[str, Mapping[Format, int]]
    """For each tensor the bytes that it takes in each format, rising."""
    limit: int
    measure: Callable[[Assignment], int]
    """The exact size of the whole, which differs from the sum of its parts by a nearly constant amount."""

    def _end(self, index: int) -> Assignment:
        return {name: list(sizes)[index] for name, sizes in self.options.items()}

    @property
    def smallest(self) -> Assignment:
        return self._end(0)

    def _table(
        self, room: int, losses: Losses
    ) -> tuple[NDArray[np.float64], NDArray[np.int64], Callable[[int], Assignment]]:
        """A knapsack over buckets of extra bytes. Returns each bucket's best loss, its bytes, and a way to trace it."""
        unit = max(1, -(-room // BUCKETS))
        loss, extra = np.full(room // unit + 1, np.inf), np.zeros(room // unit + 1, np.int64)
        loss[0], steps = 0.0, []
        for name, sizes in self.options.items():
            more, alive = np.array(list(sizes.values())) - min(sizes.values()), np.flatnonzero(np.isfinite(loss))
            new_extra = (extra[alive] + more[:, None]).ravel()
            new_loss = (loss[alive] + np.array([losses(name, format) for format in sizes])[:, None]).ravel()
            fitting = np.flatnonzero(new_extra <= room)
            fitting = fitting[np.argsort(new_loss[fitting], kind="stable")]
            buckets, firsts = np.unique(new_extra[fitting] // unit, return_index=True)
            best = fitting[firsts]
            loss[:] = np.inf
            loss[buckets], extra[buckets] = new_loss[best], new_extra[best]
            step = np.zeros((2, len(loss)), np.uint16)
            step[:, buckets] = best // len(alive), alive[best % len(alive)]
            steps.append(step)

        def trace(bucket: int) -> Assignment:
            chosen = {}
            for (name, sizes), step in zip(reversed(list(self.options.items())), reversed(steps), strict=True):
                chosen[name], bucket = list(sizes)[step[0, bucket]], step[1, bucket]
            return {name: chosen[name] for name in self.options}

        return loss, extra, trace

    def _span(self) -> int:
        return sum(max(sizes.values()) - min(sizes.values()) for sizes in self.options.values())

    def choose(self, losses: Losses) -> Assignment:
        """The best within the window or, if there is none, the largest below it. The smallest must fit."""
        least = self.measure(self._end(0))
        loss, extra, trace = self._table(self._span(), losses)
        alive, lowest = np.flatnonzero(np.isfinite(loss)), (1 - WINDOW) * self.limit
        # Sums are only near the true sizes, so those just outside the window are measured too.
        slack = abs(self.measure(self._end(-1)) - least - self._span()) + 64 * len(self.options)
        near = alive[least + extra[alive] <= self.limit + slack]
        inside = near[least + extra[near] >= lowest - slack]
        for bucket in inside[np.argsort(loss[inside], kind="stable")].tolist():
            if lowest <= self.measure(chosen := trace(bucket)) <= self.limit:
                return chosen
        return next((c for c in map(trace, near[::-1].tolist()) if self.measure(c) <= self.limit), self._end(0))

    def check(self, asked: str, spell: Callable[[Sequence[int]], Sequence[str]]) -> None:
        """Refuses a limit that no assignment comes near. `spell` writes sizes as limits that would reach them."""
        least, most = self.measure(self._end(0)), self.measure(self._end(-1))
        if not least <= self.limit <= most / (1 - WINDOW):
            low, high = spell([least, most])
            raise MxtileError(f"{asked} cannot be reached with this model and recipe. Give from {low} to {high}")
        if (below := self.measure(self.choose(guessed_loss))) < (1 - WINDOW) * self.limit:
            loss, extra, trace = self._table(self._span(), guessed_loss)
            beyond = (
                self.measure(trace(b)) for b in np.flatnonzero(np.isfinite(loss) & (least + extra > below)).tolist()
            )
            low, high = spell([below, next((size for size in beyond if size > self.limit), most)])
            raise MxtileError(
                f"{asked} cannot be reached within {WINDOW:.0%}. The nearest that can are {low} and {high}"
            )


def guessed_loss(name: str, format: Format) -> float:
    """Before anything is measured: every tensor matters as much, and each bit of an element quarters the loss."""
    return math.ldexp(1, -2 * format.element.bits)
