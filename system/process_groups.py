"""A child and all that it starts, as one thing to kill. Windows has `windows/jobs.py` in place of this."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

assert sys.platform != "win32"

_GUARD = ("/bin/sh", "-c", "read -r line; kill -s KILL 0")
"""A shell that leads the child's process group, and kills it when this process dies and so closes its input."""


class ProcessGroup:
    def __init__(self, leader: int) -> None:
        self._leader, self._owner = leader, os.getpid()
        self.options: dict[str, Any] = {"process_group": leader}
        """For `Popen`."""

    def adopt(self, child: Popen[Any]) -> None:
        """The options have done that."""

    def kill(self) -> None:
        if self._owner == os.getpid():  # A copy of this process, made by a fork, must not kill them as it exits.
            with suppress(OSError):  # macOS refuses a group that holds only zombies.
                os.killpg(self._leader, signal.SIGKILL)


@contextmanager
def process_group() -> Iterator[ProcessGroup]:
    with Popen(_GUARD, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0) as guard:
        yield ProcessGroup(guard.pid)
