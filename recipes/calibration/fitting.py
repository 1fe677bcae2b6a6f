"""Surveys or rounds the matrices whose statistics are complete, an expert at a time."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.quant.codec import Codec
from mxtile.formats.quant.layouts import as_matrices
from mxtile.formats.quant.scales import UNCALIBRATED, input_range
from mxtile.formats.quant.stock_types import StockFormat
from mxtile.native.search.patches import STRIP
from mxtile.recipes.calibration.damping import INPUTS, OUTPUTS, Damped, damp, diagonal_prior
from mxtile.recipes.calibration.moments import ALL_EXPERTS, Inputs, Outputs, Side, row_runs
from mxtile.recipes.calibration.results import Record
from mxtile.recipes.calibration.saved import SavedWork
from mxtile.recipes.calibration.statistics import Moments, Statistics
from mxtile.recipes.parallel import Lazy, Task, Workers
from mxtile.recipes.planning.plan import PlannedTensor
from mxtile.recipes.rounding.matrices import Encoded, Matrix, RoundingError, Rows, TooLargeError

BORROWED_TOKENS = 128
"""An expert's input moments are blended with this many tokens' worth of its layer's pooled moments."""
FEW_TOKENS = 128
"""An expert with fewer tokens is reported, and takes the largest input scale of its layer."""
SURVEY_RUN = 32
"""A survey takes this many weights of a row to share a scale, and so the size of their errors."""
Nesting = tuple[int, ...]


@dataclass(frozen=True)
class _Fitted:
    """Some quantized rows of one matrix, with their estimated KL divergence."""

    encoded: Encoded
    divergence: float
    dead_channels: int
    singular: bool


def _identity(moments: Floats | None) -> Floats | None:
    """As a task, it reads moments and sends them to a cluster once, however many formats use them."""
    return moments


def _damp_inputs(
    moments: Floats | None, tokens: int, columns: int, importance: Floats | None, nesting: Nesting
) -> Damped:
    if moments is None:
        return Damped(diagonal_prior(columns, importance), 0.0)
    return damp(moments, tokens, INPUTS, importance, nesting)


def _damp_outputs(moments: Floats, tokens: int, trace: float, rows: int) -> Damped:
    """Damps the output moments, with the unit normalized so that their trace over all runs of rows is 1."""
    damped = damp(moments, tokens, OUTPUTS, strip=STRIP)
    return Damped(damped.metric, damped.unit / trace if damped.unit else 1 / rows)


def _round(rows: Rows, weight_scale: float, along: Damped, down: Damped) -> _Fitted:
    encoded = rows.encode(weight_scale, (along.metric, down.metric))
    return _Fitted(encoded, encoded.loss * along.unit * down.unit, along.dead_channels, along.singular)


def _sensitivity(rows: Rows, along: Damped, down: Damped) -> float:
    """What independent errors would cost after feedback, if they were as large as the weights around them."""
    values = rows.values().reshape(rows.shape[0], -1, SURVEY_RUN).astype(np.float64)
    columns, outputs = (metric.costs[np.argsort(metric.order)] for metric in (along.metric, down.metric))
    runs = columns.reshape(-1, SURVEY_RUN).mean(axis=1)
    return float(outputs @ np.vecdot(values, values) @ runs) * along.unit * down.unit


