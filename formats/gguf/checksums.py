"""The checksums that a GGUF holds: a CRC-32 of each tensor's stored bytes, and one of the list of tensors."""

import logging
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from mxtile.formats.gguf.spec import CHECKSUMS_KEY, LIST_CHECKSUM_KEY
from mxtile.formats.model import ModelFile, Tensor, TensorInfo
from mxtile.formats.rows import tensor_slices
from mxtile.system.errors import MxtileError

READERS = 4
"""The number of threads that read and checksum at once: enough to keep up with a fast disk."""

log = logging.getLogger(__name__)


def list_checksum(tensors: Iterable[TensorInfo]) -> int:
    lines = (" ".join(map(str, (t.name, t.layout.gguf_type, *reversed(t.shape)))) + "\n" for t in tensors)
    return zlib.crc32("".join(lines).encode())


def _tensor_checksum(tensor: Tensor) -> int:
    checksum = zlib.crc32(tensor.header())
    for rows in tensor_slices(tensor):
        checksum = zlib.crc32(tensor.rows(*rows).data, checksum)
    return checksum


def stored_checksums(model: ModelFile) -> dict[str, int] | None:
    """The checksums by tensor name. Empty if the file has none, and None if they were written for other tensors.

    That happens where a tool such as llama-quantize rewrites the tensors and copies the keys.
    """
    checksums, stored_list = model.metadata.get(CHECKSUMS_KEY), model.metadata.get(LIST_CHECKSUM_KEY)
    if checksums is None and stored_list is None:
        return {}
    if not isinstance(checksums, np.ndarray) or len(checksums) != len(model.tensors):
        return None
    if not isinstance(stored_list, int) or stored_list != list_checksum(model.tensors.values()):
        return None
    return dict(zip(model.tensors, checksums.tolist(), strict=True))


def _mismatch(path: Path, name: str) -> MxtileError:
    return MxtileError(f"{path} is damaged: tensor {name} does not match its checksum. Download or quantize it again")


def check_model(model: ModelFile) -> None:
    """Checks every tensor against its checksum, unless the file has none or another tool has rewritten its tensors."""
    listed, is_own = np.ravel(model.metadata.get(CHECKSUMS_KEY, ())).tolist(), bool(stored_checksums(model))
    if not listed or len(listed) != len(model.tensors):
        return
    with ThreadPoolExecutor(READERS) as pool, closing(pool.map(_tensor_checksum, model.tensors.values())) as found:  # type: ignore[type-var]
        compared = zip(model.tensors, listed, found, strict=True)
        differing = next((name for name, stored, actual in compared if stored != actual), None)
    if is_own and differing is not None:
        raise _mismatch(model.path, differing)
    if not is_own and differing is None:
        raise MxtileError(
            f"{model.path} is damaged: its list of tensors has changed while their data has not. "
            "Download or quantize it again"
        )


class ChecksumGuard:
    """Checks source tensors while a new file is written from them, so that damaged data never gets a fresh checksum."""

    def __init__(self, model: ModelFile) -> None:
        if (checksums := stored_checksums(model)) is None:
            log.warning("%s has checksums that were written for other tensors, so it is not checked", model.path)
        self._path, self._checksums = model.path, checksums or {}

    def compare(self, name: str, checksum: int) -> None:
        if self._checksums.get(name, checksum) != checksum:
            raise _mismatch(self._path, name)

    def check(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.name in self._checksums:
                self.compare(tensor.name, _tensor_checksum(tensor))
