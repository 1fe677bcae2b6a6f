"""Turns a plan into tensor data, a slice of rows at a time.

Each matrix is read twice: once to choose its weight scale, and once to round it. Where slices are cut depends on
shapes alone, so the bytes do not depend on the number of threads.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, groupby

import numpy as np

from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.layouts import HEADER, as_matrices
from mxtile.formats.progress import Progress
from mxtile.formats.scales import UNCALIBRATED
from mxtile.formats.table import F32, BlockFormat, Format, PlainFormat
from mxtile.native.packing.binding import pack
from mxtile.native.search.binding import Rounded, ScaleSearch
from mxtile.recipes.calibration.damping import uninformed
from mxtile.recipes.calibration.feedback import round_with_feedback
from mxtile.recipes.matrices import Matrix, Prepared, RoundingError, sum_of_squares
from mxtile.recipes.parallel import Workers
from mxtile.recipes.plan import Plan, PlannedTensor


@dataclass(frozen=True)
class _Piece:
    matrix: Matrix
    data: Bytes
    error: RoundingError = field(default_factory=RoundingError)


def _header(tensor: PlannedTensor, weight_scale: float, input_scale: float) -> Iterator[Bytes]:
    if tensor.layout.header_bytes:
        scales = (1.0, UNCALIBRATED) if tensor.siblings else (weight_scale, input_scale)
        yield np.frombuffer(tensor.source.header() if tensor.is_copy else HEADER.pack(*scales), np.uint8)


def _prepared_data(tensor: PlannedTensor, prepared: Prepared) -> Iterator[Bytes]:
    yield from _header(tensor, prepared.weight_scales[0], prepared.input_scales[0])
    yield from (read() for read in prepared.body)
    if tensor.siblings:
        yield from map(F32.encode, (prepared.weight_scales, prepared.input_scales))


class Encoder:
    def __init__(
        self,
        plan: Plan,
        importance: Mapping[str, Floats] | None = None,
        prepared: Mapping[tuple[str, str], Prepared] | None = None,
    ) -> None:
        """`importance` weighs each [expert, column] of a tensor. `prepared` holds those that are already rounded."""
        self._plan, self._importance = plan, importance or {}
        self.prepared = {
            t.name: found for t in plan.tensors if (found := (prepared or {}).get((t.name, t.format.name)))
        }
        formats = {tensor.format for tensor in plan.tensors if not tensor.kept}
        self._searches: dict[Format, ScaleSearch] = {f: ScaleSearch(f) for f in formats if isinstance(f, BlockFormat)}
        self.errors: dict[str, RoundingError] = defaultdict(
            RoundingError, {n: p.error for n, p in self.prepared.items()}
        )

    def _scaled(self, matrix: Matrix) -> Matrix:
        return matrix.scaled(self._searches[matrix.tensor.format]) if matrix.tensor.is_rounded else matrix

    def _encode_blocks(self, matrix: Matrix, values: Floats) -> _Piece:
        tensor, search = matrix.tensor, self._searches[matrix.tensor.format]
        matrix.check_range(search, values)
        rounded: Rounded
        if tensor.name in self._importance:
            inputs = uninformed(values.shape[1], self._importance[tensor.name][matrix.expert])
            rounded = round_with_feedback(search, values, matrix.weight_scale, inputs, uninformed(len(values)))
        else:
            rounded = search.round(values, matrix.weight_scale)
        return _Piece(matrix, pack(tensor.layout, rounded.codes, rounded.scales), RoundingError.of(values, rounded))

    def _encode(self, job: tuple[Matrix, tuple[int, int]]) -> _Piece:
        matrix, (start, stop) = job
        if (tensor := matrix.tensor).kept:
            return _Piece(matrix, matrix.relaid(start, stop))
        values = matrix.values(start, stop)
        if not isinstance(tensor.format, PlainFormat):
            return self._encode_blocks(matrix, values)
        if not np.isfinite(values).all():
            raise matrix.not_finite()
        data = tensor.format.encode(values)
        if tensor.format in (F32, tensor.source.format):
            return _Piece(matrix, data)
        if not np.isfinite(kept := tensor.format.decode(data)).all():
            raise matrix.too_large()
        vanished = int(np.count_nonzero(values) - np.count_nonzero(kept))
        return _Piece(
            matrix, data, RoundingError(sum_of_squares(values), sum_of_squares(kept - values.ravel()), vanished)
        )

    def _encoded_data(self, tensor: PlannedTensor, pieces: Iterator[_Piece]) -> Iterator[Bytes]:
        first, scales = next(pieces), {}
        yield from _header(tensor, first.matrix.weight_scale, UNCALIBRATED)
        for piece in chain([first], pieces):
            yield piece.data
            scales[piece.matrix.expert] = piece.matrix.weight_scale
            self.errors[tensor.name] += piece.error
        if tensor.siblings:
            yield F32.encode(list(scales.values()))

    def data(self, workers: Workers, progress: Progress) -> Iterator[Bytes]:
        """The stored bytes of the plan's entries, in order."""
        fresh = (tensor for tensor in self._plan.tensors if tensor.name not in self.prepared)
        matrices = (Matrix(tensor, expert) for tensor in fresh for expert in range(as_matrices(tensor.shape)[0]))
        jobs = ((matrix, rows) for matrix in workers.map(self._scaled, matrices) for rows in matrix.slices())
        encoded = groupby(workers.map(self._encode, jobs), lambda piece: piece.matrix.tensor)
        done, total = 0, sum(math.prod(tensor.shape) for tensor in self._plan.tensors)
        for tensor in self._plan.tensors:
            prepared, written = self.prepared.get(tensor.name), 0
            for data in _prepared_data(tensor, prepared) if prepared else self._encoded_data(*next(encoded)):
                yield data
                written = min(written + data.size, tensor.stored_bytes)
                progress(done + math.prod(tensor.shape) * written // tensor.stored_bytes, total, tensor.name)
            done += math.prod(tensor.shape)
