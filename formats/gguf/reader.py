"""Opens a GGUF as a read-only mapping. Every count, offset and size is checked against the file."""

import re
import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mxtile.formats import limits
from mxtile.formats.arrays import Shape
from mxtile.formats.gguf import spec
from mxtile.formats.model import ModelFile, Place, Tensor
from mxtile.formats.quant.ggml_types import foreign_storage, stock_name
from mxtile.formats.quant.layouts import Layout
from mxtile.formats.quant.table import GGUF_TYPES, MXFP6, Format
from mxtile.system.direct_reader import Version
from mxtile.system.errors import MxtileError
from mxtile.system.mapping import Mapped, map_file
from mxtile.system.paths import open_regular

AMBIGUOUS_TYPE = 42
"""The type id that means MXFP6 tiles in older files, and Q2_0 in stock llama.cpp."""

_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


class StringArray(Sequence[str]):
    """An array of strings that is decoded when first read: most runs never look at the vocabulary's."""

    def __init__(self, data: Mapped, start: int, end: int, length: int) -> None:
        self._data, self._start, self._end, self._length = data, start, end, length

    def stored(self) -> bytes:
        """The raw bytes from the file, in which a string need not be valid UTF-8."""
        return self._data[self._start : self._end]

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

    def __getitem__(self, index: int | slice) -> Any:
        return self._strings[index]


class _Cursor:
    def __init__(self, version: Version, data: Mapped) -> None:
        self.version, self.path, self.data, self.at = version, version.path, data, 0
        self._strings = 0

    def damaged(self, problem: str) -> MxtileError:
        return MxtileError(f"{self.path} is damaged: {problem}. Download or quantize it again")

    def skip(self, size: int) -> int:
        """Moves past `size` bytes and returns where they start."""
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise self.damaged("it is cut short inside its header")
        limits.HEADER_BYTES.check(self.at, self.path)
        return start

    def integer(self, kind: struct.Struct) -> int:
        return int(kind.unpack_from(self.data, self.skip(kind.size))[0])

    def count(self, limit: limits.Limit, kind: struct.Struct = _U64, of: str = "") -> int:
        return limit.check(self.integer(kind), f"{self.path}: {of}" if of else self.path)

    def string(self, limit: limits.Limit) -> str:
        start = self.skip(self.count(limit))
        try:
            return self.data[start : self.at].decode()
        except UnicodeDecodeError:
            raise self.damaged(f"the text at byte {start} is not UTF-8") from None

    def strings(self, length: int) -> StringArray:
        self._strings = limits.STRINGS.check(self._strings + length, self.path)
        data, end, size_at = self.data, self.at, _U64.unpack_from
        try:
            for _ in range(length):
                end += 8 + size_at(data, end)[0]
        except (struct.error, OverflowError):
            end = len(data) + 1
        return StringArray(data, self.skip(end - self.at), end, length)

    def numbers(self, key: str, kind: int, length: int) -> np.ndarray[Any, Any]:
        if (dtype := spec.NUMBER_TYPES.get(kind)) is None:
            raise self.damaged(f"key {key} has a value of the unknown or nested type {kind}")
        return np.frombuffer(self.data, dtype, length, self.skip(length * dtype.itemsize))

    def value(self, key: str) -> Any:
        kind = self.integer(_U32)
        if kind == spec.STRING:
            return self.string(limits.HEADER_BYTES)
        if kind == spec.ARRAY:
            kind, length = self.integer(_U32), self.count(limits.ARRAY_LENGTH, of=f"key {key}")
            return self.strings(length) if kind == spec.STRING else self.numbers(key, kind, length)
        number = self.numbers(key, kind, 1)[0]
        return number.item() if kind in (spec.UINT32, spec.FLOAT32, spec.BOOL) else number


