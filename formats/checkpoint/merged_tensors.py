"""A checkpoint's tensors with an adapter's changes, which are worked out as each range of rows is read."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Bytes, Floats, Shape
from mxtile.formats.checkpoint.imported import Imported, imported
from mxtile.formats.checkpoint.quantized_tensors import Entry, QuantizedMatrix
from mxtile.formats.checkpoint.safetensors_file import StoredTensor
from mxtile.formats.model import Origin, Tensor
from mxtile.formats.quant.table import F32
from mxtile.formats.rows import row_tensor, row_values, slices
from mxtile.system.errors import MxtileError

Doubles = NDArray[np.float64]

_DOUBLE_BITS = 53
_loading = threading.RLock()
"""Held while a cache is filled, since all threads come to a new matrix at once."""


def _values(stored: StoredTensor, start: int = 0, stop: int | None = None) -> Floats:
    """Some rows of one of the adapter's tensors, or all."""
    rows = math.prod(stored.shape[:-1]) if stop is None else stop
    if not np.isfinite(values := row_values(stored.open(), start, rows)).all():
        raise MxtileError(
            f"{stored.path}: tensor {stored.name} holds NaN or infinity. The adapter is damaged or its training "
            "diverged; get an intact copy"
        )
    return values


def _on_grid(factor: Floats, axis: int) -> Doubles:
    """Rounds to multiples of a power of two, about 2^-24 of the largest number along `axis`, which is the rank's.

    A product of two such factors is exact in float64. So its bits are the same however BLAS orders the sums, and
    whichever rows are read together.
    """
    bits = (_DOUBLE_BITS - factor.shape[axis].bit_length()) // 2
    step = np.ldexp(1.0, np.frexp(np.abs(factor).max(axis, keepdims=True))[1] - bits)
    rounded: Doubles = np.rint(factor / step) * step
    return rounded


@dataclass(frozen=True, eq=False)
class LowRank:
    """The change `scale` x BA. With several experts, A holds theirs one after another, and B's columns take turns."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    experts: int = 1
    transposed: bool = False
    """Whether the base holds the transpose of BA, as an embedding does."""
    magnitudes: StoredTensor | None = None
    """DoRA's lengths for the rows of BA."""
    first_row: int = 0
    """The row of the change, numbered across experts, at which the base tensor begins."""

    @property
    def height(self) -> int:
        return self.a.shape[1] if self.transposed else self.b.shape[0]

    def rows(self, start: int, stop: int) -> Doubles:
        """Rows that belong to one expert."""
        expert, first = divmod(self.first_row + start, self.height)
        if self.transposed:
            with _loading:
                left = _expert_a(self, expert).T[first : first + stop - start]
        else:
            left = _values(self.b, first, first + stop - start)[:, expert :: self.experts]
        with _loading:
            right = _right_factor(self, expert)
        change = _on_grid(left, 1) @ right
        change *= self.scale
        return change


@lru_cache(4)
def _expert_a(change: LowRank, expert: int) -> Floats:
    rank = change.a.shape[0] // change.experts
    return _values(change.a, expert * rank, (expert + 1) * rank)


@lru_cache(4)
def _right_factor(change: LowRank, expert: int) -> Doubles:
    if not change.transposed:
        return _on_grid(_expert_a(change, expert), 0)
    parts = [_values(change.b, *rows)[:, expert :: change.experts].copy() for rows in slices(0, *change.b.shape)]
    return _on_grid(np.concatenate(parts).T, 0)


class NewRows(NamedTuple):
    """Trained tokens, whose rows take the place of the base's."""

    values: StoredTensor
    places: Mapping[int, int]
    """The row of `values` for each token id."""


