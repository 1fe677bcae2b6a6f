"""Rounds the matrices whose statistics are complete, in every format that they may get, into a scratch file."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache, partial
from typing import BinaryIO

import numpy as np

from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.layouts import as_matrices
from mxtile.formats.scales import UNCALIBRATED, input_range
from mxtile.formats.table import BlockFormat
from mxtile.native.packing.binding import pack
from mxtile.native.search.binding import STRIP, ScaleSearch
from mxtile.recipes.calibration.damping import INPUTS, OUTPUTS, Damped, damp, uninformed
from mxtile.recipes.calibration.feedback import round_with_feedback
from mxtile.recipes.calibration.moments import ALL_EXPERTS, Inputs, Moments, Outputs, Side, Statistics, row_runs
from mxtile.recipes.matrices import Matrix, Prepared, RoundingError
from mxtile.recipes.parallel import Workers
from mxtile.recipes.plan import PlannedTensor

BORROWED_TOKENS = 128
"""An expert's input moments get this many tokens' worth of those of all its layer's experts."""
SELDOM = 128
"""An expert with fewer tokens is reported, and takes the largest input scale of its layer."""

_search = cache(ScaleSearch)


@dataclass
class Fallbacks:
    """By tensor, what calibration could not measure well."""

    unreached_experts: dict[str, list[int]] = field(default_factory=dict)
    seldom_reached_experts: dict[str, list[int]] = field(default_factory=dict)
    dead_channels: dict[str, int] = field(default_factory=dict)
    """Summed over the experts that were reached often."""
    singular: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Run:
    """Some rows of one matrix, rounded."""

    data: Bytes
    error: RoundingError
    divergence: float


class _Batch:
    """The metrics of some matrices, each made once, by whichever worker is free."""

    def __init__(self, moments: Mapping[Side, Moments], importance: Mapping[str, Floats], workers: Workers) -> None:
        self._moments, self._importance, self._workers = moments, importance, workers
        self._sides = {(name, s.expert): s for s in moments if isinstance(s, Inputs) for name in s.names}
        self._inputs: dict[tuple[Inputs, int], Future[Damped]] = {}
        self._outputs: dict[tuple[Outputs, int], Future[Damped]] = {}
        self._pooled: dict[str, Floats] = {}
        for side in moments:
            if isinstance(side, Inputs) and side.common and side.expert and side.names[0] not in self._pooled:
                alike = (m.blocks[0] for s, m in moments.items() if isinstance(s, Inputs) and s.names == side.names)
                self._pooled |= dict.fromkeys(side.names, sum(alike, np.zeros_like(moments[side].blocks[0])))

    def side(self, name: str, expert: int) -> Inputs | None:
        return self._sides.get((name, expert))

    def tokens(self, name: str, expert: int) -> int:
        return self._moments[side].tokens if (side := self.side(name, expert)) else 0

    def _damp_inputs(self, matrix: Matrix, block: int) -> Damped:
        name, expert = matrix.tensor.name, matrix.expert
        side, pooled, tokens = self.side(name, expert), self._pooled.get(name), self.tokens(name, expert)
        importance = self._importance[name][expert] if name in self._importance else None
        if side is None and pooled is None:
            return Damped(uninformed(matrix.tensor.shape[-1], importance), 0.0)
        own = self._moments[side].blocks[0] if side else pooled
        assert own is not None
        if side and pooled is not None and (whole := np.trace(pooled)) > 0:
            share = BORROWED_TOKENS / (BORROWED_TOKENS + tokens)
            own = own * np.float32(1 - share) + pooled * np.float32(share * np.trace(own) / whole)
        return damp(own, tokens + (0 if pooled is None else BORROWED_TOKENS), INPUTS, importance, block=block)

    def inputs(self, matrix: Matrix) -> Future[Damped]:
        format = matrix.tensor.format
        assert isinstance(format, BlockFormat)
        key = self.side(matrix.tensor.name, matrix.expert) or Inputs((matrix.tensor.name,), matrix.expert, False)
        if (key, format.block) not in self._inputs:
            self._inputs[key, format.block] = self._workers.submit(partial(self._damp_inputs, matrix, format.block))
        return self._inputs[key, format.block]

    def _damp_outputs(self, side: Outputs, number: int, count: int, rows: int) -> Damped:
        """The unit is for moments whose trace, over all runs of rows, is 1."""
        if (moments := self._moments.get(side)) is None or count % STRIP:
            return Damped(uninformed(count), 1 / rows)
        damped = damp(moments.blocks[number], moments.tokens, OUTPUTS, strip=STRIP)
        trace = sum(float(np.trace(block)) for block in moments.blocks)
        return Damped(damped.metric, damped.unit / trace if damped.unit else 1 / rows)

    def outputs(self, matrix: Matrix, number: int, run: slice) -> Future[Damped]:
        shared = Outputs(matrix.tensor.name, ALL_EXPERTS)
        side = shared if shared in self._moments else Outputs(matrix.tensor.name, matrix.expert)
        if (side, number) not in self._outputs:
            work = partial(self._damp_outputs, side, number, run.stop - run.start, matrix.tensor.shape[-2])
            self._outputs[side, number] = self._workers.submit(work)
        return self._outputs[side, number]


