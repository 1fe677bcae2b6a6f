"""Ends the process promptly and tidily on a signal, whatever its threads are doing.

Python raises an exception in the main thread, but not while that thread is in native code or waits for one that is.
So a watcher thread stops the engines, and ends the process itself if it is still running after `GRACE_SECONDS`.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from mxtile.system.child_processes import end_children
from mxtile.system.standard_streams import is_terminal, write_last_words
from mxtile.system.stopping import stoppable
from mxtile.system.temporary_files import remove_temporaries

FAILED = 1
SIGNALLED = 128
"""The exit status after a signal is this plus the signal's number, as in shells."""
HUNG_UP, BROKEN_PIPE = 1, 13
"""The numbers of SIGHUP and SIGPIPE, which Windows lacks."""
WORDS: dict[int, str] = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated", HUNG_UP: "hung up"}
if sys.platform == "win32":
    TERMINATE: int = signal.SIGBREAK
    """No process can send another a SIGTERM there, so Ctrl-Break takes its place."""
    HANDLED: tuple[int, ...] = (signal.SIGINT, TERMINATE)
else:
    TERMINATE: int = signal.SIGTERM
    HANDLED: tuple[int, ...] = tuple(WORDS)
GRACE_SECONDS = 0.5
SHOW_CURSOR = "\x1b[?25h"


class _State:
    survives_ctrl_c = False
    received: int | None = None
    """The signal that is ending the command."""
    status: int | None = None
    """The exit status, set once the command has ended and reported why."""
    stop_flag = bytearray(1)
    """The flag of the calls that the main thread is making."""
    drain: Callable[[], None] | None = None
    """What the next SIGTERM calls, in place of ending the command."""
    exit_lock = threading.Lock()


def _is_fatal(number: int) -> bool:
    return number in WORDS and not (number == signal.SIGINT and _State.survives_ctrl_c)


def _unwind(number: int, frame: object) -> None:
    """Raises in the main thread. Signals after a fatal one are ignored, as they would interrupt the cleanup."""
    number = signal.SIGTERM if number == TERMINATE else number
    if _State.received is None and _State.status is None:
        if _is_fatal(number):
            _State.received = number
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(SIGNALLED + number)


def _end_now(status: int, message: str) -> NoReturn:
    with _State.exit_lock:
        try:
            remove_temporaries()
            if _State.status is None:
                text = f"{SHOW_CURSOR}\n" * is_terminal(2) + message + "\n"
                write_last_words(text.encode(errors="backslashreplace"))
        finally:
            os._exit(status if _State.status is None else _State.status)


def _watch(descriptor: int) -> None:
    while True:
        (number,) = os.read(descriptor, 1)
        if number == signal.SIGTERM and (drain := _State.drain):
            _State.drain = None
            drain()
            continue
        if number in WORDS:
            _State.stop_flag[0] = 1
        if _is_fatal(number):
            end_children()  # Now, or a compiler would write its folder again after that is removed.
            time.sleep(GRACE_SECONDS)
            _end_now(SIGNALLED + number, WORDS[number])


def _last_changed_mapping() -> str | None:
    """The most recently changed file that is mapped like a model (shared, read-only), if /proc shows any."""
    with suppress(OSError, ValueError):
        lines = (line.split(maxsplit=5) for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines())
        paths = {Path(fields[5]) for fields in lines if fields[1] == "r--s" and fields[5:]}
        return str(max(filter(Path.is_file, paths), key=lambda path: path.stat().st_ctime_ns))
    return None


def _on_failed_page() -> None:
    """Runs on the thread that read past a mapped file's end. A Python signal handler would return to that read."""
    name = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in _last_changed_mapping() or "a model file")
    _end_now(FAILED, f"error: {name} has been cut short while in use, or its disk has failed. Get an intact copy")


_on_bus_error = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda number: _on_failed_page())


def _report_to(watcher: int) -> None:
    """Has the number of each signal written to a descriptor, and catches failed reads of mapped files."""
    if sys.platform == "win32":
        from mxtile.system.windows import console, process

        def report(event: int) -> None:  # The wakeup descriptor will not do, since asyncio takes it over there.
            number = {console.CTRL_C: signal.SIGINT, console.CTRL_BREAK: signal.SIGTERM}.get(event, HUNG_UP)
            os.write(watcher, bytes([number]))
            if number == HUNG_UP:  # The window is closing, and the process ends when this returns.
                threading.Event().wait()

        console.on_event(report)
        process.on_failed_page(_on_failed_page)
    else:
        os.set_blocking(watcher, False)
        signal.set_wakeup_fd(watcher, warn_on_full_buffer=False)
        ctypes.CDLL(None).signal(int(signal.SIGBUS), _on_bus_error)


def install() -> None:
    """Installs the handlers and the watcher thread. A signal that is ignored, as under `nohup`, stays ignored."""
    reading, writing = os.pipe()
    _report_to(writing)
    threading.Thread(target=_watch, args=(reading,), daemon=True).start()
    for number in HANDLED:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _unwind)


def overrule(status: int) -> int:
    """The final exit status: a fatal signal's, if one arrived, whatever else failed during the cleanup."""
    return status if _State.received is None else SIGNALLED + _State.received


def settle(status: int) -> None:
    """Records the command's exit status. A later signal can only shorten the wait for its threads."""
    _State.status = status


@contextmanager
def surviving_ctrl_c() -> Iterator[None]:
    """Makes Ctrl-C non-fatal within a block that catches `KeyboardInterrupt` and continues."""
    _State.survives_ctrl_c = True
    try:
        yield
    finally:
        _State.survives_ctrl_c = False


@contextmanager
def draining(drain: Callable[[], None]) -> Iterator[None]:
    """Within the block, the first SIGTERM only calls `drain`, on the watcher thread. The second ends the process."""
    if (before := signal.getsignal(TERMINATE)) is _unwind:
        _State.drain = drain
        signal.signal(TERMINATE, lambda number, frame: None)
    try:
        yield
    finally:
        _State.drain = None
        signal.signal(TERMINATE, before)


@contextmanager
def stopping_engines() -> Iterator[None]:
    """Lets a signal stop the engines' calls within the block, and no later ones."""
    with stoppable() as flag:
        outer, _State.stop_flag = _State.stop_flag, flag
        try:
            yield
        finally:
            _State.stop_flag = outer
