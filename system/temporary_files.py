"""Temporary files and folders that do not outlast the next run, however this one ends."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

OWNER_FILE = "owner"
RENAME_PAUSES = (0.02, 0.1, 0.4, 1.5) if sys.platform == "win32" else ()
"""Windows renames nothing that another program has open, as a virus scanner has each new file for a moment."""

_temporary: list[Path] = []


def _open_removable(path: Path, *, create: bool = False) -> BinaryIO:
    from mxtile.system.file_io import open_no_follow  # Not before Ctrl-C is handled: it imports numpy.

    return open_no_follow(path, create=create)


def lock(file: BinaryIO, *, wait: bool = False) -> bool:
    """Locks a file until it is closed or its process dies. False if it is taken; OSError without lock support."""
    from filelock import lock_descriptor  # The import is slow, and a command that writes nothing needs no lock.

    return lock_descriptor(file.fileno(), blocking=wait)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for the lock on a file, which is made if need be. Goes on without it on a file system that has none."""
    with _open_removable(path, create=True) as file:
        with suppress(OSError):
            lock(file, wait=True)
        yield


def remove(path: Path) -> None:
    """Removes a file or folder if possible. A workspace's owner file goes last, in case this run is killed too."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            for inner in sorted(path.iterdir(), key=lambda inner: inner.name == OWNER_FILE):
                remove(inner)
            path.rmdir()
        else:
            path.unlink()


@contextmanager
def temporary(path: Path) -> Iterator[None]:
    """Removes whatever is at `path` when the block ends, or earlier if the process has to end at once."""
    _temporary.append(path)
    try:
        yield
    finally:
        if path in _temporary:
            remove(path)
            _temporary.remove(path)


def rename(path: Path, target: Path) -> None:
    """Replaces any file at `target`."""
    for pause in RENAME_PAUSES:
        try:
            path.replace(target)
            return
        except PermissionError:
            if target.is_dir():
                raise
            time.sleep(pause)
    path.replace(target)


def rename_temporary(path: Path, target: Path) -> None:
    """Renames a temporary file and stops tracking its old name, which another run may then use."""
    _temporary.remove(path)
    try:
        rename(path, target)
    except BaseException:
        _temporary.append(path)
        raise


def remove_temporaries() -> None:
    """Removes all temporary paths now, for a process that exits without unwinding."""
    for path in list(_temporary):
        remove(path)


def remove_if_abandoned(path: Path, lock_file: Path) -> None:
    """Removes `path` unless its owner is alive, and so still holds the lock on `lock_file`."""
    with suppress(OSError):
        with _open_removable(lock_file) as file:
            if not lock(file):
                return
            remove(path)
        path.rmdir()  # On Windows a removed file may stay in its folder until it is closed.


def clear_workspaces(parent: Path, prefix: str) -> None:
    """Removes the workspaces left behind by killed runs."""
    with suppress(OSError):
        for folder in list(parent.glob(f"{prefix}*")):
            if folder not in _temporary and (sys.platform == "win32" or folder.lstat().st_uid == os.geteuid()):
                remove_if_abandoned(folder, folder / OWNER_FILE)


@contextmanager
def workspace(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder that lasts for the block or, if the process is killed, until a `clear_workspaces`."""
    import tempfile

    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with temporary(folder), locked(unnamed := folder / f"{OWNER_FILE}.new"):  # Or a run could take it for abandoned.
        unnamed.rename(folder / OWNER_FILE)
        yield folder
