"""How a model writes its thoughts and its tool calls, found by having its chat template write some.

In the texts here, a control token is one character, its *mark*. Marks are surrogates, which no decoded text holds.
"""

import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import product, takewhile
from typing import Any, NamedTuple

from mxtile.formats.tokenizer.control_tokens import ControlTokens, Segments, joined
from mxtile.formats.tokenizer.turn_end import THOUGHT_FIELDS
from mxtile.runtime.chat.messages import Call, Tool

ID_LENGTH = 9
"""Mistral's templates insist on call ids of nine letters and digits."""
ID_MARK = "\ud800"
"""Stands for any character of an id that the model writes."""
MARK = re.compile("([\ud801-\udfff])")

_QUESTION, _THOUGHT, _REPLY = "27182818", "14142135", "16180339"
_NAMES, _KEYS, _IDS = ("f31415926", "g53589793"), ("a23846264", "b33832795"), ("c02884197", "d16939937")
_NUMBERS, _WORDS = (58209749, 44592307), ("w81640628", "x62089986")
_USUAL_THOUGHTS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
"""For a template that mentions thoughts, but leaves them out of the messages that it writes."""
_TAG = re.compile(r"[\ud801-\udfff]|<[^<>]+>|\[[A-Z_]+\]")

Render = Callable[[Sequence[Mapping[str, Any]], Sequence[Tool]], str]
"""Renders messages and tools without the generation prompt. The text is empty if the template refuses them."""


class Marks:
    """The marks of the control tokens that a model's syntax uses."""

    def __init__(self, control: ControlTokens) -> None:
        self._control = control
        self.tokens: dict[str, str] = {}
        """Each mark's control token."""

    def _mark(self, token: str) -> str:
        known = (mark for mark, text in self.tokens.items() if text == token)
        self.tokens[mark := next(known, chr(ord(ID_MARK) + 1 + len(self.tokens)))] = token
        return mark

    def marked(self, text: str) -> str:
        return joined(self._control.split(text), token=self._mark)

    def segments(self, marked: str) -> Segments:
        return [self.tokens[part] if place % 2 else part for place, part in enumerate(MARK.split(marked))]

    def id_of(self, mark: str) -> int:
        return self._control.ids[self.tokens[mark]]


class Thought(NamedTuple):
    opening: str
    closing: str


@dataclass(frozen=True)
class Keyed:
    """Arguments that are written one by one, each as its key, `after_key`, its value and `after_value`."""

    after_key: str
    after_value: str
    between: str
    quotes: tuple[str, str]
    """What stands around a string. Unless they are JSON's, nothing in it is escaped."""
    bare_closing: str
    bare_next: str | None
    """These take the place of all that follows the name of a call without arguments."""

    @property
    def has_raw_strings(self) -> bool:
        return self.quotes != ('"', '"')

    def value(self, value: object) -> str:
        if isinstance(value, str) and self.has_raw_strings:
            return value.join(self.quotes)
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class CallSyntax:
    """`opening`, a name, `after_name`, its arguments, and then either `next` and another name, or `closing`."""

    opening: str
    after_name: str
    closing: str
    next: str | None
    """None if a reply has one call at most."""
    keyed: Keyed | None = None
    """None if the arguments are a JSON object."""
    other_triggers: Sequence[str] = ()
    """What the model may write in place of the `trigger`."""

    @property
    def trigger(self) -> str:
        """The tag that starts the calls anywhere in a reply. Without one, they can only be the whole reply."""
        return found[0] if (found := _TAG.match(self.opening)) else ""

    @property
    def fixed_text(self) -> str:
        """All of its literal parts, run together."""
        parts = [self.opening, self.after_name, self.closing, self.next]
        if keyed := self.keyed:
            parts += [keyed.after_key, keyed.after_value, keyed.between, *keyed.quotes, keyed.bare_closing]
        return "".join(filter(None, parts))

    def head(self, name: str) -> str:
        """A call's name, and what follows it in every call."""
        return name if self.keyed else name + self.after_name.partition(ID_MARK)[0]

    def write(self, calls: Sequence[Call]) -> str:
        text, keyed = self.opening, self.keyed
        for call in calls:
            is_last, written = call is calls[-1], call.name + self.after_name
            ending = self.closing if is_last else self.next or self.closing + self.opening
            if not keyed:
                written += json.dumps(call.arguments, ensure_ascii=False) + ending
            elif call.arguments:
                pairs = (key + keyed.after_key + keyed.value(value) for key, value in call.arguments.items())
                written += keyed.between.join(pair + keyed.after_value for pair in pairs) + ending
            else:
                written = call.name + (keyed.bare_closing if is_last else keyed.bare_next or "")
            text += written.replace(ID_MARK * ID_LENGTH, call.id)
        return text


