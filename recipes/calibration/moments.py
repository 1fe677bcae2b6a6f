"""Second moments of each matrix's inputs (GPTQ's Hessian) and of its outputs' gradients.

With H and G those two, an error E in the matrix adds about trace(G E H E') / trace(G) / (2 tokens) to the mean KL
divergence. A token counts in H by the squared size of its gradient.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import combinations_with_replacement
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats, Shape
from mxtile.formats.quant.stock_types import SUPER_BLOCK
from mxtile.native.operands import Weight
from mxtile.native.ops import Experts
from mxtile.recipes.calibration.backward import Observer
from mxtile.recipes.parallel import raise_if_cancelled
from mxtile.system.file_io import read_exactly

TOKEN_WEIGHT_POWER = 0.7
"""Per-token weights are raised to this power, so that a few tokens do not dominate."""
MOST_ROWS, ROW_MULTIPLE = 640, 64
"""G is block diagonal, with runs of at most `MOST_ROWS` rows, so its cost grows no faster than the matrix."""
MOST_COLUMNS, SURVEY_COLUMNS = 4096, 1024
"""So is H, with runs of at most `MOST_COLUMNS` for each unit of effort, and shorter ones in a survey."""
ALL_EXPERTS = -1
PANEL, TOKENS_PER_PRODUCT = 1024, 8192

Halves = NDArray[np.uint16]
"""BF16 numbers."""


def _runs(count: int, most: int, multiple: int) -> list[slice]:
    step = -(-count // (-(-count // most) * multiple)) * multiple
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def row_runs(rows: int) -> list[slice]:
    """Splits rows into runs of nearly equal length, each of which every layout can pack independently."""
    return _runs(rows, MOST_ROWS, ROW_MULTIPLE)


def column_runs(columns: int, most: int) -> list[slice]:
    """Splits columns into runs of nearly equal length that cut no format's blocks."""
    return _runs(columns, most, SUPER_BLOCK)


class Inputs(NamedTuple):
    names: tuple[str, ...]
    """The matrices that read these inputs."""
    expert: int


class Outputs(NamedTuple):
    name: str
    expert: int


Side = Inputs | Outputs
Part = tuple[Side, int]
"""A run of a side's channels, by the first of them."""


def names_of(side: Side) -> tuple[str, ...]:
    return side.names if isinstance(side, Inputs) else (side.name,)


def _squared_norms(rows: Floats) -> Floats:
    return np.asarray(np.vecdot(rows, rows))


def _tempered(weights: Floats) -> Floats:
    """Raises the weights to the power `TOKEN_WEIGHT_POWER`, and rescales them to their original sum."""
    powered = (weights.astype(np.float64) ** TOKEN_WEIGHT_POWER).astype(np.float32)  # Builds of numpy differ in F32.
    return np.asarray(powered * (weights.sum() / max(powered.sum(), np.finfo(np.float32).tiny)))


def _reweighted(gradient: Floats, squares: Floats) -> Floats:
    """Rescales the gradient's rows so that their squared norms are the tempered `squares`."""
    factors = np.divide(_tempered(squares), squares, out=np.zeros_like(squares), where=squares > 0)
    return np.asarray(gradient * np.sqrt(factors)[:, None])


@dataclass
class Totals:
    """What is small enough to be summed batch by batch."""

    tokens: dict[Side, int] = field(default_factory=dict)
    sensitivities: dict[Outputs, float] = field(default_factory=dict)
    """The sum of the squared gradients, which is also the trace of G."""
    largest: dict[Outputs, float] = field(default_factory=dict)
    """The largest magnitude of an input."""

    def add(self, other: "Totals") -> None:
        self.tokens |= {side: self.tokens.get(side, 0) + count for side, count in other.tokens.items()}
        self.sensitivities |= {key: self.sensitivities.get(key, 0) + sum for key, sum in other.sensitivities.items()}
        self.largest |= {key: max(self.largest.get(key, 0), value) for key, value in other.largest.items()}

    def of(self, sides: Collection[Side]) -> "Totals":
        names = {name for side in sides for name in names_of(side)}
        tables = ({k: v for k, v in table.items() if k.name in names} for table in (self.sensitivities, self.largest))
        return Totals({side: count for side, count in self.tokens.items() if side in sides}, *tables)


class Spilled(NamedTuple):
    file: BinaryIO
    start: int
    shape: Shape


