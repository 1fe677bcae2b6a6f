"""Tells whether files have been written to, without reading them."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mxtile.system.direct_reader import Version

SECOND = 10**9
FINE_TICK, COARSE_TICK = SECOND // 50, 2 * SECOND
"""How long a write may leave a file's timestamps unchanged, with and without sub-second resolution."""


def _changed_ns(path: Path, status: os.stat_result) -> int:
    if sys.platform == "win32":
        from mxtile.system.windows.files import changed_ns

        return changed_ns(path)
    else:
        return status.st_ctime_ns


def change_stamps(paths: Sequence[Path], opened: set[Version]) -> list[tuple[int, ...]] | None:
    """Each file's device, inode, size, mtime and ctime. Unlike mtime, ctime cannot be set back by a program.
    None if a path no longer leads to the file that was opened."""
    with suppress(OSError):
        found = {path: path.stat() for path in paths}
        if opened <= {Version(path, s.st_ino, s.st_size, s.st_mtime_ns) for path, s in found.items()}:
            return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, _changed_ns(p, s)) for p, s in found.items()]
    return None


def is_past_last_tick(stamps: Sequence[tuple[int, ...]]) -> bool:
    """Whether the last change is old enough that another write would change the timestamps."""
    return all(
        abs(time.time_ns() - changed) > (FINE_TICK if changed % SECOND else COARSE_TICK) for *_, changed in stamps
    )
