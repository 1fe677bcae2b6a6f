"""Frees the disk space of large files while staying responsive to signals.

A file system can take half a second to free each gigabyte. Whoever closes a removed file last waits for that, and no
signal ends the wait. So a file is either truncated in steps, or another process is made the last to close it.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

SLOW_TO_FREE = 64 << 20
"""The size in bytes from which freeing a file takes noticeable time."""
_HOLDER = ("/bin/sh", "-c", "read -r line")
"""A shell that holds inherited files open until its input is closed: at the latest, when this process ends."""

_handing_over = threading.Lock()
_ending = threading.Event()


def truncate_in_steps(file: BinaryIO, size: int = 0) -> None:
    """Truncates the file to `size` in steps. No mapping of the removed part may be read afterwards."""
    for end in range(os.fstat(file.fileno()).st_size - SLOW_TO_FREE, size, -SLOW_TO_FREE):
        file.truncate(end)
    file.truncate(size)


def _reopen(files: Iterable[Path | int]) -> Iterator[int]:
    """Yields new descriptors for the files, recursing into folders. Those opened by path share no lock with others."""
    for file in files:
        with suppress(OSError):
            if isinstance(file, int):
                yield os.dup(file)
            elif file.is_dir() and not file.is_symlink():
                yield from _reopen(file.iterdir())
            elif file.lstat().st_size >= SLOW_TO_FREE:
                yield os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)


def _start_holder(files: Iterable[Path | int]) -> tuple[int, int] | None:
    """Starts a holder of the large files; returns its pid and keep-alive pipe. None if none is large or it fails."""
    with suppress(OSError), ExitStack() as ours:
        large = []
        for descriptor in _reopen(files):
            ours.callback(os.close, descriptor)
            if os.fstat(descriptor).st_size >= SLOW_TO_FREE:
                os.set_inheritable(descriptor, True)
                large.append(descriptor)
        if large:
            reading, writing = os.pipe()
            ours.callback(os.close, reading)
            ours.callback(os.close, writing)
            quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
            streams = [(os.POSIX_SPAWN_DUP2, reading, 0), *quiet]
            return os.posix_spawn(_HOLDER[0], _HOLDER, {}, file_actions=streams, setpgroup=0), os.dup(writing)
    return None


@contextmanager
def free_in_child(*files: Path) -> Iterator[None]:
    """Lets a child process free files that the block removes or replaces, and waits for it unless a signal came."""
    holder = _start_holder(files)
    try:
        yield
    finally:
        if holder:
            os.close(holder[1])
    if holder and not _ending.is_set():
        with suppress(ChildProcessError):  # SIGCHLD is ignored.
            os.waitpid(holder[0], 0)


def free_after_exit(files: Iterable[Path | int]) -> None:
    """Has a child process free the files once this one exits; they may stay open here. Only the first call counts."""
    with _handing_over:
        if not _ending.is_set():
            _ending.set()
            _start_holder(files)
