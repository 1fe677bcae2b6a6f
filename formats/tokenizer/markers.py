"""Control tokens in a text, and which of them a chat template wrote, as opposed to a user."""

import random
import re
import string
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate

Marked = Sequence[str]
"""Text and control tokens in turn, with text at both ends. What the text spells is text, whatever it looks like."""

Change = Callable[[str], str]


def joined(marked: Marked, text: Change = str, marker: Change = str) -> str:
    return "".join(marker(part) if place % 2 else text(part) for place, part in enumerate(marked))


class Markers:
    """A model's control tokens."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids

    def split(self, text: str) -> list[str]:
        """With every marker that `text` spells marked. As in a tokenizer, the leftmost wins, and then the longest."""
        present = sorted((marker for marker in self.ids if marker in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]


class _Tracer:
    def __init__(self, fill: Callable[[Change], str], markers: Markers) -> None:
        self._fill, self._split = fill, cache(markers.split)
        digits = set(string.digits) - {end for marker in markers.ids for end in (marker[0], marker[-1])}
        self._wedge = "".join(random.SystemRandom().choices(sorted(digits) if len(digits) > 4 else string.digits, k=30))
        """Digits, since no filter changes them, and only such as begin or end no marker."""
        self._parts = markers.split(fill(self._wedged))
        self._ends = list(accumulate(map(len, self._parts)))

    def _wedged(self, text: str, mask: Change = str) -> str:
        """With each marker split apart, so that the template does not act on it either."""
        return joined(self._split(text), mask, lambda marker: mask(marker[0]) + self._wedge + mask(marker[1:]))

    def _masked(self, letters: Collection[str], blot: str) -> dict[int, str] | None:
        """What stands in each marker's place once these letters are blotted out of the users' texts, in either case.

        None if the template then takes another course.
        """

        def mask(text: str) -> str:
            hit = (each for each in set(text) if any(case in letters for case in (each, each.lower(), each.upper())))
            return text.translate(dict.fromkeys(map(ord, hit), blot))

        try:
            probe = self._fill(lambda text: self._wedged(text, mask))
        except Exception:  # It may refuse a variable's value that is not among those it knows.
            return None
        if len(probe) != self._ends[-1]:
            return None
        return {place: probe[self._ends[place - 1] : self._ends[place]] for place in range(1, len(self._parts), 2)}

    def _forged(self) -> Iterator[int]:
        """The places of markers with a letter that comes from a user. One probe finds all, as a rule."""
        letters = {letter for marker in self._parts[1::2] for letter in marker if not letter.isspace()}
        blot = next(letter for letter in map(chr, range(ord("~"), 0x110000)) if letter not in letters)
        for masked in (letters, *map(set, letters)):
            if (found := self._masked(masked, blot)) is not None:
                yield from (place for place, text in found.items() if blot in text)
                if masked is letters and all(blot in text or text == self._parts[at] for at, text in found.items()):
                    return

    def marked(self) -> list[str]:
        forged, parts = set(self._forged()), self._parts[:1]
        for place in range(1, len(self._parts), 2):
            marker, text = self._parts[place : place + 2]
            if place in forged:
                parts[-1] += marker + text
            else:
                parts += [marker, text]
        return [part.replace(self._wedge, "") for part in parts]


def own_markers(fill: Callable[[Change], str], markers: Markers) -> Marked:
    """What a template writes, with only the markers that are wholly its own marked.

    `fill` renders it with every user's text put through a function. Templates trim, cut and join such texts, and put
    markers together from pieces, so a marker's origin is found by trial: it is forged if it changes with those texts.
    """
    return _Tracer(fill, markers).marked()
