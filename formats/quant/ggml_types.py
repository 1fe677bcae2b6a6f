"""llama.cpp's types that the gguf package decodes for us, such as the K-quants, and their `cpu` layout."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Bytes, Floats, Indices
from mxtile.formats.quant.layouts import Layout

CODEBOOKS = ("iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_s", "iq1_m")
"""The types whose codes are indices of 4 or 8 weights."""
WITH_KERNELS = ("q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", *CODEBOOKS)
SCALE_IS_LAST = ("q3_k", "q6_k")
CPU_TYPE_OFFSET = 1100
"""What the `cpu` layout adds to a stock type's number."""


@dataclass(frozen=True)
class InterleavedBlocks(Layout):
    """The `cpu` layout of a stock type. A unit is one block from each of 16 rows, and there is no header.

    It holds the first 32-bit word of each block, then each second word, and so on. Where a block is no whole number of
    words, its F16 scale is left out of them, and the 16 scales come last.
    """

    scale_is_last: bool = False
    name = "cpu"
    unit_rows = 16

    def _parts(self, blocks: Bytes, units: Bytes) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Views of the words and of the scales in both arrays, each as [group, row, unit, entry]."""
        size = self.unit_bytes // self.unit_rows
        lead, end = 0 if self.scale_is_last else size % 4, size - size % 4
        words, planes = blocks[..., lead : lead + end].view("u4"), units[..., : self.unit_rows * end].view("u4")
        parts = [(words, planes.reshape(*units.shape[:2], -1, self.unit_rows).transpose(0, 3, 1, 2))]
        if size % 4:
            scales = blocks[..., end:] if self.scale_is_last else blocks[..., :lead]
            parts.append((scales.view("u2"), units[..., self.unit_rows * end :].view("u2").swapaxes(1, 2)[..., None]))
        return parts

    def interleave(self, body: Bytes, rows: int, columns: int) -> Bytes:
        """Converts rows of stock blocks. A last, partial group of rows is padded with zeros."""
        blocks = np.pad(body.reshape(rows, -1), ((0, -rows % self.unit_rows), (0, 0)))
        blocks = blocks.reshape(len(blocks) // self.unit_rows, self.unit_rows, columns // self.unit_columns, -1)
        units = np.empty((len(blocks), blocks.shape[2], self.unit_bytes), np.uint8)
        for stock, own in self._parts(blocks, units):
            own[...] = stock
        return units.ravel()

    def stock_blocks(self, body: Bytes, rows: int, columns: int) -> Bytes:
        """The inverse of `interleave`."""
        units = body.reshape(-1, columns // self.unit_columns, self.unit_bytes)
        blocks = np.empty((len(units), self.unit_rows, units.shape[1], self.unit_bytes // self.unit_rows), np.uint8)
        for stock, own in self._parts(blocks, units):
            stock[...] = own
        return blocks.reshape(len(units) * self.unit_rows, -1)[:rows].ravel()


def stock_layouts(name: str, stock: Layout) -> tuple[Layout, ...]:
    """The stock layout, then the `cpu` layout if the type has kernels."""
    gguf_type, size = CPU_TYPE_OFFSET + stock.gguf_type, InterleavedBlocks.unit_rows * stock.unit_bytes
    own = InterleavedBlocks(gguf_type, size, stock.unit_columns, name in SCALE_IS_LAST)
    return (stock, own) if name in WITH_KERNELS else (stock,)


class ForeignFormat:
    def __init__(self, name: str, layouts: tuple[Layout, ...]) -> None:
        self.name, self.layouts = name, layouts

    @property
    def has_kernels(self) -> bool:
        """Whether the back ends run the type as it is stored."""
        return self.name in WITH_KERNELS

    def decode(self, data: Bytes) -> Floats:
        """The weights in any whole number of stock blocks."""
        import gguf

        # Decoded as one row, because the package loops in Python over groups of rows.
        with np.errstate(all="ignore"):
            values = gguf.dequantize(data.reshape(1, -1), gguf.GGMLQuantizationType(self.layouts[0].gguf_type))
        return np.asarray(values, np.float32).ravel()


def stock_name(gguf_type: int) -> str | None:
    """llama.cpp's name for a tensor type."""
    import gguf

    return next((known.name for known in gguf.GGMLQuantizationType if known == gguf_type), None)


@cache
def foreign_format(gguf_type: int) -> ForeignFormat | None:
    """The format of a llama.cpp type that mxtile does not write, or None if the gguf package cannot decode it."""
    import gguf

    if (label := stock_name(gguf_type)) is None:
        return None
    name, (columns, size) = label.lower(), gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(gguf_type)]
    format = ForeignFormat(name, stock_layouts(name, Layout(gguf_type, size, columns)))
    try:
        format.decode(np.zeros(size, np.uint8))
    except NotImplementedError:
        return None
    return format


def format_of_name(name: str) -> ForeignFormat:
    """The format of one of the types `WITH_KERNELS`."""
    import gguf

    format = foreign_format(gguf.GGMLQuantizationType[name.upper()].value)
    assert format
    return format


def foreign_storage(gguf_type: int) -> tuple[ForeignFormat, Layout] | None:
    """The format and the layout that a tensor type stands for, if it is a stock type or the `cpu` layout of one."""
    format = foreign_format(gguf_type % CPU_TYPE_OFFSET)
    return next(((format, own) for own in format.layouts if own.gguf_type == gguf_type), None) if format else None


@cache
def codebook_entries(name: str) -> Indices:
    """The gguf package's codebook of a type: for each entry, which of the type's magnitudes each weight has."""
    from gguf import quants

    (kind := getattr(quants, name.upper())).init_grid()
    return np.asarray(np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)))


@cache
def codebook(name: str) -> Bytes:
    """The kernels' codebook. An entry has 16 bits: eight levels from the low end up, or four from the high end."""
    levels = codebook_entries(name)
    levels = levels[:, ::-1] if levels.shape[1] == 4 else levels
    entries: NDArray[np.uint16] = (levels << np.arange(0, 16, 16 // levels.shape[1])).sum(axis=1).astype(np.uint16)
    return entries.view(np.uint8)
