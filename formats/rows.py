"""Tensors that are read a range of rows at a time, and lazy rearrangements of them.

Rows are numbered consecutively across experts, and a vector is one row.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Bytes, Floats, Shape
from mxtile.formats.model import Origin, Tensor, TensorInfo
from mxtile.formats.quant.layouts import GroupedLayout, as_matrices
from mxtile.formats.quant.table import F32, Format, PlainFormat, decode_body

SLICE_WEIGHTS = 1 << 19
"""Weights per slice: few enough for a slice and its working copies to stay in a core's share of the cache."""

RowReader = Callable[[int, int], Bytes]


@dataclass(frozen=True)
class RowTensor(Tensor):
    """A tensor whose rows are produced on demand."""

    read_rows: RowReader
    head: bytes = field(default=b"", kw_only=True)

    def header(self) -> bytes:
        return self.head

    def rows(self, start: int, stop: int) -> Bytes:
        return self.read_rows(start, stop)


def row_tensor(name: str, shape: Shape, format: Format, reader: RowReader, origins: tuple[Origin, ...]) -> Tensor:
    """`reader(start, stop)` returns the bytes of those rows."""
    assert isinstance(format, PlainFormat)
    whole = partial(reader, 0, math.prod(shape[:-1]))
    return RowTensor(name, shape, format, format.layouts[0], whole, reader, origins=origins)


def from_values(name: str, values: Floats) -> Tensor:
    return Tensor(name, values.shape, F32, F32.layouts[0], F32.encode(values).view)


def row_values(tensor: Tensor, start: int, stop: int) -> Floats:
    """Decodes a range of rows, without applying the weight scale."""
    return decode_body(tensor.format, tensor.layout, tensor.rows(start, stop), (stop - start, tensor.shape[-1]))


