"""Turns messages and tools into a model's prompt, in which only its template writes control tokens."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer.chat_template import ChatTemplate, Turn
from mxtile.formats.tokenizer.control_tokens import Segments, concatenated
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.keys import CHAT_TEMPLATE
from mxtile.formats.tokenizer.turn_end import TurnEnd
from mxtile.runtime.chat.history import History, plainer
from mxtile.runtime.chat.marks import ID_LENGTH, MARK, Marks
from mxtile.runtime.chat.messages import Call, Message, Shape, Tool, Toolbox
from mxtile.runtime.chat.probing import Prober
from mxtile.runtime.chat.reply_form import ReplyForm
from mxtile.runtime.chat.syntax import ToolUse
from mxtile.runtime.chat.thoughts import retold_thought, thinking_variables, without_thought
from mxtile.system.errors import MxtileError

TOOL_LIST = "You have access to the following tools:\n<tools>{}</tools>\n\n"
TOOL_INSTRUCTIONS = (
    "To call tools, reply in exactly this form:\n{}\n"
    "If no tool is needed, or once the tools have given their results, answer in plain words."
)
_EXAMPLE = Call("0" * ID_LENGTH, "function_name", {"argument_name": "value"})


class ChatFormat:
    def __init__(self, model: ModelFile, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._source = tokenizer, str(model.metadata.get(CHAT_TEMPLATE) or "")
        self._template = ChatTemplate(self._source, tokenizer.role_texts, model.path.name)
        self.control = tokenizer.control_tokens(self._source)
        self.marks = Marks(self.control)
        self._is_retold = bool(retold_thought(self._source, self.marks))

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
        end_ids = {*self._tokenizer.stop_ids, *self._template.turn_end(self.control).ids}
        return Prober(self._source, self._probe, self.marks, end_ids)

    @property
    def tool_use(self) -> ToolUse:
        return self._prober.tool_use

    @cached_property
    def _explains_calls(self) -> list[bool]:
        """Whether the template says how to call a tool: without a system message of the user's, and with one."""
        trigger = self.marks.spelled(self.tool_use.syntax.trigger)
        chats = ([{"role": role, "content": "."} for role in roles] for roles in (["user"], ["system", "user"]))
        return [trigger in self._probe(messages, [Tool(_EXAMPLE.name)]) for messages in chats]

    def _told_of_tools(self, turns: list[Turn], tools: Sequence[Tool]) -> list[Turn]:
        """Adds to the system message whatever the template leaves unsaid."""
        use, has_system = self.tool_use, turns[0].role == "system"
        if use.lists_tools and (use.form or use.is_known or self._explains_calls[has_system]):
            return turns
        listed = json.dumps([tool.declaration for tool in tools], ensure_ascii=False)
        parts: list[Segments] = [turns[0].content or [""], ["\n\n"]] if has_system else []
        parts += [] if use.lists_tools or use.around_tools else [[TOOL_LIST.format(listed)]]
        parts.append(self.marks.segments(TOOL_INSTRUCTIONS.format(use.syntax.write([_EXAMPLE]))))
        if use.around_tools and not use.lists_tools:
            opening, closing = map(self.marks.segments, use.around_tools)
            parts += [opening, [listed], closing]
        return [Turn("system", concatenated(*parts)), *turns[has_system:]]

    def _render(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> tuple[Segments, TurnEnd]:
        template, first = replace(self._template, variables=variables), None
        while True:
            try:
                return template.prompt(turns, self.control)
            except MxtileError as error:
                first = first or error
                if turns == (turns := plainer(turns)):
                    raise MxtileError(f"the chat template refuses these messages: {first.__cause__}") from first

    def _with_thought(self, form: ReplyForm, prompt: Segments, thinks: bool) -> ReplyForm:
        """Adds where the prompt leaves the thought. One that is not wanted is still read, if a token opens it."""
        if not (thought := self._prober.thought):
            return form
        if thought.channels:
            return replace(form, thought=thought, thinking="allowed" if thinks else "off")
        ending, opening, closing = "".join(prompt[-3:]), *map(self.marks.spelled, (thought.opening, thought.closing))
        thought = replace(thought, lead="") if ending[-1:].isspace() else thought
        if ending.rstrip().endswith(opening):
            return replace(form, thought=thought, thinking="open")
        if ending.endswith(closing):
            return replace(form, thought=thought, thinking="closed")
        if thinks and not ending.rstrip().endswith(closing):
            return replace(form, thought=thought)
        return replace(form, thought=thought, thinking="off") if MARK.match(thought.opening) else form

    def with_thought_in_text(self, form: ReplyForm) -> ReplyForm:
        return replace(form, is_retold=True) if self._is_retold else replace(form, thought=None)

    def prompt(
        self,
        messages: Sequence[Message],
        toolbox: Toolbox,
        shape: Shape | None,
        variables: Mapping[str, Any],
        *,
        thinks: bool | None = None,
        effort: str | None = None,
        continues: bool = False,
    ) -> tuple[list[int], TurnEnd, ReplyForm]:
        """With `continues`, the last message is the start of the reply. None leaves thinking to the template."""
        if not self.has_template:
            raise MxtileError(f"{self._template.origin} has no chat template, so it can only continue a plain prompt")
        begun, messages = (messages[-1].content, messages[:-1]) if continues else ("", messages)
        if not (turns := list(History(self._prober, self.marks).turns(messages))):
            raise MxtileError("there is no message to reply to")
        thinks, tools, thought = (
            False if begun else thinks,
            toolbox.tools if toolbox.callable else (),
            self._prober.thought,
        )
        given = thinking_variables(self._source, thought, thinks, effort) | dict(variables)
        if tools:
            turns, given["tools"] = self._told_of_tools(turns, tools), [tool.declaration for tool in tools]
        segments, turn_end = self._render(turns, given)
        has_channels = bool(thought and thought.channels)
        is_answering = bool(begun) or (has_channels and thinks is False and not tools)
        if is_answering or (thinks is False and not has_channels):  # A call needs a channel other than the answer's.
            segments = concatenated(without_thought(segments, thought, self.marks), [begun])
        form = ReplyForm(self.marks, shape=shape)
        if tools and not (has_channels and is_answering):
            form = replace(form, syntax=self.tool_use.syntax, toolbox=toolbox)
            turn_end = turn_end._replace(ids=(*turn_end.ids, *self.tool_use.end_ids))
        form = form if is_answering else self._with_thought(form, segments, thinks is not False)
        return self._tokenizer.with_bos(self._tokenizer.encode_segments(segments, self.control)), turn_end, form
