"""A weight's bytes as the kernels read them, without the header: in its format's first layout, or in AMD's."""

from collections.abc import Iterator

from mxtile.formats.arrays import Bytes
from mxtile.formats.quant.layouts import BlockLayout
from mxtile.formats.quant.table import BF16, Format, decode_body
from mxtile.native.gpu.amd_layout import amd_layout_bytes, to_amd_layout
from mxtile.native.gpu.targets import GpuTarget
from mxtile.native.operands import Weight
from mxtile.native.packing.binding import convert_layout

ROWS_AT_ONCE = 256
"""Rows converted at a time: a multiple of every layout's `unit_rows`."""


def device_format(weight: Weight) -> Format:
    """The weight's own format, or BF16 if its shape cannot be tiled: the kernels widen codes to BF16 anyway."""
    shape = weight.experts, weight.rows, weight.columns
    return BF16 if weight.format.layouts[0].shape_error(shape) else weight.format


def device_size(target: GpuTarget, weight: Weight) -> int:
    format, shape = device_format(weight), (weight.rows, weight.columns)
    return weight.experts * (amd_layout_bytes(format, *shape) if target.rdna else format.layouts[0].body_bytes(shape))


def _slices(weight: Weight) -> Iterator[tuple[Bytes, int]]:
    """Runs of rows of one matrix in the first layout, each with its number of rows."""
    source, first_layout = weight.layout, device_format(weight).layouts[0]
    for expert in range(weight.experts):
        body = weight.expert(expert).data[source.header_bytes :]
        for first in range(0, weight.rows, ROWS_AT_ONCE):
            shape = min(ROWS_AT_ONCE, weight.rows - first), weight.columns
            stored = body[source.body_bytes((first, weight.columns)) :][: source.body_bytes(shape)]
            if source == first_layout or isinstance(first_layout, BlockLayout):
                yield convert_layout(source, first_layout, stored, *shape), shape[0]
            else:
                yield BF16.encode(decode_body(weight.format, source, stored, shape)), shape[0]


def device_bytes(target: GpuTarget, weight: Weight) -> Iterator[Bytes]:
    """The weight's bytes for the GPU, in consecutive parts. NVIDIA takes the file's own if the layout matches."""
    format = device_format(weight)
    if not target.rdna and weight.layout == format.layouts[0]:
        yield weight.data[weight.layout.header_bytes :]
        return
    for body, rows in _slices(weight):
        yield to_amd_layout(format, body, rows, weight.columns) if target.rdna else body
