"""What ends the assistant's turn, as a chat template shows it. Many fine-tunes name only their base model's EOS."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mxtile.formats.tokenizer.markers import Markers

_QUESTION, _THOUGHT, _REPLY, _NEXT = "27182818", "14142135", "16180339", "57721566"
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")

Fill = Callable[[Sequence[Mapping[str, str]], bool], str]
"""Renders messages, with or without the opening of the next reply."""


class TurnEnd(NamedTuple):
    ids: tuple[int, ...] = ()
    texts: tuple[str, ...] = ()
    """Stop strings, for a template whose turns do not end in a control token."""


def _between(fill: Fill, messages: Sequence[Mapping[str, str]], opens: bool, start: str, end: str = "") -> str:
    """What the template writes after `start`, up to `end` if there is one. Empty if it refuses the messages."""
    try:
        after = fill(messages, opens).partition(start)[2]
    except Exception:
        return ""
    return after[: max(after.find(end), 0)] if end else after


def _first_line(text: str) -> tuple[str, ...]:
    """The first line as a stop string. It keeps leading space and a line feed after a word, to avoid false matches."""
    found = re.match(r"\s*[^\n]*\w\n|\s*[^\n]*\S", text.rstrip(" "))
    return (found[0],) if found and re.search(r"[^\W\d]", found[0]) and not found[0].strip(" ").isalnum() else ()


def turn_end(fill: Fill, markers: Markers) -> TurnEnd:
    """Finds the first control token that the template writes after a final reply, and after one the user answers."""
    question, reply = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _REPLY}
    thinking = reply | dict.fromkeys(_THOUGHT_FIELDS, _THOUGHT)
    inside = markers.split(_between(fill, [question, thinking], False, _THOUGHT, _REPLY))[1::2]
    closing = _between(fill, [question, reply], False, _REPLY)
    if closing == _between(fill, [question, reply], True, _REPLY):
        closing = ""  # This template opens another reply whether or not it is asked to.
    passage = markers.split(_between(fill, [question, reply, {"role": "user", "content": _NEXT}], True, _REPLY, _NEXT))
    last = markers.split(closing)[1:2]
    texts = () if last else _first_line(passage[0])
    ends = dict.fromkeys(marker for marker in (*last, *passage[1:2]) if marker not in inside)
    return TurnEnd(tuple(markers.ids[marker] for marker in ends), texts)
