"""Chat templates, rendered as transformers renders them. They are untrusted, so they run in the confined worker."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from mxtile.formats import limits
from mxtile.formats.tokenizer.control_tokens import ControlTokens, Segments, Transform, joined, template_segments
from mxtile.formats.tokenizer.turn_end import Message, TurnEnd, turn_end
from mxtile.system.confinement import Failure, confined, start_worker
from mxtile.system.errors import MxtileError

T = TypeVar("T")
_PROBE = {"role": "user", "content": "31415926"}
_STRUCTURE = {"id", "type", "function", "name", "description", "arguments", "parameters", "properties", "required"}
_STRUCTURE |= {"items", "enum", "object", "array", "string", "integer", "number", "boolean", "null"}
"""The words by which templates find their way through tools and their calls, as keys or as the name of a type."""


class Turn(NamedTuple):
    role: str
    content: Segments | None
    fields: Mapping[str, Any] = {}
    """The message's other keys, such as `tool_calls`, with JSON values that are as untrusted as its content."""


def start_renderer() -> None:
    """Lets the worker start and import jinja while the caller loads a model."""
    start_worker(__name__, f"{__package__}.jinja_sandbox")


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    role_texts: Mapping[str, str]
    """The texts of `bos_token` and the other named tokens."""
    origin: object
    """The file that errors name."""
    now: datetime | None = None
    """A fixed time for `strftime_now`."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The user's template variables, as JSON values."""

    def _confined(self, method: Callable[..., T], *arguments: object) -> T:
        try:
            result: T = confined(_compile_and_call, self, method, *arguments)
        except Failure as error:
            raise MxtileError(f"{self.origin}: the chat template failed: {error}. With --raw it is not used") from error
        return result

    def render(self, messages: Sequence[Message], generation_prompt: bool = True) -> str:
        """The text after which the assistant's next reply begins, for messages that hold no control token."""
        return self._confined(_Renderer.render, messages, generation_prompt)

    def turn_end(self, control: ControlTokens) -> TurnEnd:
        return self._confined(_Renderer.turn_end, control)

    def prompt(self, turns: Sequence[Turn], control: ControlTokens) -> tuple[Segments, TurnEnd]:
        """Renders untrusted messages, and finds what ends the reply."""
        return self._confined(_Renderer.prompt, turns, control)


def _compile_and_call(template: ChatTemplate, method: Callable[..., T], *arguments: object) -> T:
    return method(_Renderer(template), *arguments)


class _Disguised(str):
    """A transformed string that sorts and compares as the original does, so a template takes the same way with it."""

    _original: str

    def __new__(cls, shown: str, original: str) -> "_Disguised":
        disguised = super().__new__(cls, shown)
        disguised._original = original
        return disguised

    def lower(self) -> str:
        return _Disguised(super().lower(), self._original.lower())

    def __hash__(self) -> int:
        return hash(self._original)

    def __eq__(self, other: object) -> bool:
        return self._original == (other._original if isinstance(other, _Disguised) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: str) -> bool:
        return self._original < (other._original if isinstance(other, _Disguised) else other)

    def __gt__(self, other: str) -> bool:
        return self != other and not self < other


def _map_strings(value: Any, transform: Transform) -> Any:
    """Applies `transform` to every string in a JSON value, except for the words of its structure."""
    if isinstance(value, dict):
        return {
            key if key in _STRUCTURE else _map_strings(key, transform): (
                item if key == "type" and str(item) in _STRUCTURE else _map_strings(item, transform)
            )
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_map_strings(item, transform) for item in value]
    return _Disguised(transform(value), value) if isinstance(value, str) else value


def _as_parts(message: Message) -> dict[str, Any]:
    return {**message, "content": [{"type": "text", "text": message["content"] or ""}]}


class _Renderer:
    """A compiled template, which exists only in the confined worker."""

    def __init__(self, template: ChatTemplate) -> None:
        from mxtile.formats.tokenizer.jinja_sandbox import compile_template, template_globals

        limits.TEMPLATE_BYTES.check(len(template.source), "it")
        self._compiled = compile_template(template.source)
        self._globals = template_globals(template.role_texts, template.now or datetime.now())
        self._variables = {"add_generation_prompt": True, **template.variables}
        # The template of a model with a vision tower may look only for a list of parts, and pass over plain text.
        self._in_parts = not self._renders_probe(_PROBE) and self._renders_probe(_as_parts(_PROBE))

    def _renders_probe(self, probe: Mapping[str, Any]) -> bool:
        try:
            return _PROBE["content"] in self._compiled.render(self._globals | self._variables, messages=[probe])
        except Exception:
            return False

    def render(self, messages: Sequence[Message], generation_prompt: bool = True, transform: Transform = str) -> str:
        """Renders messages. `transform` is applied to the strings in the user's variables."""
        variables = {name: _map_strings(value, transform) for name, value in self._variables.items()}
        variables |= {} if generation_prompt else {"add_generation_prompt": False}
        shown = list(map(_as_parts, messages) if self._in_parts else messages)
        text = self._compiled.render(self._globals | variables, messages=shown)
        given = len(json.dumps([shown, variables], ensure_ascii=False))
        if len(text) > limits.TEMPLATE_GROWTH.most + 2 * given:
            raise ValueError(f"it writes {len(text)} characters, and the limit is {limits.TEMPLATE_GROWTH.most} more")
        return text

    def turn_end(self, control: ControlTokens) -> TurnEnd:
        return turn_end(self.render, control)

    def prompt(self, turns: Sequence[Turn], control: ControlTokens) -> tuple[Segments, TurnEnd]:
        def render_with(transform: Transform) -> str:
            messages = [
                {"role": role, "content": content and joined(content, transform)}
                | {name: _map_strings(value, transform) for name, value in fields.items()}
                for role, content, fields in turns
            ]
            return self.render(messages, True, transform)

        return template_segments(render_with, control), self.turn_end(control)
