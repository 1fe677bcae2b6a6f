"""Turns the user's messages into the prompts that a model expects."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from mxtile.formats import limits
from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer.chat_template import ChatTemplate, Turn
from mxtile.formats.tokenizer.control_tokens import ControlTokens, Segments, concatenated, joined
from mxtile.formats.tokenizer.encoding import Detokenizer, Tokenizer, as_unicode
from mxtile.formats.tokenizer.keys import CHAT_TEMPLATE
from mxtile.formats.tokenizer.long_text import WINDOW, encode_blocks
from mxtile.formats.tokenizer.turn_end import TurnEnd
from mxtile.system.errors import MxtileError

THINKING_SWITCHES = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}
"""The variables by which templates turn thinking off."""
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")

log = logging.getLogger(__name__)


def _reads(source: str, variable: str) -> bool:
    return bool(re.search(rf"(?<![\w.'\"]){re.escape(variable)}\b", source))


def thinking_off(source: str) -> dict[str, Any]:
    """The variables that turn thinking off in this template."""
    return {name: value for name, value in THINKING_SWITCHES.items() if _reads(source, name)}


def with_thought_closed(segments: Segments, control: ControlTokens) -> Segments:
    """If a template always opens <think>, closing it at once is the nearest to no thinking."""
    if not _OPEN_THOUGHT.search(ending := "".join(segments[-2:])):
        return segments
    return concatenated(segments, control.split("\n" * ending.endswith("\n") + "</think>\n\n"))


class Conversation:
    """Under a chat template each prompt holds the earlier turns. Without one, each stands alone as text to continue.

    Unless it is `raw`, nothing that a user gives becomes a control token.
    """

    def __init__(
        self,
        model: ModelFile,
        tokenizer: Tokenizer,
        system: str | None = None,
        raw: bool = False,
        variables: Mapping[str, Any] | None = None,
        thinks: bool = True,
    ) -> None:
        self._tokenizer, self._name, self._raw, self._thinks = tokenizer, model.path, raw, thinks
        self._opening: list[Turn] = [] if system is None else [Turn("system", [as_unicode(system)])]
        self._turns: list[Turn] = []
        self._template: ChatTemplate | None = None
        source = "" if raw else str(model.metadata.get(CHAT_TEMPLATE) or "")
        self.control_tokens = tokenizer.control_tokens(source)
        self.turn_end = TurnEnd()
        """What ends the reply to the last prompt, by the template."""
        switches = {} if thinks else thinking_off(source)
        if source:
            given = switches | dict(variables or {})
            self._template = ChatTemplate(source, tokenizer.role_texts, model.path, variables=given)
        elif not raw:
            log.warning("%s has no chat template, so the prompt is continued as plain text", model.path)
        for name in variables or ():
            if not _reads(source, name):
                log.warning(
                    "%s has no chat template that reads %s, so --template-var changes nothing", model.path, name
                )
        if not (thinks or switches or "<think>" in source):
            log.warning("%s has no chat template with a switch for thinking, so --no-think changes nothing", model.path)

    @property
    def is_chat(self) -> bool:
        return self._template is not None

    def gather(self, blocks: Iterable[str], context: int, advice: str = "shorten it or raise -c") -> str:
        """The blocks as one text. A long one is refused, and read no further, once its tokens pass `context`."""
        taken: list[str] = []
        size, blocks, context = 0, map(as_unicode, blocks), min(context, limits.CONTEXT.most)
        while size <= max(context, WINDOW):  # Up to this size the text is cheap to tokenize, or may fit.
            if (block := next(blocks, None)) is None:
                return "".join(taken)
            taken.append(block)
            size += len(block)

        def remaining() -> Iterator[str]:
            for block in blocks:
                taken.append(block)
                yield block

        count = 0
        for ids in encode_blocks(self._tokenizer.encode, chain(taken.copy(), remaining())):
            if (count := count + len(ids)) > context:
                raise MxtileError(f"{self._name}: the prompt is longer than the context of {context}; {advice}")
        return "".join(taken)

    def _segments(self, text: str) -> Segments:
        if not self._template:
            return ["".join(f"{joined(turn.content or ())}\n\n" for turn in self._opening) + text]
        turns = [*self._opening, *self._turns, Turn("user", [text])]
        segments, self.turn_end = self._template.prompt(turns, self.control_tokens)
        return segments if self._thinks else with_thought_closed(segments, self.control_tokens)

    def prompt(self, text: str) -> list[int]:
        """The ids after which the reply to `text` begins."""
        tokenizer, control, text = self._tokenizer, self.control_tokens, as_unicode(text)
        ids = tokenizer.encode(text) if self._raw else tokenizer.encode_segments(self._segments(text), control)
        if not (ids := tokenizer.with_bos(ids)) or (self._template and not text):
            raise MxtileError("the prompt is empty; give one with -p, with -f or on standard input")
        return ids

    def transcript(self, tokens: Sequence[int], dropped: int = 0) -> Segments:
        """A reply without its last `dropped` characters. Only generated control tokens get a segment of their own."""
        names = {index: token for token, index in self.control_tokens.ids.items()}
        parts, detokenizer = [""], Detokenizer(self._tokenizer, self.is_chat)
        for token in tokens:
            text = detokenizer.add([token])
            if token in names:
                parts += [names[token], ""]
            else:
                parts[-1] += text
        while dropped > len(parts[-1]) and parts[1:]:
            dropped = max(dropped - len(parts.pop() + parts.pop()), 0)
        return [*parts[:-1], parts[-1][: max(len(parts[-1]) - dropped, 0)]]

    def remember(self, text: str, reply: Segments) -> None:
        self._turns += [Turn("user", [as_unicode(text)]), Turn("assistant", reply)]

    def clear(self) -> None:
        """Forgets all but the system message."""
        self._turns = []
