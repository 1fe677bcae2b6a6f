"""Runs other programs so that they, and all that they start, end when this process does: by kill -9 too."""

import os
import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from subprocess import CompletedProcess

_GUARD = ("/bin/sh", "-c", "read -r line; kill -s KILL 0")
"""Leads the program's process group. Nothing is ever written to it, so its read ends when this process does."""

_groups: set[int] = set()
_ending = threading.Event()


def _kill(group: int) -> None:
    with suppress(OSError):  # macOS refuses a group that holds only the dead.
        os.killpg(group, signal.SIGKILL)


def run_child(command: Sequence[str], environment: Mapping[str, str] | None = None) -> "CompletedProcess[str]":
    """Waits for it, and returns what it printed. It gets no input."""
    import subprocess

    nothing, pipe = subprocess.DEVNULL, subprocess.PIPE
    with subprocess.Popen(_GUARD, stdin=pipe, stdout=nothing, stderr=nothing, process_group=0) as guard:
        _groups.add(guard.pid)
        try:
            if not _ending.is_set():
                done = subprocess.run(
                    command,
                    env=environment,
                    stdin=nothing,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    process_group=guard.pid,
                )
        finally:
            _kill(guard.pid)
            _groups.discard(guard.pid)
    if _ending.is_set():
        raise KeyboardInterrupt
    return done


def end_children() -> None:
    """For a process that is ending. Every `run_child`, on any thread, ends in `KeyboardInterrupt` from now on."""
    _ending.set()
    for group in list(_groups):
        _kill(group)