@dataclass
class Sample(Observer):
    """Collects one batch's weighted inputs and gradients. They take less room than many experts' moments would."""

    wanted: Collection[str]
    """The names of the matrices to collect them for."""
    most_columns: int = MOST_COLUMNS
    with_outputs: bool = True
    rows: dict[Part, Halves | Spilled] = field(default_factory=dict)
    totals: Totals = field(default_factory=Totals)

    def read(self, part: Part) -> Halves:
        if not isinstance(rows := self.rows[part], Spilled):
            return rows
        size = 2 * rows.shape[0] * rows.shape[1]
        return read_exactly(rows.file, rows.start, size).view(np.uint16).reshape(rows.shape)

    def of(self, sides: Collection[Side]) -> "Sample":
        return Sample((), rows={part: self.read(part) for part in self.rows if part[0] in sides})

    def _keep(self, side: Side, rows: Floats) -> None:
        count, width = rows.shape
        self.totals.tokens[side] = count
        for run in column_runs(width, self.most_columns) if isinstance(side, Inputs) else row_runs(width):
            halves = np.empty((count, run.stop - run.start), np.uint16)
            self.rows[side, run.start] = np.right_shift(rows.view(np.uint32)[:, run], 16, out=halves, casting="unsafe")

    def _keep_inputs(self, side: Inputs, inputs: Floats, squares: Sequence[Floats]) -> None:
        if any(name in self.wanted for name in side.names):
            self._keep(side, inputs * np.sqrt(_tempered(np.sum(squares, axis=0)))[:, None])
            largest = float(max(inputs.max(), -inputs.min()))
            for name, own in zip(side.names, squares, strict=True):
                key = Outputs(name, side.expert)
                self.totals.sensitivities[key], self.totals.largest[key] = float(own.sum()), largest

    def _keep_outputs(self, side: Outputs, gradient: Floats, squares: Floats) -> None:
        if self.with_outputs and side.name in self.wanted:
            self._keep(side, _reweighted(gradient, squares))
            self.totals.sensitivities[side] = float(squares.sum())

    def product(self, weights: Sequence[Weight], expert: int, inputs: Floats, gradients: Sequence[Floats]) -> None:
        squares = [_squared_norms(gradient) for gradient in gradients]
        self._keep_inputs(Inputs(tuple(weight.name for weight in weights), expert), inputs, squares)
        for weight, gradient, own in zip(weights, gradients, squares, strict=True):
            self._keep_outputs(Outputs(weight.name, expert), gradient, own)

    def expert_output(self, weight: Weight, expert: int, inputs: Floats, gradient: Floats) -> None:
        self._keep_inputs(Inputs((weight.name,), expert), inputs, [_squared_norms(gradient)])

    def experts(self, op: Experts, inputs: Floats, gradient: Floats) -> None:
        """The experts share the moments of their output, and one with few tokens borrows those of all their inputs."""
        squares = _squared_norms(gradient)
        names = tuple(weight.name for weight in op.first_weights)
        self._keep_inputs(Inputs(names, ALL_EXPERTS), inputs, [squares] * len(names))
        self._keep_outputs(Outputs(op.down.name, ALL_EXPERTS), gradient, squares)

    def lookup(self, table: Weight, gradient: Floats) -> None:
        """An embedding's gradient plays the role of a matrix's input, so it adds to a tied head's input moments."""
        if table.name in self.wanted:
            squares = _squared_norms(gradient)
            self._keep(Inputs((table.name,), 0), _reweighted(gradient, squares))
            self.totals.sensitivities[Outputs(table.name, 0)] = float(squares.sum())


def _add_products(pieces: Sequence[Halves], total: Floats) -> None:
    """Adds to the panels on and above the diagonal."""
    bits, first = np.empty((sum(map(len, pieces)), len(total)), np.uint32), 0
    for piece in pieces:
        np.left_shift(piece, 16, out=bits[first : (first := first + len(piece))], dtype=np.uint32)
    rows, panels = bits.view(np.float32), [slice(start, start + PANEL) for start in range(0, len(total), PANEL)]
    for down, across in combinations_with_replacement(panels, 2):
        raise_if_cancelled()
        with np.errstate(all="ignore"):  # Moments that are not finite are noticed when they are damped.
            total[down, across] += rows[:, down].T @ rows[:, across]


def second_moments(part: Part, *samples: Sample) -> Floats:
    """H or G of one run of channels, which at least one of the samples must have."""
    having = [sample for sample in samples if part in sample.rows]
    width, pieces = having[0].rows[part].shape[1], list[Halves]()
    total = np.zeros((width, width), np.float32)
    for sample in having:
        pieces.append(sample.read(part))
        if sum(map(len, pieces)) >= TOKENS_PER_PRODUCT or sample is having[-1]:
            _add_products(pieces, total)
            pieces = []
    for start in range(PANEL, width, PANEL):
        total[start:, start - PANEL : start] = total[start - PANEL : start, start:].T
    return total