class _Metrics:
    """The error metrics of a group of matrices. Each is computed once, and cached until the next expert starts."""

    def __init__(
        self, moments: Mapping[Side, Moments], importance: Mapping[str, Floats], workers: Workers, nesting: Nesting = ()
    ) -> None:
        """`nesting` replaces that of each matrix's format."""
        self._moments, self._importance, self._workers, self._nesting = moments, importance, workers, nesting
        self._sides = {(name, s.expert): s for s in moments if isinstance(s, Inputs) for name in s.names}
        self._read: dict[Inputs, Task[Floats | None]] = {}
        self._inputs: dict[tuple[Inputs, Nesting], Task[Damped]] = {}
        self._outputs: dict[tuple[Outputs, int], Task[Damped]] = {}
        self._traces: dict[Outputs, float] = {}
        self._pooled: dict[str, Floats] = {}

    def _pool(self, names: Collection[str]) -> None:
        """Sums the input moments over all experts, for those of these matrices whose experts share an input."""
        sides = [side for side in self._moments if isinstance(side, Inputs)]
        for group in {s.names for s in sides if s.common and s.expert and any(name in names for name in s.names)}:
            experts = [self._moments[side] for side in sides if side.names == group]
            zeros = np.zeros((experts[0].width,) * 2, np.float32)
            self._pooled |= dict.fromkeys(group, sum((moments.block() for moments in experts), zeros))

    def side(self, name: str, expert: int) -> Inputs | None:
        return self._sides.get((name, expert))

    def tokens(self, name: str, expert: int) -> int:
        return self._moments[side].tokens if (side := self.side(name, expert)) else 0

    def _input_moments(self, name: str, expert: int) -> Floats | None:
        side, pooled = self.side(name, expert), self._pooled.get(name)
        if side is None:
            return pooled
        own = self._moments[side].block()
        if pooled is not None and (whole := np.trace(pooled)) > 0:
            share = BORROWED_TOKENS / (BORROWED_TOKENS + self.tokens(name, expert))
            own = own * np.float32(1 - share) + pooled * np.float32(share * np.trace(own) / whole)
        return own

    def inputs(self, matrix: Matrix) -> Task[Damped]:
        tensor, name, expert = matrix.tensor, matrix.tensor.name, matrix.expert
        assert isinstance(tensor.format, Codec)
        side = self.side(name, expert) or Inputs((name,), expert, False)
        if (side, nesting := self._nesting or tensor.format.nesting) not in self._inputs:
            if side not in self._read:
                self._read[side] = self._workers.dispatch(_identity, Lazy(partial(self._input_moments, name, expert)))
            tokens = self.tokens(name, expert) + (BORROWED_TOKENS if name in self._pooled else 0)
            importance = self._importance[name][expert] if name in self._importance else None
            arguments = self._read[side], tokens, tensor.shape[-1], importance, nesting
            self._inputs[side, nesting] = self._workers.dispatch(_damp_inputs, *arguments)
        return self._inputs[side, nesting]

    def _outputs_of(self, matrix: Matrix, run: slice) -> Task[Damped] | Damped:
        shared, rows = Outputs(matrix.tensor.name, ALL_EXPERTS), matrix.tensor.shape[-2]
        side = shared if shared in self._moments else Outputs(matrix.tensor.name, matrix.expert)
        if (moments := self._moments.get(side)) is None or (run.stop - run.start) % STRIP:
            return Damped(diagonal_prior(run.stop - run.start), 1 / rows)
        if side not in self._traces:
            self._traces[side] = sum(float(np.trace(moments.block(each))) for each in row_runs(rows))
        if (side, run.start) not in self._outputs:
            arguments = Lazy(partial(moments.block, run)), moments.tokens, self._traces[side], rows
            self._outputs[side, run.start] = self._workers.dispatch(_damp_outputs, *arguments)
        return self._outputs[side, run.start]

    def matrices(self, tensors: Sequence[PlannedTensor]) -> Iterator[Matrix]:
        """The tensors' matrices, expert by expert. Each one's metrics are available until the next is taken."""
        self._pool({tensor.name for tensor in tensors})
        for expert in range(max((as_matrices(tensor.shape)[0] for tensor in tensors), default=0)):
            matrices = [Matrix(tensor, expert) for tensor in tensors if expert < as_matrices(tensor.shape)[0]]
            self._start_expert(matrices)
            yield from matrices

    def runs(self, matrix: Matrix) -> list[tuple[slice, Lazy, Task[Damped] | Damped]]:
        """Each run of the matrix's rows, with its weights and the metric down its columns."""
        first = matrix.expert * (rows := matrix.tensor.shape[-2])
        return [
            (run, Lazy(partial(matrix.rows, first + run.start, first + run.stop)), self._outputs_of(matrix, run))
            for run in row_runs(rows)
        ]

    def _start_expert(self, matrices: Sequence[Matrix]) -> None:
        self._inputs, self._outputs = {}, {k: task for k, task in self._outputs.items() if k[0].expert == ALL_EXPERTS}
        # The widest metrics take longest, so for the first expert they start first, though they are needed last.
        for matrix in matrices if matrices[0].expert else reversed(matrices):
            self.inputs(matrix)
        self._read = {}


