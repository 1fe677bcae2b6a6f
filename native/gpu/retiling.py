"""A weight's bytes as the kernels read them, without the header: in the `tile` layout, in fields, or in AMD's."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Bytes
from mxtile.formats.quant.ggml_types import ForeignFormat, InterleavedBlocks
from mxtile.formats.quant.layouts import BlockLayout, Layout
from mxtile.formats.quant.table import BF16, F32, Format, decode_body
from mxtile.native.gpu.amd_layout import amd_layout_bytes, to_amd_layout
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.field_layout import FIELDS, field_layout_bytes, to_field_layout, unit_columns
from mxtile.native.gpu.targets import GpuTarget
from mxtile.native.operands import Weight
from mxtile.native.packing.binding import convert_layout
from mxtile.system.threads import default_threads

SLICE_WEIGHTS = 1 << 22
"""About how many weights a thread converts at a time."""


def table_format(weight: Weight) -> Format:
    """The weight's own format, or BF16 if its shape cannot be tiled: the kernels widen codes to BF16 anyway."""
    shape = weight.experts, weight.rows, weight.columns
    return BF16 if weight.format.layouts[0].shape_error(shape) else weight.format


def device_format(weight: Weight) -> Format:
    """The format in which a matmul has the weight. It would round F32 to BF16 each time, so that is done once."""
    return BF16 if weight.format is F32 else table_format(weight)


def _is_in_fields(target: GpuTarget, format: Format) -> bool:
    return isinstance(format, ForeignFormat) if target.rdna else format.name in FIELDS


def _is_in_amd_layout(target: GpuTarget, format: Format) -> bool:
    if format.layouts[0].name == "tile":
        return target.reorders_tiles
    return bool(target.rdna) and not _is_in_fields(target, format)


def matrix_bytes(target: GpuTarget, format: Format, rows: int, columns: int) -> int:
    if _is_in_fields(target, format):
        return field_layout_bytes(format, rows, columns)
    if _is_in_amd_layout(target, format):
        return amd_layout_bytes(format, rows, columns)
    return format.layouts[0].body_bytes((rows, columns))


def device_size(target: GpuTarget, weight: Weight, format: Format) -> int:
    return weight.experts * matrix_bytes(target, format, weight.rows, weight.columns)


def is_taken_as_stored(target: GpuTarget, weight: Weight, format: Format) -> bool:
    is_reordered = _is_in_amd_layout(target, format) or _is_in_fields(target, format)
    return weight.layout == format.layouts[0] and not is_reordered


def _converted(target: GpuTarget, weight: Weight, format: Format, expert: int, first: int, rows: int) -> Bytes:
    """Some rows of one matrix, from the start of a strip."""
    source, shape = weight.layout, (rows, weight.columns)
    start = source.header_bytes + expert * source.body_bytes((weight.rows, weight.columns))
    body = weight.data[start + source.body_bytes((first, weight.columns)) :][: source.body_bytes(shape)]
    if isinstance(source, InterleavedBlocks):
        body = source.stock_blocks(body, *shape)
    elif source == format.layouts[0] or isinstance(format.layouts[0], BlockLayout):
        body = convert_layout(source, format.layouts[0], body, *shape)
    else:
        body = BF16.encode(decode_body(weight.format, source, body, shape))
    if _is_in_fields(target, format):
        return to_field_layout(format, body, *shape)
    return to_amd_layout(format, body, *shape) if _is_in_amd_layout(target, format) else body


@cache
def _byte_sources(target: GpuTarget, format: Format, layout: Layout, columns: int) -> NDArray[np.uint32]:
    """Converting a strip that holds one byte of each byte's index gives that byte of each source's."""
    indices = np.arange(layout.body_bytes((C.TILE_ROWS, columns)), dtype=np.uint32)
    ones, sources = np.ones(1, np.float32), np.zeros_like(indices)
    for shift in range(0, 32, 8):
        data = np.concatenate([np.zeros(layout.header_bytes, np.uint8), (indices >> shift).astype(np.uint8)])
        strip = Weight("indices", format, layout, 1, C.TILE_ROWS, columns, data, ones, ones)
        sources |= _converted(target, strip, format, 0, 0, C.TILE_ROWS).astype(np.uint32) << shift
    return sources


def byte_sources(target: GpuTarget, weight: Weight, format: Format) -> NDArray[np.uint32] | None:
    """For each byte of a strip on the GPU, its index in the stored strip. None unless bytes merely change places."""
    is_whole = not weight.rows % C.TILE_ROWS and not weight.columns % unit_columns(format)
    is_in_order = weight.layout == format.layouts[0] or isinstance(weight.layout, InterleavedBlocks)
    if not is_whole or not is_in_order or not _is_in_fields(target, format):
        return None
    return _byte_sources(target, format, weight.layout, weight.columns)


def device_bytes(target: GpuTarget, weight: Weight, format: Format) -> Iterator[Bytes]:
    """The weight's bytes for the GPU, in consecutive parts. Threads convert a few parts ahead."""
    if is_taken_as_stored(target, weight, format):
        yield weight.data[weight.layout.header_bytes :]
        return
    threads, step = default_threads(), max(SLICE_WEIGHTS // weight.columns // C.TILE_ROWS, 1) * C.TILE_ROWS
    if weight.experts == 1 and weight.rows <= step:
        yield _converted(target, weight, format, 0, 0, weight.rows)
        return
    ahead: deque[Future[Bytes]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for expert in range(weight.experts):
            for first in range(0, weight.rows, step):
                ahead.append(
                    pool.submit(_converted, target, weight, format, expert, first, min(step, weight.rows - first))
                )
                if len(ahead) > threads:
                    yield ahead.popleft().result()
        yield from (part.result() for part in ahead)
