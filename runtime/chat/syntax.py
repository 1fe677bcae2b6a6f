"""How a model writes its tool calls, and how its template wants to be given them."""

import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

from mxtile.formats.tokenizer.control_tokens import Segments
from mxtile.runtime.chat.marks import ID_LENGTH, ID_MARK, NUMBER_MARK, TAG, Marks
from mxtile.runtime.chat.messages import Call

Notation = Literal["json", "python", "quoted"]
"""How values are written. `quoted` is like JSON, but with bare keys, and every string raw between its own quotes."""
CONSTANTS = {"True": "true", "False": "false", "None": "null"}
"""Python's spellings, which jinja gives a value that a template does not convert, and JSON's."""


@dataclass(frozen=True)
class Keyed:
    """Arguments that are written one by one, each as its key, `after_key`, its value and `after_value`."""

    after_key: str
    after_value: str
    between: str
    quotes: Sequence[str]
    """What stands before and after a string."""
    bare_closing: str
    bare_next: str | None
    """These take the place of all that follows the name of a call without arguments."""
    notation: Notation = "json"
    is_sorted: bool = False
    """Whether keys come in alphabetical order, and not in the schema's."""

    @property
    def has_raw_strings(self) -> bool:
        return self.notation != "python" and tuple(self.quotes) != ('"', '"')

    def in_order(self, keys: Mapping[str, object]) -> list[str]:
        return sorted(keys, key=str.lower) if self.is_sorted else list(keys)

    def value(self, value: object) -> str:
        if isinstance(value, str) and self.has_raw_strings:
            return value.join(self.quotes)
        comma = ", " if self.notation == "python" else ","
        if isinstance(value, list) and self.notation != "json":
            return f"[{comma.join(map(self.value, value))}]"
        if isinstance(value, dict) and self.notation != "json":
            keys = {key: f"{self.value(key)}: " if self.notation == "python" else f"{key}:" for key in value}
            return "{" + comma.join(keys[key] + self.value(value[key]) for key in self.in_order(value)) + "}"
        if isinstance(value, bool | None) and self.notation == "python":
            return str(value)
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class CallSyntax:
    """`opening`, a name, `after_name`, its arguments, and then either `next` and another name, or `closing`."""

    opening: str
    after_name: str
    closing: str
    next: str | None = None
    """None if a reply has one call at most."""
    keyed: Keyed | None = None
    """None if the arguments are a JSON object."""
    other_triggers: Sequence[str] = ()
    """What the model may write in place of the `trigger`."""
    other_openings: Sequence[str] = ()
    """And in place of the `opening`, in a reply with channels."""
    other_after_names: Sequence[str] = ()
    """And in place of `after_name`, before a JSON object."""

    @property
    def trigger(self) -> str:
        """The tag that starts the calls anywhere in a reply. Without one, they can only be the whole reply."""
        return found[0] if (found := TAG.match(self.opening)) else ""

    @property
    def openings(self) -> list[str]:
        return [self.opening, *self.other_openings]

    @property
    def after_names(self) -> list[str]:
        return [self.after_name, *self.other_after_names]

    @property
    def fixed_text(self) -> str:
        """All of its literal parts, run together."""
        parts = [*self.openings, *self.after_names, self.closing, self.next]
        if keyed := self.keyed:
            parts += [keyed.after_key, keyed.after_value, keyed.between, *keyed.quotes, keyed.bare_closing]
        return "".join(filter(None, parts))

    def head(self, name: str) -> str:
        """A call's name, and what follows it in every call."""
        if self.keyed or self.other_after_names:
            return name
        return name + self.after_name.partition(ID_MARK)[0].partition(NUMBER_MARK)[0]

    def write(self, calls: Sequence[Call]) -> str:
        text, keyed = self.opening, self.keyed
        for call in calls:
            is_last, written = call is calls[-1], call.name + self.after_name
            ending = self.closing if is_last else self.next or self.closing + self.opening
            if not keyed:
                written += json.dumps(call.arguments, ensure_ascii=False) + ending
            elif call.arguments:
                pairs = (key + keyed.after_key + keyed.value(value) for key, value in call.arguments.items())
                written += keyed.between.join(pair + keyed.after_value for pair in pairs) + ending
            else:
                written = call.name + (keyed.bare_closing if is_last else keyed.bare_next or "")
            text += written.replace(ID_MARK * ID_LENGTH, call.id).replace(NUMBER_MARK, call.id.rpartition(":")[2])
        return text


def numbered_id(name: str, number: int) -> str:
    """The id of a call by a model that numbers them, as Kimi does. Its template may write this in place of the name."""
    return f"functions.{name}:{number}"


@dataclass(frozen=True)
class CallForm:
    """How a template wants an assistant's calls."""

    arguments_as_text: bool = False
    no_content: Segments | None = ("",)
    numbers_ids: bool = False
    takes_content: bool = True
    """Whether it can write both a text and calls, in that order."""

    def fields(self, calls: Sequence[Call]) -> dict[str, Any]:
        def function(call: Call) -> dict[str, Any]:
            text = json.dumps(call.arguments, ensure_ascii=False)
            return {"name": call.name, "arguments": text if self.arguments_as_text else dict(call.arguments)}

        return {"tool_calls": [{"id": call.id, "type": "function", "function": function(call)} for call in calls]}


@dataclass(frozen=True)
class ToolUse:
    syntax: CallSyntax
    lists_tools: bool
    """Whether the template tells the model of its tools. If not, the system message does."""
    form: CallForm | None = None
    """None if the template cannot write calls. They are then written into the content, and so are their results."""
    result_role: str = "tool"
    around_result: Sequence[str] = ("", "")
    end_ids: Sequence[int] = ()
    """The tokens that end a reply with calls, besides those that end any."""
    is_known: bool = False
    """Whether the model knows the syntax without being told."""
    around_tools: Sequence[str] = ()
    """The tags between which the model expects its tools, at the end of the system message."""


def listed_tool_use(source: str, marks: Marks, lists_tools: bool, has_channels: bool) -> ToolUse:
    """What call_syntaxes.toml says of this template and vocabulary."""

    def marked(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(marked, value))
        return marks.marked(value).replace("{number}", NUMBER_MARK) if isinstance(value, str) else value

    def applies(entry: Mapping[str, Any]) -> bool:
        has_token = "token" not in entry or entry["token"] in marks.control.ids
        return has_token and entry.get("mentioned", "") in source and entry.get("has_channels", False) == has_channels

    entries = tomllib.loads(files(__package__).joinpath("call_syntaxes.toml").read_text("utf-8"))["entry"]
    entry = next(filter(applies, entries))
    keyed = Keyed(**marked(entry["keyed"])) if "keyed" in entry else None
    return ToolUse(
        CallSyntax(**marked(entry["syntax"]), keyed=keyed),
        lists_tools,
        result_role=entry.get("result_role", "tool"),
        around_result=marked(entry.get("around_result", ["", ""])),
        end_ids=[marks.control.ids[token] for token in entry.get("ends", ()) if token in marks.control.ids],
        is_known=entry.get("is_known", False),
        around_tools=marked(entry.get("around_tools", [])),
    )
