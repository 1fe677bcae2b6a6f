"""Standard output and error that may be closed, full, or pipes whose reader has gone."""

import io
import os
import sys
from contextlib import suppress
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
    is_prompt = like is None or like.line_buffering or like.write_through
    encoding = like.encoding if like else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=is_prompt)


def install() -> None:
    # Fills closed descriptors 0 to 2, or the next file opened would take that number and receive what is printed.
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(descriptor)
    sys.stdout = _wrapped(_Stdout(1, "w", closefd=False), sys.stdout)
    sys.stderr = _wrapped(_Stderr(2, "w", closefd=False), sys.stderr)


def flush_quietly() -> None:
    """Flushes standard output and ignores errors, for a command that already has a failure to report."""
    with suppress(OutputLost):
        sys.stdout.flush()
