"""Splits a reply into its thought, its text and its tool calls, as it comes. The grammar has kept it well formed."""

import json
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

from mxtile.runtime.chat.grammar import ReplyForm
from mxtile.runtime.chat.messages import Tool
from mxtile.runtime.chat.parameters import Parameter, parameters_of
from mxtile.runtime.chat.syntax import ID_MARK, MARK, CallSyntax, Keyed

Kind = Literal["reasoning", "text", "call", "arguments"]
T = TypeVar("T")
Reading = Generator[None, None, T]
"""Yields when it needs more text."""


class Event(NamedTuple):
    kind: Kind
    text: str
    """For a call, its name. Its arguments follow as pieces of a JSON object."""


class _Ended(Exception):
    """The reply has ended, or has left the syntax."""


def _agrees(text: str, literal: str) -> bool:
    """Whether the two are the same as far as both go."""
    return all(wanted in (letter, ID_MARK) for letter, wanted in zip(text, literal, strict=False))


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self._form, self._buffer, self._is_last = form, "", False
        self._events: list[Event] = []
        self._reading = self._read()

    def add(self, text: str, is_last: bool = False) -> list[Event]:
        self._buffer, self._is_last, self._events = self._buffer + text, is_last, []
        next(self._reading, None)
        return self._events

    def _emit(self, kind: Kind, text: str) -> None:
        if text := MARK.sub("", text):
            self._events.append(Event(kind, text))

    def _take(self, count: int) -> str:
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return taken

    def _more(self) -> Reading[None]:
        if self._is_last:
            raise _Ended
        yield

    def _skip_space(self) -> Reading[None]:
        while not self._buffer.strip():
            yield from self._more()
        self._buffer = self._buffer.lstrip()

    def _ahead(self, literals: Iterable[str], after_space: bool = False) -> Reading[str | None]:
        """The longest of the literals that comes next, without taking it."""
        while True:
            text = self._buffer.lstrip() if after_space else self._buffer
            literals = [literal for literal in literals if _agrees(text, literal)]
            if self._is_last or all(len(literal) <= len(text) for literal in literals):
                return max((literal for literal in literals if len(literal) <= len(text)), key=len, default=None)
            yield

    def _expect(self, *literals: str | None) -> Reading[str]:
        if (found := (yield from self._ahead(literal for literal in literals if literal is not None))) is None:
            raise _Ended
        self._take(len(found))
        return found

    def _through(self, endings: Sequence[str], emit: Callable[[str], None], trims: bool = True) -> Reading[None]:
        """Passes on the text before the first ending, and takes that too. If it `trims`, space before it is dropped."""
        starts = [ending[:length] for ending in endings for length in range(1, len(ending))]
        while not (found := [(self._buffer.index(ending), ending) for ending in endings if ending in self._buffer]):
            held = max((len(start) for start in starts if self._buffer.endswith(start)), default=0)
            safe = self._buffer[: len(self._buffer) - held]
            emit(self._take(len(self._buffer if self._is_last else safe.rstrip() if trims and endings else safe)))
            yield from self._more()
        at, ending = min(found)
        emit(self._take(at).rstrip() if trims else self._take(at))
        self._take(len(ending))

    def _arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def _string_part(self, text: str) -> None:
        self._arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def _json_value(self) -> Reading[None]:
        depth, in_string, is_escaped, has_begun = 0, False, False, False
        while True:
            for at, letter in enumerate(self._buffer):
                if has_begun and not (depth or in_string or re.match(r"[\w.+-]", letter)):
                    return self._arguments(self._take(at))
                has_begun, was_escaped, is_escaped = True, is_escaped, in_string and not is_escaped and letter == "\\"
                in_string ^= letter == '"' and not was_escaped
                depth += 0 if in_string else (letter in "{[") - (letter in "}]")
                if letter in '"}]' and not (depth or in_string):
                    return self._arguments(self._take(at + 1))
            self._arguments(self._take(len(self._buffer)))
            yield from self._more()

    def _value(self, keyed: Keyed, parameter: Parameter) -> Reading[None]:
        if not ("string" in parameter.types and keyed.has_raw_strings):
            yield from self._json_value()
            yield from self._expect(keyed.after_value)
            return
        yield from self._expect(keyed.quotes[0])
        ending = keyed.quotes[1] + keyed.after_value
        first, pieces = MARK.split(ending)[0] or ending[0], list[str]()
        if parameter.types == {"string"}:
            self._arguments('"')
            yield from self._through([first], self._string_part, trims=False)
            self._arguments('"')
        else:
            yield from self._through([first], pieces.append, trims=False)
            self._arguments(parameter.as_json(MARK.sub("", "".join(pieces))))
        yield from self._expect(ending.removeprefix(first))

    def _keyed_arguments(self, syntax: CallSyntax, keyed: Keyed, tool: Tool) -> Reading[bool]:
        """Returns whether another call follows."""
        by_key = {parameter.name + keyed.after_key: parameter for parameter in parameters_of(tool)}
        before = syntax.after_name
        found = yield from self._expect(keyed.bare_closing, keyed.bare_next, *(before + key for key in by_key))
        if found in (keyed.bare_closing, keyed.bare_next):
            self._arguments("{}")
            return found == keyed.bare_next
        opening = "{"
        while found not in (syntax.closing, syntax.next):
            parameter = by_key[found[len(before) :]]
            self._arguments(f"{opening}{json.dumps(parameter.name, ensure_ascii=False)}: ")
            yield from self._value(keyed, parameter)
            opening, before = ", ", keyed.between
            found = yield from self._expect(syntax.closing, syntax.next, *(before + key for key in by_key))
        self._arguments("}")
        return found == syntax.next

    def _calls(self, syntax: CallSyntax) -> Reading[None]:
        tools, has_next = {tool.name: tool for tool in self._form.toolbox.callable}, True
        while has_next:
            self._emit("call", name := (yield from self._expect(*tools)))
            if syntax.keyed:
                has_next = yield from self._keyed_arguments(syntax, syntax.keyed, tools[name])
            else:
                yield from self._expect(syntax.after_name)
                yield from self._json_value()
                has_next = (yield from self._expect(syntax.closing, syntax.next)) == syntax.next

    def _read(self) -> Reading[None]:
        form, thought = self._form, self._form.thought
        try:
            if thought and (form.is_thinking or (yield from self._ahead([thought.opening], after_space=True))):
                self._buffer = self._buffer if form.is_thinking else self._buffer.partition(thought.opening)[2]
                yield from self._skip_space()
                yield from self._through([thought.closing], lambda text: self._emit("reasoning", text))
                yield from self._skip_space()
            is_only_calls, taken = form.toolbox.is_required and form.syntax, ""
            if is_only_calls or (not form.triggers and (yield from self._ahead(form.call_starts, after_space=True))):
                yield from self._skip_space()
            else:
                yield from self._through(form.triggers, lambda text: self._emit("text", text))
                taken = form.triggers[0]
            assert form.syntax
            yield from self._expect(form.syntax.opening.removeprefix(taken))
            yield from self._calls(form.syntax)
        except _Ended:
            return
