"""Reads a file without leaving it in the system's file cache."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mxtile.system.errors import MxtileError
from mxtile.system.file_io import bypass_cache, read_at
from mxtile.system.mapping import reserve_zeroed

SECTOR = 4096
"""What direct reads are multiples of."""


class Version(NamedTuple):
    """A file's identity, size and modification time when its header was read."""

    path: Path
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path, descriptor: int) -> "Version":
        found = os.fstat(descriptor)
        return cls(path, found.st_ino, found.st_size, found.st_mtime_ns)

    def require_same(self, now: "Version") -> None:
        if now.size < self.size:
            raise read_failure(now.path, now.size, None)
        if now != self:
            raise MxtileError(f"{now.path} has changed while in use. Run the command again")

    def require_not_overwritten(self) -> None:
        """Fails if a mapped file was changed in place. Removing it or renaming over it leaves the mapping valid."""
        with suppress(OSError), self.path.open("rb") as file:
            if (now := Version.of(self.path, file.fileno())).inode == self.inode:
                self.require_same(now)


class Uncached(NamedTuple):
    version: Version
    descriptor: int
    is_direct: bool
    """Whether it is open for direct I/O, which needs aligned reads. If not, the reader evicts what it has read."""

    def require_unchanged(self) -> None:
        """Fails if the file has changed, in which case the data read so far may not match the header."""
        self.version.require_same(Version.of(self.version.path, self.descriptor))


def read_failure(path: Path, offset: int, cause: str | None) -> MxtileError:
    if cause is None:
        return MxtileError(f"{path} has been cut short while in use: it has no byte {offset}. Get an intact copy")
    return MxtileError(f"cannot read {path} at byte {offset}: {cause}. Check the disk")


def _open(path: Path, *, direct: bool) -> int:
    if sys.platform == "win32":
        from mxtile.system.windows.files import open_to_read

        return open_to_read(path, direct=direct)
    else:
        return os.open(path, os.O_RDONLY | (getattr(os, "O_DIRECT") if direct else 0))  # noqa: B009  (not on macOS)


def _open_direct(path: Path) -> int | None:
    """Opens for direct I/O, or returns None. A trial read catches file systems that refuse it only then."""
    with suppress(OSError, AttributeError):
        descriptor = _open(path, direct=True)
        with suppress(OSError):
            read_at(descriptor, 0, reserve_zeroed(SECTOR))
            return descriptor
        os.close(descriptor)
    return None


def _advise(descriptor: int, advice: str, start: int = 0, size: int = 0) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(descriptor, start, size, getattr(os, f"POSIX_FADV_{advice}"))


@contextmanager
def open_uncached(version: Version, *, direct: bool = False) -> Iterator[Uncached]:
    """Opens a file and evicts it from the page cache. `direct` asks for direct I/O where the file system allows it."""
    path = version.path
    try:
        found = _open_direct(path) if direct else None
        file = Uncached(version, _open(path, direct=False) if found is None else found, found is not None)
    except OSError as error:
        raise read_failure(path, 0, error.strerror) from error
    try:
        file.require_unchanged()
        bypass_cache(file.descriptor)
        _advise(file.descriptor, "RANDOM")
        _advise(file.descriptor, "DONTNEED")
        yield file
    finally:
        os.close(file.descriptor)


def read_uncached(file: Uncached, offset: int, out: NDArray[np.uint8]) -> None:
    """Fills `out` from a file that is not open for direct I/O."""
    while out.size:
        try:
            count = read_at(file.descriptor, offset, out)
        except OSError as error:
            raise read_failure(file.version.path, offset, error.strerror) from error
        if not count:
            raise read_failure(file.version.path, offset, None)
        _advise(file.descriptor, "DONTNEED", offset, count)
        out, offset = out[count:], offset + count
