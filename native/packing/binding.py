"""Packing, unpacking and checksums, with C for what is slow in numpy or zlib. The calls release the GIL."""

import zlib
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from mxtile.formats.arrays import Blocks, Bytes, Codes, Scales
from mxtile.formats.quant.cpu_layout import SIX_BIT_CODES, STORED_CODES
from mxtile.formats.quant.ggml_types import InterleavedBlocks
from mxtile.formats.quant.layouts import PADDING_SCALE, BlockLayout, GroupedLayout, Layout, padded
from mxtile.native.build import Artifact
from mxtile.native.cpu.targets import CpuTarget, best_tool_target
from mxtile.native.library import Library, library_artifact, load

FOLDER = Path(__file__).parent
_loading = Lock()


def packing_artifact(target: CpuTarget | None = None, triple: str | None = None) -> Artifact:
    target = target or best_tool_target()
    sources = [FOLDER / "packing.c", FOLDER / "checksum.c"]
    return library_artifact(f"{target.name} packing", FOLDER / "packing.h", sources, target.cpu, triple=triple)


@cache
def _load() -> Library:
    return load(packing_artifact())


def packing_library() -> Library:
    """Call this first on the main thread: on another, Ctrl-C cannot stop the compiler."""
    with _loading:  # Otherwise each thread would compile the library.
        return _load()


def _pointer(array: Codes) -> Any:
    return packing_library().ffi.from_buffer("uint8_t[]", np.ascontiguousarray(array, np.uint8))


@cache
def _packing(layout: GroupedLayout) -> Any:
    sizes = layout.code_bits, layout.word_bytes, layout.blocks, layout.unit_bytes
    tables = *(places.tolist() for places in layout.places), _pointer(STORED_CODES), _pointer(SIX_BIT_CODES)
    return packing_library().ffi.new("MxPacking *", (*sizes, *tables))


def pack(layout: Layout, codes: Codes, scales: Scales) -> Bytes:
    assert isinstance(layout, BlockLayout)
    if not isinstance(layout, GroupedLayout):
        return layout.pack(codes, scales)
    codes, scales = padded(codes, scales, layout.unit_rows)
    packing, groups, across = _packing(layout), len(codes) // layout.unit_rows, codes.shape[1] // layout.unit_columns
    assert codes.shape[1] == across * layout.unit_columns and scales.shape == (len(codes), across * layout.blocks)
    body = np.full(layout.body_bytes(codes.shape), PADDING_SCALE, np.uint8)
    packing_library().lib.mx_pack(packing, _pointer(codes), _pointer(scales), groups, across, _pointer(body))
    return body


def unpack(layout: Layout, body: Bytes, rows: int, columns: int) -> Blocks:
    assert isinstance(layout, BlockLayout)
    if not isinstance(layout, GroupedLayout):
        return layout.unpack(body, rows, columns)
    packing, groups, across = _packing(layout), -(-rows // layout.unit_rows), columns // layout.unit_columns
    assert body.size == layout.body_bytes((rows, columns))
    codes = np.empty((groups * layout.unit_rows, columns), np.uint8)
    scales = np.empty((len(codes), across * layout.blocks), np.uint8)
    packing_library().lib.mx_unpack(packing, _pointer(body), groups, across, _pointer(codes), _pointer(scales))
    return codes[:rows], scales[:rows]


def convert_units(source: GroupedLayout, target: GroupedLayout, units: Bytes, results: Bytes) -> None:
    """Fills `results` with the same units in another layout, but for the bytes that this does not use."""
    count = units.size // source.unit_bytes
    assert (units.size, results.size) == (count * source.unit_bytes, count * target.unit_bytes)
    into = packing_library().ffi.from_buffer("uint8_t[]", results, require_writable=True)
    packing_library().lib.mx_convert(_packing(source), _packing(target), _pointer(units), count, into)


def convert_layout(source: Layout, target: Layout, body: Bytes, rows: int, columns: int) -> Bytes:
    """Rows of a tensor in another layout of the same format."""
    if source == target:
        return body
    if isinstance(source, InterleavedBlocks):
        return source.stock_blocks(body, rows, columns)
    if isinstance(target, InterleavedBlocks):
        return target.interleave(body, rows, columns)
    return pack(target, *unpack(source, body, rows, columns))


def translate(table: Bytes, codes: Codes) -> Bytes:
    """`table[codes]`, for a table of 256 bytes, or of 64 and whole blocks of codes."""
    assert table.size == 256 or (table.size == 64 and codes.size % 16 == 0)
    look_up = packing_library().lib.mx_translate if table.size == 256 else packing_library().lib.mx_recode
    results = np.empty(codes.shape, np.uint8)
    look_up(_pointer(table), _pointer(codes), codes.size, _pointer(results))
    return results


@cache
def _can_fold() -> bool:
    return bool(packing_library().lib.mx_can_fold())


def crc32(data: memoryview, checksum: int) -> int:
    """A faster `zlib.crc32`: C folds the data, and leaves zlib only the last hundred bytes or so."""
    library, whole = packing_library(), np.frombuffer(data, np.uint8)
    stripes, rest = divmod(whole.size, library.lib.MX_STRIPE_BYTES)
    if not stripes or not _can_fold():
        return zlib.crc32(data, checksum)
    folded = np.empty(library.lib.MX_STRIPE_BYTES, np.uint8)
    library.lib.mx_fold(_pointer(whole), stripes, checksum, _pointer(folded))
    return zlib.crc32(folded.tobytes() + whole[whole.size - rest :].tobytes(), 0xFFFFFFFF)  # zlib inverts its start.
