"""What a tool's schema says of each parameter, for a syntax that writes the arguments one by one."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import islice
from typing import Any

from mxtile.runtime.chat.messages import Schema, Tool
from mxtile.runtime.chat.syntax import CONSTANTS

MOST_STEPS = 256
"""A schema's unions and references are followed this many times, as they may form a loop."""
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_ANY = frozenset((*_TYPES.values(), "null"))


def referred(reference: object, root: Schema) -> object:
    with suppress(LookupError, TypeError):
        return reduce(lambda node, key: node[key], str(reference).split("/")[1:], root)
    return None


def _reached(schema: object, root: Schema) -> Iterator[tuple[Schema, bool]]:
    """The schema and those that it refers to or unites, each with whether it leads to no other."""
    pending = [schema]
    for each in islice(pending, MOST_STEPS):
        own = each if isinstance(each, dict) else {}
        unions = (own.get(key) for key in ("anyOf", "oneOf", "allOf"))
        others = [branch for union in unions if isinstance(union, list) for branch in union]
        others += [referred(own["$ref"], root)] if "$ref" in own else []
        pending += others
        yield own, not others


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def listed_values(schema: Schema) -> list[Any]:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else []


def types_of(schema: Schema) -> set[str]:
    if stated := schema.get("type"):
        return {str(name).replace("integer", "number") for name in (stated if isinstance(stated, list) else [stated])}
    implied = {name for key, name in (("properties", "object"), ("items", "array")) if key in schema}
    return set(map(_type_of, listed_values(schema))) or implied or set(_ANY)


def _allows(schema: Schema, constant: bool | None) -> bool:
    listed = listed_values(schema) or [constant]
    return _type_of(constant) in types_of(schema) and any(value is constant for value in listed)


class Parameter:
    def __init__(self, name: str, schema: object, root: Schema) -> None:
        self.name, self.is_required = name, name in root.get("required", ())
        self.own_schema, self._root = schema if isinstance(schema, dict) else {}, root
        branches = [branch for branch, is_leaf in _reached(schema, root) if is_leaf]
        self.types = types_of(self.own_schema) & {name for branch in branches for name in types_of(branch)}
        listed = [listed_values(branch) for branch in branches if "string" in types_of(branch)]
        is_listed = all(listed) and self.types <= {"string", "null"}
        self.choices = [value for values in listed for value in values if isinstance(value, str) and is_listed]
        """The strings that it may be, if its schema lists them."""
        self.constants = [
            str(value)
            for value in (True, False, None)
            if _type_of(value) in self.types and any(_allows(branch, value) for branch in branches)
        ]
        """Python's spellings of the constants that it may be."""

    @property
    def schema(self) -> Schema:
        """Its own, with the tool's inside it if it refers to that."""
        if '"$ref"' not in json.dumps(self.own_schema):
            return self.own_schema
        whole = json.dumps(self.own_schema | {"$defs": {"tool": self._root}})
        return dict(json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/tool')))

    def as_json(self, text: str) -> str:
        """An unquoted value is a string, unless it is JSON of another type that the parameter may have."""
        with suppress(ValueError, RecursionError):
            value = json.loads(CONSTANTS.get(text, text))
            if _type_of(value) in self.types - {"string"}:
                return json.dumps(value, ensure_ascii=False, allow_nan=False)
        return json.dumps(text, ensure_ascii=False)


def parameters_of(tool: Tool) -> list[Parameter]:
    listed = (schema.get("properties") for schema, _ in _reached(tool.parameters, tool.parameters))
    by_name: dict[str, list[object]] = {}
    for name, schema in (item for each in listed if isinstance(each, dict) for item in each.items()):
        by_name.setdefault(name, []).append(schema)
    return [Parameter(name, {"anyOf": its} if its[1:] else its[0], tool.parameters) for name, its in by_name.items()]
