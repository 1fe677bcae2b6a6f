"""Turns messages and tools into a model's prompt, in which only its template writes control tokens."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer.chat_template import ChatTemplate, Turn
from mxtile.formats.tokenizer.control_tokens import Segments, concatenated, joined
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.keys import CHAT_TEMPLATE
from mxtile.formats.tokenizer.turn_end import THOUGHT_FIELDS, TurnEnd
from mxtile.runtime.chat.grammar import ReplyForm
from mxtile.runtime.chat.messages import Call, Message, Shape, Tool, Toolbox
from mxtile.runtime.chat.syntax import ID_LENGTH, Marks, Prober, Thought, ToolUse
from mxtile.runtime.generation.conversation import thinking_off, with_thought_closed
from mxtile.system.errors import MxtileError

TOOL_LIST = "You have access to the following tools:\n<tools>{}</tools>\n\n"
TOOL_INSTRUCTIONS = (
    "To call tools, reply in exactly this form:\n{}\n"
    "If no tool is needed, or once the tools have given their results, answer in plain words."
)
_EXAMPLE = Call("0" * ID_LENGTH, "function_name", {"argument_name": "value"})


def _short_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:ID_LENGTH]


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    """For a template that insists: no system message after the first, and no two turns of one speaker in a row."""
    merged = list(turns[:1])
    for turn in (each._replace(role="user") if each.role == "system" else each for each in turns[1:]):
        if turn.role == (last := merged[-1]).role and not last.fields and turn.role in ("user", "assistant"):
            turn = turn._replace(content=concatenated(merged.pop().content or [""], ["\n\n"], turn.content or [""]))
        merged.append(turn)
    return merged


class ChatFormat:
    def __init__(self, model: ModelFile, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._source = tokenizer, str(model.metadata.get(CHAT_TEMPLATE) or "")
        self._template = ChatTemplate(self._source, tokenizer.role_texts, model.path.name)
        self.control = tokenizer.control_tokens(self._source)
        self.marks = Marks(self.control)

    @property
    def has_template(self) -> bool:
        return bool(self._source)

    def _probe(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Tool]) -> str:
        variables = {"tools": [tool.declaration for tool in tools]} if tools else {}
        try:
            return replace(self._template, variables=variables).render(messages, generation_prompt=False)
        except MxtileError:
            return ""

    @cached_property
    def _prober(self) -> Prober:
        return Prober(self._probe, self.marks, {*self._tokenizer.stop_ids, *self._template.turn_end(self.control).ids})

    @cached_property
    def thought(self) -> Thought | None:
        return self._prober.thought(self._source)

    @cached_property
    def tool_use(self) -> ToolUse:
        return self._prober.tool_use(self._source, self.thought)

    @cached_property
    def _explains_calls(self) -> list[bool]:
        """Whether the template says how to call a tool: without a system message of the user's, and with one."""
        trigger = joined(self.marks.segments(self.tool_use.syntax.trigger))
        chats = ([{"role": role, "content": "."} for role in roles] for roles in (["user"], ["system", "user"]))
        return [trigger in self._probe(messages, [Tool(_EXAMPLE.name)]) for messages in chats]

    def _with_calls(self, message: Message, fields: dict[str, Any]) -> Turn:
        use, calls = self.tool_use, [replace(call, id=_short_id(call.id)) for call in message.calls]
        if use.form:
            content = [message.content] if message.content else use.form.no_content
            return Turn("assistant", content, fields | use.form.fields(calls))
        text = [message.content + "\n" * bool(message.content)]
        return Turn("assistant", concatenated(text, self.marks.segments(use.syntax.write(calls))), fields)

    def _results(self, results: Sequence[Message], names: Mapping[str, str]) -> Iterator[Turn]:
        use = self.tool_use
        if use.result_role != "user":
            for result in results:
                fields = {"tool_call_id": _short_id(result.call_id), "name": names.get(result.call_id, "")}
                yield Turn(use.result_role, [result.content], fields)
            return
        before, after = map(self.marks.segments, use.around_result)
        parts = [part for result in results for part in (["\n"], before, [result.content], after)]
        yield Turn("user", concatenated(*parts[1:]))  # One turn, since many templates make the roles alternate.

    def _turns(self, messages: Sequence[Message]) -> Iterator[Turn]:
        names = {call.id: call.name for message in messages for call in message.calls}
        for are_results, run in groupby(messages, lambda message: message.role == "tool"):
            if are_results:
                yield from self._results(list(run), names)
            for message in () if are_results else run:
                fields = dict.fromkeys(THOUGHT_FIELDS if message.reasoning else (), message.reasoning)
                yield (
                    self._with_calls(message, fields)
                    if message.calls
                    else Turn(message.role, [message.content], fields)
                )

    def _told_of_tools(self, turns: list[Turn], tools: Sequence[Tool]) -> list[Turn]:
        """Adds to the system message whatever the template leaves unsaid."""
        use, has_system = self.tool_use, turns[0].role == "system"
        if use.lists_tools and (use.form or self._explains_calls[has_system]):
            return turns
        listed = json.dumps([tool.declaration for tool in tools], ensure_ascii=False)
        parts: list[Segments] = [turns[0].content or [""], ["\n\n"]] if has_system else []
        parts += [] if use.lists_tools else [[TOOL_LIST.format(listed)]]
        parts.append(self.marks.segments(TOOL_INSTRUCTIONS.format(use.syntax.write([_EXAMPLE]))))
        return [Turn("system", concatenated(*parts)), *turns[has_system:]]

    def _render(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> tuple[Segments, TurnEnd]:
        try:
            return replace(self._template, variables=variables).prompt(turns, self.control)
        except MxtileError as error:
            if (merged := _alternating(turns)) == turns:
                raise MxtileError(f"the chat template refuses these messages: {error.__cause__}") from error
            return self._render(merged, variables)

    def prompt(
        self,
        messages: Sequence[Message],
        toolbox: Toolbox,
        shape: Shape | None,
        variables: Mapping[str, Any],
        *,
        thinks: bool = True,
        continues: bool = False,
    ) -> tuple[list[int], TurnEnd, ReplyForm]:
        """With `continues`, the last message is the start of the reply."""
        if not self.has_template:
            raise MxtileError(f"{self._template.origin} has no chat template, so it can only continue a plain prompt")
        begun, messages = (messages[-1].content, messages[:-1]) if continues else ("", messages)
        if not (turns := list(self._turns(messages))):
            raise MxtileError("there is no message to reply to")
        thinks, tools = thinks and not begun, toolbox.tools if toolbox.callable else ()
        given = ({} if thinks else thinking_off(self._source)) | dict(variables)
        if tools:
            turns, given["tools"] = self._told_of_tools(turns, tools), [tool.declaration for tool in tools]
        segments, turn_end = self._render(turns, given)
        segments = concatenated(segments if thinks else with_thought_closed(segments, self.control), [begun])
        form = ReplyForm(self.marks, shape=shape, syntax=self.tool_use.syntax if tools else None, toolbox=toolbox)
        if thinks and (thought := self.thought):
            ending = "".join(segments[-3:]).rstrip()
            is_open, is_closed = (ending.endswith(joined(self.marks.segments(tag))) for tag in thought)
            form = replace(form, thought=None if is_closed else thought, is_thinking=is_open)
        return self._tokenizer.with_bos(self._tokenizer.encode_segments(segments, self.control)), turn_end, form
