"""What the layouts have in common."""

import math
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from mxtile.formats.arrays import Blocks, Bytes, Codes, Indices, Scales, Shape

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
    """Our header, then units of 16 x 64 weights. A last, partial group of rows is padded with zeros.

    A row's codes are joined into words. A subclass states where each word and each scale byte lies in the unit, and
    packing and unpacking, here and in C, follow from that.
    """

    unit_columns: int = field(default=64, init=False)
    code_bits: int
    blocks: int
    """The scales in a row of a unit."""

    header_bytes = HEADER.size
    unit_rows = 16
    word_bytes: ClassVar[int] = 4

    @abstractmethod
    def _places(self, row: Indices, word: Indices, block: Indices) -> tuple[Indices, Indices]:
        """The byte offsets of a row's words and of its scales."""

    @cached_property
    def places(self) -> tuple[Indices, Indices]:
        words = self.unit_columns * self.code_bits // (8 * self.word_bytes)
        return self._places(np.arange(self.unit_rows)[:, None], np.arange(words), np.arange(self.blocks))

    def _join(self, codes: Bytes) -> Bytes:
        return join_nibbles(codes) if self.code_bits == 4 else codes

    def _split(self, words: Bytes) -> Bytes:
        return split_nibbles(words) if self.code_bits == 4 else words

    def _entries(self, body: Bytes, columns: int, places: Indices, size: int) -> tuple[Codes, Indices]:
        """The body as [row groups, entries], and which entries hold each row's words or scales of `size` bytes."""
        across, entry = np.arange(columns // self.unit_columns)[:, None], 4 if size == 4 else 1
        offsets = (places[:, None] + self.unit_bytes * across)[..., None] + np.arange(0, size, entry)
        return body.reshape(-1, len(across) * self.unit_bytes).view(f"u{entry}"), offsets.ravel() // entry

    def pack(self, codes: Codes, scales: Scales) -> Bytes:
        codes, scales = (np.ascontiguousarray(part, np.uint8) for part in padded(codes, scales, self.unit_rows))
        body = np.full(self.body_bytes(codes.shape), PADDING_SCALE, np.uint8)
        for part, places, size in zip((self._join(codes), scales), self.places, (self.word_bytes, 1), strict=True):
            groups, indices = self._entries(body, codes.shape[1], places, size)
            for group, entries in zip(groups, part.view(groups.dtype).reshape(len(groups), -1), strict=True):
                group[indices] = entries
        return body

    def _gather(self, body: Bytes, columns: int, places: Indices, size: int) -> Bytes:
        groups, indices = self._entries(body, columns, places, size)
        return groups.take(indices, axis=1).view(np.uint8).reshape(len(groups) * self.unit_rows, -1)

    def unpack(self, body: Bytes, rows: int, columns: int) -> Blocks:
        words = self._gather(body, columns, self.places[0], self.word_bytes)
        return self._split(words)[:rows], self.unpack_scales(body, rows, columns)

    def unpack_scales(self, body: Bytes, rows: int, columns: int) -> Scales:
        return self._gather(body, columns, self.places[1], 1)[:rows]


def join_nibbles(codes: Bytes) -> Bytes:
    """Packs two neighbouring 4-bit codes into each byte, the first in the low nibble."""
    pairs = codes.view(np.uint16)
    return (pairs | (pairs >> 4)).astype(np.uint8)


def split_nibbles(joined: Bytes) -> Bytes:
    pairs = joined.astype(np.uint16)
    return ((pairs | (pairs << 4)) & 0x0F0F).view(np.uint8)