@dataclass(frozen=True)
class Fitter:
    saved: SavedWork
    importance: Mapping[str, Floats]
    tokens: int
    choosable: Collection[str]
    workers: Workers

    def _start(
        self, tensors: Sequence[PlannedTensor], metrics: _Metrics
    ) -> Iterator[tuple[Matrix, slice, Task[_Fitted]]]:
        for matrix in metrics.matrices(tensors):
            weight_scale = matrix.weight_scale(self.workers)
            for run, read, down in metrics.runs(matrix):
                yield matrix, run, self.workers.dispatch(_round, read, weight_scale, metrics.inputs(matrix), down)

    def _begin(self, tensor: PlannedTensor, metrics: _Metrics, statistics: Statistics) -> Record:
        """Creates the tensor's record, with all that is known before any rounding."""
        experts = range(as_matrices(tensor.shape)[0])
        counts = np.array([metrics.tokens(tensor.name, expert) for expert in experts])
        largest = np.array([statistics.largest[Outputs(tensor.name, expert)] for expert in experts])
        largest[counts < FEW_TOKENS] = largest.max()
        scales = (largest / input_range(tensor.format)).astype(np.float32)
        return Record(
            tensor.name,
            tensor.layout.gguf_type,
            weight_scales=tensor.source_scales.tolist(),
            input_scales=np.where(np.isfinite(scales) & (scales > 0), scales, np.float32(UNCALIBRATED)).tolist(),
            unreached_experts=np.flatnonzero(counts == 0).tolist(),
            seldom_reached_experts=np.flatnonzero((counts > 0) & (counts < FEW_TOKENS) & (len(experts) > 1)).tolist(),
        )

    def _share(self, name: str, side: Inputs | None, statistics: Statistics) -> float:
        """This matrix's share of the gradient weighting in input moments that several matrices may have in common."""
        if side is None:
            return 0.0
        each = {reader: statistics.sensitivities[Outputs(reader, side.expert)] for reader in side.names}
        whole = sum(each.values())
        return each[name] / whole if 0 < whole < math.inf else 0.0

    def _add(self, record: Record, expert: int, is_first: bool, fitted: _Fitted, share: float) -> None:
        record.spans.append(self.saved.append(fitted.encoded.data.data))
        record.error = astuple(RoundingError(*record.error) + fitted.encoded.error)
        record.divergence += share * fitted.divergence / (2 * self.tokens)
        record.weight_scales[expert] = fitted.encoded.weight_scale
        if is_first and expert not in record.unreached_experts + record.seldom_reached_experts:
            record.dead_channels += fitted.dead_channels
            record.singular |= fitted.singular

    def survey(self, tensors: Sequence[PlannedTensor], statistics: Statistics) -> dict[str, float]:
        """Each tensor's sensitivity. Times a format's `noise`, it is in proportion to the divergence to be expected."""
        metrics = _Metrics(statistics.moments, self.importance, self.workers, StockFormat.nesting)
        tasks = (
            (matrix, self.workers.dispatch(_sensitivity, read, metrics.inputs(matrix), down))
            for matrix in metrics.matrices(sorted(tensors, key=lambda tensor: tensor.shape[-1]))
            for _, read, down in metrics.runs(matrix)
        )
        found = dict.fromkeys((tensor.name for tensor in tensors), 0.0)
        for matrix, task in self.workers.prefetch(tasks):
            name = matrix.tensor.name
            found[name] += self._share(name, metrics.side(name, matrix.expert), statistics) * task.result()
        return found

    def fit(self, tensors: Sequence[PlannedTensor], statistics: Statistics, out: list[dict[str, Any]]) -> Iterator[int]:
        """Yields counts of weights as they are done, and leaves the fields of each tensor's `Record` in `out`.

        A tensor may come several times, in different formats. One whose codes are kept only gets input scales.
        """
        metrics = _Metrics(statistics.moments, self.importance, self.workers)
        ordered = sorted(tensors, key=lambda tensor: tensor.shape[-1])
        records = {tensor: self._begin(tensor, metrics, statistics) for tensor in ordered}
        for matrix, run, task in self.workers.prefetch(self._start([t for t in ordered if not t.kept], metrics)):
            record, name = records[matrix.tensor], matrix.tensor.name
            share = self._share(name, metrics.side(name, matrix.expert), statistics)
            with matrix.named_in_errors():
                try:
                    self._add(record, matrix.expert, not run.start, task.result(), share)
                except TooLargeError:
                    if name not in self.choosable:
                        raise
                    record.too_large = True
            yield (run.stop - run.start) * matrix.tensor.shape[-1]
        out += map(vars, records.values())
