"""Chat templates, rendered as transformers renders them. They come from strangers, so they run in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypedDict

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mxtile.formats.errors import MxtileError


class Message(TypedDict):
    role: str
    content: str


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **style: Any) -> str:
    """Unlike jinja's own filter, it keeps the order of keys and escapes nothing for HTML."""
    allowed = {name: style[name] for name in ("indent", "separators", "sort_keys") if name in style}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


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

    def render(self, messages: Sequence[Message]) -> str:
        """The text after which the assistant's next reply begins."""
        try:
            return self._template.render(messages=list(messages), add_generation_prompt=True)
        except Exception as error:  # A template can raise whatever its operators and filters can.
            raise self._failure("failed on these messages", error) from error
