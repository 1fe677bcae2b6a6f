"""What the layouts have in common."""

import math
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from mxtile.formats.arrays import Blocks, Bytes, Codes, Scales, Shape

HEADER = struct.Struct("<ff24x")
"""The start of a tiled tensor: weight scale, input scale, and zeros where another runtime keeps pointers."""

PADDING_SCALE = 127
"""The scale byte of padding rows and of unused slots."""


def as_matrices(shape: Shape) -> tuple[int, int, int]:
    """(experts, rows, columns) of any tensor: a vector is one row, and a dense matrix one expert."""
    return math.prod(shape[:-2]), math.prod(shape[-2:-1]), shape[-1]


@dataclass(frozen=True)
class Layout:
    """A byte order: a header, then units of `unit_rows` x `unit_columns` weights, row-major, expert by expert.

    Row slices that end at a unit boundary can therefore be concatenated, which is how tensors are streamed.
    """

    gguf_type: int
    unit_bytes: int
    unit_columns: int = 1
    file_type: int | None = field(default=None, kw_only=True)
    """`general.file_type` of a file that is mostly of this type, where llama.cpp numbers the two differently."""

    header_bytes: ClassVar[int] = 0
    unit_rows: ClassVar[int] = 1

    @property
    def name(self) -> str:
        return "plain" if self.unit_columns == 1 else "ggml"

    def body_bytes(self, shape: Shape) -> int:
        experts, rows, columns = as_matrices(shape)
        return experts * -(-rows // self.unit_rows) * (columns // self.unit_columns) * self.unit_bytes

    def stored_bytes(self, shape: Shape) -> int:
        return self.header_bytes + self.body_bytes(shape)

    def shape_error(self, shape: Shape) -> str | None:
        """Why a tensor of this shape cannot be stored this way, or None if it can."""
        experts, rows, columns = as_matrices(shape)
        if columns % self.unit_columns:
            return f"its {columns} columns are no multiple of {self.unit_columns}"
        if experts > 1 and rows % self.unit_rows:
            return f"its experts' {rows} rows are no multiple of {self.unit_rows}"
        return None


class BlockLayout(Layout, ABC):
    """A layout of codes and block scales."""

    @abstractmethod
    def pack(self, codes: Codes, scales: Scales) -> Bytes:
        """The bytes after the header. Experts are stacked along the rows."""

    @abstractmethod
    def unpack(self, body: Bytes, rows: int, columns: int) -> Blocks:
        """The inverse of `pack`."""

    def unpack_scales(self, body: Bytes, rows: int, columns: int) -> Scales:
        """Unpacks only the scales, which a layout may do at a fraction of the cost of `unpack`."""
        return self.unpack(body, rows, columns)[1]


def padded(codes: Codes, scales: Scales, multiple: int) -> Blocks:
    """Pads codes and scales with rows of zero weights, up to a multiple of `multiple` rows."""
    if missing := -len(codes) % multiple:
        below = ((0, missing), (0, 0))
        return np.pad(codes, below), np.pad(scales, below, constant_values=PADDING_SCALE)
    return codes, scales


@dataclass(frozen=True)
class GroupedLayout(BlockLayout):
    """Our header, then units of 16 x 64 weights. A last, partial group of rows is padded with zeros."""

    unit_columns: int = field(default=64, init=False)
    code_bits: int

    header_bytes = HEADER.size
    unit_rows = 16

    @property
    def _code_bytes(self) -> int:
        return self.unit_rows * self.unit_columns * self.code_bits // 8

    def pack(self, codes: Codes, scales: Scales) -> Bytes:
        codes, scales = padded(codes, scales, self.unit_rows)
        return self._pack_groups(np.ascontiguousarray(codes, np.uint8), np.asarray(scales, np.uint8)).ravel()

    def unpack(self, body: Bytes, rows: int, columns: int) -> Blocks:
        return self._unpack_codes(self._units(body, columns))[:rows], self.unpack_scales(body, rows, columns)

    def unpack_scales(self, body: Bytes, rows: int, columns: int) -> Scales:
        return self._unpack_scales(self._units(body, columns))[:rows]

    def _units(self, body: Bytes, columns: int) -> Bytes:
        """Reshapes the body to [row groups, units across, bytes]."""
        return body.reshape(-1, columns // self.unit_columns, self.unit_bytes)

    @abstractmethod
    def _pack_groups(self, codes: Bytes, scales: Bytes) -> Bytes: ...

    @abstractmethod
    def _unpack_codes(self, units: Bytes) -> Bytes: ...

    @abstractmethod
    def _unpack_scales(self, units: Bytes) -> Bytes: ...


def join_nibbles(codes: Bytes) -> Bytes:
    """Packs two neighbouring 4-bit codes into each byte, the first in the low nibble."""
    pairs = codes.view(np.uint16)
    return (pairs | (pairs >> 4)).astype(np.uint8)


def split_nibbles(joined: Bytes) -> Bytes:
    pairs = joined.astype(np.uint16)
    return ((pairs | (pairs << 4)) & 0x0F0F).view(np.uint8)
