"""Finds control tokens in a text, and tells those that a chat template wrote from those that a user typed."""

import random
import re
import string
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

Segments = Sequence[str]
"""Alternating text and control tokens, with text at both ends. A text segment is never parsed for control tokens."""

Transform = Callable[[str], str]


def joined(segments: Segments, text: Transform = str, token: Transform = str) -> str:
    return "".join(token(part) if place % 2 else text(part) for place, part in enumerate(segments))


def concatenated(*parts: Segments) -> Segments:
    whole = [""]
    for first, *rest in parts:
        whole[-1:] = whole[-1] + first, *rest
    return whole


class ControlTokens(NamedTuple):
    ids: Mapping[str, int]

    def split(self, text: str) -> list[str]:
        """Splits `text` at every control token. As in a tokenizer, the leftmost match wins, and then the longest."""
        present = sorted((token for token in self.ids if token in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]


class _Tracer:
    def __init__(self, render: Callable[[Transform], str], control: ControlTokens) -> None:
        self._render, self._split = render, cache(control.split)
        digits = set(string.digits) - {end for token in control.ids for end in (token[0], token[-1])}
        self.separator = "".join(random.SystemRandom().choices([*digits] if len(digits) > 4 else string.digits, k=30))
        """A random separator: digits, which no jinja filter changes, avoiding any that begin or end a control token."""
        self.parts = control.split(render(self._separated))
        self._ends = list(accumulate(map(len, self.parts)))

    def _separated(self, text: str, mask: Transform = str) -> str:
        """Inserts the separator into each control token in `text`, so that the template does not act on it either."""
        return joined(self._split(text), mask, lambda token: mask(token[0]) + self.separator + mask(token[1:]))

    def _masked(self, letters: Collection[str], mask_char: str) -> dict[int, str] | None:
        """The text at each control token's position after `letters`, in either case, are masked in the users' texts.

        None if masking makes the template fail or changes the length of its output.
        """

        def mask(text: str) -> str:
            hit = (each for each in set(text) if any(case in letters for case in (each, each.lower(), each.upper())))
            return text.translate(dict.fromkeys(map(ord, hit), mask_char))

        try:
            probe = self._render(lambda text: self._separated(text, mask))
        except Exception:  # It may refuse a variable's value that is not among those it knows.
            return None
        if len(probe) != self._ends[-1]:
            return None
        return {place: probe[self._ends[place - 1] : self._ends[place]] for place in range(1, len(self.parts), 2)}

    def injected(self) -> Iterator[int]:
        """The indices of control tokens with a character from a user's text. One probe usually finds them all."""
        letters = {letter for token in self.parts[1::2] for letter in token if not letter.isspace()}
        mask_char = next(letter for letter in map(chr, range(ord("~"), 0x110000)) if letter not in letters)
        for masked in (letters, *map(set, letters)):
            if (found := self._masked(masked, mask_char)) is not None:
                yield from (place for place, text in found.items() if mask_char in text)
                if masked is letters and all(mask_char in text or text == self.parts[at] for at, text in found.items()):
                    return


def template_segments(render: Callable[[Transform], str], control: ControlTokens) -> Segments:
    """The rendered template, split only at the control tokens that the template alone wrote.

    `render` puts every user's text through a function first. Templates trim, cut and join such texts, and put control
    tokens together from pieces, so a token's origin is found by trial: it was injected if it changes with those texts.
    """
    tracer = _Tracer(render, control)
    injected, segments = set(tracer.injected()), tracer.parts[:1]
    for place in range(1, len(tracer.parts), 2):
        token, text = tracer.parts[place : place + 2]
        if place in injected:
            segments[-1] += token + text
        else:
            segments += [token, text]
    return [segment.replace(tracer.separator, "") for segment in segments]
