"""Turns the user's messages into the prompts that a model expects."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from mxtile.formats import limits
from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer.chat_template import ChatTemplate, Turn
from mxtile.formats.tokenizer.control_tokens import Segments, joined
from mxtile.formats.tokenizer.encoding import Detokenizer, Tokenizer, as_unicode
from mxtile.formats.tokenizer.keys import CHAT_TEMPLATE
from mxtile.formats.tokenizer.long_text import WINDOW, encode_blocks
from mxtile.formats.tokenizer.turn_end import TurnEnd
from mxtile.runtime.chat.marks import Marks
from mxtile.runtime.chat.reply_form import ReplyForm
from mxtile.runtime.chat.thoughts import OPENING, reads, retold_thought, thinking_variables, without_thought
from mxtile.system.errors import MxtileError

log = logging.getLogger(__name__)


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
        self._marks = Marks(self.control_tokens)
        self._thought = retold_thought(source, self._marks)
        self._has_channels = bool(self._thought and self._thought.channels)
        switches = {} if thinks else thinking_variables(source, self._thought, False, None)
        if source:
            given = switches | dict(variables or {})
            self._template = ChatTemplate(source, tokenizer.role_texts, model.path, variables=given)
        elif not raw:
            log.warning("%s has no chat template, so the prompt is continued as plain text", model.path)
        for name in variables or ():
            if not reads(source, name):
                log.warning(
                    "%s has no chat template that reads %s, so --template-var changes nothing", model.path, name
                )
        if not (thinks or switches or self._has_channels or OPENING in source):
            log.warning("%s has no chat template with a switch for thinking, so --no-think changes nothing", model.path)

    @property
    def is_chat(self) -> bool:
        return self._template is not None

    @property
    def reply_form(self) -> ReplyForm:
        """How to read a reply that is to be printed. Most need no parsing, as their thoughts have the usual tags."""
        is_answering = self._has_channels and not self._thinks
        return ReplyForm(self._marks, None if is_answering else self._thought, is_retold=True)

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
        return segments if self._thinks else without_thought(segments, self._thought, self._marks)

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

    def remember(self, text: str, reply: Segments, answer: str = "") -> None:
        """A template with channels writes their headers itself, so it is given only the `answer` within the reply."""
        reply = [answer] if self._has_channels else reply
        self._turns += [Turn("user", [as_unicode(text)]), Turn("assistant", reply)]

    def clear(self) -> None:
        """Forgets all but the system message."""
        self._turns = []
