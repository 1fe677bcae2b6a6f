"""What ops work on: buffers of activations, weights, and the state that they keep between calls."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from mxtile.formats import limits
from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.quant.layouts import Layout
from mxtile.formats.quant.scales import UNCALIBRATED, input_range
from mxtile.formats.quant.table import GGUF_TYPES, MXFP8, Format, PlainFormat
from mxtile.native.work import Work
from mxtile.system.errors import MxtileError

PAGE_TOKENS = 64
"""The positions in a page of the KV cache."""


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise MxtileError(f"the model's shapes disagree: {problem}")


def within(limit: limits.Limit, count: int) -> None:
    require(count > 0, f"it has {count} {limit.what}")
    limit.check(count, "the model")


@dataclass(frozen=True, eq=False)
class Buffer:
    """F32 activations: a row of `width` numbers for each token of the batch."""

    name: str
    width: int

    def __post_init__(self) -> None:
        within(limits.WIDTH, self.width)


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix, or one for each expert, exactly as it lies in the file."""

    name: str
    format: Format
    layout: Layout
    experts: int
    rows: int
    columns: int
    data: Bytes
    """The stored bytes, header included."""
    scales: Floats
    """Each expert's total weight scale: the one in the header times the one in the sibling tensor."""
    input_scales: Floats

    def __post_init__(self) -> None:
        shape = (self.experts, self.rows, self.columns)
        require(min(shape) > 0, f"{self.name} is empty")
        within(limits.EXPERTS, self.experts)
        within(limits.WIDTH, self.columns)
        within(limits.EXTENT, self.rows)  # Those of a product are a `Buffer`'s width, or another matrix's columns.
        require(self.layout.shape_error(shape) is None, f"{self.name}: {self.layout.shape_error(shape)}")
        require(self.data.size == self.layout.stored_bytes(shape), f"{self.name} has the wrong number of bytes")
        require(len(self.scales) == len(self.input_scales) == self.experts, f"{self.name} lacks a scale per expert")

    def __reduce__(self) -> tuple[Any, ...]:
        """Formats are compared by identity, so a pickle holds only the type's number."""
        others = {name: value for name, value in vars(self).items() if name not in ("format", "layout")}
        return _weight_of_type, (self.layout.gguf_type, others)

    @property
    def takes_input_scale(self) -> bool:
        """Whether GPUs multiply this format by FP8 or FP4 inputs, or it stands in for such a one in a `ggml` file."""
        own = any(layout.header_bytes for layout in self.format.layouts)
        return own or bool((self.input_scales != UNCALIBRATED).any())

    @property
    def input_limits(self) -> Floats:
        """The largest input that calibration saw for each expert, or 0."""
        with np.errstate(over="ignore"):  # Such a limit makes the results NaN, which is noticed.
            limits: Floats = self.input_scales * input_range(self.format) * (self.input_scales != UNCALIBRATED)
        return limits

    def expert(self, index: int) -> "Weight":
        """One expert's matrix. The bytes before it take the place of the header, which engines skip."""
        size, own = self.layout.body_bytes((self.rows, self.columns)), slice(index, index + 1)
        data = self.data[index * size : self.layout.header_bytes + (index + 1) * size]
        return replace(self, experts=1, data=data, scales=self.scales[own], input_scales=self.input_scales[own])

    def expect(self, rows: int, columns: int, experts: int = 1) -> None:
        found, wanted = (self.experts, self.rows, self.columns), (experts, rows, columns)
        require(found == wanted, f"{self.name} has (experts, rows, columns) {found}, not {wanted}")

    def work(self, tokens: int, chosen: int = 1) -> Work:
        """The cost of multiplying each token by `chosen` of its experts, which are taken to be equally likely."""
        products = tokens * chosen * self.rows * self.columns
        read = self.data.size * (1 - (1 - chosen / self.experts) ** tokens)
        is_float = isinstance(self.format, PlainFormat) or self.format is MXFP8
        return Work(read, 0 if is_float else products, products if is_float else 0)


def _weight_of_type(gguf_type: int, others: dict[str, Any]) -> Weight:
    format, layout = GGUF_TYPES[gguf_type]
    return Weight(format=format, layout=layout, **others)


@dataclass(frozen=True)
class KvCache:
    """The keys and values of a sequence's earlier tokens."""

    heads: int
    head_size: int
    window: int
    """The sliding window: if not 0, only this many positions are ever read again."""
    type: str = "f16"
    ring_pages: int = 0
    """If not 0, each sequence has this many pages to itself, and new positions overwrite the oldest."""
    value_size: int = 0
    """If it is not `head_size`."""

    @property
    def is_paged(self) -> bool:
        """Whether the state lies in pages that sequences take from a pool, and not in a slot for each."""
        return not self.ring_pages

    def sequence_bytes(self, tokens: int) -> int:
        kept = min(tokens, self.ring_pages * PAGE_TOKENS or tokens)
        numbers = self.heads * (self.head_size + (self.value_size or self.head_size))
        return int(kept * numbers * limits.CACHE_BITS[self.type] / 8)

    def first_resumable(self, end: int) -> int:
        """The earliest position whose whole window is still there, once the positions up to `end` have been stored."""
        if self.is_paged or end <= self.ring_pages * PAGE_TOKENS:
            return 0
        return end - (self.ring_pages - 1) * PAGE_TOKENS + self.window - 1  # A page that is being reused is lost whole.


@dataclass(frozen=True)
class RecurrentState:
    """A summary of a sequence, whose size is fixed. Unlike a KV cache, it cannot be cut back to an earlier token."""

    bytes: int
    is_paged: ClassVar[bool] = False

    def sequence_bytes(self, tokens: int) -> int:
        return self.bytes


State = KvCache | RecurrentState
