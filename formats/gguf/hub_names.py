"""A GGUF that is named as ORG/REPO/FILE.gguf on Hugging Face."""

import os
import re
from pathlib import Path

from mxtile.formats.gguf.reader import part_names

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf)", re.ASCII)


def is_on_hub(path: Path) -> bool:
    """A path whose first folder exists here is never looked up, so that a mistyped local name stays on this machine."""
    return bool(_NAME.fullmatch(path.as_posix())) and ".." not in path.parts and not os.path.lexists(path.parts[0])


def local_gguf(path: Path) -> Path:
    """The path itself, or the downloaded file if it names one on Hugging Face. A split file is fetched whole."""
    if not is_on_hub(path):
        return path
    from mxtile.formats.checkpoint.hub import fetch_files

    owner, repository, *folders, name = path.parts
    return fetch_files(f"{owner}/{repository}", ["/".join([*folders, part]) for part in part_names(name)])
