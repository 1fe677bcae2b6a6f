"""Turns a chat's earlier messages, with their thoughts, calls and results, into the turns that a template can write."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from mxtile.formats.tokenizer.chat_template import Turn
from mxtile.formats.tokenizer.control_tokens import Segments, concatenated
from mxtile.formats.tokenizer.turn_end import THOUGHT_FIELDS
from mxtile.runtime.chat.marks import ID_LENGTH, NUMBER_MARK, Marks
from mxtile.runtime.chat.messages import Call, Message
from mxtile.runtime.chat.probing import Prober
from mxtile.runtime.chat.syntax import numbered_id


def _short_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:ID_LENGTH]


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Parallel calls as a series of single ones, each followed by its result."""
    waiting, caller = list[Call](), Message("assistant")

    def unanswered() -> list[Message]:
        return [replace(Message("assistant") if at else caller, calls=[call]) for at, call in enumerate(waiting)]

    for message in messages:
        if message.role != "tool":
            yield from unanswered()
            waiting, caller = list(message.calls), message
        elif waiting:
            call = next((call for call in waiting if call.id == message.call_id), waiting[0])
            yield replace(caller, calls=[call])
            waiting.remove(call)
            caller = Message("assistant")
        if not message.calls:
            yield message
    yield from unanswered()


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    """No system message after the first, and no two turns of one speaker in a row."""
    merged = list(turns[:1])
    for turn in (each._replace(role="user") if each.role == "system" else each for each in turns[1:]):
        if turn.role == (last := merged[-1]).role and not last.fields and turn.role in ("user", "assistant"):
            turn = turn._replace(content=concatenated(merged.pop().content or [""], ["\n\n"], turn.content or [""]))
        merged.append(turn)
    return merged


def plainer(turns: Sequence[Turn]) -> list[Turn]:
    """For a template that has refused these turns: they alternate, or else the system message is the user's."""
    if (merged := _alternating(turns)) != turns or turns[0].role != "system":
        return merged
    return _alternating([turns[0]._replace(role="user"), *turns[1:]])


class History:
    def __init__(self, prober: Prober, marks: Marks) -> None:
        self._prober, self._marks = prober, marks
        self._calls: dict[str, Call] = {}
        """The latest call with each of the client's ids, as the template gets it."""
        self._count = 0

    def _renamed(self, call: Call) -> Call:
        is_numbered = NUMBER_MARK in self._prober.tool_use.syntax.after_name
        self._calls[call.id] = replace(
            call, id=numbered_id(call.name, self._count) if is_numbered else _short_id(call.id)
        )
        self._count += 1
        return self._calls[call.id]

    def _spoken(self, message: Message) -> Turn:
        content: Segments = [message.content]
        if message.reasoning and (thought := self._prober.thought) and self._prober.takes_thought_in_content:
            opening, closing = map(self._marks.segments, (thought.opening, thought.closing))
            return Turn(message.role, concatenated(opening, [message.reasoning], closing, content))
        return Turn(
            message.role, content, dict.fromkeys(THOUGHT_FIELDS if message.reasoning else (), message.reasoning)
        )

    def _calling(self, message: Message) -> Turn:
        use, calls = self._prober.tool_use, list(map(self._renamed, message.calls))
        if not use.form:
            turn = self._spoken(replace(message, content=message.content + "\n" * bool(message.content)))
            written = self._marks.segments(use.syntax.write(calls))
            return turn._replace(content=concatenated(turn.content or [""], written))
        if not use.form.takes_content:
            thought = "\n\n".join(filter(None, (message.reasoning, message.content)))
            message = replace(message, content="", reasoning=thought)
        role, content, fields = self._spoken(message)
        return Turn(role, content if any(content or ()) else use.form.no_content, {**fields, **use.form.fields(calls)})

    def _results(self, results: Sequence[Message]) -> Iterator[Turn]:
        use = self._prober.tool_use
        if use.result_role != "user":
            for result in results:
                call = self._calls.get(result.call_id) or Call(_short_id(result.call_id), "", {})
                yield Turn(use.result_role, [result.content], {"tool_call_id": call.id, "name": call.name})
            return
        before, after = map(self._marks.segments, use.around_result)
        parts = [part for result in results for part in (["\n"], before, [result.content], after)]
        yield Turn("user", concatenated(*parts[1:]))  # One turn, since many templates make the roles alternate.

    def turns(self, messages: Sequence[Message]) -> Iterator[Turn]:
        if any(message.calls[1:] for message in messages) and self._prober.tool_use.syntax.next is None:
            messages = list(_one_call_each(messages))
        for are_results, run in groupby(messages, lambda message: message.role == "tool"):
            if are_results:
                yield from self._results(list(run))
            else:
                yield from (self._calling(message) if message.calls else self._spoken(message) for message in run)
