"""Standard output and error that may be closed, full, or pipes whose reader has gone."""

import io
import os
import sys
from contextlib import suppress
from typing import Any


class OutputLost(BaseException):
    """The result cannot be delivered. It is no `OSError`, which code that writes a file would take for its own."""

    def __init__(self, error: OSError) -> None:
        self.error = error


class _Result(io.FileIO):
    """Fails once, and swallows what is written while the command unwinds."""

    is_lost = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.is_lost else super().write(data)
        except OSError as error:
            self.is_lost = True
            raise OutputLost(error) from error


class _Messages(io.FileIO):
    """Hours of work are not given up for a line of progress."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


def _wrapped(file: io.FileIO, like: Any) -> io.TextIOWrapper:
    is_prompt = like is None or like.line_buffering or like.write_through
    encoding = like.encoding if like else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=is_prompt)


def install() -> None:
    # A closed descriptor's number would go to the next file that is opened, and with it all that is printed.
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(descriptor)
    sys.stdout = _wrapped(_Result(1, "w", closefd=False), sys.stdout)
    sys.stderr = _wrapped(_Messages(2, "w", closefd=False), sys.stderr)


def flush_quietly() -> None:
    """For a command that has failed, and has a failure of its own to report."""
    with suppress(OutputLost):
        sys.stdout.flush()
