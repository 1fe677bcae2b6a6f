"""Runs other programs so that they, and all that they start, end when this process does: by kill -9 too."""

import shlex
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from subprocess import DEVNULL, PIPE, CompletedProcess, Popen
from typing import Any

if sys.platform == "win32":
    from mxtile.system.windows.jobs import process_group
else:
    from mxtile.system.process_groups import process_group

_groups: set[Any] = set()
_ending = threading.Event()


def split_command(command: str) -> list[str]:
    """The words of a command line, as in a shell. On Windows a backslash is part of a path, and escapes nothing."""
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if sys.platform == "win32":
        words.escape = ""
    return list(words)


@contextmanager
def child_process(command: Sequence[str], **options: Any) -> Iterator[Popen[Any]]:
    """A `Popen` that is killed, with all that it has started, when the block ends. A terminal's Ctrl-C passes it by."""
    with process_group() as group:
        _groups.add(group)
        try:
            if _ending.is_set():
                raise KeyboardInterrupt
            with Popen(command, **group.options, **options) as child:
                try:
                    group.adopt(child)
                    yield child
                finally:
                    group.kill()
        finally:
            _groups.remove(group)


def run_child(command: Sequence[str], environment: Mapping[str, str] | None = None) -> CompletedProcess[str]:
    """Runs `command` with no input, waits for it, and returns its status and output."""
    streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, "encoding": "utf-8", "errors": "replace"}
    with child_process(command, env=environment, **streams) as child:
        output = child.communicate()
    if _ending.is_set():
        raise KeyboardInterrupt
    return CompletedProcess(command, child.returncode, *output)


def end_children() -> None:
    """Kills all children at shutdown. From now on, starting one on any thread raises `KeyboardInterrupt`."""
    _ending.set()
    for group in list(_groups):
        group.kill()
