"""Turns a plan into tensor data, a slice of rows at a time.

Each matrix is read twice: once to choose its weight scale, and once to round it. Where slices are cut depends on
shapes alone, so the bytes do not depend on the number of threads.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.progress import Progress
from mxtile.formats.quant.layouts import HEADER, as_matrices
from mxtile.formats.quant.scales import UNCALIBRATED
from mxtile.formats.quant.table import F32
from mxtile.native.packing.binding import packing_library
from mxtile.recipes.calibration.damping import diagonal_prior
from mxtile.recipes.parallel import Lazy, Task, Workers
from mxtile.recipes.planning.plan import Plan, PlannedTensor
from mxtile.recipes.rounding.matrices import Encoded, Matrix, Prepared, RoundingError, Rows

Started = tuple[Matrix, Task[list[Encoded]]]


def _round(slices: Sequence[Rows], weight_scale: float, importance: Floats | None) -> list[Encoded]:
    if importance is None:
        return [rows.encode(weight_scale) for rows in slices]
    inputs = diagonal_prior(len(importance), importance)
    return [rows.encode(weight_scale, ([inputs], diagonal_prior(rows.shape[0]))) for rows in slices]


def _header(tensor: PlannedTensor, weight_scale: float, input_scale: float) -> Bytes:
    scales = (1.0, UNCALIBRATED) if tensor.siblings else (weight_scale, input_scale)
    header = tensor.source.header() if tensor.is_copy else HEADER.pack(*scales)
    return np.frombuffer(header[: tensor.layout.header_bytes], np.uint8)


def _prepared_data(tensor: PlannedTensor, prepared: Prepared) -> Iterator[Bytes]:
    yield _header(tensor, prepared.weight_scales[0], prepared.input_scales[0])
    yield from prepared.body()
    if tensor.siblings:
        yield from map(F32.encode, (prepared.weight_scales, prepared.input_scales))


class Encoder:
    def __init__(
        self,
        plan: Plan,
        importance: Mapping[str, Floats] | None = None,
        prepared: Mapping[tuple[str, int], Prepared] | None = None,
    ) -> None:
        """`importance` weighs each [expert, column] of a tensor. `prepared` holds the tensors already rounded."""
        self._plan, self._importance, prepared = plan, importance or {}, prepared or {}
        self.prepared = {t.name: found for t in plan.tensors if (found := prepared.get(t.key))}
        self.errors = defaultdict(RoundingError, {name: found.error for name, found in self.prepared.items()})

    def _start(self, matrix: Matrix, scale: float, slices: Sequence[tuple[int, int]], workers: Workers) -> Started:
        name, read = matrix.tensor.name, Lazy(lambda: [matrix.rows(*rows) for rows in slices])
        if matrix.tensor.is_rounded:
            importance = self._importance[name][matrix.expert] if name in self._importance else None
            return matrix, workers.dispatch(_round, read, scale, importance)
        if matrix.tensor.kept:
            packing_library()
        return matrix, workers.submit(lambda: [matrix.rows(*rows).encode() for rows in slices])

    def _tasks(self, workers: Workers) -> Iterator[Started]:
        fresh = (tensor for tensor in self._plan.tensors if tensor.name not in self.prepared)
        matrices = (Matrix(tensor, expert) for tensor in fresh for expert in range(as_matrices(tensor.shape)[0]))
        for matrix, task in workers.prefetch((matrix, matrix.weight_scale(workers)) for matrix in matrices):
            scale, slices = task if isinstance(task, float) else task.result(), list(matrix.slices())
            for first in range(0, len(slices), workers.slices_per_task):
                yield self._start(matrix, scale, slices[first : first + workers.slices_per_task], workers)

    def _encoded_data(self, tensor: PlannedTensor, tasks: Iterator[Started]) -> Iterator[Bytes]:
        scales: dict[int, float] = {}
        for matrix, task in tasks:
            with matrix.named_in_errors():
                pieces = task.result()
            if not scales:
                yield _header(tensor, pieces[0].weight_scale, UNCALIBRATED)
            scales[matrix.expert] = pieces[0].weight_scale
            for piece in pieces:
                yield piece.data
                self.errors[tensor.name] += piece.error
        if tensor.siblings:
            yield F32.encode(list(scales.values()))

    def data(self, workers: Workers, progress: Progress) -> Iterator[Bytes]:
        """The stored bytes of the plan's entries, in order."""
        encoded = groupby(workers.prefetch(self._tasks(workers)), lambda started: started[0].tensor)
        done, total = 0, sum(math.prod(tensor.shape) for tensor in self._plan.tensors)
        for tensor in self._plan.tensors:
            prepared, written = self.prepared.get(tensor.name), 0
            for data in _prepared_data(tensor, prepared) if prepared else self._encoded_data(*next(encoded)):
                yield data
                written = min(written + data.size, tensor.stored_bytes)
                progress(done + math.prod(tensor.shape) * written // tensor.stored_bytes, total, tensor.name)
            done += math.prod(tensor.shape)
