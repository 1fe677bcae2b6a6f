"""Splits a reply into its thought, its text and its tool calls, as it comes. A grammar keeps calls well formed."""

from contextlib import suppress
from typing import Literal, NamedTuple

from mxtile.runtime.chat.arguments import ArgumentReader
from mxtile.runtime.chat.marks import MARK, NUMBER_MARK
from mxtile.runtime.chat.reading import Ended, Reader, Reading, first_part
from mxtile.runtime.chat.reply_form import ReplyForm
from mxtile.runtime.chat.syntax import CallSyntax
from mxtile.runtime.chat.thoughts import CLOSING, OPENING, Channels, Thought

Kind = Literal["reasoning", "text", "call", "arguments"]


class Event(NamedTuple):
    kind: Kind
    text: str
    """For a call, its name. Its arguments follow as pieces of a JSON object."""


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self._form, self._reader = form, Reader()
        self._events: list[Event] = []
        self._last: Kind | None = None
        self._gaps: dict[Kind, str] = {}
        """What to put before the next piece of each kind, which sets it apart from an earlier section."""
        self.answer: list[str] = []
        """The pieces of its text so far, without any thought."""
        self._reading = self._read()

    def add(self, text: str, is_last: bool = False) -> list[Event]:
        self._reader.buffer += text
        self._reader.is_last, self._events = is_last, []
        next(self._reading, None)
        return self._events

    def _retold(self, kind: Kind, text: str) -> str:
        if (kind == "reasoning") == (self._last == "reasoning"):
            return text
        if kind == "reasoning":
            return "\n\n" * bool(self._last) + f"{OPENING}\n{text.lstrip()}"
        return f"\n{CLOSING}\n\n{text.lstrip()}"

    def _emit(self, kind: Kind, text: str) -> None:
        if not (text := MARK.sub("", text)):
            return
        text, self._gaps[kind] = self._gaps.get(kind, "") + text, ""
        self.answer += [text] * (kind == "text")
        self._events.append(Event("text", self._retold(kind, text)) if self._form.is_retold else Event(kind, text))
        self._last = kind

    def _section(self, kind: Kind, endings: list[str]) -> Reading[str]:
        if kind in self._gaps:
            self._gaps[kind] = "\n\n"
        if kind == "reasoning":
            yield from self._reader.skip_space()
        return (yield from self._reader.through(endings, lambda text: self._emit(kind, text)))

    def _calls(self, syntax: CallSyntax) -> Reading[None]:
        reader, tools, has_next = self._reader, {tool.name: tool for tool in self._form.toolbox.callable}, True
        arguments = ArgumentReader(reader, lambda text: self._emit("arguments", text))
        before_number, is_numbered, after_number = syntax.after_name.partition(NUMBER_MARK)
        while has_next:
            self._emit("call", name := (yield from reader.expect(*tools)))
            if syntax.keyed:
                has_next = yield from arguments.keyed(syntax, syntax.keyed, tools[name])
                continue
            yield from reader.expect(before_number, *syntax.other_after_names)
            if is_numbered:
                yield from reader.match(r"\d+(?=\D)")
                yield from reader.expect(after_number)
            yield from arguments.json_value()
            has_next = (yield from reader.expect(syntax.closing, syntax.next)) == syntax.next

    def _channels(self, thought: Thought, channels: Channels) -> Reading[None]:
        """Reads up to a call's name. A message that is not meant for the user counts as a thought."""
        reader, syntax, end = self._reader, self._form.syntax, first_part(thought.closing)
        while not (yield from reader.accept(syntax.openings if syntax else ())):
            is_text, header = True, list[str]()
            if (yield from reader.ahead(channels.header_starts)):
                yield from reader.through([channels.header_end], header.append, trims=False)
                is_text = channels.is_for_user("".join(header) + channels.header_end)
            yield from self._section("text" if is_text else "reasoning", [end])
            yield from reader.accept([thought.closing.removeprefix(end)])

    def _opens_thought(self, thought: Thought) -> Reading[bool]:
        if self._form.thinking == "closed":
            yield from self._reader.skip_space()
        if self._form.thinking == "open":
            return True
        if found := (yield from self._reader.ahead([thought.opening], after_space=True)):
            self._reader.buffer = self._reader.buffer.partition(found)[2]
        return bool(found)

    def _until_calls(self) -> Reading[str]:
        """Reads thoughts and text, and returns what it has taken of the calls' opening."""
        form, reader, thought = self._form, self._reader, self._form.thought
        is_thinking = thought and (yield from self._opens_thought(thought))
        later_thoughts = [thought.opening] if thought and thought.is_loose else []
        while True:
            if thought and is_thinking:
                endings = list(filter(None, (thought.closing, form.call_in_thought)))
                if (yield from self._section("reasoning", endings)) != thought.closing:
                    return form.call_in_thought
                yield from reader.skip_space()
            is_only_calls = form.toolbox.is_required and form.syntax
            if is_only_calls or (not form.triggers and (yield from reader.ahead(form.call_starts, after_space=True))):
                yield from reader.skip_space()
                return ""
            if not (
                is_thinking := (yield from self._section("text", form.triggers + later_thoughts)) in later_thoughts
            ):
                return form.triggers[0]

    def _read(self) -> Reading[None]:
        thought, syntax = self._form.thought, self._form.syntax
        with suppress(Ended):
            if thought and thought.channels:
                yield from self._channels(thought, thought.channels)
                assert syntax
            else:
                taken = yield from self._until_calls()
                assert syntax
                yield from self._reader.expect(syntax.opening.removeprefix(taken))
            yield from self._calls(syntax)
