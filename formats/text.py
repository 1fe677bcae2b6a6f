"""Reads text and JSON files in UTF-8, or in UTF-16 with a byte-order mark, with any line endings."""

import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import webencodings

from mxtile.formats import limits
from mxtile.system.errors import MxtileError
from mxtile.system.paths import require_regular

LFS_POINTER = "version https://git-lfs"
BLOCK_BYTES = 1 << 16


def _byte_blocks(file: BinaryIO) -> Iterator[bytes]:
    """Yields blocks up to the first short or empty one. Reading further would make a terminal need a second Ctrl-D."""
    while len(block := file.read(BLOCK_BYTES)) == BLOCK_BYTES:
        yield block
    yield block


def decode_blocks(
    file: BinaryIO, source: object, limit: limits.Limit | None = None, *, keep_line_ends: bool = False
) -> Iterator[str]:
    """The file's text, with no byte-order mark and with LF line ends. Errors name `source`."""
    decoder, lines = webencodings.IncrementalDecoder("utf-8", errors="strict"), 1
    line_ends = io.IncrementalNewlineDecoder(None, translate=not keep_line_ends)
    for number, block in enumerate(_byte_blocks(file)):
        is_last = len(block) < BLOCK_BYTES
        if limit:  # A pipe has no size to go by.
            limit.check(number * BLOCK_BYTES + len(block), source)
        try:
            text = decoder.decode(block, final=is_last)
        except UnicodeDecodeError as error:
            lines += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
            raise MxtileError(
                f"{source}: line {lines} is not valid {error.encoding.upper()} "
                f"(byte 0x{error.object[error.start]:02X}); save it as UTF-8"
            ) from error
        if "\0" in text:
            raise MxtileError(f"{source} holds zero bytes, so it is not text; if it should be, save it as UTF-8")
        lines += text.count("\n")
        yield line_ends.decode(text if number else text.lstrip("\ufeff"), final=is_last)


def decode_text(data: bytes, source: object) -> str:
    return "".join(decode_blocks(io.BytesIO(data), source))


def read_blocks(path: Path, limit: limits.Limit | None = None, *, keep_line_ends: bool = False) -> Iterator[str]:
    """A file's text, which is read as the blocks are taken."""
    try:
        with path.open("rb") as file:
            if limit:
                limit.check(path.stat().st_size, path)
            for number, block in enumerate(decode_blocks(file, path, limit, keep_line_ends=keep_line_ends)):
                if not number and block.startswith(LFS_POINTER):
                    raise MxtileError(
                        f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"
                    )
                yield block
    except OSError as error:
        raise MxtileError(f"cannot read {path}: {error.strerror}") from error


def lenient_lines(file: BinaryIO) -> Iterator[str]:
    """The file's lines. A byte that is not text becomes a surrogate, so that it spoils no line but its own."""
    decoder, rest = webencodings.IncrementalDecoder("utf-8", errors="surrogateescape"), list[str]()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    for block in _byte_blocks(file):
        first, *others = line_ends.decode(decoder.decode(block, final := len(block) < BLOCK_BYTES), final).split("\n")
        rest.append(first)
        for other in others:
            yield "".join(rest)
            rest = [other]
    yield from filter(None, ["".join(rest)])


def read_text(path: Path, limit: limits.Limit | None = None) -> str:
    return "".join(read_blocks(path, limit))


def without_last_line_feed(blocks: Iterable[str]) -> Iterator[str]:
    held = ""
    for block in filter(None, blocks):
        yield held + block.removesuffix("\n")
        held = "\n" * block.endswith("\n")


def _nesting(content: object) -> int:
    level, depth = [content], 0
    while level := [each for each in level if isinstance(each, (dict, list))]:  # A union of types is slower.
        level, depth = [part for each in level for part in (each.values() if type(each) is dict else each)], depth + 1
    return depth


def parse_json(text: str, source: object, *, any_depth: bool = False) -> dict[str, Any]:
    """A JSON object within the limits. With `any_depth`, which saves time, the caller expects RecursionError."""
    if len(text) > limits.JSON_VALUES.most:
        limits.JSON_VALUES.check(sum(map(text.count, ",[{")), source)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise MxtileError(
            f"{source} is not valid JSON (line {error.lineno}, column {error.colno}: {error.msg}); "
            "mend it or download it again"
        ) from error
    except (ValueError, RecursionError) as error:
        raise MxtileError(f"{source} holds JSON that is nested too deeply or has a number too long to read") from error
    if not isinstance(content, dict):
        raise MxtileError(f"{source} should hold a JSON object, but holds a {type(content).__name__}")
    if not any_depth:
        limits.NESTING.check(_nesting(content), source)
    return content


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in one of a model's files."""
    if path.exists():
        require_regular(path)
    return parse_json(read_text(path, limits.JSON_BYTES), path)


def optional_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if there is no such file."""
    return read_json(path) if path.exists() else {}
