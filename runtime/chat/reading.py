"""Reads a text that comes in pieces. Each way to read is a generator, which yields when it needs the next piece."""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

from mxtile.runtime.chat.marks import ID_MARK, MARK

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]


class Ended(Exception):
    """The text has ended, or has left the syntax."""


def _agrees(text: str, literal: str) -> bool:
    """Whether the two are the same as far as both go."""
    return all(wanted in (letter, ID_MARK) for letter, wanted in zip(text, literal, strict=False))


def first_part(literal: str) -> str:
    """Its first mark, or the text before that. This alone ends a free text, as it does in the grammar."""
    return MARK.split(literal)[0] or literal[0]


class Reader:
    def __init__(self) -> None:
        self.buffer, self.is_last = "", False

    def take(self, count: int) -> str:
        taken, self.buffer = self.buffer[:count], self.buffer[count:]
        return taken

    def more(self) -> Reading[None]:
        if self.is_last:
            raise Ended
        yield

    def skip_space(self) -> Reading[None]:
        while not self.buffer.strip():
            yield from self.more()
        self.buffer = self.buffer.lstrip()

    def ahead(self, literals: Iterable[str], after_space: bool = False) -> Reading[str | None]:
        """The longest of the literals that comes next, without taking it."""
        while True:
            text = self.buffer.lstrip() if after_space else self.buffer
            literals = [literal for literal in literals if _agrees(text, literal)]
            if self.is_last or all(len(literal) <= len(text) for literal in literals):
                return max((literal for literal in literals if len(literal) <= len(text)), key=len, default=None)
            yield

    def accept(self, literals: Iterable[str]) -> Reading[str | None]:
        """Takes the longest of the literals that comes next, if any does."""
        self.take(len((found := (yield from self.ahead(literals))) or ""))
        return found

    def expect(self, *literals: str | None) -> Reading[str]:
        if (found := (yield from self.accept(literal for literal in literals if literal is not None))) is None:
            raise Ended
        return found

    def match(self, pattern: str) -> Reading[re.Match[str]]:
        """Takes what the pattern matches, once it does."""
        while not (found := re.match(pattern, self.buffer, re.DOTALL)):
            yield from self.more()
        self.take(found.end())
        return found

    def through(self, endings: Sequence[str], emit: Emit, trims: bool = True) -> Reading[str]:
        """Passes on the text before the first ending, and takes that too. If it `trims`, space before it is dropped."""
        starts = [ending[:length] for ending in endings for length in range(1, len(ending))]
        while not (found := [(self.buffer.index(ending), ending) for ending in endings if ending in self.buffer]):
            held = max((len(start) for start in starts if self.buffer.endswith(start)), default=0)
            safe = self.buffer[: len(self.buffer) - held]
            emit(self.take(len(self.buffer if self.is_last else safe.rstrip() if trims and endings else safe)))
            yield from self.more()
        at, ending = min(found)
        emit(self.take(at).rstrip() if trims else self.take(at))
        return self.take(len(ending))
