"""A grammar in llguidance's Lark, as its rules are added."""

import json
import re
from collections.abc import Iterable
from typing import Any

from mxtile.runtime.chat.marks import ID_LENGTH, ID_MARK, MARK, NUMBER_MARK, Marks

_TERMINALS = {"TEXT": "/(?s:.*)/", "SPACE": r"/\s{1,4}/"}
_NOT_TEXT = re.compile(f"({ID_MARK}+|[{NUMBER_MARK}-\udfff])")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


class Rules:
    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self.bodies: dict[str, str] = dict(_TERMINALS)
        self._nested: dict[str, str] = {}
        """The names of other grammars, by their JSON."""

    def add(self, body: str, options: str = "") -> str:
        self.bodies[(name := f"rule{len(self.bodies)}") + options] = body
        return name

    def nest(self, grammar: dict[str, Any]) -> str:
        return "@" + self._nested.setdefault(json.dumps(grammar), f"nested{len(self._nested)}")

    def literal(self, text: str) -> str:
        def term(part: str) -> str:
            if MARK.fullmatch(part):
                return f"<[{self._marks.id_of(part)}]>"
            if part == NUMBER_MARK:
                return "/[0-9]{1,9}/"
            return f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/" if ID_MARK in part else json.dumps(part, ensure_ascii=False)

        return " ".join(map(term, filter(None, _NOT_TEXT.split(text)))) or '""'

    def any_of(self, texts: Iterable[str]) -> str:
        return either(map(self.literal, texts))

    def text_through(self, ending: str) -> str:
        """Any text, up to and including the first `ending`. No text matches a control token."""
        if not (first := MARK.split(ending)[0]):
            return f"TEXT {self.literal(ending)}"
        return f"{self.add(f'TEXT {self.literal(first)}', '[lazy]')} {self.literal(ending[len(first) :])}"

    def grammar(self, start: str) -> str:
        lark = "".join(f"{name}: {body}\n" for name, body in ({"start": start} | self.bodies).items())
        nested = [{"name": name, **json.loads(grammar)} for grammar, name in self._nested.items()]
        return json.dumps({"grammars": [{"lark_grammar": lark}, *nested]})