def _round(scaled: Future[Matrix], run: slice, inputs: Future[Damped], outputs: Future[Damped]) -> _Run:
    matrix, along, down = scaled.result(), inputs.result(), outputs.result()
    tensor, first = matrix.tensor, matrix.expert * matrix.tensor.shape[-2]
    search, values = _search(tensor.format), matrix.values(first + run.start, first + run.stop)
    matrix.check_range(search, values)
    fitted = round_with_feedback(search, values, matrix.weight_scale, along.metric, down.metric)
    loss = fitted.loss * matrix.weight_scale**2 * along.unit * down.unit
    error = RoundingError.of(values, fitted)
    return _Run(pack(tensor.layout, fitted.codes, fitted.scales), error, loss)


class Fitter:
    def __init__(self, scratch: BinaryIO, importance: Mapping[str, Floats], tokens: int, workers: Workers) -> None:
        self._scratch, self._importance, self._tokens, self._workers = scratch, importance, tokens, workers
        self.prepared: dict[tuple[str, str], Prepared] = {}
        """By the names of the tensor and the format."""
        self.fallbacks = Fallbacks()

    def _start(self, tensor: PlannedTensor, batch: _Batch) -> Iterator[tuple[Future[Matrix], list[Future[_Run]]]]:
        """A task waits only for tasks that were submitted before it, so the workers cannot block each other."""
        experts, rows, _ = as_matrices(tensor.shape)
        for matrix in (Matrix(tensor, expert) for expert in range(experts)):
            scaled = self._workers.submit(partial(matrix.scaled, _search(tensor.format)))
            runs = [(run, batch.outputs(matrix, number, run)) for number, run in enumerate(row_runs(rows))]
            tasks = [partial(_round, scaled, run, batch.inputs(matrix), outputs) for run, outputs in runs]
            yield scaled, [self._workers.submit(task) for task in tasks]

    def _input_scales(self, tensor: PlannedTensor, batch: _Batch, statistics: Statistics) -> Floats:
        experts = range(as_matrices(tensor.shape)[0])
        largest = np.array([statistics.largest[Outputs(tensor.name, expert)] for expert in experts])
        largest[[batch.tokens(tensor.name, expert) < SELDOM for expert in experts]] = largest.max()
        scales = (largest / input_range(tensor.format)).astype(np.float32)
        return np.where(np.isfinite(scales) & (scales > 0), scales, np.float32(UNCALIBRATED))

    def _note_fallbacks(self, tensor: PlannedTensor, batch: _Batch) -> None:
        name, experts, found = tensor.name, as_matrices(tensor.shape)[0], self.fallbacks
        counts = {expert: batch.tokens(name, expert) for expert in range(experts)}
        if unreached := [expert for expert, count in counts.items() if not count]:
            found.unreached_experts[name] = unreached
        if seldom := [expert for expert, count in counts.items() if 0 < count < SELDOM and experts > 1]:
            found.seldom_reached_experts[name] = seldom
        damped = [batch.inputs(Matrix(tensor, e)).result() for e in counts if e not in unreached + seldom]
        if dead := sum(each.dead_channels for each in damped):
            found.dead_channels[name] = dead
        if any(each.singular for each in damped):
            found.singular.append(name)

    def _share(self, name: str, side: Inputs | None, statistics: Statistics) -> float:
        """The part of its inputs' weights that a matrix's own gradients gave."""
        if side is None:
            return 0.0
        each = {reader: statistics.sensitivities[Outputs(reader, side.expert)] for reader in side.names}
        whole = sum(each.values())
        return each[name] / whole if 0 < whole < math.inf else 0.0

    def _read(self, start: int, size: int) -> Bytes:
        return np.frombuffer(os.pread(self._scratch.fileno(), size, start), np.uint8)

    def fit(self, tensors: Sequence[PlannedTensor], statistics: Statistics) -> None:
        """A tensor may come several times, in different formats. One that is kept only gets input scales."""
        batch = _Batch(statistics.take({tensor.name for tensor in tensors}), self._importance, self._workers)
        # The widest metrics take longest, so they start first and are needed last.
        ordered = sorted((tensor for tensor in tensors if not tensor.kept), key=lambda tensor: tensor.shape[-1])
        for tensor in reversed(ordered):
            batch.inputs(Matrix(tensor, 0))
        started = [list(self._start(tensor, batch)) for tensor in ordered]
        for tensor, matrices in zip(ordered, started, strict=True):
            pieces, error, divergence = [], RoundingError(), 0.0
            for expert, (_, runs) in enumerate(matrices):
                share = self._share(tensor.name, batch.side(tensor.name, expert), statistics)
                for run in (future.result() for future in runs):
                    pieces.append(partial(self._read, self._scratch.tell(), run.data.size))
                    self._scratch.write(run.data.data)
                    error, divergence = error + run.error, divergence + share * run.divergence / (2 * self._tokens)
            weight_scales = np.array([scaled.result().weight_scale for scaled, _ in matrices], np.float32)
            scales = weight_scales, self._input_scales(tensor, batch, statistics)
            self.prepared[tensor.name, tensor.format.name] = Prepared(pieces, *scales, error, divergence)
        self._scratch.flush()
        for tensor in {tensor.name: tensor for tensor in ordered}.values():
            self._note_fallbacks(tensor, batch)
        for tensor in (tensor for tensor in tensors if tensor.kept):
            kept = (Matrix(tensor, expert) for expert in range(len(tensor.source_scales)))
            body = [partial(matrix.relaid, *rows) for matrix in kept for rows in matrix.slices()]
            scales = tensor.source_scales, self._input_scales(tensor, batch, statistics)
            self.prepared[tensor.name, tensor.format.name] = Prepared(body, *scales, RoundingError(), 0.0)
