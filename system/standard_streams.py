"""The standard streams, which may be closed, full, or pipes whose other end has gone."""

import fcntl
import io
import os
import select
import stat
import sys
import termios
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any


class OutputLost(BaseException):
    """Writing to standard output failed. Not an `OSError`, which code that writes a file would mistake for its own."""

    def __init__(self, error: OSError) -> None:
        self.error = error


class _Stdout(io.FileIO):
    """Standard output. The first failed write raises `OutputLost`, and later writes are discarded."""

    is_lost = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.is_lost else super().write(data)
        except OSError as error:
            self.is_lost = True
            raise OutputLost(error) from error


class _Stderr(io.FileIO):
    """Standard error. Write errors are ignored, so that a lost progress line cannot abort hours of work."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


def _wrapped(file: io.FileIO, like: Any) -> io.TextIOWrapper:
    by_lines = like is None or like.line_buffering or like.write_through
    encoding = like.encoding if like else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=by_lines)


def install() -> None:
    # Fills closed descriptors 0 to 2, or the next file opened would take that number and receive what is printed.
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(descriptor)
    sys.stdout = _wrapped(_Stdout(1, "w", closefd=False), sys.stdout)
    sys.stderr = _wrapped(_Stderr(2, "w", closefd=False), sys.stderr)


def is_input_waiting(files: Sequence[Path]) -> bool:
    """Whether standard input is a pipe or file with unread bytes, and not among `files`. Never reads or blocks.

    An empty pipe counts while its writer has it open. An empty socket does not: some programs give every child one.
    """
    with suppress(OSError, ValueError, AttributeError):  # It may be closed.
        status = os.fstat(descriptor := sys.stdin.fileno())
        if any(file.exists() and os.path.samestat(file.stat(), status) for file in files):
            return False
        if stat.S_ISREG(status.st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        if stat.S_ISFIFO(status.st_mode) and not select.select([descriptor], [], [], 0)[0]:
            return True
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    return False


def flush_quietly() -> None:
    """Flushes standard output and ignores errors, for a command that already has a failure to report."""
    with suppress(OutputLost):
        sys.stdout.flush()
