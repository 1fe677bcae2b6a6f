"""Compiles C with zig on first use, into a per-user cache.

An entry is a folder named after a hash of its sources and flags and after the compiler's version. It is built beside
its place and renamed into it, so a process never sees half of one, and two that start at once both end up with a
whole one.
"""

import hashlib
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mxtile.formats.errors import MxtileError

SOURCE_ROOT = Path(__file__).parent
WARNINGS = ("-std=gnu11", "-Wall", "-Wextra", "-Werror")
CHECKSUM_FILE = "checksum"

log = logging.getLogger(__name__)


def cache_root() -> Path:
    if chosen := os.environ.get("MXTILE_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "mxtile"


def zig_version() -> str | None:
    """The installed ziglang's version, from its folder's name: importlib.metadata would add to every start."""
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        return None
    records = sorted(Path(spec.origin).parents[1].glob("ziglang-*.dist-info"))
    return records[-1].stem.removeprefix("ziglang-") if records else "unknown"


def zig(*arguments: str | Path) -> None:
    import subprocess

    private_cache = str(cache_root() / "zig")
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": private_cache, "ZIG_LOCAL_CACHE_DIR": private_cache}
    command = [sys.executable, "-m", "ziglang", *map(str, arguments)]
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise MxtileError(f"zig could not compile the kernels:\n{done.stderr.strip()[-4000:]}")


def _digest(paths: Sequence[Path], words: Sequence[str] = ()) -> str:
    digest = hashlib.sha256("\0".join(words).encode())
    for path in paths:
        digest.update(f"\0{path.name}\0".encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _checksum(entry: Path) -> str:
    return _digest(sorted(path for path in entry.iterdir() if path.is_file() and path.name != CHECKSUM_FILE))


def _is_whole(entry: Path) -> bool:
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
    companions: Sequence["Artifact"] = ()
    """What else a machine that uses this will want, when a cache is filled ahead of time."""

    def _stem(self) -> str:
        return f"{self.name}-{_digest(self.inputs, self.flags)}-zig"

    def cached(self) -> Path | None:
        """The entry's folder, if it is there and whole. Without zig, the work of any version of it will do."""
        candidates = cache_root().glob(self._stem() + (zig_version() or "*"))
        return next((entry for entry in sorted(candidates) if _is_whole(entry)), None)

    def get(self) -> Path:
        """The entry's folder, built now if need be."""
        if entry := self.cached():
            return entry
        version = zig_version()
        if version is None:
            raise MxtileError(f"the {self.name} kernels are not in {cache_root()}; install ziglang to build them")
        entry = cache_root() / (self._stem() + version)
        log.info("Compiling the %s kernels with zig into %s (once)", self.name, cache_root())
        try:
            self._build(entry)
        except OSError as error:
            raise MxtileError(
                f"cannot write the kernel cache {cache_root()}: {error.strerror}. Set MXTILE_CACHE to a writable folder"
            ) from error
        return entry

    def get_with_companions(self) -> Path:
        for companion in self.companions:
            companion.get()
        return self.get()

    def _build(self, entry: Path) -> None:
        import tempfile

        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent, prefix="building-") as workspace:
            fresh = Path(workspace) / "fresh"
            fresh.mkdir()
            self.make(fresh)
            (fresh / CHECKSUM_FILE).write_text(_checksum(fresh))
            try:
                if entry.exists() and not _is_whole(entry):
                    entry.rename(Path(workspace) / "damaged")
                fresh.rename(entry)
            except OSError:
                if not _is_whole(entry):  # Otherwise another process got there first.
                    raise
