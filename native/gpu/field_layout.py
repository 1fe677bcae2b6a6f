"""The order in which GPUs hold the formats that lie row after row: llama.cpp's types, and floats.

A unit is the fewest whole blocks that fill tiles, from each of 16 rows. It has the first field of each row, then each
second field, and so on, so that a warp finds what it reads together side by side and aligned. Padding is zeros.
"""

from functools import cache
from itertools import accumulate

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.formats.quant.table import Format
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.launches import divide_up

FIELDS = {
    "bf16": (64,),
    "f16": (64,),
    "f32": (128,),
    "q8_0": (2, 32),
    "q4_0": (2, 16),
    "q4_1": (4, 16),
    "q5_0": (2, 4, 16),
    "q5_1": (4, 4, 16),
    "iq4_nl": (2, 16),
    "q2_k": (16, 32, 32, 4),
    "q3_k": (32, 32, 32, 12, 2),
    "q4_k": (16, *[32] * 4),
    "q5_k": (16, *[32] * 5),
    "q6_k": (*[32] * 6, 16, 2),
    "iq4_xs": (8, *[16] * 8),
    "iq3_s": (2, *[8] * 9, 32, 4),
    "iq3_xxs": (2, *[8] * 8, *[4] * 8),
    "iq2_s": (2, 32, 32, 8, 8),
    "iq2_xs": (2, *[8] * 9),
    "iq2_xxs": (2, *[8] * 8),
    "iq1_s": (2, 32, 16),
    "iq1_m": (32, 16, 8),
}
"""The sizes of a block's fields, as kernels/weights/stock.h reads them. A block of floats is 32 columns."""
ENTRY_OFFSET = 64


def unit_columns(format: Format) -> int:
    return int(max(format.layouts[0].unit_columns, C.TILE_COLUMNS))


def _row_bytes(format: Format) -> int:
    """The bytes of one row of a unit."""
    return format.layouts[0].body_bytes((1, unit_columns(format)))


def field_layout_bytes(format: Format, rows: int, columns: int) -> int:
    units = divide_up(rows, C.TILE_ROWS) * divide_up(columns, unit_columns(format))
    return int(units * C.TILE_ROWS * _row_bytes(format))


def to_field_layout(format: Format, body: Bytes, rows: int, columns: int) -> Bytes:
    """Converts rows of one matrix from the format's first layout."""
    pitch, across, body = _row_bytes(format), divide_up(columns, unit_columns(format)), body.reshape(rows, -1)
    if rows % C.TILE_ROWS or body.shape[1] < across * pitch:
        body = np.pad(body, ((0, -rows % C.TILE_ROWS), (0, across * pitch - body.shape[1])))
    blocks = body.reshape(-1, C.TILE_ROWS, across, pitch).transpose(0, 2, 1, 3)
    units = np.empty((len(blocks), across, C.TILE_ROWS * pitch), np.uint8)
    sizes = FIELDS[format.name] * (pitch // sum(FIELDS[format.name]))
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        own = units[..., C.TILE_ROWS * (end - size) : C.TILE_ROWS * end]
        own.view(f"V{size}")[...] = blocks[..., end - size : end].view(f"V{size}")[..., 0]
    return units.ravel()


@cache
def byte_codebook(name: str) -> Bytes:
    """The gguf package's codebook of a type, with a byte for each weight, as stock.h describes."""
    from gguf import quants

    (kind := getattr(quants, name.upper())).init_grid()
    levels = 8 * kind.grid + 1 if name.startswith("iq1") else kind.grid
    return np.asarray(levels + ENTRY_OFFSET, np.uint8).ravel()
