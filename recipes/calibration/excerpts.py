"""Evenly spaced excerpts of a text file. The rest of a large file is not read."""

import codecs
from pathlib import Path
from typing import BinaryIO

import numpy as np
import webencodings

from mxtile.formats.text import decode_text, read_text
from mxtile.system.errors import MxtileError

WHOLE_BYTES = 16 << 20
"""Up to this size a file is decoded whole, and so checked whole."""
UNIT_BYTES = 4
"""The most bytes that any encoding takes for a code point."""
CHARACTER_BYTES = 2 * UNIT_BYTES
"""The most bytes per decoded character, since CRLF becomes one character."""


def spread(total: int, pieces: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in np.linspace(0, total - size, pieces).astype(int).tolist()]


def _excerpt(file: BinaryIO, start: int, size: int, encoding: str, path: Path) -> str:
    """Decodes `size` characters, from the first whole character after byte `start`."""
    file.seek(start)
    data = file.read((size + 1) * CHARACTER_BYTES)
    for skipped in range(0, UNIT_BYTES, len(" ".encode(encoding))):
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(data[skipped:])
        except UnicodeDecodeError:
            continue
        return decode_text(text.encode(), path)[:size]
    raise MxtileError(f"{path} is not valid {encoding.upper()} after byte {start}; save it as UTF-8")


def read_excerpts(path: Path, pieces: int, size: int) -> str:
    """Joins `pieces` evenly spaced excerpts of `size` characters, or returns the whole text if that is no longer."""
    try:
        if path.is_file() and (total := path.stat().st_size) > max(WHOLE_BYTES, pieces * size * CHARACTER_BYTES):
            with path.open("rb") as file:
                encoding = webencodings.decode(file.read(UNIT_BYTES), "utf-8")[1].name
                places = spread(total // CHARACTER_BYTES, pieces, size)
                return "".join(_excerpt(file, at.start * CHARACTER_BYTES, size, encoding, path) for at in places)
    except OSError as error:
        raise MxtileError(f"cannot read {path}: {error.strerror}") from error
    text = read_text(path)
    return "".join(text[piece] for piece in spread(len(text), pieces, size)) if len(text) > pieces * size else text
