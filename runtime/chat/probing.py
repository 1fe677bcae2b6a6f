"""Finds how a model writes its thoughts and its tool calls, by having its chat template write some."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product, takewhile
from typing import Any

from mxtile.formats.tokenizer.control_tokens import joined
from mxtile.formats.tokenizer.turn_end import THOUGHT_FIELDS
from mxtile.runtime.chat.marks import ID_LENGTH, ID_MARK, MARK, NUMBER_MARK, TAG, Marks
from mxtile.runtime.chat.messages import Call, Tool
from mxtile.runtime.chat.syntax import CallForm, CallSyntax, Keyed, Notation, ToolUse, listed_tool_use, numbered_id
from mxtile.runtime.chat.thoughts import Thought, listed_thought
from mxtile.system.errors import MxtileError

_QUESTION, _THOUGHT, _REPLY, _RESULT = "27182818", "14142135", "16180339", "57721566"
_NAMES, _KEYS, _IDS = ("f31415926", "g53589793"), ("a23846264", "b33832795"), ("c02884197", "d16939937")
_NUMBERS, _WORDS = (58209749, 44592307), ("w81640628", "x62089986")
_THINKING = dict.fromkeys(THOUGHT_FIELDS, _THOUGHT)

Render = Callable[[Sequence[Mapping[str, Any]], Sequence[Tool]], str]
"""Renders messages and tools without the generation prompt. The text is empty if the template refuses them."""


def _common_start(*texts: str) -> str:
    return "".join(letters[0] for letters in takewhile(lambda same: len({*same}) == 1, zip(*texts, strict=False)))


def _gaps(text: str, *landmarks: object) -> list[str]:
    """The text before, between and after the landmarks. Raises ValueError unless they come in that order."""
    gaps = []
    for landmark in map(str, landmarks):
        gaps.append(text[: (at := text.index(landmark))])
        text = text[at + len(landmark) :]
    return [*gaps, text]


def _calling(form: CallForm, *arguments: Mapping[str, Any]) -> dict[str, Any]:
    """An assistant's message that makes calls with these arguments."""
    ids = [numbered_id(name, number) for number, name in enumerate(_NAMES)] if form.numbers_ids else _IDS
    calls = [Call(*call) for call in zip(ids, _NAMES, arguments, strict=False)]
    return {"content": form.no_content and joined(form.no_content)} | form.fields(calls)


