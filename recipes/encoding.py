"""Turns a plan into tensor data, a slice of rows at a time.

Each matrix is read twice: once to choose its weight scale, and once to round it. Where slices are cut depends on
shapes alone, so the bytes do not depend on the number of threads.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.errors import MxtileError
from mxtile.formats.layouts import HEADER, as_matrices
from mxtile.formats.progress import Progress
from mxtile.formats.rows import expert_slices, row_values
from mxtile.formats.scales import UNCALIBRATED
from mxtile.formats.table import F32, BlockFormat, Format, PlainFormat
from mxtile.native.packing.binding import pack, relay
from mxtile.native.search.binding import ScaleSearch
from mxtile.recipes.parallel import Workers
from mxtile.recipes.plan import Plan, PlannedTensor
from mxtile.recipes.weight_scale import choose_weight_scale

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Matrix:
    tensor: PlannedTensor
    expert: int
    weight_scale: float = 1.0

    def slices(self) -> Iterator[tuple[int, int]]:
        return expert_slices(self.tensor.shape, self.expert)

    def values(self, start: int, stop: int) -> Floats:
        values, scale = row_values(self.tensor.source, start, stop), self.tensor.source_scales[self.expert]
        return values if scale == 1 else values * scale


@dataclass(frozen=True)
class _Piece:
    matrix: _Matrix
    data: Bytes
    weights: int
    vanished: int
    """How many of the weights became zero along with all that share their scale."""


def _not_finite(matrix: _Matrix) -> MxtileError:
    origins = matrix.tensor.source.origins
    origin = origins[matrix.expert % len(origins)] if origins else None  # One for each expert, or one for all.
    named = f"{origin.path}: tensor {origin.name} ({matrix.tensor.name})" if origin else f"tensor {matrix.tensor.name}"
    return MxtileError(
        f"{named} holds NaN or infinity. The checkpoint is damaged or its training diverged; get an intact copy"
    )


def _too_large(tensor: PlannedTensor) -> MxtileError:
    return MxtileError(
        f"tensor {tensor.name} holds weights too large for {tensor.format.name}. "
        f"Give it a wider format, as with --set {tensor.name}=f32"
    )


class Encoder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        formats = {tensor.format for tensor in plan.tensors if not tensor.kept}
        self._searches: dict[Format, ScaleSearch] = {f: ScaleSearch(f) for f in formats if isinstance(f, BlockFormat)}

    def _scaled(self, matrix: _Matrix) -> _Matrix:
        tensor = matrix.tensor
        if tensor.kept or not tensor.layout.header_bytes:
            return matrix
        values = (matrix.values(*rows) for rows in matrix.slices())
        scale = choose_weight_scale(self._searches[tensor.format], values, math.prod(tensor.shape[-2:]))
        if math.isnan(scale):
            raise _not_finite(matrix)
        return _Matrix(tensor, matrix.expert, scale)

    def _encode_blocks(self, matrix: _Matrix, values: Floats) -> _Piece:
        tensor, search = matrix.tensor, self._searches[matrix.tensor.format]
        if not tensor.layout.header_bytes:  # So no weight scale was chosen to fit the values.
            if not math.isfinite(maximum := float(search.maxima(values).max())):
                raise _not_finite(matrix)
            if maximum > search.format.element.largest * search.format.scale.largest:
                raise _too_large(tensor)
        rounded = search.round(values, matrix.weight_scale)
        data = pack(tensor.layout, rounded.codes, rounded.scales)
        return _Piece(matrix, data, values.size, rounded.vanished * search.format.block)

    def _encode(self, job: tuple[_Matrix, tuple[int, int]]) -> _Piece:
        matrix, (start, stop) = job
        tensor, columns = matrix.tensor, matrix.tensor.shape[-1]
        if tensor.kept:
            data = relay(tensor.source.layout, tensor.layout, tensor.source.rows(start, stop), stop - start, columns)
            return _Piece(matrix, data, (stop - start) * columns, 0)
        values = matrix.values(start, stop)
        if not isinstance(tensor.format, PlainFormat):
            return self._encode_blocks(matrix, values)
        if not np.isfinite(values).all():
            raise _not_finite(matrix)
        data = tensor.format.encode(values)
        if tensor.format in (F32, tensor.source.format):
            return _Piece(matrix, data, values.size, 0)
        if not np.isfinite(kept := tensor.format.decode(data)).all():
            raise _too_large(tensor)
        return _Piece(matrix, data, values.size, int(np.count_nonzero(values) - np.count_nonzero(kept)))

    def data(self, workers: Workers, progress: Progress) -> Iterator[Bytes]:
        """The stored bytes of the plan's entries, in order."""
        tensors = self._plan.tensors
        matrices = (_Matrix(tensor, expert) for tensor in tensors for expert in range(as_matrices(tensor.shape)[0]))
        jobs = ((matrix, rows) for matrix in workers.map(self._scaled, matrices) for rows in matrix.slices())
        done, total = 0, sum(math.prod(tensor.shape) for tensor in tensors)
        for tensor, pieces in groupby(workers.map(self._encode, jobs), lambda piece: piece.matrix.tensor):
            scales: dict[int, float] = {}
            vanished = 0
            for piece in pieces:
                if tensor.layout.header_bytes and not scales:
                    in_header = 1.0 if tensor.sibling else piece.matrix.weight_scale
                    header = tensor.source.header() if tensor.kept else HEADER.pack(in_header, UNCALIBRATED)
                    yield np.frombuffer(header, np.uint8)
                yield piece.data
                scales[piece.matrix.expert] = piece.matrix.weight_scale
                vanished, done = vanished + piece.vanished, done + piece.weights
                progress(done, total, tensor.name)
            if tensor.sibling:
                yield F32.encode(list(scales.values()))
            if 2 * vanished > tensor.weights:
                log.warning(
                    "%d%% of %s rounds to zero, as its weights lie outside the range of %s. "
                    "Give it a format with a wider one, as with --set %s=mxfp6",
                    *(100 * vanished // tensor.weights, tensor.name, tensor.format.name, tensor.name),
                )
