"""What every layout has in common, and the two that store a matrix row after row."""

import math
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from mxtile.formats.arrays import Bytes, Codes, Shape

HEADER = struct.Struct("<ff24x")
"""The start of a tiled tensor: weight scale, input scale, and zeros where another runtime keeps pointers."""


def as_matrices(shape: Shape) -> tuple[int, int, int]:
    """(experts, rows, columns) of any tensor: a vector is one row, and a dense matrix one expert."""
    return math.prod(shape[:-2]), math.prod(shape[-2:-1]), shape[-1]


@dataclass(frozen=True)
class Layout:
    """An order of bytes: a header, then units of `unit_rows` x `unit_columns` along a row, down, and expert by expert.

    So the bytes of consecutive slices of whole units' rows can simply be joined, which is how tensors stream.
    """

    gguf_type: int
    unit_bytes: int

    name: ClassVar[str] = "plain"
    header_bytes: ClassVar[int] = 0
    unit_rows: ClassVar[int] = 1
    unit_columns: ClassVar[int] = 1

    def body_bytes(self, shape: Shape) -> int:
        experts, rows, columns = as_matrices(shape)
        return experts * -(-rows // self.unit_rows) * (columns // self.unit_columns) * self.unit_bytes

    def stored_bytes(self, shape: Shape) -> int:
        return self.header_bytes + self.body_bytes(shape)

    def misfit(self, shape: Shape) -> str | None:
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
    def pack(self, codes: Codes, scales: Codes) -> Bytes:
        """The bytes after the header for codes [rows, columns] and their scales' codes [rows, blocks].

        Experts are stacked along the rows.
        """

    @abstractmethod
    def unpack(self, body: Bytes, rows: int, columns: int) -> tuple[Codes, Codes]:
        """The inverse of `pack`."""


class Q8Blocks(BlockLayout):
    """llama.cpp's Q8_0: an F16 scale, then 32 signed bytes."""

    name = "ggml"
    unit_columns = 32

    def pack(self, codes: Codes, scales: Codes) -> Bytes:
        scale_bytes = scales.astype("<u2").reshape(-1, 1).view(np.uint8)
        return np.concatenate([scale_bytes, codes.reshape(-1, self.unit_columns)], axis=1, dtype=np.uint8).ravel()

    def unpack(self, body: Bytes, rows: int, columns: int) -> tuple[Codes, Codes]:
        blocks = body.reshape(-1, self.unit_bytes)
        return blocks[:, 2:].reshape(rows, columns), blocks[:, :2].copy().view("<u2").reshape(rows, -1)
