"""Turns a reply's tokens into text as they come, and ends it at a stop string."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from mxtile.formats.tokenizer.encoding import Detokenizer, Tokenizer
from mxtile.runtime.generation.stops import StopStrings


class Stopped(NamedTuple):
    stop: str | None
    """The user's stop string, or None for the template's."""
    dropped: int


class Text(Protocol):
    @property
    def stopped(self) -> Stopped | None: ...

    def add(self, token: int) -> str: ...

    def end(self, token: int | None) -> str: ...


class ReplyText:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        turn_ends: Sequence[str] = (),
        *,
        starts_text: bool = False,
        shows_special: bool = False,
        marks: Mapping[int, str] | None = None,
    ) -> None:
        """`starts_text` means a new text, not a continuation of the prompt. `marks` stand for some control tokens."""
        self._tokenizer, self._detokenizer = tokenizer, Detokenizer(tokenizer, starts_text)
        self._shows_special, self._marks = shows_special, marks or {}
        self._user_stops, self._stops = stops, StopStrings([*stops, *turn_ends])
        self._shown: deque[str] = deque()
        """What is shown for each of the letters that are held back."""

    @property
    def stopped(self) -> Stopped | None:
        found = self._stops.found
        return Stopped(found if found in self._user_stops else None, self._stops.dropped) if found else None

    def _release(self, text: str) -> str:
        return "".join(self._shown.popleft() for _ in text)

    def _add(self, text: str, shown: Iterable[str]) -> str:
        if self._stops.found:
            return ""
        self._shown.extend(shown)
        return self._release(self._stops.add(text))

    def add(self, token: int) -> str:
        """The text that can be shown now. A special token that is hidden counts only for stop strings that spell it."""
        text, special = self._detokenizer.add([token]), self._tokenizer.special_text(token)
        if (mark := self._marks.get(token)) and (spelled := text or special):
            return self._add(spelled, [*[""] * (len(spelled) - 1), mark])
        piece = self._add(text, text)
        if self._shows_special or any(special in stop for stop in self._user_stops):
            piece += self._add(special, special if self._shows_special else [""] * len(special))
        return piece

    def end(self, token: int | None) -> str:
        """The rest of a reply that has ended, at a stop token if there is one."""
        piece = ""
        if self._shows_special and token is not None:
            text = self._tokenizer.special_text(token) or self._detokenizer.add([token])
            piece = self._add(text, text)
        return piece + self._release(self._stops.flush())
