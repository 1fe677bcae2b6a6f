"""Reads a call's arguments in the model's notation, and gives them out as JSON while they come."""

import json
import re
import sys

from mxtile.runtime.chat.marks import MARK
from mxtile.runtime.chat.messages import Tool
from mxtile.runtime.chat.parameters import Parameter, parameters_of
from mxtile.runtime.chat.reading import Emit, Reader, Reading, first_part
from mxtile.runtime.chat.syntax import CONSTANTS, CallSyntax, Keyed

_HEX = "[0-9a-fA-F]"
_ESCAPE = rf"x{_HEX}{{2}}|u{_HEX}{{4}}|U{_HEX}{{8}}|[^xuU]|[xuU](?={_HEX}*[^0-9a-fA-F])"
"""What follows a backslash in Python, once it is known to be whole."""
_SCALAR = rf"-?\d[\w.+-]*|{'|'.join([*CONSTANTS, *CONSTANTS.values()])}"


def _in_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _json_escape(escape: str) -> str:
    """As in Python, a backslash that escapes nothing stays."""
    if escape in tuple('"\\/bfnrt'):
        return f"\\{escape}"
    if escape[1:] and (code := int(escape[1:], 16)) <= sys.maxunicode:
        return json.dumps(chr(code))[1:-1]
    return "'" if escape == "'" else _in_string(f"\\{escape}")


class ArgumentReader:
    def __init__(self, reader: Reader, emit: Emit) -> None:
        self._reader, self._emit = reader, emit

    def json_value(self) -> Reading[None]:
        reader, depth, in_string, is_escaped, has_begun = self._reader, 0, False, False, False
        while True:
            for at, letter in enumerate(reader.buffer):
                if has_begun and not (depth or in_string or re.match(r"[\w.+-]", letter)):
                    return self._emit(reader.take(at))
                has_begun, was_escaped, is_escaped = True, is_escaped, in_string and not is_escaped and letter == "\\"
                in_string ^= letter == '"' and not was_escaped
                depth += 0 if in_string else (letter in "{[") - (letter in "}]")
                if letter in '"}]' and not (depth or in_string):
                    return self._emit(reader.take(at + 1))
            self._emit(reader.take(len(reader.buffer)))
            yield from reader.more()

    def _string(self, ending: str, has_escapes: bool = False) -> Reading[None]:
        """A string after its opening quote."""
        reader, first = self._reader, first_part(ending)
        endings = [first, *"\\" * has_escapes]
        self._emit('"')
        while (yield from reader.through(endings, lambda text: self._emit(_in_string(text)), trims=False)) != first:
            self._emit(_json_escape((yield from reader.match(_ESCAPE))[0]))
        self._emit('"')
        yield from reader.expect(ending.removeprefix(first))

    def _noted_value(self, keyed: Keyed) -> Reading[None]:
        """A value in Python's notation, or in the quoted one."""
        reader, brackets, wants_key = self._reader, list[str](), False
        quotes = {keyed.quotes[0]: keyed.quotes[1]} if keyed.has_raw_strings else {'"': '"', "'": "'"}
        bare_key = rf"(.*?)(?=: ?([\[{{]|{re.escape(keyed.quotes[0])}|({_SCALAR})[,}}]))"
        while True:
            yield from reader.skip_space()
            found = yield from reader.accept([*quotes, *"[]{},:"])
            if found in quotes:
                yield from self._string(quotes[found], has_escapes=not keyed.has_raw_strings)
            elif found:
                brackets = [*brackets, found] if found in "[{" else brackets[:-1] if found in "]}" else brackets
                self._emit(found + " " * (found in ",:"))
            elif wants_key:
                self._emit(f'"{_in_string((yield from reader.match(bare_key))[1])}"')
            else:
                word = (yield from reader.match(r"[\w.+-]+(?=[^\w.+-])"))[0]
                self._emit(CONSTANTS.get(word, word))
            if not brackets:
                return
            wants_key = found in ("{", ",") and brackets[-1] == "{"

    def _raw_value(self, keyed: Keyed, parameter: Parameter) -> Reading[None]:
        yield from self._reader.expect(keyed.quotes[0])
        ending, pieces = keyed.quotes[1] + keyed.after_value, list[str]()
        if parameter.types == {"string"}:
            return (yield from self._string(ending))
        first = yield from self._reader.through([first_part(ending)], pieces.append, trims=False)
        self._emit(parameter.as_json(MARK.sub("", "".join(pieces))))
        yield from self._reader.expect(ending.removeprefix(first))

    def _value(self, keyed: Keyed, parameter: Parameter) -> Reading[None]:
        if keyed.notation != "json":
            yield from self._noted_value(keyed)
        elif "string" in parameter.types and keyed.has_raw_strings:
            return (yield from self._raw_value(keyed, parameter))
        elif constant := (yield from self._reader.accept(parameter.constants)):
            self._emit(CONSTANTS[constant])
        else:
            yield from self.json_value()
        yield from self._reader.expect(keyed.after_value)

    def keyed(self, syntax: CallSyntax, keyed: Keyed, tool: Tool) -> Reading[bool]:
        """All that follows a call's name. Returns whether another call follows."""
        by_key = {parameter.name + keyed.after_key: parameter for parameter in parameters_of(tool)}
        reader, before = self._reader, syntax.after_name
        found = yield from reader.expect(keyed.bare_closing, keyed.bare_next, *(before + key for key in by_key))
        if found in (keyed.bare_closing, keyed.bare_next):
            self._emit("{}")
            return found == keyed.bare_next
        opening = "{"
        while found not in (syntax.closing, syntax.next):
            parameter = by_key[found[len(before) :]]
            self._emit(f'{opening}"{_in_string(parameter.name)}": ')
            yield from self._value(keyed, parameter)
            opening, before = ", ", keyed.between
            found = yield from reader.expect(syntax.closing, syntax.next, *(before + key for key in by_key))
        self._emit("}")
        return found == syntax.next
