"""Writes a GGUF from a stream of tensor data. The same arguments give the same bytes."""

import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.formats.gguf import spec
from mxtile.formats.gguf.checksums import list_checksum
from mxtile.formats.gguf.reader import StringArray
from mxtile.formats.model import TensorInfo
from mxtile.system.direct_writer import DirectWriter
from mxtile.system.errors import MxtileError

_TYPE_CODES = {dtype: code for code, dtype in spec.NUMBER_TYPES.items()}
_PYTHON_TYPES = {bool: spec.BOOL, int: spec.UINT32, float: spec.FLOAT32}


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", spec.STRING) + _string(value)
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", spec.ARRAY, _TYPE_CODES[value.dtype], value.size) + value.tobytes()
    if isinstance(value, Sequence):
        strings = value.stored() if isinstance(value, StringArray) else b"".join(map(_string, value))
        return struct.pack("<IIQ", spec.ARRAY, spec.STRING, len(value)) + strings
    if not isinstance(value, np.generic):
        with np.errstate(over="raise"):
            value = spec.NUMBER_TYPES[_PYTHON_TYPES[type(value)]].type(value)
    return struct.pack("<I", _TYPE_CODES[value.dtype]) + bytes(value.tobytes())


def _header(metadata: Mapping[str, Any], tensors: Sequence[TensorInfo], bare: bool = False) -> tuple[bytes, int, int]:
    """Everything before the tensor data, where in it the checksums belong, and the size of the whole file."""
    checksums = np.zeros(len(tensors), "<u4")
    values = spec.FORMAT_VERSION, list_checksum(tensors), checksums
    own = {} if bare else dict(zip(spec.WRITER_KEYS, values, strict=True))
    metadata = {key: value for key, value in metadata.items() if key not in own} | own
    parts = [spec.MAGIC, struct.pack("<IQQ", spec.VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        try:
            parts += [_string(key), _value(value)]
        except (OverflowError, FloatingPointError, UnicodeEncodeError) as error:
            raise MxtileError(f"a GGUF cannot hold the model's {key}: {error}. Correct it in the source") from error
    checksums_at = sum(map(len, parts)) - checksums.nbytes
    offset, alignment = 0, spec.alignment(metadata)
    for tensor in tensors:
        rank = len(tensor.shape)
        place = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), tensor.layout.gguf_type, offset)
        parts += [_string(tensor.name), place]
        offset += spec.aligned(tensor.stored_bytes, alignment)
    header = b"".join(parts)
    header += bytes(-len(header) % alignment)
    return header, checksums_at, len(header) + offset


def gguf_size(metadata: Mapping[str, Any], tensors: Sequence[TensorInfo], *, bare: bool = False) -> int:
    """The exact size of the file that `fill_gguf` would write."""
    return _header(metadata, tensors, bare)[-1]


def gguf_header(metadata: Mapping[str, Any], tensors: Sequence[TensorInfo]) -> bytes:
    """The file's header, with zeros in place of the tensor checksums."""
    return _header(metadata, tensors)[0]


def fill_gguf(
    file: BinaryIO,
    metadata: Mapping[str, Any],
    tensors: Sequence[TensorInfo],
    data: Iterable[Bytes],
    crc32: Callable[[memoryview, int], int] = zlib.crc32,
    *,
    bare: bool = False,
) -> None:
    """Writes a GGUF into an empty file. `crc32` lets the caller pass a faster equivalent of zlib's.

    `data` yields the tensors' stored bytes in order, each tensor in as many pieces as is convenient.
    A value of `metadata` is a str, a bool, an int (UINT32), a float (F32), a sequence of str, or a numpy scalar or
    array, which keeps its type. A `bare` file gets no format version and no checksums.
    """
    header, checksums_at, _ = _header(metadata, tensors, bare)
    pieces, checksums = iter(data), []
    with DirectWriter(file.fileno()) as writer:
        writer.write(header)
        for tensor in tensors:
            missing, checksum = tensor.stored_bytes, 0
            while missing > 0 and (piece := next(pieces, None)) is not None:
                stored = np.ascontiguousarray(piece).data
                missing, checksum = missing - writer.write(stored), crc32(stored, checksum)
            if missing:
                raise ValueError(f"{tensor.name} got {tensor.stored_bytes - missing} of {tensor.stored_bytes} bytes")
            writer.write(bytes(-tensor.stored_bytes % spec.alignment(metadata)))
            checksums.append(checksum)
    if next(pieces, None) is not None:
        raise ValueError("there is data left after the last tensor")
    if not bare:
        file.seek(checksums_at)
        file.write(np.array(checksums, "<u4").data)