def slices(start: int, stop: int, columns: int, multiple: int = 1) -> Iterator[tuple[int, int]]:
    """Cuts a range of rows into ranges of about `SLICE_WEIGHTS`, all but the last a multiple of `multiple` rows."""
    step = max(1, SLICE_WEIGHTS // (columns * multiple)) * multiple
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def tensor_slices(tensor: TensorInfo) -> Iterator[tuple[int, int]]:
    """The row slices of a whole tensor, cut between the units of its layout."""
    return slices(0, math.prod(tensor.shape[:-1]), tensor.shape[-1], tensor.layout.unit_rows)


def expert_slices(shape: Shape, expert: int) -> Iterator[tuple[int, int]]:
    """The row slices of one expert's matrix, cut at boundaries that suit every layout."""
    _, rows, columns = as_matrices(shape)
    return slices(expert * rows, (expert + 1) * rows, columns, GroupedLayout.unit_rows)


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and all(
        np.array_equal(row_values(first, *rows), row_values(second, *rows)) for rows in tensor_slices(first)
    )


def _numbers(tensor: Tensor, start: int, stop: int) -> NDArray[Any]:
    """Rows with one array entry per number, for moving numbers without decoding them."""
    return tensor.rows(start, stop).view(f"u{tensor.layout.unit_bytes}")


def _by_expert(rows: int, read: Callable[[int, int, int], Bytes]) -> RowReader:
    """A reader of stacked experts or other runs of `rows`, from `read(expert, start, stop)`."""

    def reader(start: int, stop: int) -> Bytes:
        experts = range(start // rows, -(-stop // rows))
        parts = [read(e, max(start - e * rows, 0), min(stop - e * rows, rows)) for e in experts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return reader


def interleave_heads(tensor: Tensor, head_size: int) -> Tensor:
    """Moves rows i and i + head_size / 2 of each head next to each other. A bias has its entries moved."""

    def interleave(numbers: NDArray[Any], width: int) -> Bytes:
        return numbers.reshape(-1, 2, head_size // 2, width).swapaxes(1, 2).ravel().view(np.uint8)

    def reader(start: int, stop: int) -> Bytes:
        if len(tensor.shape) == 1:
            return interleave(_numbers(tensor, 0, 1), 1)
        first, last = start - start % head_size, stop + -stop % head_size
        heads = interleave(_numbers(tensor, first, last), tensor.shape[-1]).reshape(last - first, -1)
        return heads[start - first : stop - first].ravel()

    return row_tensor(tensor.name, tensor.shape, tensor.format, reader, tensor.origins)


def reorder_rows(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Cuts a matrix into equal runs of rows, such as heads. Run i of the result is its run order[i]."""
    size = tensor.shape[0] // len(order)

    def read(run: int, start: int, stop: int) -> Bytes:
        return tensor.rows(order[run] * size + start, order[run] * size + stop)

    return row_tensor(tensor.name, tensor.shape, tensor.format, _by_expert(size, read), tensor.origins)


def reorder_columns(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Reorders equal runs of columns, or of a vector's entries, as `reorder_rows` does rows."""

    def reader(start: int, stop: int) -> Bytes:
        return tensor.rows(start, stop).reshape(stop - start, len(order), -1).take(order, axis=1).ravel()

    return row_tensor(tensor.name, tensor.shape, tensor.format, reader, tensor.origins)


def as_matrix(tensor: Tensor) -> Tensor:
    shape = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    return row_tensor(tensor.name, shape, tensor.format, tensor.rows, tensor.origins)


def as_experts(tensor: Tensor, count: int) -> Tensor:
    """Cuts a matrix into `count` equal runs of rows."""
    shape = count, tensor.shape[0] // count, tensor.shape[1]
    return row_tensor(tensor.name, shape, tensor.format, tensor.rows, tensor.origins)


def folded(vector: Tensor, count: int) -> Tensor:
    """A vector as a matrix of `count` rows."""

    def reader(start: int, stop: int) -> Bytes:
        return vector.rows(0, 1).reshape(count, -1)[start:stop].ravel()

    return row_tensor(vector.name, (count, vector.shape[0] // count), vector.format, reader, vector.origins)


def spaced_rows(tensor: Tensor, first: int, step: int) -> Tensor:
    """Row `first` of each `step` rows."""

    def reader(start: int, stop: int) -> Bytes:
        return tensor.rows(start * step, stop * step).reshape(stop - start, step, -1)[:, first].ravel()

    *experts, rows, columns = tensor.shape
    return row_tensor(tensor.name, (*experts, rows // step, columns), tensor.format, reader, tensor.origins)


def spaced_columns(tensor: Tensor, first: int, step: int) -> Tensor:
    """Column `first` of each `step` columns."""

    def reader(start: int, stop: int) -> Bytes:
        return _numbers(tensor, start, stop)[first::step].copy().view(np.uint8)

    shape = *tensor.shape[:-1], tensor.shape[-1] // step
    return row_tensor(tensor.name, shape, tensor.format, reader, tensor.origins)


def mapped(tensor: Tensor, function: Callable[[Floats], NDArray[Any]]) -> Tensor:
    """Applies `function` to each value, giving F32. Results that are not finite are left for the reader to detect."""

    def reader(start: int, stop: int) -> Bytes:
        with np.errstate(over="ignore", invalid="ignore"):
            return F32.encode(function(row_values(tensor, start, stop)).astype(np.float32))

    return row_tensor(tensor.name, tensor.shape, F32, reader, tensor.origins)


def some_rows(tensor: Tensor, first: int, count: int) -> Tensor:
    """`count` rows of a matrix or of every expert, from row `first`; for a vector, `count` entries."""
    if len(tensor.shape) == 1:

        def entries(*_: int) -> Bytes:
            return _numbers(tensor, 0, 1)[first : first + count].view(np.uint8)

        return row_tensor(tensor.name, (count,), tensor.format, entries, tensor.origins)
    *experts, rows, columns = tensor.shape

    def read(expert: int, start: int, stop: int) -> Bytes:
        return tensor.rows(expert * rows + first + start, expert * rows + first + stop)

    return row_tensor(tensor.name, (*experts, count, columns), tensor.format, _by_expert(count, read), tensor.origins)


def transpose_experts(tensor: Tensor) -> Tensor:
    experts, rows, columns = tensor.shape

    def read(expert: int, start: int, stop: int) -> Bytes:
        matrix = _numbers(tensor, expert * rows, (expert + 1) * rows).reshape(rows, columns)
        return matrix.T[start:stop].ravel().view(np.uint8)

    return row_tensor(tensor.name, (experts, columns, rows), tensor.format, _by_expert(columns, read), tensor.origins)


def concatenate(*matrices: Tensor) -> Tensor:
    """The rows of matrices of one width, one after the other; in F32 if their formats differ."""
    first, starts = matrices[0], [0, *accumulate(matrix.shape[0] for matrix in matrices)]
    alike = all(matrix.format is first.format for matrix in matrices)

    def read(at: int, start: int, stop: int) -> Bytes:
        own = max(start, starts[at]) - starts[at], min(stop, starts[at + 1]) - starts[at]
        return matrices[at].rows(*own) if alike else F32.encode(row_values(matrices[at], *own))

    def reader(start: int, stop: int) -> Bytes:
        parts = [read(at, start, stop) for at in range(bisect_right(starts, start) - 1, bisect_left(starts, stop))]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    origins = tuple(origin for matrix in matrices for origin in matrix.origins)
    return row_tensor(first.name, (starts[-1], first.shape[1]), first.format if alike else F32, reader, origins)


def stack_experts(*matrices: Tensor) -> Tensor:
    """Matrices of one shape as one tensor."""
    return as_experts(concatenate(*matrices), len(matrices))
