"""Ends the process promptly and tidily on a signal, whatever its threads are doing.

Python raises in the main thread, which unwinds. It cannot while that thread is in native code or waits for another that
is, so a watcher stops the engines, and ends the process itself if it is still there after `GRACE_SECONDS`.
"""

import ctypes
import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from mxtile.native import stopping
from mxtile.system.child_processes import end_children
from mxtile.system.temporary_files import hand_over_freeing, remove_temporaries

FAILED = 1
SIGNALLED = 128
"""Plus the signal's number, as in shells."""
WORDS: dict[int, str] = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated", signal.SIGHUP: "hung up"}
GRACE_SECONDS = 0.5
SHOW_CURSOR = "\x1b[?25h"


class _State:
    survives_ctrl_c = False
    received: int | None = None
    """The signal that is ending the command."""
    status: int | None = None
    """Once the command has ended, and has said why."""
    last_words = threading.Lock()


def _is_fatal(number: int) -> bool:
    return number in WORDS and not (number == signal.SIGINT and _State.survives_ctrl_c)


def _unwind(number: int, frame: object) -> None:
    """A second signal would only cut the tidying short."""
    if _State.received is None and _State.status is None:
        if _is_fatal(number):
            _State.received = number
            hand_over_freeing()
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(SIGNALLED + number)


def _end_now(status: int, message: str) -> NoReturn:
    with _State.last_words:
        try:
            remove_temporaries()
            if _State.status is None and select.select([], [2], [], 0.1)[1]:  # Nobody may be reading.
                os.write(2, (f"{SHOW_CURSOR}\n" * os.isatty(2) + message + "\n").encode(errors="backslashreplace"))
        finally:
            os._exit(status if _State.status is None else _State.status)


def _watch(descriptor: int) -> None:
    while True:
        (number,) = os.read(descriptor, 1)
        if number in WORDS:
            stopping.request()
        if _is_fatal(number):
            end_children()  # Now, or a compiler would write its folder again after that is removed.
            hand_over_freeing()
            time.sleep(GRACE_SECONDS)
            _end_now(SIGNALLED + number, WORDS[number])


def _last_changed_mapping() -> str | None:
    """Of the files that are mapped as models are, where the system tells."""
    with suppress(OSError, ValueError):
        lines = (line.split(maxsplit=5) for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines())
        paths = {Path(fields[5]) for fields in lines if fields[1] == "r--s" and fields[5:]}
        return str(max(filter(Path.is_file, paths), key=lambda path: path.stat().st_ctime_ns))
    return None


@ctypes.CFUNCTYPE(None, ctypes.c_int)  # type: ignore[untyped-decorator]
def _on_bus_error(number: int) -> None:
    """Runs on the thread that read past a mapped file's end. A handler of Python's own would return to that read."""
    from mxtile.cli.output import plain

    name = plain(_last_changed_mapping() or "a model file")
    _end_now(FAILED, f"error: {name} has been cut short while in use, or its disk has failed. Get an intact copy")


def install() -> None:
    """A signal that is ignored, as by `nohup`, stays so."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    threading.Thread(target=_watch, args=(reading,), daemon=True).start()
    ctypes.CDLL(None).signal(int(signal.SIGBUS), _on_bus_error)
    for number in WORDS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _unwind)


def overrule(status: int) -> int:
    """A signal outweighs whatever else went wrong while the command unwound."""
    return status if _State.received is None else SIGNALLED + _State.received


def settle(status: int) -> None:
    """The command has ended. A signal can now only shorten the wait for its threads."""
    _State.status = status


@contextmanager
def surviving_ctrl_c() -> Iterator[None]:
    """For a block that catches `KeyboardInterrupt` and goes on."""
    _State.survives_ctrl_c = True
    try:
        yield
    finally:
        _State.survives_ctrl_c = False
