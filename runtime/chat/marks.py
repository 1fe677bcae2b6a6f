"""In the texts of this package a control token is one character, its *mark*: a surrogate, which no decoded text has."""

import re

from mxtile.formats.tokenizer.control_tokens import ControlTokens, Segments, joined

ID_LENGTH = 9
"""Mistral's templates insist on call ids of nine letters and digits."""
ID_MARK = "\ud800"
"""Stands for any character of an id that the model writes."""
NUMBER_MARK = "\ud801"
"""Stands for all the digits of the number that a model gives a call."""
MARK = re.compile("([\ud802-\udfff])")
TAG = re.compile(r"[\ud802-\udfff]|<[^<>]+>|\[[A-Z_]+\]")


class Marks:
    """The marks of the control tokens that a model's syntax uses."""

    def __init__(self, control: ControlTokens) -> None:
        self.control = control
        self.tokens: dict[str, str] = {}
        """Each mark's control token."""

    def _mark(self, token: str) -> str:
        known = (mark for mark, text in self.tokens.items() if text == token)
        self.tokens[mark := next(known, chr(ord(NUMBER_MARK) + 1 + len(self.tokens)))] = token
        return mark

    def marked(self, text: str) -> str:
        return joined(self.control.split(text), token=self._mark)

    def segments(self, marked: str) -> Segments:
        return [self.tokens[part] if place % 2 else part for place, part in enumerate(MARK.split(marked))]

    def spelled(self, marked: str) -> str:
        return joined(self.segments(marked))

    def id_of(self, mark: str) -> int:
        return self.control.ids[self.tokens[mark]]
