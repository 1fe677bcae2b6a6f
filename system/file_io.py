"""Reads and writes at an offset, so that threads can share a file, and opens files without following links."""

import errno
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

if sys.platform == "win32":
    from mxtile.system.windows import files as windows

PIECE = 16 << 20
"""The most bytes to read or sync in one call, which Ctrl-C cannot interrupt."""


def open_no_follow(path: Path, *, create: bool = False, mode: int = 0o666) -> BinaryIO:
    """Opens a file to read and write, unless it is a symbolic link. It may be renamed or removed while it is open."""
    if sys.platform == "win32":
        descriptor = windows.open_no_follow(path, create=create)
    else:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0), mode)
    return os.fdopen(descriptor, "r+b")


def read_at(descriptor: int, start: int, out: NDArray[np.uint8]) -> int:
    """Reads at most a `PIECE`, and returns the number of bytes. This and `write_at` may move the file's position."""
    if sys.platform == "win32":
        return windows.transfer(descriptor, out[:PIECE], start, write=False)
    else:
        return os.preadv(descriptor, [out[:PIECE].data], start)


def read_exactly(file: BinaryIO, start: int, size: int) -> NDArray[np.uint8]:
    rest = data = np.empty(size, np.uint8)
    while rest.size:
        if not (count := read_at(file.fileno(), start + size - rest.size, rest)):
            raise OSError(errno.EIO, "a scratch file was cut short")
        rest = rest[count:]
    return data


def sync(file: BinaryIO) -> None:
    """Returns once all that was written to the file is on the disk."""
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "darwin":  # There fsync only hands the data to the drive.
        import fcntl

        with suppress(OSError):  # Network file systems refuse it.
            fcntl.fcntl(file.fileno(), fcntl.F_FULLFSYNC)


def write_at(descriptor: int, start: int, data: NDArray[np.uint8]) -> None:
    done = 0
    while done < data.size:
        if sys.platform == "win32":
            done += windows.transfer(descriptor, data[done:], start + done, write=True)
        else:
            done += os.pwrite(descriptor, data[done : done + PIECE].data, start + done)


def bypass_cache(descriptor: int) -> None:
    """Keeps what is read or written out of macOS's cache. Other systems have flags and advice for that."""
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
