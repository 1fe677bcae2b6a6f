"""Second moments summed over all batches, kept in a scratch file since a layer's experts may have many GB of them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mxtile.formats.arrays import Bytes, Floats
from mxtile.recipes.calibration.moments import Inputs, Outputs, Sample, Side, row_runs
from mxtile.recipes.parallel import Workers, raise_if_cancelled
from mxtile.system.file_io import read_exactly, write_at

PANEL = 768


class _Tile(NamedTuple):
    """A tile of a moments matrix, summed by one task."""

    down: slice
    across: slice
    start: int
    """The byte offset from the matrix's first tile."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.down.stop - self.down.start, self.across.stop - self.across.start

    @property
    def size(self) -> int:
        return 4 * self.shape[0] * self.shape[1]


def _tiles(width: int, of_outputs: bool) -> list[_Tile]:
    """The stored tiles: the diagonal ones for output moments, and the upper triangle for input moments."""
    if of_outputs and len(runs := row_runs(width)) > 1:
        parts = [(run, run) for run in runs]
    else:
        panels = [slice(start, min(start + PANEL, width)) for start in range(0, width, PANEL)]
        parts = [(down, across) for down in panels for across in panels if down.start <= across.start]
    tiles, start = [], 0
    for part in parts:
        tiles.append(_Tile(*part, start))
        start += tiles[-1].size
    return tiles


def moments_bytes(width: int, of_outputs: bool) -> int:
    return sum(tile.size for tile in _tiles(width, of_outputs))


@dataclass
class Moments:
    file: BinaryIO
    start: int
    width: int
    of_outputs: bool
    tokens: int = 0

    @property
    def tiles(self) -> list[_Tile]:
        return _tiles(self.width, self.of_outputs)

    def read(self, tile: _Tile) -> Floats:
        return read_exactly(self.file, self.start + tile.start, tile.size).view(np.float32).reshape(tile.shape)

    def write(self, tile: _Tile, values: Floats) -> None:
        write_at(self.file.fileno(), self.start + tile.start, values.reshape(-1).view(np.uint8))

    def block(self, run: slice | None = None) -> Floats:
        """Reads a fresh copy of the whole input moments, or of the output moments' diagonal block for one `run`."""
        first, end = (run.start, run.stop) if run else (0, self.width)
        block = np.empty((end - first,) * 2, np.float32)
        for tile in (tile for tile in self.tiles if first <= tile.down.start < end):
            raise_if_cancelled()
            down, across = (slice(side.start - first, side.stop - first) for side in (tile.down, tile.across))
            block[down, across] = values = self.read(tile)
            if down != across:
                block[across, down] = values.T
        return block


def names_of(side: Side) -> tuple[str, ...]:
    return side.names if isinstance(side, Inputs) else (side.name,)


class Statistics:
    """The sums over all batches, added in an order that does not depend on the threads."""

    def __init__(self, scratch: BinaryIO) -> None:
        self._scratch, self._end = scratch, 0
        self.moments: dict[Side, Moments] = {}
        self.sensitivities: dict[Outputs, float] = defaultdict(float)
        self.largest: dict[Outputs, float] = defaultdict(float)

    def _begin(self, side: Side, width: int) -> Moments:
        self.moments[side] = moments = Moments(self._scratch, self._end, width, isinstance(side, Outputs))
        self._end += moments_bytes(width, moments.of_outputs)
        return moments

    def add(self, samples: Sequence[Sample], workers: Workers) -> None:
        parts: dict[Side, list[Floats]] = defaultdict(list)
        for sample in samples:
            for side, rows in sample.rows.items():
                parts[side].append(rows)
            for key, sensitivity in sample.sensitivities.items():
                self.sensitivities[key] += sensitivity
            for key, largest in sample.largest.items():
                self.largest[key] = max(self.largest[key], largest)

        def accumulate(job: tuple[Side, _Tile]) -> None:
            side, tile = job
            moments, (down, across, _) = self.moments[side], tile
            total = moments.read(tile) if moments.tokens else np.zeros(tile.shape, np.float32)
            left = np.concatenate([rows[:, down] for rows in parts[side]])
            right = left if down == across else np.concatenate([rows[:, across] for rows in parts[side]])
            with np.errstate(all="ignore"):
                total += left.T @ right
            moments.write(tile, total)

        for side in (side for side in parts if side not in self.moments):
            self._begin(side, parts[side][0].shape[1])
        workers.run(accumulate, ((side, tile) for side in parts for tile in self.moments[side].tiles))
        for side, pieces in parts.items():
            self.moments[side].tokens += sum(map(len, pieces))

    def forget(self, names: Collection[str]) -> None:
        """Frees these matrices' scratch space. Only a tied head's sums stay, to be continued at the embedding."""
        self.moments = {side: m for side, m in self.moments.items() if not any(n in names for n in names_of(side))}
        self._end = max((m.start + moments_bytes(m.width, m.of_outputs) for m in self.moments.values()), default=0)
        staying = {name for side in self.moments for name in names_of(side)}
        for table in (self.sensitivities, self.largest):
            for key in [key for key in table if key.name not in staying]:
                del table[key]

    def facts(self) -> dict[str, Any]:
        """The JSON part of the state. Together with `data`, it is all that `restore` needs."""
        tables = {"sensitivities": self.sensitivities, "largest": self.largest}
        found: dict[str, Any] = {name: list(table.items()) for name, table in tables.items()}
        return found | {"moments": [(side, m.width, m.tokens) for side, m in self.moments.items()]}

    def data(self) -> Iterator[Bytes]:
        return (m.read(tile).reshape(-1).view(np.uint8) for m in self.moments.values() for tile in m.tiles)

    def restore(self, facts: dict[str, Any], data: Bytes) -> None:
        for name, table in (("sensitivities", self.sensitivities), ("largest", self.largest)):
            table.update({Outputs(*key): float(value) for key, value in facts[name]})
        for (names, *rest), width, tokens in facts["moments"]:
            moments = self._begin(
                Outputs(names, *rest) if isinstance(names, str) else Inputs(tuple(names), *rest), width
            )
            moments.tokens = tokens
            for tile in moments.tiles:
                moments.write(tile, data[: tile.size].view(np.float32).reshape(tile.shape))
                data = data[tile.size :]
