"""A GGUF that is named as ORG/REPO/FILE.gguf on Hugging Face."""

import os
import re
from pathlib import Path

from mxtile.formats.gguf.reader import part_names

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf)", re.ASCII)


def model_path(word: str) -> Path:
    """A model's name as a path. `Path` drops a leading ./, so such a name is made absolute if it would be looked up."""
    return Path(word).absolute() if word.startswith(".") and is_on_hub(Path(word)) else Path(word)


def is_on_hub(path: Path) -> bool:
    """A path whose first folder exists here is never looked up."""
    return bool(_NAME.fullmatch(path.as_posix())) and ".." not in path.parts and not os.path.lexists(path.parts[0])


def local_gguf(path: Path) -> Path:
    """The path itself, or the downloaded file if it names one on Hugging Face. A split file is fetched whole."""
    if not is_on_hub(path):
        return path
    from mxtile.formats.checkpoint.hub import fetch_files

    owner, repository, *folders, name = path.parts
    return fetch_files(f"{owner}/{repository}", ["/".join([*folders, part]) for part in part_names(name)])
