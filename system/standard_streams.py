"""The standard streams, which may be closed, full, or pipes whose other end has gone."""

import errno
import io
import os
import stat
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    from mxtile.system.windows import console
else:
    import fcntl
    import select
    import termios

END_OF_INPUT = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
PATIENCE_SECONDS = 0.1


class OutputLost(BaseException):
    """Writing to standard output failed. Not an `OSError`, which code that writes a file would mistake for its own."""

    def __init__(self, error: OSError) -> None:
        self.error = error


def is_terminal(descriptor: int) -> bool:
    if sys.platform == "win32":
        return console.is_console(descriptor)
    else:
        return os.isatty(descriptor)


class _Stream(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        # For a Windows console this gives a file that writes any character, whatever the code page.
        self._file = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115

    def fileno(self) -> int:
        return self._file.fileno()

    def isatty(self) -> bool:
        return is_terminal(self.fileno())

    def writable(self) -> bool:
        return True


class _Stdout(_Stream):
    """Standard output. The first failed write raises `OutputLost`, and later writes are discarded."""

    is_lost = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.is_lost else self._file.write(data)
        except OSError as error:
            self.is_lost = True
            if sys.platform == "win32" and error.errno == errno.EINVAL and console.is_pipe(self.fileno()):
                raise OutputLost(BrokenPipeError()) from error
            raise OutputLost(error) from error


class _Stderr(_Stream):
    """Standard error. Write errors are ignored, so that a lost progress line cannot abort hours of work."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return self._file.write(data)
        return len(data)


def _wrapped(file: _Stream, like: Any) -> io.TextIOWrapper:
    """On Windows too, files and pipes get UTF-8 and plain line feeds."""
    by_lines = like is None or like.line_buffering or like.write_through
    encoding = like.encoding if like and sys.platform != "win32" else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, "backslashreplace", "\n", line_buffering=by_lines)


def install() -> None:
    # Fills closed descriptors 0 to 2, or the next file opened would take that number and receive what is printed.
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(descriptor)
    sys.stdout = _wrapped(_Stdout(1), sys.stdout)
    sys.stderr = _wrapped(_Stderr(2), sys.stderr)
    if sys.platform == "win32":
        console.allow_escape_sequences(1)
        console.allow_escape_sequences(2)
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8")


def is_input_a_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty()) and (sys.platform != "win32" or is_terminal(sys.stdin.fileno()))


def write_last_words(data: bytes) -> None:
    """Writes to standard error, unless nobody is reading it."""
    if sys.platform == "win32":
        (writer := threading.Thread(target=os.write, args=(2, data), daemon=True)).start()
        writer.join(PATIENCE_SECONDS)
    elif select.select([], [2], [], PATIENCE_SECONDS)[1]:
        os.write(2, data)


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
        if sys.platform == "win32":
            return console.is_pipe(descriptor) and console.may_give_more(descriptor)
        elif stat.S_ISFIFO(status.st_mode) and not select.select([descriptor], [], [], 0)[0]:
            return True
        elif stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    return False


def flush_quietly() -> None:
    """Flushes standard output and ignores errors, for a command that already has a failure to report."""
    with suppress(OutputLost):
        sys.stdout.flush()
