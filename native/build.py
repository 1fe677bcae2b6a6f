"""Compiles C with zig on first use, into a per-user cache.

An entry is a folder named after a hash of its sources and flags and after the compiler's version. It is built beside
its place and renamed into it, so nobody sees half of one, and processes or threads that start at once all end up with a
whole one.
"""

import atexit
import errno
import hashlib
import importlib.util
import logging
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from mxtile.system.cache_folder import cache_root
from mxtile.system.child_processes import run_child
from mxtile.system.errors import MxtileError
from mxtile.system.temporary_files import clear_workspaces, locked, rename, temporary, workspace
from mxtile.system.threads import default_threads

SOURCE_ROOT = Path(__file__).parent
WARNINGS = ("-std=gnu11", "-Wall", "-Wextra", "-Werror")
CHECKSUM_FILE, REPAIR_LOCK = "checksum", "repair.lock"
WORKSPACE_PREFIX = "building-"
DISK_FULL = re.compile("no ?space ?left|diskquota|quota exceeded", re.IGNORECASE)
"""The ways that zig and LLVM report a full disk."""
MOST_COMPILERS = 8
MIN_FREE_BYTES = 8 << 20
"""A failure with fewer bytes free counts as a full disk, on which zig may crash without a message."""

log = logging.getLogger(__name__)
_workspaces: dict[Path, Path] = {}
_workspaces_lock = threading.Lock()
_compilers = threading.Semaphore(min(default_threads(), MOST_COMPILERS))
"""Libraries are built in parallel, and so are the files of each."""


class BuildFailure(MxtileError):
    """Kernels are missing and cannot be made."""


def zig_folder() -> Path | None:
    spec = importlib.util.find_spec("ziglang")
    return Path(spec.origin).parent if spec and spec.origin else None


def zig_version() -> str | None:
    """The installed ziglang's version, from its folder's name: importlib.metadata would add to every start."""
    if (folder := zig_folder()) is None:
        return None
    records = sorted(folder.parent.glob("ziglang-*.dist-info"))
    return records[-1].stem.removeprefix("ziglang-") if records else "unknown"


def _workspace(root: Path) -> Path:
    """This process's own folder in the cache, which its threads share."""
    with _workspaces_lock:
        if root not in _workspaces or not _workspaces[root].is_dir():  # The user may have emptied the cache.
            root.mkdir(parents=True, exist_ok=True)
            atexit.register((stack := ExitStack()).close)
            _workspaces[root] = stack.enter_context(workspace(root, WORKSPACE_PREFIX))
        return _workspaces[root]


def zig(*arguments: str | Path) -> None:
    """Runs zig. It links cached objects unchecked, even empty ones, so by default its cache ends with the process."""
    own, folder = _workspace(cache_root()), zig_folder()
    assert folder is not None
    objects = os.environ.get("ZIG_GLOBAL_CACHE_DIR") or str(own / "zig")
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": objects, "ZIG_LOCAL_CACHE_DIR": objects}
    with _compilers:
        done = run_child([str(folder / "zig"), *map(str, arguments)], environment)
    if done.returncode:
        if DISK_FULL.search(done.stderr) or shutil.disk_usage(own).free < MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        said = done.stderr.strip()[-4000:] or f"it ended with status {done.returncode}"
        raise BuildFailure(f"zig could not compile the kernels:\n{said}")


def _digest(paths: Sequence[Path], words: Sequence[str] = ()) -> str:
    digest = hashlib.sha256("\0".join(words).encode())
    for path in paths:
        digest.update(f"\0{path.name}\0".encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _checksum(entry: Path) -> str:
    return _digest(sorted(path for path in entry.iterdir() if path.is_file() and path.name != CHECKSUM_FILE))


def _is_intact(entry: Path) -> bool:
    try:
        return (entry / CHECKSUM_FILE).read_bytes() == _checksum(entry).encode()
    except OSError:
        return False


@dataclass(frozen=True)
class Artifact:
    """Something that zig builds."""

    name: str
    inputs: Sequence[Path]
    """Every file that the result depends on, headers included."""
    flags: Sequence[str]
    make: Callable[[Path], None]
    """Writes the result's files into the folder it is given."""

    def _stem(self) -> str:
        return f"{self.name}-{_digest(self.inputs, self.flags)}-zig"

    def cached(self) -> Path | None:
        """The entry's folder, if it exists and is intact. Without zig, a build by any zig version is accepted."""
        candidates = cache_root().glob(self._stem() + (zig_version() or "*"))
        return next((entry for entry in sorted(candidates) if _is_intact(entry)), None)

    def get(self) -> Path:
        """The entry's folder, built now if need be."""
        clear_workspaces(cache_root(), WORKSPACE_PREFIX)
        if entry := self.cached():
            return entry
        version = zig_version()
        if version is None:
            raise BuildFailure(f"the {self.name} kernels are not in {cache_root()}; install ziglang to build them")
        entry = cache_root() / (self._stem() + version)
        try:
            self._build(entry)
        except OSError as error:
            remedy = "Make room, or set" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Set"
            raise BuildFailure(
                f"cannot write the kernel cache {cache_root()}: {error.strerror}. "
                f"{remedy} MXTILE_CACHE to a writable folder"
            ) from error
        return entry

    def _build(self, entry: Path) -> None:
        with temporary(scratch := Path(tempfile.mkdtemp(dir=_workspace(entry.parent)))):
            reason = "the cached ones are damaged" if (is_repair := os.path.lexists(entry)) else "once"
            log.info("Compiling the %s kernels with zig into %s (%s)", self.name, entry.parent, reason)
            fresh = scratch / "fresh"
            fresh.mkdir()
            self.make(fresh)
            (fresh / CHECKSUM_FILE).write_text(_checksum(fresh), "ascii")
            if is_repair:
                with locked(entry.parent / REPAIR_LOCK):  # Or an entry just rebuilt, and in use, could be moved away.
                    if os.path.lexists(entry) and not _is_intact(entry):
                        entry.rename(scratch / "damaged")
            try:
                rename(fresh, entry)
            except OSError:
                if not _is_intact(entry):  # Otherwise another process got there first.
                    raise
