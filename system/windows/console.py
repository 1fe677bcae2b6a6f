"""The console's keys and modes, and pipes as standard streams."""

import ctypes
import msvcrt
import sys
from collections.abc import Callable

assert sys.platform == "win32"

from mxtile.system.windows.api import Handle, kernel32

CTRL_C, CTRL_BREAK = 0, 1
ESCAPE_SEQUENCES, PIPE = 4, 3

_handlers: list[object] = []


def _handle(descriptor: int) -> Handle:
    return Handle(msvcrt.get_osfhandle(descriptor))


def _mode(descriptor: int) -> int | None:
    mode = ctypes.c_uint32()
    return mode.value if kernel32.GetConsoleMode(_handle(descriptor), ctypes.byref(mode)) else None


def is_console(descriptor: int) -> bool:
    """`os.isatty` would also be true of NUL."""
    return _mode(descriptor) is not None


def allow_escape_sequences(descriptor: int) -> None:
    if (mode := _mode(descriptor)) is not None:
        kernel32.SetConsoleMode(_handle(descriptor), mode | ESCAPE_SEQUENCES)


def is_pipe(descriptor: int) -> bool:
    return bool(kernel32.GetFileType(_handle(descriptor)) == PIPE)


def may_give_more(pipe: int) -> bool:
    """Whether a pipe holds unread bytes, or its writer has it open."""
    return bool(kernel32.PeekNamedPipe(_handle(pipe), None, 0, None, None, None))


def on_event(react: Callable[[int], None]) -> None:
    """Calls `react` on a new thread, ahead of Python's own handler, for a key or the closing of the window."""

    def handle(event: int) -> bool:
        react(event)
        return False

    _handlers.append(ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint32)(handle))
    kernel32.SetConsoleCtrlHandler(_handlers[-1], True)
