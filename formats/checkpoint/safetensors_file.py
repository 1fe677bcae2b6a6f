"""The tensors of one .safetensors file. Rows are read with plain reads: a mapping would make the model resident."""

import math
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats import limits
from mxtile.formats.arrays import Bytes, Floats, Shape
from mxtile.formats.model import Origin, Tensor
from mxtile.formats.quant.elements import E4M3, E5M2, E8M0
from mxtile.formats.quant.table import BF16, F16, F32
from mxtile.formats.rows import row_tensor
from mxtile.formats.text import LFS_POINTER, parse_json
from mxtile.system.errors import MxtileError
from mxtile.system.paths import open_regular

DTYPES = {"BF16": BF16, "F16": F16, "F32": F32}
FP8_TYPES = {"F8_E4M3": E4M3, "F8_E5M2": E5M2}
_BYTE_TYPES = FP8_TYPES | {"F8_E8M0": E8M0, "U8": E8M0}
"""How one-byte dtypes decode. A U8 tensor that is read as numbers always holds MX (E8M0) scales."""

_LENGTH = struct.Struct("<Q")


def _damaged(path: Path, problem: str) -> MxtileError:
    return MxtileError(f"{path} is damaged: {problem}. Download it again")


@dataclass(frozen=True)
class StoredTensor:
    """An entry of the header. Its dtype may be unsupported, which is an error only if the tensor is used."""

    path: Path
    name: str
    dtype: str
    shape: Shape
    start: int
    end: int

    def __post_init__(self) -> None:
        limits.NAME_LENGTH.check(max(len(self.name), len(self.dtype)), self.path)
        where = f"{self.path}: tensor {self.name}"
        limits.STORED_DIMENSIONS.check(len(self.shape), where)
        limits.EXTENT.check(max(self.shape, default=0), where)

    def _unreadable(self) -> MxtileError:
        return MxtileError(
            f"{self.path}: tensor {self.name} is stored as {self.dtype}, which mxtile does not read there. "
            "Use the model's BF16, F16 or F32 checkpoint"
        )

    def check_size(self) -> None:
        if self.dtype not in DTYPES and self.dtype not in _BYTE_TYPES:
            raise self._unreadable()
        entry_bytes = DTYPES[self.dtype].layouts[0].unit_bytes if self.dtype in DTYPES else 1
        if self.end - self.start != math.prod(self.shape) * entry_bytes:
            raise _damaged(self.path, f"the size of tensor {self.name} does not match its shape")

    def open(self) -> Tensor:
        """Opens the tensor as plain weights that need no scales."""
        self.check_size()
        origins = (Origin(self.path, self.name),)
        if self.dtype in FP8_TYPES and len(self.shape) == 1:
            return row_tensor(self.name, self.shape, F32, lambda *_: F32.encode(self.numbers(0, *self.shape)), origins)
        if self.dtype not in DTYPES:
            raise self._unreadable()
        return row_tensor(self.name, self.shape, DTYPES[self.dtype], self.rows, origins)

    def numbers(self, start: int, stop: int) -> Floats:
        self.check_size()
        return (DTYPES.get(self.dtype) or _BYTE_TYPES[self.dtype]).decode(self.entries(start, stop))

    def integers(self) -> NDArray[np.uint64]:
        """The entries of a tensor of 64-bit integers."""
        if self.end - self.start != 8 * (count := math.prod(self.shape)):
            raise _damaged(self.path, f"the size of tensor {self.name} does not match its shape")
        return self.entries(0, count).view(np.uint64)

    def rows(self, start: int, stop: int) -> Bytes:
        columns = math.prod(self.shape[-1:])
        return self.entries(start * columns, stop * columns)

    def entries(self, start: int, stop: int) -> Bytes:
        """The bytes of a range of entries of the flattened tensor."""
        entry_bytes = (self.end - self.start) // max(math.prod(self.shape), 1)
        data = np.empty((stop - start) * entry_bytes, np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.start + start * entry_bytes)
                if file.readinto(data.data) != data.size:
                    raise _damaged(self.path, f"it is cut short inside tensor {self.name}")
        except OSError as error:
            raise MxtileError(f"cannot read tensor {self.name} from {self.path}: {error.strerror}") from error
        return data


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The parsed header, and where the data starts."""
    with open_regular(path) as file:
        start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER.encode():
            raise MxtileError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder")
        if len(start) < _LENGTH.size:
            raise _damaged(path, "it is empty or cut short")
        (length,) = _LENGTH.unpack_from(start)
        if length > path.stat().st_size and length > limits.HEADER_BYTES.most:
            raise _damaged(path, "it does not start as a safetensors file")
        limits.HEADER_BYTES.check(length, path)
        file.seek(_LENGTH.size)
        if len(text := file.read(length)) < length:
            raise _damaged(path, "it is cut short inside its header")
    try:
        return parse_json(text.decode("utf-8-sig"), f"the header of {path}"), _LENGTH.size + length
    except UnicodeDecodeError:
        raise _damaged(path, "its header is not valid JSON") from None


def _are_counts(found: object) -> bool:
    return isinstance(found, list) and all(type(entry) is int and entry >= 0 for entry in found)


def _entry(path: Path, name: str, fields: object, base: int) -> StoredTensor:
    match fields:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, end]} if (
            _are_counts(shape) and _are_counts([start, end]) and start <= end
        ):
            return StoredTensor(path, name, dtype, tuple(shape), base + start, base + end)
    raise _damaged(path, f"the entry for tensor {name} is malformed")


def list_tensors(path: Path) -> list[StoredTensor]:
    try:
        header, base = _read_header(path)
        size = path.stat().st_size
    except OSError as error:
        raise MxtileError(f"cannot read {path}: {error.strerror}") from error
    tensors = [_entry(path, name, fields, base) for name, fields in header.items() if name != "__metadata__"]
    tensors.sort(key=lambda tensor: (tensor.start, tensor.end))
    for first, second in pairwise(tensors):
        if second.start < first.end:
            raise _damaged(path, f"tensors {first.name} and {second.name} overlap")
    if tensors and tensors[-1].end > size:
        raise _damaged(path, f"it is cut short, with {size} of {tensors[-1].end} bytes")
    return tensors
