"""Settings of this process as a whole."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

assert sys.platform == "win32"

from mxtile.system.windows.api import OWN_PROCESS, kernel32, ntdll

FLAGS_OFFSET, LONG_PATHS = 3, 0x80
POWER_THROTTLING, EXECUTION_SPEED = 4, 1
IN_PAGE_ERROR = 0xC000_0006

_handlers: list[object] = []


def allow_long_paths() -> None:
    """Lifts the limit of 260 characters, which Windows otherwise does only if an administrator has set a policy.

    The flag in the process's environment block is not documented, but every program written in Go sets it too.
    """
    ctypes.c_uint8.from_address(ntdll.RtlGetCurrentPeb() + FLAGS_OFFSET).value |= LONG_PATHS


def refuse_throttling() -> None:
    """Otherwise Windows keeps a program whose window is not in front on the efficiency cores."""
    state = (ctypes.c_uint32 * 3)(1, EXECUTION_SPEED, 0)  # the version, what to control, and what of that is on
    with suppress(AttributeError):
        kernel32.SetProcessInformation(OWN_PROCESS, POWER_THROTTLING, state, ctypes.sizeof(state))


def on_failed_page(react: Callable[[], None]) -> None:
    """Calls `react` on a thread that has touched a mapped file's page which the disk could not give."""

    def handle(exception: Any) -> int:
        if exception[0][0] == IN_PAGE_ERROR:
            react()
        return 0

    _handlers.append(ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint32)))(handle))
    kernel32.SetUnhandledExceptionFilter(_handlers[-1])


def trim(address: int, size: int) -> None:
    """Takes pages out of the working set. That is what unlocking does to those that are not locked."""
    kernel32.VirtualUnlock(ctypes.c_void_p(address), ctypes.c_size_t(size))
