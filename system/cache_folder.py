"""The per-user folder for what can be made again: compiled kernels, and records of the files that have been checked."""

import os
import sys
from pathlib import Path

from mxtile.system.errors import MxtileError


def cache_root() -> Path:
    if chosen := os.environ.get("MXTILE_CACHE"):
        return Path(chosen).absolute()
    usual = os.environ.get("LOCALAPPDATA") if sys.platform == "win32" else None
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or usual or Path.home() / ".cache").absolute() / "mxtile"
    except RuntimeError as error:  # As in a container that runs under a user without a name.
        raise MxtileError("there is no home folder for the kernel cache. Set MXTILE_CACHE to a folder") from error
