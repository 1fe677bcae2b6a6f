"""The functions of Windows' own libraries that Python does not offer."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

assert sys.platform == "win32"

kernel32, advapi32, ntdll = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32", "ntdll"))
Handle = ctypes.c_void_p
"""An argument must be wrapped in this, since ctypes cuts a plain integer to 32 bits."""

for _function in (kernel32.CreateEventW, kernel32.CreateJobObjectW, kernel32.CreateFileW, ntdll.RtlGetCurrentPeb):
    _function.restype = Handle
OWN_PROCESS = Handle(-1)


def last_error(path: Path | None = None) -> OSError:
    error = ctypes.WinError(ctypes.get_last_error())
    error.strerror, error.filename = str(error.strerror).rstrip("."), path and str(path)
    return error


def require(result: Any, path: Path | None = None) -> Any:
    """A function's result, unless it is 0 or the invalid handle."""
    if not result or result == Handle(-1).value:
        raise last_error(path)
    return result


@contextmanager
def owned(result: int | None, path: Path | None = None) -> Iterator[Handle]:
    """The handle that a function has returned, until the block ends."""
    handle = Handle(require(result, path))
    try:
        yield handle
    finally:
        kernel32.CloseHandle(handle)
