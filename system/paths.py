"""Checks on the files of a downloaded folder, since an archive or a clone can hold any link or special file."""

import os
import stat
from pathlib import Path
from typing import BinaryIO

from mxtile.system.errors import MxtileError

CACHE_STORE = "blobs"
"""The Hugging Face cache keeps contents in a folder of this name, or one level below it."""


def require_regular(path: Path) -> None:
    """Refuses anything but a regular file, since reading a pipe or a device might never end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise MxtileError(f"{path} is not a regular file. Put the file itself there")


def open_regular(path: Path) -> BinaryIO:
    require_regular(path)
    return path.open("rb")


def require_inside(folder: Path, name: str) -> None:
    """Refuses a link out of `folder`, unless it leads into the Hugging Face cache or to a file of the same name."""
    home, parent, real = (Path(os.path.realpath(path)) for path in (folder, (folder / name).parent, folder / name))
    is_cached = CACHE_STORE in real.parts[-3:-1]
    if not parent.is_relative_to(home) or not (real.is_relative_to(home) or is_cached or real.name == Path(name).name):
        raise MxtileError(f"{folder / name} leads to {real}, outside its folder. If that is meant, copy the file in")
