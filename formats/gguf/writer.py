"""Writes a GGUF from a stream of tensor data. The same arguments give the same bytes."""

import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from mxtile.formats import limits
from mxtile.formats.arrays import Bytes
from mxtile.formats.gguf import spec
from mxtile.formats.gguf.checksums import list_checksum
from mxtile.formats.gguf.reader import StringArray
from mxtile.formats.model import TensorInfo
from mxtile.system.direct_writer import DirectWriter
from mxtile.system.errors import MxtileError

Checksum = Callable[[memoryview, int], int]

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


def _with_own_keys(metadata: Mapping[str, Any], tensors: Sequence[TensorInfo], bare: bool = False) -> dict[str, Any]:
    """The metadata with the writer's keys at its end. The last are the checksums, which are still zeros."""
    values = spec.FORMAT_VERSION, list_checksum(tensors), np.zeros(len(tensors), "<u4")
    own = {} if bare else dict(zip(spec.WRITER_KEYS, values, strict=True))
    return {key: value for key, value in metadata.items() if key not in own} | own


def _entry(tensor: TensorInfo, offset: int) -> bytes:
    rank = len(tensor.shape)
    place = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), tensor.layout.gguf_type, offset)
    return _string(tensor.name) + place


@dataclass(frozen=True)
class Part:
    """One file of a GGUF."""

    tensors: Sequence[TensorInfo]
    header: bytes
    """Everything before the tensor data."""
    metadata_end: int
    alignment: int
    size: int


def _part(metadata: Mapping[str, Any], tensors: Sequence[TensorInfo]) -> Part:
    pieces = [spec.MAGIC, struct.pack("<IQQ", spec.VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        try:
            pieces += [_string(key), _value(value)]
        except (OverflowError, FloatingPointError, UnicodeEncodeError) as error:
            raise MxtileError(f"a GGUF cannot hold the model's {key}: {error}. Correct it in the source") from error
    metadata_end, offset, alignment = sum(map(len, pieces)), 0, spec.alignment(metadata)
    for tensor in tensors:
        pieces.append(_entry(tensor, offset))
        offset += spec.aligned(tensor.stored_bytes, alignment)
    header = b"".join(pieces)
    header += bytes(-len(header) % alignment)
    return Part(tensors, header, metadata_end, alignment, len(header) + offset)


def gguf_parts(
    metadata: Mapping[str, Any], tensors: Sequence[TensorInfo], limit: int | None = None, *, bare: bool = False
) -> list[Part]:
    """Lays a GGUF out in files of at most `limit` bytes, as llama.cpp splits one. The first has all the metadata.

    A file exceeds the limit only if it holds nothing but that metadata, or nothing but one tensor.
    """
    metadata = _with_own_keys(metadata, tensors, bare)
    if (whole := _part(metadata, tensors)).size <= (limit or whole.size):
        return [whole]

    def keys(number: int, count: int) -> dict[str, Any]:
        split = dict(zip(spec.SPLIT_KEYS, (np.uint16(number), np.uint16(count), np.int32(len(tensors))), strict=True))
        kept = (key for key in metadata if key not in split and (not number or key == spec.ALIGNMENT_KEY))
        own = {key: metadata[key] for key in kept}
        return {key: own[key] for key in own if key not in spec.WRITER_KEYS} | split | own

    groups: list[list[TensorInfo]] = [[]]
    size, later_size = (_part(keys(number, 0), []).size + whole.alignment for number in (0, 1))
    for tensor in tensors:
        more = len(_entry(tensor, 0)) + spec.aligned(tensor.stored_bytes, whole.alignment)
        if (size := size + more) > (limit or 0):
            groups.append([])
            size = later_size + more
        groups[-1].append(tensor)
    limits.SHARDS.check(len(groups), "the output")
    return [_part(keys(number, len(groups)), group) for number, group in enumerate(groups)]


def gguf_size(metadata: Mapping[str, Any], tensors: Sequence[TensorInfo], *, bare: bool = False) -> int:
    """The exact size of the file that `fill_gguf` would write."""
    return gguf_parts(metadata, tensors, bare=bare)[0].size


def gguf_header(metadata: Mapping[str, Any], tensors: Sequence[TensorInfo]) -> bytes:
    """The file's header, with zeros in place of the tensor checksums."""
    return gguf_parts(metadata, tensors)[0].header


def fill_parts(
    files: Sequence[BinaryIO], parts: Sequence[Part], data: Iterable[Bytes], crc32: Checksum, *, bare: bool = False
) -> None:
    """Writes the parts into empty files. `fill_gguf` describes the arguments."""
    pieces, checksums = iter(data), []
    for file, part in zip(files, parts, strict=True):
        with DirectWriter(file.fileno()) as writer:
            writer.write(part.header)
            for tensor in part.tensors:
                missing, checksum = (size := tensor.stored_bytes), 0
                while missing > 0 and (piece := next(pieces, None)) is not None:
                    stored = np.ascontiguousarray(piece).data
                    missing, checksum = missing - writer.write(stored), crc32(stored, checksum)
                if missing:
                    raise ValueError(f"{tensor.name} got {size - missing} of {size} bytes")
                writer.write(bytes(-size % part.alignment))
                checksums.append(checksum)
    if next(pieces, None) is not None:
        raise ValueError("there is data left after the last tensor")
    if not bare:
        files[0].seek(parts[0].metadata_end - (words := np.array(checksums, "<u4")).nbytes)
        files[0].write(words.data)


def fill_gguf(
    file: BinaryIO,
    metadata: Mapping[str, Any],
    tensors: Sequence[TensorInfo],
    data: Iterable[Bytes],
    crc32: Checksum = zlib.crc32,
    *,
    bare: bool = False,
) -> None:
    """Writes a GGUF into an empty file. `crc32` lets the caller pass a faster equivalent of zlib's.

    `data` yields the tensors' stored bytes in order, each tensor in as many pieces as is convenient.
    A value of `metadata` is a str, a bool, an int (UINT32), a float (F32), a sequence of str, or a numpy scalar or
    array, which keeps its type. A `bare` file gets no format version and no checksums.
    """
    fill_parts([file], gguf_parts(metadata, tensors, bare=bare), data, crc32, bare=bare)
