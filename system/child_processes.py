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
"""A shell that leads the child's process group, and kills it when this process dies and so closes its input."""

_groups: set[int] = set()
_ending = threading.Event()


def _kill(group: int) -> None:
    with suppress(OSError):  # macOS refuses a group that holds only zombies.
        os.killpg(group, signal.SIGKILL)


def run_child(command: Sequence[str], environment: Mapping[str, str] | None = None) -> "CompletedProcess[str]":
    """Runs `command` with no input, waits for it, and returns its status and output."""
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
    """Kills all children at shutdown. From now on every `run_child`, on any thread, raises `KeyboardInterrupt`."""
    _ending.set()
    for group in list(_groups):
        _kill(group)
