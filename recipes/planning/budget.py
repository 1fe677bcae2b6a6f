"""Chooses a format for each tensor that has several: the least loss that fits a size."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from mxtile.formats.quant.codec import Codec
from mxtile.formats.quant.table import Format
from mxtile.system.errors import MxtileError

WINDOW = 0.01
BUCKETS = 1 << 14

Assignment = dict[str, Format]
Options = Mapping[str, Mapping[Format, int]]
"""Each tensor's size in bytes in each of its formats, smallest first."""
Losses = Callable[[str, Format], float]


def parse_size(text: str) -> int:
    """Bytes, or a number with a unit such as `800MB` or `4GiB`."""
    if not (match := re.fullmatch(r"\s*(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", text.lower(), re.ASCII)):
        raise ValueError(f"{text!r} is not a size. Give bytes, or a number with a unit, as in 800MB or 4GiB")
    number, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if is_binary else 1000) ** power)


class _Knapsack:
    """For each bucket of bytes beyond the smallest assignment, the assignment in it that has the least loss."""

    def __init__(self, options: Options, losses: Losses) -> None:
        span = sum(max(sizes.values()) - min(sizes.values()) for sizes in options.values())
        self._unit = max(1, -(-span // BUCKETS))
        self._options, self._steps = options, []
        self.loss, self.extra = np.zeros(1), np.zeros(1, np.int64)
        """The loss and the extra bytes of each non-empty bucket, by rising bytes."""
        for name, sizes in options.items():
            more = np.array(list(sizes.values())) - min(sizes.values())
            extra = (self.extra + more[:, None]).ravel()
            loss = (self.loss + np.array([losses(name, format) for format in sizes])[:, None]).ravel()
            order = np.argsort(loss, kind="stable")
            buckets, firsts = np.unique(extra[order] // self._unit, return_index=True)
            best, choices = order[firsts], np.zeros(buckets[-1] + 1, np.uint8)
            choices[buckets] = best // len(self.loss)
            self._steps.append(zlib.compress(choices.data, 1))  # Uncompressed, it would grow with the model.
            self.loss, self.extra = loss[best], extra[best]

    def assignment(self, index: int) -> Assignment:
        chosen, extra = {}, int(self.extra[index])
        for (name, sizes), step in zip(reversed(list(self._options.items())), reversed(self._steps), strict=True):
            chosen[name] = list(sizes)[zlib.decompress(step)[extra // self._unit]]
            extra -= sizes[chosen[name]] - min(sizes.values())
        return {name: chosen[name] for name in self._options}


@dataclass(frozen=True)
class Budget:
    options: Options
    limit: int
    measure: Callable[[Assignment], int]
    """Gives an assignment's exact total size. Slow, and off the sum of the parts by a nearly constant amount."""
    window: float = WINDOW
    """The share of the limit that may stay unused."""

    def _end(self, index: int) -> Assignment:
        return {name: list(sizes)[index] for name, sizes in self.options.items()}

    @property
    def smallest(self) -> Assignment:
        return self._end(0)

    def _first(self, table: _Knapsack, order: Iterable[int], low: float, high: float) -> Assignment | None:
        """The first assignment in `order` sized within the bounds. Each measurement corrects the size estimates."""
        near = int(np.abs(self.measure(self.smallest) + table.extra - self.limit).argmin())
        rest = self.measure(table.assignment(near)) - table.extra[near]
        for index in order:
            if low <= rest + table.extra[index] <= high:
                if low <= (size := self.measure(chosen := table.assignment(index))) <= high:
                    return chosen
                rest = size - table.extra[index]
        return None

    def choose(self, losses: Losses) -> Assignment:
        """The least-loss assignment in the window, or else the largest below it. The smallest must fit the limit."""
        table = _Knapsack(self.options, losses)
        best = self._first(table, np.argsort(table.loss, kind="stable"), (1 - self.window) * self.limit, self.limit)
        return best or self._first(table, reversed(range(len(table.loss))), 0, self.limit) or self.smallest

    def check(self, asked: str, spell: Callable[[int], str]) -> None:
        """Refuses a limit that no assignment comes near. `spell` formats a size as an option value that reaches it."""
        least, most = self.measure(self.smallest), self.measure(self._end(-1))
        if not least <= self.limit <= most / (1 - WINDOW):
            low, high = spell(least), spell(most)
            raise MxtileError(f"{asked} cannot be reached with this model and recipe. Give from {low} to {high}")
        if (below := self.measure(self.choose(loss_by_noise))) < (1 - WINDOW) * self.limit:
            table = _Knapsack(self.options, loss_by_noise)
            above = self._first(table, range(len(table.loss)), self.limit, most)
            low, high = spell(below), spell(self.measure(above) if above else most)
            raise MxtileError(f"{asked} cannot be reached within 1%. The nearest that can are {low} and {high}")


def loss_by_noise(name: str, format: Format) -> float:
    """A loss estimate in which all tensors matter equally."""
    assert isinstance(format, Codec)
    return format.noise