def _map(path: Path) -> _Cursor:
    try:
        if path.exists() and not path.is_file():
            raise MxtileError(f"{path} is not a file. Name a GGUF; `mxtile quantize` makes one from a checkpoint")
        with path.open("rb") as file:
            if (magic := file.read(len(spec.MAGIC))) != spec.MAGIC:
                found = "does not start as one" if magic else "is empty"
                raise MxtileError(f"{path} is not a GGUF file: it {found}. `mxtile quantize` makes one")
            return _Cursor(Version.of(path, file.fileno()), map_file(file))
    except OSError as error:
        raise MxtileError(f"cannot read {path}: {error.strerror}. Check the path") from error


def _read_metadata(cursor: _Cursor, count: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for _ in range(count):
        key = cursor.string(limits.NAME_LENGTH)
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
    for key in spec.SPLIT_KEYS:
        whole(key, 0)
    if (alignment := whole(spec.ALIGNMENT_KEY, spec.DEFAULT_ALIGNMENT)) < 8 or alignment.bit_count() != 1:
        raise cursor.damaged(f"its alignment of {alignment} is not a power of two from 8 up")
    limits.ALIGNMENT.check(alignment, cursor.path)
    return metadata


class _Entry(NamedTuple):
    name: str
    shape: Shape
    gguf_type: int
    offset: int


def _read_entry(cursor: _Cursor) -> _Entry:
    name = cursor.string(limits.NAME_LENGTH)
    dimensions = cursor.count(limits.DIMENSIONS, _U32, f"tensor {name}")
    shape = tuple(reversed([cursor.count(limits.EXTENT, of=f"tensor {name}") for _ in range(dimensions)]))
    if not shape or 0 in shape:
        raise cursor.damaged(f"tensor {name} is empty")
    return _Entry(name, shape, cursor.integer(_U32), cursor.integer(_U64))


def _has_older_tiles(entries: Sequence[_Entry], data_bytes: int) -> bool:
    """Whether a tensor of type 42 has enough bytes for MXFP6 tiles, which need about three times as many as Q2_0."""
    tiles, ordered = MXFP6.layouts[0], sorted(entries, key=lambda entry: entry.offset)
    ends = [*(entry.offset for entry in ordered[1:]), data_bytes]
    return any(
        entry.gguf_type == AMBIGUOUS_TYPE and entry.offset + tiles.stored_bytes(entry.shape) <= end
        for entry, end in zip(ordered, ends, strict=False)
    )


def _storage(cursor: _Cursor, name: str, gguf_type: int) -> tuple[Format, Layout]:
    if gguf_type in GGUF_TYPES:
        return GGUF_TYPES[gguf_type]
    if storage := foreign_storage(gguf_type):
        return storage
    known = "Q2_0" if gguf_type == AMBIGUOUS_TYPE else stock_name(gguf_type)
    label = f" (llama.cpp's {known})" if known else ""
    raise MxtileError(
        f"{cursor.path}: tensor {name} has type {gguf_type}{label}, which neither mxtile nor the installed gguf "
        "package decodes. Make a file from the model's checkpoint with `mxtile quantize`"
    )


def _read_tensors(cursor: _Cursor, count: int, alignment: int) -> dict[str, Tensor]:
    entries = [_read_entry(cursor) for _ in range(count)]
    base = spec.aligned(cursor.at, alignment)
    file = np.frombuffer(cursor.data, np.uint8)
    renumbered = {AMBIGUOUS_TYPE: MXFP6.layouts[0].gguf_type} if _has_older_tiles(entries, file.size - base) else {}
    tensors, spans = {}, []
    for name, shape, gguf_type, offset in entries:
        format, layout = _storage(cursor, name, renumbered.get(gguf_type, gguf_type))
        if problem := layout.shape_error(shape):
            raise cursor.damaged(f"tensor {name} cannot be {format.name}, as {problem}")
        start, end = base + offset, base + offset + layout.stored_bytes(shape)
        if name in tensors:
            raise cursor.damaged(f"tensor {name} appears twice")
        if offset % alignment:
            raise cursor.damaged(f"tensor {name} does not start at a multiple of {alignment} bytes")
        if end > file.size:
            raise cursor.damaged(f"it is cut short at {file.size} bytes, and tensor {name} ends at {end}")
        tensors[name] = Tensor(name, shape, format, layout, file[start:end].view, place=Place(cursor.version, start))
        spans.append((start, end, name))
    for (_, end, first), (start, _, second) in pairwise(sorted(spans)):
        if start < end:
            raise cursor.damaged(f"tensors {first} and {second} overlap")
    return tensors


def _open_part(path: Path) -> ModelFile:
    cursor = _map(path)
    cursor.skip(len(spec.MAGIC))
    if (version := cursor.integer(_U32)) not in (2, spec.VERSION):
        found = "is big-endian" if version and version % (1 << 16) == 0 else f"has GGUF version {version}"
        raise MxtileError(f"{path} {found}, and this mxtile reads little-endian versions 2 and 3. Quantize it again")
    tensor_count, key_count = cursor.count(limits.TENSORS), cursor.count(limits.KEYS)
    metadata = _read_metadata(cursor, key_count)
    return ModelFile(path, metadata, _read_tensors(cursor, tensor_count, spec.alignment(metadata)), parts=(path,))


def part_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number + 1:05}-of-{count:05}.gguf"


