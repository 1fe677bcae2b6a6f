"""What a reply may consist of. The grammar and the parser both follow from it."""

from dataclasses import dataclass, replace
from typing import Literal

from mxtile.runtime.chat.marks import MARK, Marks
from mxtile.runtime.chat.messages import NO_TOOLS, Shape, Toolbox
from mxtile.runtime.chat.schemas import loosened
from mxtile.runtime.chat.syntax import CallSyntax
from mxtile.runtime.chat.thoughts import Thought

Thinking = Literal["allowed", "open", "closed", "off"]
"""A reply may begin with a thought, or the prompt has opened one, or has just closed one, or none is wanted."""


@dataclass(frozen=True)
class ReplyForm:
    marks: Marks
    thought: Thought | None = None
    thinking: Thinking = "allowed"
    shape: Shape | None = None
    syntax: CallSyntax | None = None
    """None if it may call no tool."""
    toolbox: Toolbox = NO_TOOLS
    is_retold: bool = False
    """Whether a thought is given out as a part of the text, between the usual tags."""

    @property
    def triggers(self) -> list[str]:
        """The tags that start calls after some text. There are none where no text may come before them."""
        if not (self.syntax and self.syntax.trigger) or self.shape or self.toolbox.is_required:
            return []
        return [self.syntax.trigger, *self.syntax.other_triggers]

    @property
    def call_in_thought(self) -> str:
        """The tag that starts calls within a thought, if any does."""
        return self.syntax.trigger if self.syntax and self.thought and self.thought.is_loose else ""

    def with_looser_tools(self) -> "ReplyForm":
        tools = [replace(tool, parameters=loosened(tool.parameters)) for tool in self.toolbox.tools]
        return replace(self, toolbox=replace(self.toolbox, tools=tools))

    @property
    def used_marks(self) -> dict[int, str]:
        """The marks of the control tokens that the parser has to see, by their ids."""
        text = "".join(each.fixed_text for each in (self.thought, self.syntax) if each)
        return {self.marks.id_of(mark): mark for mark in MARK.findall(text)}

    @property
    def call_starts(self) -> list[str]:
        """How a reply that is nothing but calls begins."""
        syntax = self.syntax
        return [syntax.opening + syntax.head(tool.name) for tool in self.toolbox.callable] if syntax else []
