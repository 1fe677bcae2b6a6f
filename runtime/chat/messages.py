"""A chat as every API gives it, whatever its spelling there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]
Schema = Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    call_id: str = ""
    """The call that a tool's message answers."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=lambda: {"type": "object", "properties": {}})

    @property
    def declaration(self) -> dict[str, Any]:
        """As chat templates expect it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Toolbox:
    """The tools that a reply may call."""

    tools: Sequence[Tool] = ()
    only: Sequence[str] | None = None
    """The names that may be called, if not all. The model is still told of the others."""
    is_required: bool = False
    is_parallel: bool = True

    @property
    def callable(self) -> list[Tool]:
        return [tool for tool in self.tools if self.only is None or tool.name in self.only]


NO_TOOLS = Toolbox()


@dataclass(frozen=True)
class Shape:
    """What the text of a reply has to match."""

    kind: Literal["json", "regex", "grammar"]
    source: Any
    """A JSON schema, a regular expression, or a grammar in GBNF or Lark."""
