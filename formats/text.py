"""Text and JSON files, however an editor saved them."""

import codecs
import json
from pathlib import Path
from typing import Any

from mxtile.formats.errors import MxtileError

LFS_POINTER = "version https://git-lfs"

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark shows in the zero halves of its ASCII characters.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if 8 * max(even, odd) > len(data) and 8 * min(even, odd) < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def decode_text(data: bytes, source: object, *, keep_line_ends: bool = False) -> str:
    """UTF-8, UTF-16 or UTF-32 as text, with no byte-order mark and with LF line ends. Errors name `source`."""
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise MxtileError(
            f"{source}: line {line} is not valid {encoding.upper()} (byte 0x{data[error.start]:02X}); save it as UTF-8"
        ) from error
    if "\0" in text:
        raise MxtileError(f"{source} holds zero bytes, so it is not text; if it should be, save it as UTF-8")
    text = text.lstrip("\ufeff")
    return text if keep_line_ends else text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, *, keep_line_ends: bool = False) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise MxtileError(f"cannot read {path}: {error.strerror}") from error
    text = decode_text(data, path, keep_line_ends=keep_line_ends)
    if text.startswith(LFS_POINTER):
        raise MxtileError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
    return text


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    text = read_text(path)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise MxtileError(
            f"{path} is not valid JSON (line {error.lineno}, column {error.colno}: {error.msg}); "
            "mend it or download it again"
        ) from error
    except (ValueError, RecursionError) as error:
        raise MxtileError(f"{path} holds JSON that is nested too deeply or has a number too long to read") from error
    if not isinstance(content, dict):
        raise MxtileError(f"{path} should hold a JSON object, but holds a {type(content).__name__}")
    return content


def optional_json(path: Path) -> dict[str, Any]:
    """As `read_json`, but empty if there is no such file."""
    return read_json(path) if path.exists() else {}
