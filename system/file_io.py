"""Reads and writes at an offset, so that threads can share a file, and opens files without following links."""

import errno
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

PIECE = 16 << 20
"""The most bytes to read or sync in one call, which Ctrl-C cannot interrupt."""


def open_no_follow(path: Path, *, create: bool = False, mode: int = 0o666) -> BinaryIO:
    """Opens a file to read and write, unless it is a symbolic link. It may be renamed or removed while it is open."""
    return os.fdopen(os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0), mode), "r+b")


def read_exactly(file: BinaryIO, start: int, size: int) -> NDArray[np.uint8]:
    rest = data = np.empty(size, np.uint8)
    while rest.size:
        if not (count := os.preadv(file.fileno(), [rest[:PIECE].data], start + size - rest.size)):
            raise OSError(errno.EIO, "a scratch file was cut short")
        rest = rest[count:]
    return data


def sync(file: BinaryIO) -> None:
    """Returns once all that was written to the file is on the disk."""
    file.flush()
    os.fsync(file.fileno())


def write_at(descriptor: int, start: int, data: NDArray[np.uint8]) -> None:
    done = 0
    while done < data.size:
        done += os.pwrite(descriptor, data[done:].data, start + done)
