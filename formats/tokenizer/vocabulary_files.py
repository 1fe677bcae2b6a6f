"""Reads whichever vocabulary a checkpoint has, as the content of a tokenizer.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mxtile.formats.text import read_json
from mxtile.formats.tokenizer.converted import SAVE_WITH_TRANSFORMERS
from mxtile.formats.tokenizer.file_names import OTHER_VOCABULARIES, SENTENCEPIECE_MODEL, TEKKEN, TIKTOKEN, TOKENIZER
from mxtile.formats.tokenizer.ranked_bytes import read_tekken, read_tiktoken
from mxtile.formats.tokenizer.sentencepiece_model import read_sentencepiece
from mxtile.system.errors import MxtileError

_READERS = {TEKKEN: read_tekken, SENTENCEPIECE_MODEL: read_sentencepiece, TIKTOKEN: read_tiktoken}


def read_vocabulary(folder: Path, settings: Mapping[str, Any]) -> tuple[Path, dict[str, Any], Mapping[str, Any]]:
    """The file, the tokenizer, and the file's defaults for `settings`, which are those of tokenizer_config.json."""
    if (path := folder / TOKENIZER).exists():
        return path, read_json(path), {}
    for name in OTHER_VOCABULARIES:
        if (path := folder / name).exists():
            return path, *_READERS[name](path, settings)
    raise MxtileError(
        f"{folder} has no {TOKENIZER}, nor any of {', '.join(OTHER_VOCABULARIES)}. Copy the base model's, "
        f"or {SAVE_WITH_TRANSFORMERS}"
    )
