"""Opens a GGUF as a read-only mapping. Every count, offset and size is checked against the file."""

import mmap
import os
import stat
import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, overload

import numpy as np

from mxtile.formats import gguf_spec as spec
from mxtile.formats.arrays import Shape
from mxtile.formats.errors import MxtileError
from mxtile.formats.layouts import Layout
from mxtile.formats.model import ModelFile, Tensor
from mxtile.formats.table import GGUF_TYPES, Format

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_STRINGS = 1 << 22
MAX_STRING_BYTES = 1 << 28
MAX_NAME_BYTES = 1 << 10
MAX_DIMENSIONS = 4
MAX_EXTENT = (1 << 31) - 1

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


class StringArray(Sequence[str]):
    """An array of strings that is decoded when first read: most runs never look at the vocabulary's."""

    def __init__(self, data: mmap.mmap, start: int, length: int) -> None:
        self._data, self._start, self._length = data, start, length

    @cached_property
    def _strings(self) -> list[str]:
        strings, end = [], self._start
        for _ in range(self._length):
            start = end + _U64.size
            end = start + _U64.unpack_from(self._data, end)[0]
            strings.append(self._data[start:end].decode(errors="replace"))
        return strings

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return iter(self._strings)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        return self._strings[index]


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.at = path, data, 0

    def damaged(self, problem: str) -> MxtileError:
        return MxtileError(f"{self.path} is damaged: {problem}. Download or quantize it again")

    def skip(self, size: int) -> int:
        """Moves past `size` bytes and returns where they start."""
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise self.damaged("it is cut short inside its header")
        return start

    def integer(self, kind: struct.Struct) -> int:
        return int(kind.unpack_from(self.data, self.skip(kind.size))[0])

    def count(self, what: str, limit: int, kind: struct.Struct = _U64) -> int:
        if (found := self.integer(kind)) > limit:
            raise self.damaged(f"it claims {found} {what}, and the limit is {limit}")
        return found

    def string(self, limit: int) -> str:
        start = self.skip(self.count("bytes in a string", limit))
        try:
            return self.data[start : self.at].decode()
        except UnicodeDecodeError:
            raise self.damaged(f"the text at byte {start} is not UTF-8") from None

    def strings(self) -> StringArray:
        length = self.count("strings in an array", MAX_STRINGS)
        data, end, size_at = self.data, self.at, _U64.unpack_from
        try:
            for _ in range(length):
                end += 8 + size_at(data, end)[0]
        except (struct.error, OverflowError):
            end = len(data) + 1
        return StringArray(data, self.skip(end - self.at), length)

    def numbers(self, key: str, kind: int, length: int) -> np.ndarray[Any, Any]:
        if (dtype := spec.NUMBER_TYPES.get(kind)) is None:
            raise self.damaged(f"key {key} has a value of the unknown or nested type {kind}")
        return np.frombuffer(self.data, dtype, length, self.skip(length * dtype.itemsize))

    def value(self, key: str) -> Any:
        kind = self.integer(_U32)
        if kind == spec.STRING:
            return self.string(MAX_STRING_BYTES)
        if kind == spec.ARRAY:
            kind = self.integer(_U32)
            return self.strings() if kind == spec.STRING else self.numbers(key, kind, self.integer(_U64))
        number = self.numbers(key, kind, 1)[0]
        return number.item() if kind in (spec.UINT32, spec.FLOAT32, spec.BOOL) else number


def _map(path: Path) -> mmap.mmap:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise MxtileError(f"{path} is not a file. Name a GGUF; `mxtile quantize` makes one from a checkpoint")
        with path.open("rb") as file:
            if file.read(len(spec.MAGIC)) != spec.MAGIC:
                found = "is empty" if os.fstat(file.fileno()).st_size == 0 else "does not start as one"
                raise MxtileError(f"{path} is not a GGUF file: it {found}. `mxtile quantize` makes one")
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise MxtileError(f"cannot read {path}: {error.strerror}. Check the path") from error


