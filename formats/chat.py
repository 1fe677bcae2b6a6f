"""Chat templates, rendered as transformers renders them. They come from strangers, so they run in a sandbox."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, TypedDict

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mxtile.formats.errors import MxtileError


class Message(TypedDict):
    role: str
    content: str


_PROBE: Message = {"role": "user", "content": "31415926"}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike jinja's own filter, it keeps the order of keys and escapes nothing for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _in_parts(message: Message) -> dict[str, object]:
    return {"role": message["role"], "content": [{"type": "text", "text": message["content"]}]}


class ChatTemplate:
    def __init__(self, source: str, role_texts: Mapping[str, str], origin: object, now: datetime | None = None) -> None:
        """`role_texts` holds `bos_token` and its like. Errors name `origin`. `now` stops the template's clock."""
        self._origin = origin
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        functions = {"raise_exception": _refuse, "strftime_now": lambda form: (now or datetime.now()).strftime(form)}
        try:
            self._template = sandbox.from_string(source, {**role_texts, **functions, "tools": None, "documents": None})
        except Exception as error:
            raise self._failure("cannot be read", error) from error

    def _failure(self, what: str, error: Exception) -> MxtileError:
        return MxtileError(f"{self._origin}: the chat template {what}: {error}. With --raw it is not used")

    def _fill(self, messages: Iterable[Mapping[str, object]]) -> str:
        return self._template.render(messages=list(messages), add_generation_prompt=True)

    def _shows(self, probe: Mapping[str, object]) -> bool:
        try:
            return _PROBE["content"] in self._fill([probe])
        except Exception:
            return False

    @cached_property
    def _wants_parts(self) -> bool:
        """The template of a model with a vision tower may look only for a list of parts, and pass over plain text."""
        return not self._shows(_PROBE) and self._shows(_in_parts(_PROBE))

    def render(self, messages: Sequence[Message]) -> str:
        """The text after which the assistant's next reply begins."""
        try:
            return self._fill(map(_in_parts, messages) if self._wants_parts else messages)
        except Exception as error:  # A template can raise whatever its operators and filters can.
            raise self._failure("failed on these messages", error) from error
