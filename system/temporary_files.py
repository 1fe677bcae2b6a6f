"""Temporary files and folders that do not outlast the next run, however this one ends."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

OWNER_FILE = "owner"

_temporary: list[Path] = []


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


def remove_if_abandoned(path: Path, lock: Path) -> None:
    """Removes `path` unless its owner still holds the file `lock`, which the system unlocks when that process dies."""
    with suppress(OSError), lock.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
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
    with temporary(folder), (unnamed := folder / f"{OWNER_FILE}.new").open("wb") as owner:
        with suppress(OSError):  # Without lock support, no other run can lock the folder to clear it either.
            fcntl.flock(owner, fcntl.LOCK_EX)
        unnamed.rename(folder / OWNER_FILE)
        yield folder
