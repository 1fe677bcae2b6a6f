"""Requests that come from files and from Python, not by HTTP: a JSON object each, in the words of OpenAI's chat API."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import AliasChoices, ConfigDict, Field

from mxtile.runtime.chat.messages import Message
from mxtile.runtime.serving import request_limits
from mxtile.runtime.serving.apis.bodies import Count, Json, read_body
from mxtile.runtime.serving.apis.openai_chat import ChatMessage, ChatSettings
from mxtile.runtime.serving.completion import Completion
from mxtile.runtime.serving.requests import BadRequest, Request
from mxtile.runtime.serving.service import Followed, Service
from mxtile.system.errors import MxtileError

READ_AHEAD = 8
"""For each slot, this many lines may be started before an earlier one is written."""
_SHAPES = ("json_schema", "regex", "grammar", "response_format")


class _Entry(ChatSettings):
    """An unknown key is refused, since a misspelt setting would otherwise be lost in silence."""

    model_config = ConfigDict(extra="forbid")

    id: Any = None
    model: str = ""
    prompt: str | None = None
    messages: list[ChatMessage] = []
    temperature: float | None = Field(None, validation_alias=AliasChoices("temperature", "temp"))
    max_tokens: Count | None = Field(None, validation_alias=AliasChoices("max_tokens", "n_predict"))


@dataclass(frozen=True)
class Defaults:
    """What holds for every entry that does not say otherwise."""

    has_template: bool
    settings: Json = field(default_factory=dict)
    system: str | None = None
    is_raw: bool = False
    thinks: bool = True
    shows_special: bool = False
    splits_thought: bool = False

    def _merged(self, given: Json) -> _Entry:
        own = _Entry.of(given).model_fields_set
        taken = {*own, *(_SHAPES if own.intersection(_SHAPES) else ())}
        merged = {key: value for key, value in self.settings.items() if key not in taken}
        entry = _Entry.of(merged | {key: value for key, value in given.items() if value is not None})
        entry.chat_template_kwargs = self.settings.get("chat_template_kwargs", {}) | entry.chat_template_kwargs
        return entry

    def request(self, given: Json) -> Request:
        """A `prompt` is a user's message, unless the model has no template or it `is_raw`."""
        entry = self._merged(given)
        if not (entry.prompt or entry.messages):
            raise BadRequest("it needs a prompt or messages")
        if self.is_raw and (entry.messages or entry.tools):
            raise BadRequest("messages and tools need the chat template, which a raw prompt goes without")
        request = entry.chat_request()
        request = replace(
            request,
            thinks=request.thinks if self.thinks else False,
            shows_special=self.shows_special,
            splits_thought=self.splits_thought,
        )
        if self.is_raw or not (self.has_template or entry.messages or entry.tools):
            opening = "" if self.system is None else f"{self.system}\n\n"
            return replace(request, messages=None, prompt=opening + str(entry.prompt), is_raw=self.is_raw)
        messages = [*(request.messages or ()), *([Message("user", entry.prompt)] if entry.prompt else [])]
        if self.system is not None and messages[0].role != "system":
            messages.insert(0, Message("system", self.system))
        return replace(request, messages=messages)


Outcome = tuple[object, Completion | MxtileError]
"""A line's `id`, and its reply or why it has none."""


def _start(service: Service, defaults: Defaults, line: str) -> tuple[object, Followed | MxtileError]:
    name = None
    try:
        if not line.strip():
            raise BadRequest("it is empty")
        if len(line) > request_limits.BYTES.most:
            raise BadRequest(f"the limit is {request_limits.BYTES.most} {request_limits.BYTES.what}")
        name = (given := read_body(line.lstrip("\ufeff"), "it")).get("id")
        return name, service.follow(service.prompter.prepare(defaults.request(given)), streams=False)
    except MxtileError as error:
        return name, error


def _finish(name: object, started: Followed | MxtileError) -> Outcome:
    try:
        return name, started if isinstance(started, MxtileError) else started.result()
    except MxtileError as error:
        return name, error


def _without_last_blanks(lines: Iterable[str]) -> Iterator[str]:
    blanks: list[str] = []
    for line in lines:
        blanks.append(line)
        if line.strip():
            yield from blanks
            blanks.clear()


def run_batch(service: Service, defaults: Defaults, lines: Iterable[str]) -> Iterator[Outcome]:
    """Yields the outcome of each line, in order, while later ones are running."""
    started = deque[tuple[object, Followed | MxtileError]]()
    for line in _without_last_blanks(lines):
        started.append(_start(service, defaults, line))
        while started and (
            len(started) >= READ_AHEAD * service.limits.sequences
            or isinstance(first := started[0][1], MxtileError)
            or first.is_ready
        ):
            yield _finish(*started.popleft())
    while started:
        yield _finish(*started.popleft())
