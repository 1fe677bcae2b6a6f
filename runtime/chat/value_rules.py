"""Writes the rules for a schema's values in a notation other than JSON, which is the only one llguidance knows."""

import json
from collections.abc import Iterator
from typing import Any

from mxtile.runtime.chat.messages import Schema
from mxtile.runtime.chat.parameters import listed_values, referred, types_of
from mxtile.runtime.chat.rules import Rules, either
from mxtile.runtime.chat.schemas import BOUNDS, for_llguidance
from mxtile.runtime.chat.syntax import CONSTANTS, Keyed

MOST_SCHEMAS = 2048
"""A tool's schemas beyond this many allow any value, since unions within unions can multiply without end."""
MOST_ITEMS = 256
"""Greater bounds on the length of an array are not enforced."""
_PYTHON_STRING = r"""/"([^"\\]|\\.)*"|'([^'\\]|\\.)*'/"""
_BARE_KEY = r"/[\w$@#.\/-][^:,{}\[\]\n]*/"
_COMMA, _COLON = "/, ?/", "/: ?/"
_NOTES = ("description", "title", "default", "examples", "$defs", "definitions")


def _of_type(schema: Schema, key: str, kind: type) -> Any:
    return schema[key] if isinstance(schema.get(key), kind) else kind()


def _both(first: Schema, second: object) -> Schema:
    """A schema with the keywords of both. Where they disagree, the second decides."""
    if not isinstance(second, dict):
        return first
    properties = _of_type(first, "properties", dict) | _of_type(second, "properties", dict)
    required = sorted({str(name) for each in (first, second) for name in _of_type(each, "required", list)})
    merged = {key: value for key, value in (("properties", properties), ("required", required)) if value}
    return {**first, **second, **merged}


def _without(schema: Schema, *keys: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}


class ValueRules:
    """For the parameters of one tool, whose schema is `root`."""

    def __init__(self, rules: Rules, keyed: Keyed, root: Schema) -> None:
        self._rules, self._keyed, self._root = rules, keyed, root
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, Schema]] = []

    def rule(self, schema: object) -> str:
        name = self._name(schema)
        while self._pending:  # No recursion, as references may be chained deeply or form a loop.
            waiting, its = self._pending.pop()
            self._rules.bodies[waiting] = either(self._options(its))
        return name

    def _name(self, schema: object) -> str:
        own = _without(schema, *_NOTES) if isinstance(schema, dict) and len(self._names) < MOST_SCHEMAS else {}
        if (key := json.dumps(own)) not in self._names:
            self._names[key] = self._rules.add("")
            self._pending.append((self._names[key], own))
        return self._names[key]

    def _options(self, schema: Schema) -> list[str]:
        if "$ref" in schema:
            return [self._name(_both(_without(schema, "$ref"), referred(schema["$ref"], self._root)))]
        if parts := _of_type(schema, "allOf", list):
            first = _both(_without(schema, "allOf"), parts[0])
            return [self._name({**first, "allOf": [*_of_type(first, "allOf", list), *parts[1:]]})]
        for union in ("anyOf", "oneOf"):
            if branches := _of_type(schema, union, list):
                return [self._name(_both(_without(schema, union), branch)) for branch in branches]
        if values := listed_values(schema):
            return [self._rules.literal(text) for value in values for text in self._spellings(value)]
        return [option for kind in sorted(types_of(schema)) for option in self._of_kind(kind, schema)]

    def _spellings(self, value: object) -> list[str]:
        if isinstance(value, bool | None):
            return [str(value), CONSTANTS[str(value)]]
        return [self._keyed.value(value), *([repr(value)] if self._keyed.notation == "python" else [])]

    def _of_kind(self, kind: str, schema: Schema) -> Iterator[str]:
        rules, keyed = self._rules, self._keyed
        if kind in ("boolean", "null"):
            values = (True, False) if kind == "boolean" else (None,)
            yield rules.any_of(text for value in values for text in self._spellings(value))
        elif kind == "number":
            stated = str(schema.get("type"))
            own = {key: schema[key] for key in BOUNDS if key in schema}
            own["type"] = "integer" if "integer" in stated and "number" not in stated else "number"
            yield rules.nest({"json_schema": for_llguidance(own, is_lenient=True)})
        elif kind == "array":
            yield self._array(schema)
        elif kind == "object":
            yield f'"{{" {self._members(schema)} "}}"'
        elif keyed.has_raw_strings:
            yield f"{rules.literal(keyed.quotes[0])} {rules.text_through(keyed.quotes[1])}"
        else:
            yield _PYTHON_STRING

    def _array(self, schema: Schema) -> str:
        if places := _of_type(schema, "prefixItems", list):
            return f'"[" {f" {_COMMA} ".join(map(self._name, places))} "]"'
        item, least = self._name(schema.get("items")), min(max(_of_type(schema, "minItems", int), 0), MOST_ITEMS)
        most = _of_type(schema, "maxItems", int) if "maxItems" in schema else MOST_ITEMS + 1
        if most <= 0:
            return '"[" "]"'
        counts = f"{{{max(least - 1, 0)},{max(most, least) - 1 if most <= MOST_ITEMS else ''}}}"
        others = "" if counts == "{0,0}" else f"({_COMMA} {item}){counts}"
        return f'"[" ({item} {others}){"" if least else "?"} "]"'

    def _members(self, schema: Schema) -> str:
        rules, keyed, is_python = self._rules, self._keyed, self._keyed.notation == "python"
        required = list(map(str, _of_type(schema, "required", list)))
        listed, others = _of_type(schema, "properties", dict), schema.get("additionalProperties")
        listed = listed | {name: others for name in required if name not in listed}
        first = rest = '""'
        if others or (others is not False and not listed):
            member = rules.add(f"{_PYTHON_STRING if is_python else _BARE_KEY} {_COLON} {self._name(others)}")
            rest = rules.add(f"({_COMMA} {member})*")
            first = f"({member} {rest})?"
        for name in reversed(keyed.in_order(listed)):
            key = rules.any_of(self._spellings(name) if is_python else [name])
            member, is_optional = rules.add(f"{key} {_COLON} {self._name(listed[name])}"), name not in required
            first = rules.add(either([f"{member} {rest}", *[first] * is_optional]))
            rest = rules.add(f"({_COMMA} {member}){'?' * is_optional} {rest}")
        return first
