"""Temporary files and folders that do not outlast the next run, however this one ends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

OWNER_FILE = "owner"

_temporary: list[Path] = []


def lock(file: BinaryIO, *, wait: bool = False) -> bool:
    """Locks a file until it is closed or its process dies. False if it is taken; OSError without lock support."""
    from filelock import lock_descriptor  # The import is slow, and a command that writes nothing needs no lock.

    return lock_descriptor(file.fileno(), blocking=wait)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for the lock on a file, which is made if need be. Goes on without it on a file system that has none."""
    with path.open("ab") as file:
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


def rename_temporary(path: Path, target: Path) -> None:
    """Renames a temporary file and stops tracking its old name, which another run may then use."""
    _temporary.remove(path)
    try:
        path.replace(target)
    except BaseException:
        _temporary.append(path)
        raise


def remove_temporaries() -> None:
    """Removes all temporary paths now, for a process that exits without unwinding."""
    for path in list(_temporary):
        remove(path)


def remove_if_abandoned(path: Path, lock_file: Path) -> None:
    """Removes `path` unless its owner is alive, and so still holds the lock on `lock_file`."""
    with suppress(OSError), lock_file.open("r+b") as file:
        if lock(file):
            remove(path)


def clear_workspaces(parent: Path, prefix: str) -> None:
    """Removes the workspaces left behind by killed runs."""
    with suppress(OSError):
        for folder in list(parent.glob(f"{prefix}*")):
            if folder not in _temporary and folder.lstat().st_uid == os.geteuid():
                remove_if_abandoned(folder, folder / OWNER_FILE)


@contextmanager
def workspace(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder that lasts for the block or, if the process is killed, until a `clear_workspaces`."""
    import tempfile

    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with temporary(folder), locked(unnamed := folder / f"{OWNER_FILE}.new"):  # Or a run could take it for abandoned.
        unnamed.rename(folder / OWNER_FILE)
        yield folder