def _read_metadata(cursor: _Cursor, count: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for _ in range(count):
        key = cursor.string(MAX_NAME_BYTES)
        if key in metadata:
            raise cursor.damaged(f"key {key} appears twice")
        metadata[key] = cursor.value(key)

    def whole(key: str, default: int) -> int:
        if not isinstance(found := metadata.get(key, default), int | np.integer):
            raise cursor.damaged(f"{key} is not a whole number")
        return int(found)

    if (version := whole(spec.FORMAT_VERSION_KEY, 0)) > spec.FORMAT_VERSION:
        raise MxtileError(
            f"{cursor.path} has {spec.FORMAT_VERSION_KEY} {version}, newer than the {spec.FORMAT_VERSION} "
            "that this mxtile reads. Upgrade mxtile"
        )
    if whole("split.count", 1) > 1:
        raise MxtileError(f"{cursor.path} is one part of a split GGUF. Join the parts with `llama-gguf-split --merge`")
    if (alignment := whole(spec.ALIGNMENT_KEY, spec.DEFAULT_ALIGNMENT)) < 8 or alignment.bit_count() != 1:
        raise cursor.damaged(f"its alignment of {alignment} is not a power of two from 8 up")
    return metadata


def _storage(cursor: _Cursor, name: str, gguf_type: int) -> tuple[Format, Layout]:
    if gguf_type in GGUF_TYPES:
        return GGUF_TYPES[gguf_type]
    from gguf import GGMLQuantizationType

    label = next((f" (llama.cpp's {known.name})" for known in GGMLQuantizationType if known == gguf_type), "")
    raise MxtileError(
        f"{cursor.path}: tensor {name} has type {gguf_type}{label}, which this mxtile does not read. "
        "Make a file from the model's checkpoint with `mxtile quantize`"
    )


def _read_entry(cursor: _Cursor) -> tuple[str, Shape, Format, Layout, int]:
    name = cursor.string(MAX_NAME_BYTES)
    dimensions = cursor.count(f"dimensions for {name}", MAX_DIMENSIONS, _U32)
    shape = tuple(reversed([cursor.count(f"entries along {name}", MAX_EXTENT) for _ in range(dimensions)]))
    if not shape or 0 in shape:
        raise cursor.damaged(f"tensor {name} is empty")
    format, layout = _storage(cursor, name, cursor.integer(_U32))
    if problem := layout.misfit(shape):
        raise cursor.damaged(f"tensor {name} cannot be {format.name}, as {problem}")
    return name, shape, format, layout, cursor.integer(_U64)


def _read_tensors(cursor: _Cursor, count: int, alignment: int) -> dict[str, Tensor]:
    entries = [_read_entry(cursor) for _ in range(count)]
    base = spec.aligned(cursor.at, alignment)
    file = np.frombuffer(cursor.data, np.uint8)
    tensors, spans = {}, []
    for name, shape, format, layout, offset in entries:
        start, end = base + offset, base + offset + layout.stored_bytes(shape)
        if name in tensors:
            raise cursor.damaged(f"tensor {name} appears twice")
        if offset % alignment:
            raise cursor.damaged(f"tensor {name} does not start at a multiple of {alignment} bytes")
        if end > file.size:
            raise cursor.damaged(f"it is cut short at {file.size} bytes, and tensor {name} ends at {end}")
        tensors[name] = Tensor(name, shape, format, layout, file[start:end].view)
        spans.append((start, end, name))
    for (_, end, first), (start, _, second) in pairwise(sorted(spans)):
        if start < end:
            raise cursor.damaged(f"tensors {first} and {second} overlap")
    return tensors


def open_gguf(path: Path) -> ModelFile:
    """Reads the header only; tensors are views of the mapping, which lasts as long as any of them.

    Values come back as `write_gguf` takes them, so their types survive a copy: UINT32, F32, booleans and strings
    as plain Python, other numbers as numpy scalars, and arrays as numpy arrays or sequences of strings.
    """
    cursor = _Cursor(path, _map(path))
    cursor.skip(len(spec.MAGIC))
    if (version := cursor.integer(_U32)) not in (2, spec.VERSION):
        found = "is big-endian" if version and version % (1 << 16) == 0 else f"has GGUF version {version}"
        raise MxtileError(f"{path} {found}, and this mxtile reads little-endian versions 2 and 3. Quantize it again")
    tensor_count, key_count = cursor.count("tensors", MAX_TENSORS), cursor.count("keys", MAX_KEYS)
    metadata = _read_metadata(cursor, key_count)
    alignment = int(metadata.get(spec.ALIGNMENT_KEY, spec.DEFAULT_ALIGNMENT))
    return ModelFile(path, metadata, _read_tensors(cursor, tensor_count, alignment))
