"""Chat templates, rendered as transformers renders them. They come from strangers, so they are sandboxed."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypedDict

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mxtile.formats import limits
from mxtile.formats.confinement import Failure, confined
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


def _fill(template: Template, messages: Iterable[Mapping[str, object]]) -> str:
    return template.render(messages=list(messages), add_generation_prompt=True)


def _shows(template: Template, probe: Mapping[str, object]) -> bool:
    try:
        return _PROBE["content"] in _fill(template, [probe])
    except Exception:
        return False


def _render(template: Template, messages: Sequence[Message]) -> str:
    # The template of a model with a vision tower may look only for a list of parts, and pass over plain text.
    wants_parts = not _shows(template, _PROBE) and _shows(template, _in_parts(_PROBE))
    text = _fill(template, map(_in_parts, messages) if wants_parts else messages)
    if len(text) > limits.TEMPLATE_GROWTH.most + 2 * sum(len(message["content"]) for message in messages):
        raise TemplateError(f"it writes {len(text)} characters, and the limit is {limits.TEMPLATE_GROWTH.most} more")
    return text


class ChatTemplate:
    def __init__(self, source: str, role_texts: Mapping[str, str], origin: object, now: datetime | None = None) -> None:
        """`role_texts` holds `bos_token` and its like. Errors name `origin`. `now` stops the template's clock."""
        self._source, self._origin = source, origin
        functions = {"raise_exception": _refuse, "strftime_now": lambda form: (now or datetime.now()).strftime(form)}
        self._globals = {**role_texts, **functions, "tools": None, "documents": None}

    def _compile(self) -> Template:
        """This too has to be confined, since jinja works out constant expressions."""
        limits.TEMPLATE_BYTES.check(len(self._source), "it")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        try:
            return sandbox.from_string(self._source, self._globals)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise TemplateError(f"it cannot be read: {error}") from error

    def render(self, messages: Sequence[Message]) -> str:
        """The text after which the assistant's next reply begins."""
        try:
            return confined(lambda: _render(self._compile(), messages))
        except Failure as error:
            problem = f"{self._origin}: the chat template failed: {error}"
            raise MxtileError(f"{problem}. With --raw it is not used") from error
