"""The order in which AMD's GPUs hold a weight, since their matrix instruction gives each lane a part of one row.

Every format lies in tiles of 16 x 64, padded with zeros. Lane 16h + r has half h of each block of row r, with the codes
packed in order from the low bits. A tile is planes of 8 bytes from each lane, and then the scales [row, block].
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Bytes
from mxtile.formats.quant.table import BlockFormat, Format
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.launches import divide_up

TILE = C.TILE_ROWS, C.TILE_COLUMNS
PLANE_BYTES = 8
PLAIN_BLOCK = 32


def _amd_tile(format: Format, tile: Bytes) -> Bytes:
    """Converts one tile from the format's first layout to AMD's."""
    rows, scales, block = tile, np.empty(0, np.uint8), PLAIN_BLOCK
    if isinstance(format, BlockFormat):
        codes, scale_codes = format.layouts[0].unpack(tile, *TILE)
        bits = np.unpackbits(codes.astype(np.uint8)[..., None], axis=-1, count=format.element.bits, bitorder="little")
        rows, block = np.packbits(bits, bitorder="little"), format.block
        scales = np.ascontiguousarray(scale_codes).view(np.uint8).ravel()
    lanes = rows.reshape(C.TILE_ROWS, C.TILE_COLUMNS // block, 2, -1).transpose(2, 0, 1, 3)
    return np.concatenate([lanes.reshape(C.WARP, -1, PLANE_BYTES).transpose(1, 0, 2).ravel(), scales])


@cache
def _source_indices(format: Format) -> NDArray[np.intp]:
    """The source index of each byte of an AMD tile. Bytes move whole, so converting a tile of indices gives them."""
    high, low = np.divmod(np.arange(format.layouts[0].body_bytes(TILE)), 256)
    return 256 * _amd_tile(format, high.astype(np.uint8)).astype(np.intp) + _amd_tile(format, low.astype(np.uint8))


def amd_layout_bytes(format: Format, rows: int, columns: int) -> int:
    """The size in bytes of one matrix in AMD's layout."""
    return divide_up(rows, C.TILE_ROWS) * divide_up(columns, C.TILE_COLUMNS) * _source_indices(format).size


def to_amd_layout(format: Format, body: Bytes, rows: int, columns: int) -> Bytes:
    """Converts rows of one matrix from the format's first layout to AMD's."""
    layout = format.layouts[0]
    if layout.unit_rows == 1:
        pitch, across = layout.body_bytes((1, C.TILE_COLUMNS)), divide_up(columns, C.TILE_COLUMNS)
        body = body.reshape(rows, -1)
        body = np.pad(body, ((0, -rows % C.TILE_ROWS), (0, across * pitch - body.shape[1])))
        body = body.reshape(-1, C.TILE_ROWS, across, pitch).transpose(0, 2, 1, 3)
    return np.take(body.reshape(-1, layout.body_bytes(TILE)), _source_indices(format), axis=1).ravel()
