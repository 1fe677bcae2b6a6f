"""Runs other programs so that they, and all that they start, end when this process does: by kill -9 too."""

import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from subprocess import DEVNULL, PIPE, CompletedProcess, Popen
from typing import Any

_GUARD = ("/bin/sh", "-c", "read -r line; kill -s KILL 0")
"""A shell that leads the child's process group, and kills it when this process dies and so closes its input."""

_groups: dict[int, int] = {}
"""The process that started each group. A copy of this one, made by a fork, must not kill them as it exits."""
_ending = threading.Event()


def _kill(group: int) -> None:
    if _groups.get(group) == os.getpid():
        with suppress(OSError):  # macOS refuses a group that holds only zombies.
            os.killpg(group, signal.SIGKILL)


@contextmanager
def child_process(command: Sequence[str], **options: Any) -> Iterator[Popen[Any]]:
    """A `Popen` that is killed, with all that it has started, when the block ends. A terminal's Ctrl-C passes it by."""
    with Popen(_GUARD, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0) as guard:
        _groups[guard.pid] = os.getpid()
        try:
            if _ending.is_set():
                raise KeyboardInterrupt
            with Popen(command, process_group=guard.pid, **options) as child:
                try:
                    yield child
                finally:
                    _kill(guard.pid)
        finally:
            del _groups[guard.pid]


def run_child(command: Sequence[str], environment: Mapping[str, str] | None = None) -> CompletedProcess[str]:
    """Runs `command` with no input, waits for it, and returns its status and output."""
    with child_process(command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, errors="replace") as child:
        output = child.communicate()
    if _ending.is_set():
        raise KeyboardInterrupt
    return CompletedProcess(command, child.returncode, *output)


def end_children() -> None:
    """Kills all children at shutdown. From now on, starting one on any thread raises `KeyboardInterrupt`."""
    _ending.set()
    for group in list(_groups):
        _kill(group)