@dataclass(frozen=True)
class CallForm:
    """How a template wants an assistant's calls."""

    arguments_as_text: bool = False
    no_content: Segments | None = ("",)

    def fields(self, calls: Sequence[Call]) -> dict[str, Any]:
        def function(call: Call) -> dict[str, Any]:
            text = json.dumps(call.arguments, ensure_ascii=False)
            return {"name": call.name, "arguments": text if self.arguments_as_text else dict(call.arguments)}

        return {"tool_calls": [{"id": call.id, "type": "function", "function": function(call)} for call in calls]}


@dataclass(frozen=True)
class ToolUse:
    syntax: CallSyntax
    lists_tools: bool
    """Whether the template tells the model of its tools. If not, the system message does."""
    form: CallForm | None = None
    """None if the template cannot write calls. They are then written into the content, and so are their results."""
    result_role: str = "tool"
    around_result: Sequence[str] = ("", "")


def _common_start(*texts: str) -> str:
    return "".join(letters[0] for letters in takewhile(lambda same: len({*same}) == 1, zip(*texts, strict=False)))


def _gaps(text: str, *landmarks: object) -> list[str]:
    """The text before, between and after the landmarks. Raises ValueError unless they come in that order."""
    gaps = []
    for landmark in map(str, landmarks):
        gaps.append(text[: (at := text.index(landmark))])
        text = text[at + len(landmark) :]
    return [*gaps, text]


