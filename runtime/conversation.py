"""What the user says, as the prompts that a model expects."""

import logging
from typing import TYPE_CHECKING

from mxtile.formats.errors import MxtileError
from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer import Tokenizer
from mxtile.formats.tokenizer_keys import CHAT_TEMPLATE

if TYPE_CHECKING:
    from mxtile.formats.chat import ChatTemplate, Message

log = logging.getLogger(__name__)


class Conversation:
    """Under a chat template each prompt holds the earlier turns. Without one, each stands alone as text to continue."""

    def __init__(self, model: ModelFile, tokenizer: Tokenizer, system: str | None = None, raw: bool = False) -> None:
        self._tokenizer = tokenizer
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []
        self._template: ChatTemplate | None = None
        if raw:
            return
        if source := model.metadata.get(CHAT_TEMPLATE):
            from mxtile.formats import chat

            self._template = chat.ChatTemplate(str(source), tokenizer.role_texts, model.path)
        else:
            log.warning("%s has no chat template, so the prompt is continued as plain text, as with --raw", model.path)

    @property
    def is_chat(self) -> bool:
        return self._template is not None

    def prompt(self, text: str) -> list[int]:
        """The ids after which the reply to `text` begins."""
        if self._template:
            whole = self._template.render([*self._opening, *self._turns, {"role": "user", "content": text}])
        else:
            whole = "".join(f"{message['content']}\n\n" for message in self._opening) + text
        ids = self._tokenizer.encode_prompt(whole)
        if not ids or (self._template and not text):
            raise MxtileError("the prompt is empty; give one with -p, with -f or on standard input")
        return ids

    def remember(self, text: str, reply: str) -> None:
        self._turns += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]

    def clear(self) -> None:
        """Forgets all but the system message."""
        self._turns = []
