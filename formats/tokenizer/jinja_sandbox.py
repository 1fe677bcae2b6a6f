"""The jinja environment in which transformers compiles chat templates. Only the confined worker imports it."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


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


def template_globals(role_texts: Mapping[str, str], now: datetime) -> dict[str, Any]:
    functions = {"raise_exception": _refuse, "strftime_now": lambda form: now.strftime(form)}
    return {**role_texts, **functions, "tools": None, "documents": None}


@lru_cache(maxsize=1)
def compile_template(source: str) -> Template:
    """Compiling needs the worker's limits as much as rendering does, since jinja evaluates constant expressions."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    try:
        return sandbox.from_string(source)
    except (TemplateError, SyntaxError, RecursionError) as error:
        raise TemplateError(f"it cannot be read: {error}") from error
