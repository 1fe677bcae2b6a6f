"""Starts the tasks that turn a stage's samples into each matrix's damped and factored moments."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.quant.codec import Codec
from mxtile.formats.quant.layouts import as_matrices
from mxtile.native.search.patches import STRIP
from mxtile.recipes.calibration.damping import (
    INPUTS,
    OUTPUTS,
    WIDE_COLUMNS,
    WIDE_GATED_INPUTS,
    WIDE_INPUTS,
    Damped,
    Damping,
    damp,
    diagonal_prior,
)
from mxtile.recipes.calibration.moments import (
    ALL_EXPERTS,
    Inputs,
    Outputs,
    Part,
    Sample,
    column_runs,
    row_runs,
    second_moments,
)
from mxtile.recipes.calibration.statistics import Statistics
from mxtile.recipes.parallel import Lazy, Task, Workers
from mxtile.recipes.planning.plan import PlannedTensor
from mxtile.recipes.rounding.matrices import Matrix

BORROWED_TOKENS = 128
"""An expert's input moments are blended with this many tokens' worth of its layer's pooled moments."""
Nesting = tuple[int, ...]
Pending = Task[Damped] | Damped

_unmeasured = lru_cache(4)(diagonal_prior)
"""A table of n-grams has half a million runs of rows, all with this metric."""


def _damp_inputs(
    part: Part,
    tokens: int,
    pooled: Floats | None,
    damping: Damping,
    importance: Floats | None,
    nesting: Nesting,
    *samples: Sample,
) -> Damped:
    if pooled is None:
        return damp(second_moments(part, *samples), tokens, damping, importance, nesting)
    moments = second_moments(part, *samples) if tokens else pooled
    if tokens and (whole := np.trace(pooled)) > 0:
        share = BORROWED_TOKENS / (BORROWED_TOKENS + tokens)
        moments = moments * np.float32(1 - share) + pooled * np.float32(share * np.trace(moments) / whole)
    return damp(moments, tokens + BORROWED_TOKENS, damping, importance, nesting)


def _damp_outputs(part: Part, tokens: int, trace: float, rows: int, *samples: Sample) -> Damped:
    """Damps the output moments, with the unit normalized so that their trace over all runs of rows is 1."""
    damped = damp(second_moments(part, *samples), tokens, OUTPUTS, strip=STRIP)
    return Damped(damped.metric, damped.unit / trace if damped.unit else 1 / rows)


class Metrics:
    """The error metrics of a group of matrices. Each is computed once, and cached until the next expert starts."""

    def __init__(
        self,
        statistics: Statistics,
        importance: Mapping[str, Floats],
        gated: Collection[str],
        workers: Workers,
        most_columns: int,
        nesting: Nesting = (),
    ) -> None:
        """`gated` names the matrices that read a gated activation, and `most_columns` is that of the samples.

        `nesting` replaces that of each matrix's format.
        """
        self._gated = gated
        self._samples, self._totals, self._importance = statistics.samples, statistics.totals, importance
        self._workers, self._most_columns, self._nesting = workers, most_columns, nesting
        self._sides = {(n, s.expert): s for s in self._totals.tokens if isinstance(s, Inputs) for n in s.names}
        self._inputs: dict[tuple[Inputs, Nesting], list[Pending]] = {}
        self._outputs: dict[tuple[Outputs, int], Task[Damped]] = {}
        self._pooled: dict[Part, Task[Floats]] = {}

    def side(self, name: str, expert: int) -> Inputs | None:
        return self._sides.get((name, expert))

    def tokens(self, name: str, expert: int) -> int:
        return self._totals.tokens[side] if (side := self.side(name, expert)) else 0

    def _pool(self, name: str, run: slice) -> Task[Floats] | None:
        """The moments of all the experts' inputs, if they read the same ones."""
        if (side := self.side(name, ALL_EXPERTS)) is None:
            return None
        if (part := (side, run.start)) not in self._pooled:
            self._pooled[part] = self._workers.dispatch(second_moments, part, *self._samples)
        return self._pooled[part]

    def _damping(self, tensor: PlannedTensor) -> Damping:
        if len(tensor.shape) > 2 or tensor.shape[-1] < WIDE_COLUMNS:
            return INPUTS
        return WIDE_GATED_INPUTS if tensor.name in self._gated else WIDE_INPUTS

    def _inputs_of(self, matrix: Matrix, side: Inputs, run: slice, nesting: Nesting) -> Pending:
        name, expert = matrix.tensor.name, matrix.expert
        tokens, pooled = self.tokens(name, expert), self._pool(name, run)
        importance = self._importance[name][expert][run] if name in self._importance else None
        if importance is not None:
            importance = importance / mean if (mean := importance.mean()) > 0 else None
        if not tokens and not pooled:
            return Damped(diagonal_prior(run.stop - run.start, importance), 0.0)
        arguments = (
            (side, run.start),
            tokens,
            pooled,
            self._damping(matrix.tensor),
            importance,
            nesting,
        )
        return self._workers.dispatch(_damp_inputs, *arguments, *self._samples)

    def inputs(self, matrix: Matrix) -> list[Pending]:
        """The metric along each run of the matrix's columns."""
        tensor = matrix.tensor
        assert isinstance(tensor.format, Codec)
        side = self.side(tensor.name, matrix.expert) or Inputs((tensor.name,), matrix.expert)
        if (side, nesting := self._nesting or tensor.format.nesting) not in self._inputs:
            runs = column_runs(tensor.shape[-1], self._most_columns)
            self._inputs[side, nesting] = [self._inputs_of(matrix, side, run, nesting) for run in runs]
        return self._inputs[side, nesting]

    def _outputs_of(self, matrix: Matrix, run: slice) -> Pending:
        shared, rows = Outputs(matrix.tensor.name, ALL_EXPERTS), matrix.tensor.shape[-2]
        side = shared if shared in self._totals.tokens else Outputs(matrix.tensor.name, matrix.expert)
        if side not in self._totals.tokens or (run.stop - run.start) % STRIP:
            return Damped(_unmeasured(run.stop - run.start), 1 / rows)
        if (part := (side, run.start)) not in self._outputs:
            arguments = part, self._totals.tokens[side], self._totals.sensitivities[side], rows
            self._outputs[part] = self._workers.dispatch(_damp_outputs, *arguments, *self._samples)
        return self._outputs[part]

    def runs(self, matrix: Matrix) -> Iterator[tuple[slice, Lazy, Pending]]:
        """Each run of the matrix's rows, with its weights and the metric down its columns."""
        first = matrix.expert * (rows := matrix.tensor.shape[-2])
        for run in row_runs(rows):
            yield run, Lazy(partial(matrix.rows, first + run.start, first + run.stop)), self._outputs_of(matrix, run)

    def matrices(self, tensors: Sequence[PlannedTensor]) -> Iterator[Matrix]:
        """The tensors' matrices, expert by expert. Each one's metrics are available until the next is taken."""
        for expert in range(max((as_matrices(tensor.shape)[0] for tensor in tensors), default=0)):
            matrices = [Matrix(tensor, expert) for tensor in tensors if expert < as_matrices(tensor.shape)[0]]
            self._inputs = {}
            self._outputs = {part: task for part, task in self._outputs.items() if part[0].expert == ALL_EXPERTS}
            # All start before anything waits for them, and the widest first, since they take longest.
            for matrix in reversed(matrices):
                self.inputs(matrix)
            for matrix in matrices:
                for run in row_runs(matrix.tensor.shape[-2]):
                    self._outputs_of(matrix, run)
            yield from matrices
