"""Every format, stated once. The quantizer, the inspector, the engines and their tests are driven from this table."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mxtile.formats.arrays import Blocks, Bytes, Codes, Floats, Scales, Shape
from mxtile.formats.quant.codec import Codec
from mxtile.formats.quant.cpu_layout import Interleaved, SixBitInterleaved
from mxtile.formats.quant.elements import E2M1, E2M3, E4M3, E8M0, HALF, INT8, Element
from mxtile.formats.quant.ggml_layout import NibbleBlocks, Q8Blocks
from mxtile.formats.quant.ggml_types import ForeignFormat, InterleavedBlocks
from mxtile.formats.quant.layouts import BlockLayout, Layout, as_matrices
from mxtile.formats.quant.stock_types import STOCK_FORMATS, StockFormat
from mxtile.formats.quant.tile_layout import DenseTiles, SixBitTiles


@dataclass(frozen=True)
class PlainFormat:
    """One floating-point number per weight."""

    name: str
    layouts: tuple[Layout]
    has_kernels = True

    def encode(self, values: ArrayLike) -> Bytes:
        """Round to nearest, ties to even. A value past the format's range becomes infinity."""
        floats = np.ascontiguousarray(values, np.float32).ravel()
        if self.name == "bf16":
            bits = floats.view(np.uint32)
            return ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16).view(np.uint8)
        with np.errstate(over="ignore"):
            return floats.astype(f"<f{self.layouts[0].unit_bytes}", copy=False).view(np.uint8)

    def decode(self, data: Bytes) -> Floats:
        if self.name == "bf16":
            return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        return data.view(f"<f{self.layouts[0].unit_bytes}").astype(np.float32, copy=False)


class BlockFormat(Codec):
    """weight = element x block scale x the tensor's (or expert's) weight scale."""

    layouts: tuple[BlockLayout, ...]

    def __init__(self, name: str, element: Element, block: int, scale: Element, noise: float, *layouts: BlockLayout):
        self.name, self.element, self.block, self.scale, self.layouts = name, element, block, scale, layouts
        self.noise, self.largest, self.nesting = noise, element.largest * scale.largest, (block, 1)
        self.needs_calibration = element is not INT8

    @property
    def fits_q8(self) -> bool:
        """Whether Q8_0 can carry its blocks: the elements are small whole multiples, and the scales powers of two."""
        return self.scale is E8M0 and bool(self.element.largest <= INT8.largest * self.element.values[1])

    def decode(self, codes: Codes, scales: Scales) -> Floats:
        blocks = self.element.decode(codes).reshape(*scales.shape, self.block)
        with np.errstate(over="ignore", invalid="ignore"):
            return (blocks * self.scale.decode(scales)[..., None]).reshape(codes.shape)

    def encode(self, values: Floats) -> Blocks:
        """Rounds [rows, columns] without a search: each block's largest weight gets about the largest element."""
        blocks = values.reshape(len(values), -1, self.block)
        scales = np.maximum(self.scale.encode(np.abs(blocks).max(axis=2) / self.element.largest), 1)
        return self.element.encode(blocks / self.scale.decode(scales)[..., None]).reshape(values.shape), scales

    def damage(self, layout: BlockLayout, body: Bytes, rows: int, columns: int) -> str | None:
        """Describes any number in these bytes that no quantizer writes, for `inspect --verify`."""
        scales = self.scale.values.take(layout.unpack_scales(body, rows, columns))
        if not np.isfinite(scales).all():
            return "has a block scale that is NaN or infinite"
        if self.scale is E4M3 and np.signbit(scales).any():
            return "has a negative block scale"
        has_nan = self.element is E4M3 and (layout.unpack(body, rows, columns)[0] & 0x7F).max() == 0x7F
        return "holds NaN" if has_nan else None


Format = PlainFormat | Codec | ForeignFormat

F32 = PlainFormat("f32", (Layout(gguf_type=0, unit_bytes=4),))
F16 = PlainFormat("f16", (Layout(gguf_type=1, unit_bytes=2),))
BF16 = PlainFormat("bf16", (Layout(gguf_type=30, unit_bytes=2, file_type=32),))
# A layout takes its GGUF type and a unit's bytes. Then ggml's take its columns, and ours its `code_bits` and `blocks`.
_NVFP4 = DenseTiles(1000, 576, 4, 4), Interleaved(1011, 576, 4, 4), NibbleBlocks(40, 36, 64, file_type=39)
_MXFP4 = DenseTiles(1001, 544, 4, 2), Interleaved(1012, 544, 4, 2), NibbleBlocks(39, 17, 32, file_type=38)
MXFP6 = BlockFormat("mxfp6", E2M3, 32, E8M0, 0.00077, SixBitTiles(50, 832, 6, 2), SixBitInterleaved(1010, 800, 6, 2))
NVFP4 = BlockFormat("nvfp4", E2M1, 16, E4M3, 0.0066, *_NVFP4)
MXFP4 = BlockFormat("mxfp4", E2M1, 32, E8M0, 0.0125, *_MXFP4)
MXFP8 = BlockFormat("mxfp8", E4M3, 32, E8M0, 0.0007, DenseTiles(1002, 1056, 8, 2), Interleaved(1013, 1056, 8, 2))
Q8_0 = BlockFormat("q8_0", INT8, 32, HALF, 0.000027, Q8Blocks(8, 34, 32, file_type=7))

FORMATS: dict[str, Format] = {f.name: f for f in (MXFP6, NVFP4, MXFP8, MXFP4, Q8_0, BF16, F16, F32)}
"""The formats that every back end runs."""
WRITTEN_FORMATS: dict[str, Format] = FORMATS | STOCK_FORMATS

GGUF_TYPES: dict[int, tuple[Format, Layout]] = {
    layout.gguf_type: (f, layout) for f in WRITTEN_FORMATS.values() for layout in f.layouts
}

LAYOUTS = ("tile", "cpu", "ggml")
"""The names of the layouts, the default first."""


def layout_of(format: Format, name: str) -> Layout:
    """The layout of that name or, where the format has none, its first."""
    return next((layout for layout in format.layouts if layout.name == name), format.layouts[0])


def fitting_format(format: Format, columns: int) -> Format:
    """`format`, unless its super-blocks do not divide a row. Then the nearest type that is no narrower and has none."""
    if not isinstance(format, StockFormat) or format.block == Q8_0.block or not columns % format.block:
        return format
    return next(f for f in (STOCK_FORMATS["iq4_nl"], STOCK_FORMATS["q5_0"], Q8_0) if f.bits >= format.bits)


def stock_format(format: Format) -> Format | None:
    """The format in which llama.cpp gets these weights: their own, Q8_0 if that can carry them, or none."""
    if not layout_of(format, "ggml").header_bytes:
        return format
    return Q8_0 if isinstance(format, BlockFormat) and format.fits_q8 else None


def decode_body(format: Format, layout: Layout, body: Bytes, shape: Shape) -> Floats:
    """The values in a tensor's bytes after the header, before the weight scale."""
    experts, rows, columns = as_matrices(shape)
    if isinstance(layout, InterleavedBlocks):
        body = layout.stock_blocks(body, experts * rows, columns)
    if isinstance(format, PlainFormat | ForeignFormat):
        return format.decode(body).reshape(shape)
    assert isinstance(format, BlockFormat) and isinstance(layout, BlockLayout)
    return format.decode(*layout.unpack(body, experts * rows, columns)).reshape(shape)