def part_names(name: str) -> list[str]:
    """The names of all the parts that a file's name implies, or only its own."""
    if not (named := _PART_NAME.fullmatch(name)) or not (count := int(named[2])):
        return [name]
    return [part_name(named[1], number, count) for number in range(count)]


def distinct_models(paths: Sequence[Path]) -> list[Path]:
    """Leaves out the later parts of a split file whose first is listed too, as it is after `*.gguf`."""
    firsts = (path.parent / part_names(path.name)[0] for path in paths)
    return [path for path, first in zip(paths, firsts, strict=True) if path == first or first not in paths]


def _join_parts(path: Path, count: int) -> ModelFile:
    if not (named := _PART_NAME.fullmatch(path.name)):
        raise MxtileError(
            f"{path} is one of the {count} parts of a split GGUF, which are found by their names. "
            f"Name them as in NAME-00001-of-{count:05}.gguf"
        )
    limits.SHARDS.check(count, path)
    parts: list[ModelFile] = []
    tensors: dict[str, Tensor] = {}
    for number in range(count):
        place = path.with_name(part_name(named[1], number, count))
        if not place.exists():
            raise MxtileError(f"{place} is missing, and the model needs all of its {count} parts. Download that one")
        parts.append(part := _open_part(place))
        numbered = (part.metadata.get(spec.PART_KEY), part.metadata.get(spec.PARTS_KEY)) == (number, count)
        if not numbered or tensors.keys() & part.tensors.keys():
            raise MxtileError(f"{place} is not part {number + 1} of this model's {count}. Download the parts again")
        tensors |= part.tensors
        limits.TENSORS.check(len(tensors), path)
    if (expected := parts[0].metadata.get(spec.ALL_TENSORS_KEY, len(tensors))) != len(tensors):
        raise MxtileError(f"the parts of {path} hold {len(tensors)} tensors, not {expected}. Download them again")
    metadata = {key: value for key, value in parts[0].metadata.items() if key not in spec.SPLIT_KEYS}
    return ModelFile(path, metadata, tensors, parts=tuple(part.path for part in parts))


def is_gguf(path: Path) -> bool:
    with open_regular(path) as file:
        return file.read(len(spec.MAGIC)) == spec.MAGIC


def open_gguf(path: Path) -> ModelFile:
    """Reads the header only; tensors are views of the mapping, which lasts as long as any of them.

    Values come back as `fill_gguf` takes them, so their types survive a copy: UINT32, F32, booleans and strings
    as plain Python, other numbers as numpy scalars, and arrays as numpy arrays or sequences of strings.

    Any part of a split file opens the whole, without the keys that describe the split. A tensor of a type that only
    the gguf package decodes has a `ForeignFormat`, and its bytes as they are stored.
    """
    model = _open_part(path)
    count = int(model.metadata.get(spec.PARTS_KEY, 1))
    return _join_parts(path, count) if count > 1 else model
