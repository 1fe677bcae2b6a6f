"""Compares a GGUF with its checksums before it is used, and remembers that it passed until it changes."""

import logging
import os
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mxtile.formats.gguf.checksums import check_model
from mxtile.formats.gguf.spec import CHECKSUMS_KEY
from mxtile.formats.model import ModelFile
from mxtile.system.cache_folder import cache_root
from mxtile.system.direct_reader import Version
from mxtile.system.errors import MxtileError

FOLDER = "checked"
RECORDS = 1 << 16
"""The most record files in the folder. Two paths that hash to the same record are merely checked more often."""
SECOND = 10**9
FINE_TICK, COARSE_TICK = SECOND // 50, 2 * SECOND
"""How long a write may leave a file's timestamps unchanged, with and without sub-second resolution."""
NOTICEABLE_BYTES = 10**9

log = logging.getLogger(__name__)


def _record(model: ModelFile) -> Path:
    return cache_root() / FOLDER / f"{zlib.crc32(os.fsencode(model.parts[0].resolve())) % RECORDS:04x}"


def _file_stats(model: ModelFile) -> list[tuple[int, ...]] | None:
    """Each part's device, inode, size, mtime and ctime. Unlike mtime, ctime cannot be set back by a program.
    None if a path no longer leads to the file that was opened."""
    opened = {tensor.place.file for tensor in model.tensors.values() if tensor.place}
    with suppress(OSError):
        found = {path: path.stat() for path in model.parts}
        if opened <= {Version(path, s.st_ino, s.st_size, s.st_mtime_ns) for path, s in found.items()}:
            return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in found.values()]
    return None


def _is_past_last_tick(stats: Sequence[tuple[int, ...]]) -> bool:
    """Whether the last change is old enough that another write would change the timestamps."""
    return all(
        abs(time.time_ns() - changed) > (FINE_TICK if changed % SECOND else COARSE_TICK) for *_, changed in stats
    )


def require_intact(model: ModelFile) -> None:
    """Reads all of a GGUF that has checksums, unless that was done since it last changed."""
    if CHECKSUMS_KEY not in model.metadata:
        return
    stats = _file_stats(model)
    with suppress(OSError, MxtileError):
        if stats and _record(model).read_bytes() == repr(stats).encode():
            return
    if model.file_bytes() >= NOTICEABLE_BYTES:
        log.info("Checking %s against its checksums (once)", model.path)
    is_old_enough = stats is not None and _is_past_last_tick(stats)
    check_model(model)
    with suppress(OSError, MxtileError):  # Without a cache to write to, the file is checked each time.
        if is_old_enough and _file_stats(model) == stats:
            (record := _record(model)).parent.mkdir(parents=True, exist_ok=True)
            record.write_bytes(repr(stats).encode())


def forget_check(model: ModelFile) -> None:
    """Forgets that the file passed, for damage that came without a write, as from a failing disk."""
    with suppress(OSError, MxtileError):
        _record(model).unlink()