class Prober:
    def __init__(self, source: str, render: Render, marks: Marks, end_ids: Collection[int]) -> None:
        self._source, self._render, self._marks, self._end_ids = source, render, marks, end_ids
        properties = {key: {"type": "string", "description": "A value."} for key in _KEYS}
        schema = {"type": "object", "properties": properties, "required": list(_KEYS)}
        self._tools = [Tool(name, "A function.", schema) for name in _NAMES]

    def _after_question(self, reply: Mapping[str, Any], tools: Sequence[Tool] = (), has_result: bool = False) -> str:
        messages = [{"role": "user", "content": _QUESTION}, {"role": "assistant", **reply}]
        for call in reply["tool_calls"] if has_result else ():
            messages.append({"role": "tool", "content": _RESULT, "tool_call_id": call["id"], "name": _NAMES[0]})
        return self._marks.marked(self._render(messages, tools).rpartition(_QUESTION)[2])

    @cached_property
    def thought(self) -> Thought | None:
        if (listed := listed_thought(self._source, self._marks)) and (listed.channels or listed.is_loose):
            return listed
        text = self._after_question({"content": _REPLY} | _THINKING)
        if found := re.search(rf"(?s)(\s*)({TAG.pattern})\s*{_THOUGHT}\s*(\S.*?)\s*{_REPLY}", text):
            return Thought(found[2], found[3], lead=found[1])
        return listed

    @cached_property
    def takes_thought_in_content(self) -> bool:
        """Whether the template writes an earlier thought only if that is a part of the content, as Mistral's do."""
        if not self.thought or _THOUGHT in self._after_question({"content": _REPLY} | _THINKING):
            return False
        parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _REPLY}]
        return self.thought.opening + _THOUGHT + self.thought.closing in self._after_question({"content": parts})

    @cached_property
    def _around_reply(self) -> tuple[str, str]:
        head, _, tail = self._after_question({"content": _REPLY}, self._tools).partition(_REPLY)
        return head, tail

    def _end(self, text: str) -> int | None:
        """Where the first token after the calls is that ends a reply."""
        marks = MARK.finditer(text, max(0, *map(text.find, _NAMES)))
        return next((found.start() for found in marks if self._marks.id_of(found[0]) in self._end_ids), None)

    def _written(self, form: CallForm, *arguments: Mapping[str, Any]) -> str:
        """What the template writes for calls with these arguments, from where a reply begins to where it ends."""
        (head, tail), text = self._around_reply, self._after_question(_calling(form, *arguments), self._tools)
        text = text[len(re.sub(r"<[^<>\s]*\Z", "", _common_start(head, text))) :]  # Two tags may begin alike.
        text = text.removesuffix(tail) if (end := self._end(text)) is None else text[:end]
        text = re.sub(rf"({'|'.join(_NAMES)}):[01]\b", rf"\1:{NUMBER_MARK}", text.strip())
        return re.sub("|".join(_IDS), ID_MARK * ID_LENGTH, text)

    def _json_syntax(self, form: CallForm) -> CallSyntax:
        numbers = dict(zip(_KEYS, _NUMBERS, strict=True))

        def written(count: int) -> str:
            pattern = r"\{\s*" + r",\s*".join(rf'"{key}":\s*{value}' for key, value in numbers.items()) + r"\s*\}"
            return re.sub(pattern, _REPLY, self._written(form, *[numbers] * count))

        opening, after_name, closing = _gaps(written(1), _NAMES[0], _REPLY)
        if _NAMES[1] not in (two := written(2)):
            return CallSyntax(opening, after_name, closing)
        _, following, _, last = _gaps(two, _REPLY, _NAMES[1], _REPLY)
        # DeepSeek's first templates forget to close a single call's list.
        return CallSyntax(opening, after_name, last if last.startswith(closing) else closing, following)

    def _notation(self, form: CallForm, quotes: Sequence[str]) -> Notation:
        nested = self._written(form, {_KEYS[0]: {_KEYS[1]: _WORDS[0]}}) + self._written(form, {_KEYS[0]: [_WORDS[0]]})
        if quotes[0] in ("'", '"'):
            return "python" if quotes[0] == "'" or f"'{_WORDS[0]}'" in nested else "json"
        return "quoted" if all(quotes) and f"{{{_KEYS[1]}:{_WORDS[0].join(quotes)}}}" in nested else "json"

    def _keyed_syntax(self, form: CallForm) -> CallSyntax:
        numbers, words = (dict(zip(_KEYS, values, strict=True)) for values in (_NUMBERS, _WORDS))
        landmarks = _NAMES[0], _KEYS[0], _NUMBERS[0], _KEYS[1], _NUMBERS[1]
        opening, after_name, after_key, between, _, closing = _gaps(self._written(form, numbers), *landmarks)
        _, before, after, _ = _gaps(with_words := self._written(form, words), _KEYS[0], _WORDS[0], _KEYS[1])
        following = bare_next = None
        if _NAMES[1] in (two := self._written(form, numbers, numbers)):
            following = _gaps(two, _NUMBERS[1], _NAMES[1])[1]
            bare_next = _gaps(self._written(form, {}, {}), *_NAMES)[1]
        shared = _common_start(between, closing, following or closing)
        quotes = before.removeprefix(after_key), after.removesuffix(between)
        bare_closing = _gaps(self._written(form, {}), _NAMES[0])[1]
        keyed = Keyed(after_key, shared, between[len(shared) :], quotes, bare_closing, bare_next)
        syntax = CallSyntax(opening, after_name, closing[len(shared) :], following and following[len(shared) :], keyed)
        if syntax.write([Call(ID_MARK * ID_LENGTH, _NAMES[0], words)]) != with_words or NUMBER_MARK in with_words:
            raise ValueError
        if keyed.has_raw_strings and not quotes[1] + shared:
            raise ValueError
        is_sorted = self._written(form, dict(reversed(words.items()))) == with_words
        return replace(syntax, keyed=replace(keyed, notation=self._notation(form, quotes), is_sorted=is_sorted))

    def _forms(self) -> Iterator[CallForm]:
        """The ways to give a template calls, the likeliest first. Some add a turn even for a content that is empty."""
        for numbers_ids, as_text in product((False, True), repeat=2):
            forms = (CallForm(as_text, no_content, numbers_ids) for no_content in (("",), None))
            texts = {form: self._after_question(_calling(form, {}), self._tools) for form in forms}
            written = [form for form, text in texts.items() if _NAMES[0] in text]
            yield from sorted(written, key=lambda form: len(MARK.findall(texts[form])))

    def _from_template(self) -> Iterator[tuple[CallSyntax, CallForm]]:
        for form in self._forms():
            for derive in (self._json_syntax, self._keyed_syntax):
                with suppress(ValueError):
                    opening = (syntax := derive(form)).opening
                    opening = opening.rpartition(self.thought.closing)[2].lstrip() if self.thought else opening
                    if not any(name in syntax.after_name + syntax.closing for name in _NAMES):
                        yield replace(syntax, opening=opening), replace(form, takes_content=self._takes_content(form))

    def _takes_content(self, form: CallForm) -> bool:
        """A template may refuse a text beside calls, write it in their place, or write it after their turn's end."""
        calling = _calling(form, {})
        text, plain = (
            self._after_question(calling | more, self._tools, has_result=True)
            for more in ({"content": _REPLY} | _THINKING, {})
        )
        is_late = _REPLY in text.partition(_RESULT)[2] or _REPLY in text[self._end(text) or len(text) :]
        return not plain or (text.count(_NAMES[0]) >= plain.count(_NAMES[0]) and not is_late)

    def _ends(self, syntax: CallSyntax, form: CallForm) -> list[int]:
        """If a template writes nothing to end a turn, a model ends its calls with the token that opens a result."""
        alone, answered = (self._after_question(_calling(form, {}), self._tools, each) for each in (False, True))
        found = MARK.match(answered.removeprefix(alone.rstrip()).lstrip())
        is_end = not self._around_reply[1].strip() and self._end(alone) is None and answered.startswith(alone.rstrip())
        return [self._marks.id_of(found[0])] if found and is_end and found[0] not in syntax.fixed_text else []

    @cached_property
    def tool_use(self) -> ToolUse:
        lists_tools = _NAMES[0] in self._render([{"role": "user", "content": _QUESTION}], self._tools)
        has_channels = bool(self.thought and self.thought.channels)
        for syntax, form in self._from_template():
            if has_channels:
                return replace(listed_tool_use(self._source, self._marks, lists_tools, has_channels), form=form)
            return ToolUse(syntax, lists_tools, form, end_ids=self._ends(syntax, form))
        if has_channels:
            raise MxtileError("the chat template has channels, but writes no calls in them, so it cannot take tools")
        return listed_tool_use(self._source, self._marks, lists_tools, has_channels)
