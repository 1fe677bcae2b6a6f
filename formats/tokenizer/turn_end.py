"""What ends the assistant's turn, as a chat template shows it. Many fine-tunes name only their base model's EOS."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mxtile.formats.tokenizer.control_tokens import ControlTokens

_QUESTION, _THOUGHT, _REPLY, _NEXT = "27182818", "14142135", "16180339", "57721566"
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")

Message = Mapping[str, Any]
Render = Callable[[Sequence[Message], bool], str]
"""Renders messages, with or without the generation prompt."""


class TurnEnd(NamedTuple):
    ids: tuple[int, ...] = ()
    texts: tuple[str, ...] = ()
    """Stop strings, for a template whose turns do not end in a control token."""


def _between(render: Render, messages: Sequence[Message], generation_prompt: bool, start: str, end: str = "") -> str:
    """What the template writes after `start`, up to `end` if there is one. Empty if it refuses the messages."""
    try:
        after = render(messages, generation_prompt).partition(start)[2]
    except Exception:
        return ""
    return after[: max(after.find(end), 0)] if end else after


def _first_line(text: str) -> tuple[str, ...]:
    """The first line as a stop string. It keeps leading space and a line feed after a word, to avoid false matches."""
    found = re.match(r"\s*[^\n]*\w\n|\s*[^\n]*\S", text.rstrip(" "))
    return (found[0],) if found and re.search(r"[^\W\d]", found[0]) and not found[0].strip(" ").isalnum() else ()


def turn_end(render: Render, control: ControlTokens) -> TurnEnd:
    """Finds the first control token that the template writes after a final reply, and after one the user answers."""
    question, follow_up = ({"role": "user", "content": text} for text in (_QUESTION, _NEXT))
    reply = {"role": "assistant", "content": _REPLY}
    thinking = reply | dict.fromkeys(THOUGHT_FIELDS, _THOUGHT)
    inside = control.split(_between(render, [question, thinking], False, _THOUGHT, _REPLY))[1::2]
    closing = _between(render, [question, reply], False, _REPLY)
    if closing == _between(render, [question, reply], True, _REPLY):
        closing = ""  # This template opens another reply whether or not it is asked to.
    passage = control.split(_between(render, [question, reply, follow_up], True, _REPLY, _NEXT))
    last = control.split(closing)[1:2]
    texts = () if last else _first_line(passage[0])
    ends = dict.fromkeys(token for token in (*last, *passage[1:2]) if token not in inside)
    return TurnEnd(tuple(control.ids[token] for token in ends), texts)
