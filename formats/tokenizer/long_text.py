"""Tokenizes a long text a window at a time, so that time and memory are spent only on the tokens that are used."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

WINDOW = 3 << 14
"""Characters from one window to the next. A tokenizer takes some 35 bytes for each."""
OVERLAP = 3 << 9
"""WINDOW and OVERLAP are multiples of 3 and 512, so runs of digits or of one character split alike in each window."""

Encode = Callable[[str], list[int]]


def _common_prefix(first: Iterable[int], second: Iterable[int]) -> int:
    return sum(takewhile(bool, (one == other for one, other in zip(first, second, strict=False))))


class _Window(NamedTuple):
    start: int
    replaced: int
    """How many of the previous window's last ids this window replaces."""
    skipped: int
    """How many of this window's first ids are dropped, because the previous window has them."""
    ids: list[int]


def _next_window(encode: Encode, text: str, end: int, ids: Sequence[int]) -> _Window | None:
    """The window that follows `ids`, which reach to `end`, if they can be joined.

    They are joined at a token of their overlap that neither the text before nor the text after has changed.
    """
    for start in range(end - OVERLAP, end - 3 * OVERLAP // 2, -1):
        overlap = encode(text[start:end])
        if 2 * (as_before := _common_prefix(reversed(overlap), reversed(ids))) >= len(overlap):
            following = encode(text[start : start + WINDOW + OVERLAP])
            as_after = _common_prefix(overlap, following)
            is_joined = as_before + as_after > len(overlap)
            return _Window(start, len(overlap) - as_after, as_after, following[as_after:]) if is_joined else None
    return None


def encode_blocks(encode: Encode, blocks: Iterable[str]) -> Iterator[list[int]]:
    """The ids that `encode` gives for the blocks joined, in runs. Blocks are taken only as they are needed."""
    blocks = (block[start : start + WINDOW] for block in blocks for start in range(0, len(block), WINDOW))
    text, size, given = "", WINDOW + OVERLAP, 0
    ids: list[int] | None = None  # The ids of text[:size] that have not been yielded yet.
    while True:
        while len(text) <= size + WINDOW and (block := next(blocks, None)) is not None:
            text += block
        if ids is None:
            ids = encode(text[:size])[given:]
        if len(text) <= size:
            yield ids
            return
        if window := _next_window(encode, text, size, ids):
            yield ids[: len(ids) - window.replaced]
            text, size, given, ids = text[window.start :], WINDOW + OVERLAP, window.skipped, window.ids
        else:
            size, ids = 2 * size, None