@dataclass(frozen=True, eq=False)
class Merge:
    base: Entry
    tokens: NewRows | None = None
    low_rank: LowRank | None = None
    addend: tuple[StoredTensor, float] | None = None
    """A vector and its factor, to be added to a bias."""

    @property
    def shape(self) -> Shape:
        """Trained tokens may lengthen the base."""
        if not self.tokens:
            return self.base.shape
        return max(self.base.shape[0], max(self.tokens.places, default=0) + 1), *self.base.shape[1:]

    def _summed(self, base: Tensor, start: int, stop: int) -> Doubles:
        values = np.zeros((stop - start, base.shape[-1]))
        if (end := min(stop, math.prod(base.shape[:-1]))) > start:
            values[: end - start] = row_values(base, start, end)
        if self.tokens:
            for token in self.tokens.places.keys() & range(start, stop):
                place = self.tokens.places[token]
                values[token - start] = _values(self.tokens.values, place, place + 1)[0]
        if self.low_rank:
            values += self.low_rank.rows(start, stop)
        if self.addend:
            values += _values(self.addend[0]).astype(np.float64) * self.addend[1]
        return values

    def _slices(self, start: int, stop: int) -> Sequence[tuple[int, int]]:
        """Slices of a range of rows, each within one expert."""
        height = math.prod(self.shape[-2:-1])
        firsts = range(start - start % height, stop, height)
        return [rows for at in firsts for rows in slices(max(at, start), min(at + height, stop), self.shape[-1])]

    def column_lengths(self, base: Tensor) -> Doubles:
        squares = np.zeros(self.shape[-1])
        for rows in self._slices(0, self.shape[0]):
            squares += np.square(self._summed(base, *rows)).sum(0)
        return np.sqrt(squares)

    def _merged(self, base: Tensor, start: int, stop: int) -> Doubles:
        values = self._summed(base, start, stop)
        if not self.low_rank or not (magnitudes := self.low_rank.magnitudes):
            return values
        if self.low_rank.transposed:
            with _loading:
                wanted, lengths = _values(magnitudes), _column_lengths(self)
        else:
            wanted, lengths = _values(magnitudes).T[start:stop], np.sqrt(np.square(values).sum(1, keepdims=True))
        values *= wanted / np.where(lengths == 0, 1, lengths)
        return values

    def rows(self, base: Tensor, start: int, stop: int) -> Bytes:
        merged = np.empty((stop - start, self.shape[-1]), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):  # The reader reports what is not finite.
            for first, last in self._slices(start, stop):
                merged[first - start : last - start] = self._merged(base, first, last)
        return F32.encode(merged)

    def _read(self, base: Tensor, start: int, stop: int) -> Bytes:
        if len(self.shape) == 3 and stop - start == self.shape[1] and len(self._slices(start, stop)) > 1:
            with _loading:
                return _whole_expert(self, start, stop).copy()
        return self.rows(base, start, stop)

    def open(self) -> Tensor:
        """The merged values in F32, so that they are rounded only once."""
        base = self.base.open()
        own = self.low_rank.a if self.low_rank else self.tokens.values if self.tokens else None
        # Callers tell by the origins' files whether a tensor can be read yet.
        origins = (Origin(own.path, own.name),) if own and not own.path.exists() else base.origins
        values = row_tensor(base.name, self.shape, F32, partial(self._read, base), origins)
        if isinstance(base, Imported):
            return imported(values, base.stored_as, "an adapter is merged into it")
        return values

    def entry(self) -> Entry:
        """An entry of the base's kind, since an architecture may store a quantized matrix in another order."""
        kind: Callable[..., Entry] = _MergedTensor if isinstance(self.base, StoredTensor) else _MergedMatrix
        copied: dict[str, Any] = {each.name: getattr(self.base, each.name) for each in fields(self.base)}
        return kind(**copied | ({"shape": self.shape} if "shape" in copied else {}), merge=self)


@lru_cache(2)
def _column_lengths(merge: Merge) -> Doubles:
    return merge.column_lengths(merge.base.open())


@lru_cache(2)
def _whole_expert(merge: Merge, start: int, stop: int) -> Bytes:
    """An expert that is stored transposed is read whole for each slice of its transpose."""
    return merge.rows(merge.base.open(), start, stop)


@dataclass(frozen=True)
class _MergedTensor(StoredTensor):
    merge: Merge = field(kw_only=True)

    def open(self) -> Tensor:
        return self.merge.open()


@dataclass(frozen=True)
class _MergedMatrix(QuantizedMatrix):
    merge: Merge = field(kw_only=True)

    def open(self) -> Tensor:
        return self.merge.open()