class Prober:
    def __init__(self, render: Render, marks: Marks, end_ids: Collection[int]) -> None:
        self._render, self._marks, self._end_ids = render, marks, end_ids
        properties = {key: {"type": "string", "description": "A value."} for key in _KEYS}
        schema = {"type": "object", "properties": properties, "required": list(_KEYS)}
        self._tools = [Tool(name, "A function.", schema) for name in _NAMES]

    def _after_question(self, reply: Mapping[str, Any], tools: Sequence[Tool] = ()) -> str:
        messages = [{"role": "user", "content": _QUESTION}, {"role": "assistant", **reply}]
        return self._marks.marked(self._render(messages, tools).rpartition(_QUESTION)[2])

    def thought(self, source: str) -> Thought | None:
        text = self._after_question({"content": _REPLY} | dict.fromkeys(THOUGHT_FIELDS, _THOUGHT))
        if found := re.search(rf"(?s)({_TAG.pattern})\s*{_THOUGHT}\s*(\S.*?)\s*{_REPLY}", text):
            return Thought(found[1], found[2])
        usual = (Thought(*map(self._marks.marked, tags)) for tags in _USUAL_THOUGHTS if any(t in source for t in tags))
        return next(usual, None)

    def _written(self, form: CallForm, *arguments: Mapping[str, Any]) -> str:
        """What the template writes for calls with these arguments, from where a reply begins to where it ends."""
        calls = [Call(*call) for call in zip(_IDS, _NAMES, arguments, strict=False)]
        head, _, tail = self._after_question({"content": _REPLY}, self._tools).partition(_REPLY)
        content = form.no_content and joined(form.no_content)
        text = self._after_question({"content": content} | form.fields(calls), self._tools)
        text = text[len(_common_start(head, text)) :]
        last = max(text.rfind(calls[-1].name), 0)
        ends = (found.start() for found in MARK.finditer(text, last) if self._marks.id_of(found[0]) in self._end_ids)
        text = text[: next(ends, len(text.removesuffix(tail)))].strip()
        return re.sub("|".join(_IDS), ID_MARK * ID_LENGTH, text)

    def _json_syntax(self, form: CallForm) -> CallSyntax:
        numbers = dict(zip(_KEYS, _NUMBERS, strict=True))

        def written(count: int) -> str:
            pattern = r"\{\s*" + r",\s*".join(rf'"{key}":\s*{value}' for key, value in numbers.items()) + r"\s*\}"
            return re.sub(pattern, _REPLY, self._written(form, *[numbers] * count))

        opening, after_name, closing = _gaps(written(1), _NAMES[0], _REPLY)
        two = written(2)
        return CallSyntax(opening, after_name, closing, _gaps(two, _REPLY, _NAMES[1])[1] if _NAMES[1] in two else None)

    def _keyed_syntax(self, form: CallForm) -> CallSyntax:
        numbers, words = (dict(zip(_KEYS, values, strict=True)) for values in (_NUMBERS, _WORDS))
        landmarks = _NAMES[0], _KEYS[0], _NUMBERS[0], _KEYS[1], _NUMBERS[1]
        opening, after_name, after_key, between, _, closing = _gaps(self._written(form, numbers), *landmarks)
        _, before, after, _ = _gaps(self._written(form, words), _KEYS[0], _WORDS[0], _KEYS[1])
        following = bare_next = None
        if _NAMES[1] in (two := self._written(form, numbers, numbers)):
            following = _gaps(two, _NUMBERS[1], _NAMES[1])[1]
            bare_next = _gaps(self._written(form, {}, {}), *_NAMES)[1]
        shared = _common_start(between, closing, following or closing)
        quotes = before.removeprefix(after_key), after.removesuffix(between)
        bare_closing = _gaps(self._written(form, {}), _NAMES[0])[1]
        keyed = Keyed(after_key, shared, between[len(shared) :], quotes, bare_closing, bare_next)
        syntax = CallSyntax(opening, after_name, closing[len(shared) :], following and following[len(shared) :], keyed)
        if syntax.write([Call(ID_MARK * ID_LENGTH, _NAMES[0], words)]) != self._written(form, words):
            raise ValueError
        if keyed.has_raw_strings and not quotes[1] + shared:
            raise ValueError
        return syntax

    def _from_template(self, thought: Thought | None) -> Iterator[tuple[CallSyntax, CallForm]]:
        forms = [CallForm(*choice) for choice in product((False, True), (("",), None))]
        for form, derive in product(forms, (self._json_syntax, self._keyed_syntax)):
            try:
                syntax = derive(form)
            except ValueError:
                continue
            opening = syntax.opening.rpartition(thought.closing)[2].lstrip() if thought else syntax.opening
            if not any(name in syntax.after_name + syntax.closing for name in _NAMES):
                yield replace(syntax, opening=opening), form

    def tool_use(self, source: str, thought: Thought | None) -> ToolUse:
        lists_tools = _NAMES[0] in self._render([{"role": "user", "content": _QUESTION}], self._tools)
        for syntax, form in self._from_template(thought):
            return ToolUse(syntax, lists_tools, form)
        entries = tomllib.loads(files(__package__).joinpath("call_syntaxes.toml").read_text("utf-8"))["syntax"]
        entry = next(entry for entry in entries if entry["mentioned"] in source)
        literals = entry["opening"], entry["after_name"], entry["closing"], entry["next"]
        opening, after_name, closing, following = map(self._marks.marked, literals)
        syntax = CallSyntax(opening, after_name, closing, following, other_triggers=entry.get("other_triggers", ()))
        around = [self._marks.marked(text) for text in entry["around_result"]]
        return ToolUse(syntax, lists_tools, None, entry["result_role"], around)
