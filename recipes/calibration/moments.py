"""Second moments of each matrix's inputs (GPTQ's Hessian) and of its outputs' gradients.

With H and G those two, an error E in the matrix adds about trace(G E H E') / trace(G) / (2 tokens) to the mean KL
divergence. A token counts in H by the squared size of its gradient.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.operands import Weight

TOKEN_WEIGHT_POWER = 0.7
"""Per-token weights are raised to this power, so that a few tokens do not dominate."""
MOST_ROWS, ROW_MULTIPLE = 640, 64
"""G is block diagonal, with runs of at most `MOST_ROWS` rows, so its cost grows no faster than the matrix."""
ALL_EXPERTS = -1


def row_runs(rows: int) -> list[slice]:
    """Splits rows into runs of nearly equal length, each of which every layout can pack independently."""
    runs = -(-rows // MOST_ROWS)
    step = -(-rows // (runs * ROW_MULTIPLE)) * ROW_MULTIPLE
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


class Inputs(NamedTuple):
    names: tuple[str, ...]
    """The matrices that read these inputs."""
    expert: int
    common: bool
    """Whether all experts read the same input space, so that their moments can be pooled."""


class Outputs(NamedTuple):
    name: str
    expert: int


Side = Inputs | Outputs


def _squared_norms(rows: Floats) -> Floats:
    return np.asarray(np.vecdot(rows, rows))


def _tempered(weights: Floats) -> Floats:
    """Raises the weights to the power `TOKEN_WEIGHT_POWER`, and rescales them to their original sum."""
    powered = weights**TOKEN_WEIGHT_POWER
    return np.asarray(powered * (weights.sum() / max(powered.sum(), np.finfo(np.float32).tiny)))


def _reweighted(gradient: Floats, squares: Floats) -> Floats:
    """Rescales the gradient's rows so that their squared norms are the tempered `squares`."""
    factors = np.divide(_tempered(squares), squares, out=np.zeros_like(squares), where=squares > 0)
    return np.asarray(gradient * np.sqrt(factors)[:, None])


@dataclass
class Sample:
    """An `Observer` that collects one batch's inputs and gradients."""

    wanted: Collection[str]
    """The names of the matrices to collect statistics for."""
    with_outputs: bool = True
    rows: dict[Side, Floats] = field(default_factory=dict)
    sensitivities: dict[Outputs, float] = field(default_factory=dict)
    """The sum of the squared gradients."""
    largest: dict[Outputs, float] = field(default_factory=dict)
    """The largest magnitude of an input."""

    def _keep_inputs(self, side: Inputs, inputs: Floats, squares: Sequence[Floats]) -> None:
        if any(name in self.wanted for name in side.names):
            self.rows[side] = inputs * np.sqrt(_tempered(np.sum(squares, axis=0)))[:, None]
            largest = float(max(inputs.max(), -inputs.min()))
            for name, own in zip(side.names, squares, strict=True):
                key = Outputs(name, side.expert)
                self.sensitivities[key], self.largest[key] = float(own.sum()), largest

    def _keep_outputs(self, side: Outputs, gradient: Floats, squares: Floats) -> None:
        if self.with_outputs and side.name in self.wanted:
            self.rows[side] = _reweighted(gradient, squares)

    def product(self, weights: Sequence[Weight], expert: int, inputs: Floats, gradients: Sequence[Floats]) -> None:
        squares = [_squared_norms(gradient) for gradient in gradients]
        self._keep_inputs(Inputs(tuple(weight.name for weight in weights), expert, True), inputs, squares)
        for weight, gradient, own in zip(weights, gradients, squares, strict=True):
            self._keep_outputs(Outputs(weight.name, expert), gradient, own)

    def expert_output(self, weight: Weight, expert: int, inputs: Floats, gradient: Floats) -> None:
        self._keep_inputs(Inputs((weight.name,), expert, False), inputs, [_squared_norms(gradient)])

    def experts_output(self, weight: Weight, gradient: Floats) -> None:
        self._keep_outputs(Outputs(weight.name, ALL_EXPERTS), gradient, _squared_norms(gradient))

    def lookup(self, table: Weight, gradient: Floats) -> None:
        """An embedding's gradient plays the role of a matrix's input, so it adds to a tied head's input moments."""
        if table.name in self.wanted:
            squares = _squared_norms(gradient)
            self.rows[Inputs((table.name,), 0, True)] = _reweighted(gradient, squares)
            self.sensitivities[Outputs(table.name, 0)] = float(squares.sum())
