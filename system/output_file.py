"""Output files that appear whole or not at all."""

import errno
import itertools
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from mxtile.system.errors import MxtileError
from mxtile.system.file_io import open_no_follow, sync
from mxtile.system.mapping import close_unused
from mxtile.system.temporary_files import lock, rename_temporary, temporary

if sys.platform == "win32":
    from mxtile.system.windows import files as windows

PRIVATE = 0o600
"""The mode of a file while it is written to replace one that others may not be allowed to read."""


@contextmanager
def _explained(path: Path, flag: str = "-o") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Make room, or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose"
        raise MxtileError(f"cannot write {path}: {error.strerror}. {remedy} another place with {flag}") from error


def destination(path: Path) -> Path:
    """The path to write. If the output is a symbolic link, the link stays and its target is replaced."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _check_name(path: Path, *, force: bool, inputs: Iterable[Path] = (), flag: str) -> None:
    with _explained(path, flag):
        with suppress(FileNotFoundError, NotADirectoryError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise MxtileError(f"{path} is not a regular file. Name a file with {flag}")
            if any(source.exists() and path.samefile(source) for source in inputs):
                raise MxtileError(f"{path} is one of the input files. Choose another output with {flag}")
        folder = destination(path).parent
        if not folder.is_dir():
            raise MxtileError(f"cannot write {path}: there is no folder {folder}. Create it first")
        if not os.access(folder, os.W_OK):
            raise MxtileError(f"cannot write {path}: its folder is read-only. Choose another place with {flag}")
    if os.path.lexists(path) and not force:
        raise MxtileError(f"{path} already exists. Replace it with --force, or choose another output with {flag}")


def check_output(path: Path, *, force: bool, inputs: Iterable[Path] = (), flag: str = "-o") -> None:
    """Refuses a path that `atomic_output` would refuse, so that callers can do so before long work."""
    _check_name(path, force=force, inputs=inputs, flag=flag)
    if sys.platform == "win32" and path.exists():
        if not os.access(path, os.W_OK):
            raise MxtileError(f"{path} is marked read-only. Clear that, or choose another output with {flag}")
        close_unused()
        if windows.is_in_use(path):
            raise MxtileError(f"{path} is open in some program. Close it there, or choose another output with {flag}")


def _make_private(partial: Path, replaced: Path) -> None:
    """A killed run may have left the file with a wider mode. Windows has no modes, so it gets its final access list."""
    with suppress(OSError):
        if sys.platform == "win32":
            windows.copy_access_list(replaced, partial)
        else:
            partial.chmod(PRIVATE)


def _take_name(partial: Path, target: Path) -> None:
    """Windows cannot replace a file that some program has opened meanwhile. The work is then kept beside it."""
    try:
        rename_temporary(partial, target)
    except PermissionError as error:
        if sys.platform != "win32":
            raise
        names = (target.with_stem(f"{target.stem}.new{number or ''}") for number in itertools.count())
        rename_temporary(partial, kept := next(name for name in names if not os.path.lexists(name)))
        raise MxtileError(f"cannot replace {target}, which is open in some program. The new file is {kept}") from error


def _inherit_access(partial: Path, replaced: Path) -> None:
    """The new file gets the old one's owner, group, mode and access lists, as far as this user may give them."""
    if sys.platform == "win32":
        return _make_private(partial, replaced)
    old = replaced.stat()
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.chown(partial, owner, group)
    with suppress(OSError):  # Some file systems have no modes.
        shutil.copystat(replaced, partial)
        os.utime(partial)
        if partial.stat().st_gid != old.st_gid:
            partial.chmod(old.st_mode & ~stat.S_IRWXG)


def _check_room(path: Path, size: int, flag: str = "-o") -> None:
    if (free := shutil.disk_usage(destination(path).parent).free) < size:
        raise MxtileError(
            f"{path} needs {size / 1e6:.1f} MB, and its disk has {free / 1e6:.1f} MB free. "
            f"Make room, or choose another place with {flag}"
        )


def _lock(file: BinaryIO, partial: Path) -> bool:
    """Locks `partial`; False if another run holds it, or has just finished and renamed it since we opened it."""
    with suppress(OSError):  # Some network mounts have no locks.
        if not lock(file):
            return False
    return partial.exists() and os.path.samestat(os.fstat(file.fileno()), partial.stat())


@contextmanager
def atomic_output(
    path: Path, size: int, *, force: bool, inputs: Iterable[Path] = (), flag: str = "-o", only_if_written: bool = False
) -> Iterator[BinaryIO]:
    """A file of about `size` bytes that takes its name only when the block ends without an exception.

    Until then it is `.NAME.partial` beside it, locked. What a killed run left there is taken over by the next.
    With `only_if_written`, a file that stays empty has served as a lock, and replaces nothing.
    """
    check_output(path, force=force, inputs=inputs, flag=flag)
    target = destination(path)
    partial, mode = target.with_name(f".{target.name}.partial"), PRIVATE if target.exists() else 0o666
    with _explained(path, flag), open_no_follow(partial, create=True, mode=mode) as file:
        if not _lock(file, partial):
            raise MxtileError(f"another run is writing {path}. Wait for it, or choose another output with {flag}")
        with temporary(partial):
            file.truncate(0)
            if mode == PRIVATE:
                _make_private(partial, target)
            _check_room(path, size, flag)
            yield file
            sync(file)
            if only_if_written and not os.fstat(file.fileno()).st_size:
                return
            _check_name(path, force=force, flag=flag)
            if target.exists():
                _inherit_access(partial, target)
            _take_name(partial, target)


@contextmanager
def scratch_file(beside: Path, room: int) -> Iterator[BinaryIO]:
    """A file without a name, which no crash can leave behind, on the disk of an output that needs `room` in all."""
    close_unused()  # An earlier one may still take room.
    with _explained(beside):
        _check_room(beside, room)
        with tempfile.TemporaryFile(dir=destination(beside).parent) as file:
            opened: Any = file  # On Windows it is a wrapper.
            yield opened
            # A mapping would keep the space in use. Not after an exception, when other threads may still read one.
            if sys.platform != "win32":  # It refuses to cut a mapped file.
                file.truncate(0)
