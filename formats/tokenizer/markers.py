"""Finds control tokens (markers) in a text, and tells those that a chat template wrote from those that a user did."""

import random
import re
import string
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate

Marked = Sequence[str]
"""Alternating text and control tokens, with text at both ends. A text part is never parsed for control tokens."""

Change = Callable[[str], str]


def joined(marked: Marked, text: Change = str, marker: Change = str) -> str:
    return "".join(marker(part) if place % 2 else text(part) for place, part in enumerate(marked))


class Markers:
    """A model's control tokens."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids

    def split(self, text: str) -> list[str]:
        """Splits `text` at every control token. As in a tokenizer, the leftmost match wins, and then the longest."""
        present = sorted((marker for marker in self.ids if marker in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]


class _Tracer:
    def __init__(self, fill: Callable[[Change], str], markers: Markers) -> None:
        self._fill, self._split = fill, cache(markers.split)
        digits = set(string.digits) - {end for marker in markers.ids for end in (marker[0], marker[-1])}
        self._separator = "".join(
            random.SystemRandom().choices(sorted(digits) if len(digits) > 4 else string.digits, k=30)
        )
        """A random separator: digits, which no jinja filter changes, avoiding any that begin or end a marker."""
        self._parts = markers.split(fill(self._separated))
        self._ends = list(accumulate(map(len, self._parts)))

    def _separated(self, text: str, mask: Change = str) -> str:
        """Inserts the separator into each marker in `text`, so that the template does not act on it either."""
        return joined(self._split(text), mask, lambda marker: mask(marker[0]) + self._separator + mask(marker[1:]))

    def _masked(self, letters: Collection[str], mask_char: str) -> dict[int, str] | None:
        """The text at each marker's position after `letters`, in either case, are masked in the users' texts.

        None if masking makes the template fail or changes the length of its output.
        """

        def mask(text: str) -> str:
            hit = (each for each in set(text) if any(case in letters for case in (each, each.lower(), each.upper())))
            return text.translate(dict.fromkeys(map(ord, hit), mask_char))

        try:
            probe = self._fill(lambda text: self._separated(text, mask))
        except Exception:  # It may refuse a variable's value that is not among those it knows.
            return None
        if len(probe) != self._ends[-1]:
            return None
        return {place: probe[self._ends[place - 1] : self._ends[place]] for place in range(1, len(self._parts), 2)}

    def _forged(self) -> Iterator[int]:
        """The indices of markers that contain a character from a user's text. One probe usually finds them all."""
        letters = {letter for marker in self._parts[1::2] for letter in marker if not letter.isspace()}
        mask_char = next(letter for letter in map(chr, range(ord("~"), 0x110000)) if letter not in letters)
        for masked in (letters, *map(set, letters)):
            if (found := self._masked(masked, mask_char)) is not None:
                yield from (place for place, text in found.items() if mask_char in text)
                if masked is letters and all(
                    mask_char in text or text == self._parts[at] for at, text in found.items()
                ):
                    return

    def marked(self) -> list[str]:
        forged, parts = set(self._forged()), self._parts[:1]
        for place in range(1, len(self._parts), 2):
            marker, text = self._parts[place : place + 2]
            if place in forged:
                parts[-1] += marker + text
            else:
                parts += [marker, text]
        return [part.replace(self._separator, "") for part in parts]


def own_markers(fill: Callable[[Change], str], markers: Markers) -> Marked:
    """The rendered template, in which only the control tokens that the template alone wrote are marked.

    `fill` renders it with every user's text put through a function. Templates trim, cut and join such texts, and put
    markers together from pieces, so a marker's origin is found by trial: it is forged if it changes with those texts.
    """
    return _Tracer(fill, markers).marked()
