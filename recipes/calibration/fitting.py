"""Surveys or rounds the matrices whose statistics are complete, an expert at a time."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats
from mxtile.formats.quant.layouts import as_matrices
from mxtile.formats.quant.scales import UNCALIBRATED, input_range
from mxtile.formats.quant.stock_types import StockFormat
from mxtile.recipes.calibration.damping import Damped
from mxtile.recipes.calibration.hessians import Metrics
from mxtile.recipes.calibration.moments import SURVEY_COLUMNS, Inputs, Outputs
from mxtile.recipes.calibration.results import Record
from mxtile.recipes.calibration.saved import SavedWork
from mxtile.recipes.calibration.statistics import Statistics
from mxtile.recipes.parallel import Task, Workers
from mxtile.recipes.planning.plan import PlannedTensor
from mxtile.recipes.planning.planner import Surveyed
from mxtile.recipes.rounding.matrices import Encoded, Matrix, RoundingError, Rows

FEW_TOKENS = 128
"""An expert with fewer tokens is reported, and takes the largest input scale of its layer."""
SURVEY_RUN = 32
"""A survey takes this many weights of a row to share a scale, and so the size of their errors."""


@dataclass(frozen=True)
class _Fitted:
    """Some quantized rows of one matrix, with their estimated KL divergence."""

    encoded: Encoded
    divergence: float
    dead_channels: int
    singular: bool


def _round(rows: Rows, weight_scale: float, down: Damped, *along: Damped) -> _Fitted:
    encoded = rows.encode(weight_scale, ([run.metric for run in along], down.metric))
    loss = sum(loss * run.unit for loss, run in zip(encoded.losses, along, strict=True))
    dead_channels, singular = sum(run.dead_channels for run in along), any(run.singular for run in along)
    return _Fitted(encoded, loss * down.unit, dead_channels, singular)


def _costs(damped: Damped) -> NDArray[np.float64]:
    return damped.metric.costs[np.argsort(damped.metric.order)].astype(np.float64) * damped.unit


def _survey(rows: Rows, down: Damped, *along: Damped) -> Surveyed:
    """Finds what independent errors would cost after feedback."""
    if not (peak := float(np.abs(values := rows.values()).max())):
        return Surveyed()
    columns, outputs = np.concatenate(list(map(_costs, along))), _costs(down)
    unit = max(float(outputs.max()), np.finfo(np.float64).tiny)
    squares = (outputs / unit).astype(np.float32) @ np.square(values / np.float32(peak)) * np.float64(unit * peak**2)
    runs = squares.reshape(-1, SURVEY_RUN).sum(axis=1) @ columns.reshape(-1, SURVEY_RUN).mean(axis=1)
    return Surveyed(float(runs), float(squares @ columns), peak)


@dataclass(frozen=True)
class Fitter:
    saved: SavedWork
    importance: Mapping[str, Floats]
    gated: Collection[str]
    """The matrices that read a gated activation."""
    tokens: int
    workers: Workers

    def _start(
        self, tensors: Sequence[PlannedTensor], metrics: Metrics
    ) -> Iterator[tuple[Matrix, slice, Task[_Fitted]]]:
        for matrix in metrics.matrices(tensors):
            weight_scale, along = matrix.weight_scale(self.workers), metrics.inputs(matrix)
            for run, read, down in metrics.runs(matrix):
                yield matrix, run, self.workers.dispatch(_round, read, weight_scale, down, *along)

    def _begin(self, tensor: PlannedTensor, metrics: Metrics, statistics: Statistics) -> Record:
        """Creates the tensor's record, with all that is known before any rounding."""
        experts = range(as_matrices(tensor.shape)[0])
        counts = np.array([metrics.tokens(tensor.name, expert) for expert in experts])
        largest = np.array([statistics.totals.largest.get(Outputs(tensor.name, expert), 0.0) for expert in experts])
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
        each = {reader: statistics.totals.sensitivities[Outputs(reader, side.expert)] for reader in side.names}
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

    def survey(self, tensors: Sequence[PlannedTensor], statistics: Statistics) -> dict[str, Surveyed]:
        metrics = Metrics(statistics, self.importance, self.gated, self.workers, SURVEY_COLUMNS, StockFormat.nesting)
        tasks = (
            (matrix, self.workers.dispatch(_survey, read, down, *metrics.inputs(matrix)))
            for matrix in metrics.matrices(sorted(tensors, key=lambda tensor: tensor.shape[-1]))
            for _, read, down in metrics.runs(matrix)
        )
        found = dict.fromkeys((tensor.name for tensor in tensors), Surveyed())
        for matrix, task in self.workers.prefetch(tasks):
            name, (runs, own, peak) = matrix.tensor.name, task.result()
            share, old = self._share(name, metrics.side(name, matrix.expert), statistics), found[name]
            found[name] = Surveyed(
                old.sensitivity + share * runs, old.own_sensitivity + share * own, max(old.peak, peak)
            )
        return found

    def fit(
        self, tensors: Sequence[PlannedTensor], statistics: Statistics, most_columns: int, out: list[dict[str, Any]]
    ) -> Iterator[int]:
        """Yields counts of weights as they are done, and leaves the fields of each tensor's `Record` in `out`.

        A tensor may come several times, in different formats. One whose codes are kept only gets input scales.
        """
        metrics = Metrics(statistics, self.importance, self.gated, self.workers, most_columns)
        ordered = sorted(tensors, key=lambda tensor: tensor.shape[-1])
        records = {tensor: self._begin(tensor, metrics, statistics) for tensor in ordered}
        for matrix, run, task in self.workers.prefetch(self._start([t for t in ordered if not t.kept], metrics)):
            record, name = records[matrix.tensor], matrix.tensor.name
            share = self._share(name, metrics.side(name, matrix.expert), statistics)
            with matrix.named_in_errors():
                self._add(record, matrix.expert, not run.start, task.result(), share)
            yield (run.stop - run.start) * matrix.tensor.shape[-1]
        out += map(vars, records.values())
