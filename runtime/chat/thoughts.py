"""How a model sets its thoughts apart from its answer, and how a template is told whether and how hard to think."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from mxtile.formats.tokenizer.control_tokens import Segments, concatenated
from mxtile.runtime.chat.marks import Marks
from mxtile.system.errors import MxtileError

OPENING, CLOSING = "<think>", "</think>"
"""The tags that most models write, and that people know."""
SWITCHES = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}
"""The variables by which templates turn thinking off."""
EFFORTS = {"minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}
"""The APIs' efforts, and the nearest that templates know."""


@dataclass(frozen=True)
class Channels:
    """A reply that is a series of messages. Each has a header, and all but the last end as a thought does."""

    answers: Sequence[str]
    """The headers that the answer may have, the usual one first."""
    remark: str
    """The header of a text for the user that comes before a call."""
    header_starts: Sequence[str]
    header_end: str

    def is_for_user(self, header: str) -> bool:
        return header == self.remark or self.answers[0].removesuffix(self.header_end) in header


@dataclass(frozen=True)
class Thought:
    opening: str
    closing: str
    lead: str = ""
    """The white space that the model writes before `opening`."""
    is_loose: bool = False
    """Whether the model may open one anywhere, even if it is told not to think, and begin calls without closing it."""
    channels: Channels | None = None

    @property
    def fixed_text(self) -> str:
        """All of its literal parts, run together."""
        its = self.channels
        return "".join([self.opening, self.closing, *([*its.answers, its.remark, *its.header_starts] if its else ())])


def listed_thought(source: str, marks: Marks) -> Thought | None:
    """What thought_syntaxes.toml says of this template."""
    entries = tomllib.loads(files(__package__).joinpath("thought_syntaxes.toml").read_text("utf-8"))["thought"]
    if not (entry := next((each for each in entries if any(text in source for text in each["mentioned"])), None)):
        return None
    channels = None
    if given := entry.get("channels"):
        answers, starts = (list(map(marks.marked, given[key])) for key in ("answers", "header_starts"))
        channels = Channels(answers, marks.marked(given["remark"]), starts, marks.marked(given["header_end"]))
    opening, closing = marks.marked(entry["opening"]), marks.marked(entry["closing"])
    return Thought(opening, closing, is_loose=entry.get("is_loose", False), channels=channels)


def retold_thought(source: str, marks: Marks) -> Thought | None:
    """The template's thought, if its tags are unfit to be printed. `OPENING` and `CLOSING` then take their place."""
    return thought if (thought := listed_thought(source, marks)) and marks.spelled(thought.opening) != OPENING else None


def reads(source: str, variable: str) -> bool:
    return bool(re.search(rf"(?<![\w.'\"]){re.escape(variable)}\b", source))


def thinking_variables(source: str, thought: Thought | None, thinks: bool | None, effort: str | None) -> dict[str, Any]:
    """The variables that tell this template what is asked for. None leaves a choice to the template."""
    given: dict[str, Any] = {}
    switches = [name for name in SWITCHES if reads(source, name)]
    if thinks is False:
        given = {name: SWITCHES[name] for name in switches}
        effort = "low" if thought and thought.channels else None
    elif thinks:
        given = {name: True for name in switches[:1] if SWITCHES[name] is False}
    if effort is not None and reads(source, "reasoning_effort"):
        if effort not in EFFORTS:
            raise MxtileError(f"the reasoning effort should be one of none, {', '.join(EFFORTS)}")
        given["reasoning_effort"] = EFFORTS[effort]
    return given


def without_thought(prompt: Segments, thought: Thought | None, marks: Marks) -> Segments:
    """Where a template has no switch, this opens the answer's channel, or at once closes the <think> that it opens."""
    if thought and thought.channels:
        return concatenated(prompt, marks.segments(thought.channels.answers[0]))
    if not (ending := "".join(prompt[-2:])).rstrip().endswith(OPENING):
        return prompt
    return concatenated(prompt, marks.control.split("\n" * ending.endswith("\n") + f"{CLOSING}\n\n"))
