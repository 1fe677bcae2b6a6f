"""Chat templates, rendered as transformers renders them. They are untrusted, so they are sandboxed."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypedDict, TypeVar

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mxtile.formats import limits
from mxtile.formats.confinement import Failure, confined
from mxtile.formats.tokenizer.markers import Change, Marked, Markers, joined, own_markers
from mxtile.formats.tokenizer.turn_end import TurnEnd, turn_end
from mxtile.system.errors import MxtileError

T = TypeVar("T")


class Message(TypedDict):
    role: str
    content: str


Turn = tuple[str, Marked]
"""A message's role and content."""

_PROBE = {"role": "user", "content": "31415926"}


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


def _with_texts(value: Any, change: Change) -> Any:
    """Applies `change` to every string in a JSON value."""
    if isinstance(value, dict):
        return {change(key): _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class _Renderer:
    """A compiled template, which exists only in the confined child."""

    def __init__(self, template: Template, variables: Mapping[str, Any]) -> None:
        self._template, self._variables = template, variables
        # The template of a model with a vision tower may look only for a list of parts, and pass over plain text.
        self._in_parts = not self._renders_probe(_PROBE) and self._renders_probe(self._as_parts(_PROBE))

    @staticmethod
    def _as_parts(message: Mapping[str, Any]) -> dict[str, Any]:
        return {**message, "content": [{"type": "text", "text": message["content"]}]}

    def _renders_probe(self, probe: Mapping[str, Any]) -> bool:
        try:
            return _PROBE["content"] in self._template.render(self._variables, messages=[probe])
        except Exception:
            return False

    def fill(self, messages: Sequence[Mapping[str, Any]], opens: bool = True, change: Change = str) -> str:
        """Renders messages. `opens` is `add_generation_prompt`; `change` is applied to the variables' strings."""
        variables = {name: _with_texts(value, change) for name, value in self._variables.items()}
        variables |= {} if opens else {"add_generation_prompt": False}
        text = self._template.render(
            variables, messages=list(map(self._as_parts, messages) if self._in_parts else messages)
        )
        given = sum(len(message["content"]) for message in messages) + len(json.dumps(variables))
        if len(text) > limits.TEMPLATE_GROWTH.most + 2 * given:
            raise TemplateError(
                f"it writes {len(text)} characters, and the limit is {limits.TEMPLATE_GROWTH.most} more"
            )
        return text

    def marked(self, turns: Sequence[Turn], markers: Markers) -> Marked:
        def changed(change: Change) -> str:
            return self.fill([{"role": role, "content": joined(said, change)} for role, said in turns], True, change)

        return own_markers(changed, markers)


class ChatTemplate:
    def __init__(
        self,
        source: str,
        role_texts: Mapping[str, str],
        origin: object,
        now: datetime | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """`role_texts` holds `bos_token` and so on. Errors name `origin`. `now` fixes the time for `strftime_now`.

        `variables` are the user's, as JSON values.
        """
        self._source, self._origin, self._variables = source, origin, variables or {}
        functions = {"raise_exception": _refuse, "strftime_now": lambda form: (now or datetime.now()).strftime(form)}
        self._globals = {**role_texts, **functions, "tools": None, "documents": None, "add_generation_prompt": True}

    def _compile(self) -> Template:
        """Compiles the template. This must be confined too, since jinja evaluates constant expressions."""
        limits.TEMPLATE_BYTES.check(len(self._source), "it")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        try:
            return sandbox.from_string(self._source, self._globals)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise TemplateError(f"it cannot be read: {error}") from error

    def _confined(self, work: Callable[[_Renderer], T]) -> T:
        try:
            return confined(lambda: work(_Renderer(self._compile(), self._variables)))
        except Failure as error:
            problem = f"{self._origin}: the chat template failed: {error}"
            raise MxtileError(f"{problem}. With --raw it is not used") from error

    def render(self, messages: Sequence[Message]) -> str:
        """The text after which the assistant's next reply begins, for messages that hold no control token."""
        return self._confined(lambda renderer: renderer.fill(messages))

    def turn_end(self, markers: Markers) -> TurnEnd:
        return self._confined(lambda renderer: turn_end(renderer.fill, markers))

    def prompt(self, turns: Sequence[Turn], markers: Markers) -> tuple[Marked, TurnEnd]:
        """Renders untrusted messages and finds what ends the reply, both in one child process for speed."""
        return self._confined(lambda renderer: (renderer.marked(turns, markers), turn_end(renderer.fill, markers)))
