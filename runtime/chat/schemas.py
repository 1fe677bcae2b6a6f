"""Prepares JSON schemas for llguidance, and reads what a tool's schema says of its parameters."""

import json
from typing import Any

from mxtile.runtime.chat.messages import Schema, Tool

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""One line, as `json.dumps` writes it. Given free white space, a small model may never write anything else."""
_DEFINITIONS = ("$defs", "definitions")
_MAPS, _SUBSCHEMAS = ("properties", *_DEFINITIONS), ("items", "prefixItems", "anyOf", "oneOf", "additionalProperties")
_OPEN = ("additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref")


def _closed(schema: Any) -> Any:
    """An object gets no keys beyond those that it lists, unless it asks for them. That only narrows what is valid."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict):
        return schema
    listed, required = schema.get("properties"), schema.get("required", [])
    has_own = isinstance(listed, dict) and bool(listed)
    if has_own and any(key in schema for key in ("anyOf", "oneOf", "$ref")):
        return schema  # Its branches may each list only some of the keys.
    changed = {key: _closed(schema[key]) for key in _SUBSCHEMAS if key in schema}
    for key in (key for key in _MAPS if isinstance(schema.get(key), dict)):
        changed[key] = {name: _closed(each) for name, each in schema[key].items()}
    if has_own and not any(key in schema for key in _OPEN) and isinstance(required, list):
        changed |= {"additionalProperties": False} if all(str(key) in schema["properties"] for key in required) else {}
    return schema | changed


def for_llguidance(schema: Schema, *, is_lenient: bool = False) -> dict[str, Any]:
    """A lenient schema may have keywords that llguidance cannot enforce. They are then ignored, not refused."""
    narrowed = dict(schema) if '"allOf"' in json.dumps(schema) else _closed(dict(schema))
    return {**narrowed, "x-guidance": _SPACING | {"lenient": is_lenient, "coerce_one_of": is_lenient}}


def arguments_schema(tool: Tool) -> dict[str, Any]:
    is_bare = not any(tool.parameters.get(key) for key in ("properties", "required", *_OPEN, "allOf"))
    return for_llguidance(
        {**tool.parameters, "type": "object"} | ({"additionalProperties": False} if is_bare else {}), is_lenient=True
    )


def _resolved(schema: Any, root: Schema) -> Schema:
    if isinstance(schema, dict) and len(path := str(schema.get("$ref")).split("/")) == 3:
        schema = definitions.get(path[2]) if isinstance(definitions := root.get(path[1]), dict) else None
    return schema if isinstance(schema, dict) else {}


class Parameter:
    """One of a tool's parameters, for a syntax that writes them one by one."""

    def __init__(self, tool: Tool, name: str) -> None:
        root, own = tool.parameters, tool.parameters["properties"][name]
        self.name, self.is_required = name, name in root.get("required", ())
        self.schema = {key: root[key] for key in _DEFINITIONS if key in root} | (own if isinstance(own, dict) else {})
        own = _resolved(own, root)
        listed = own.get("anyOf") or own.get("oneOf")
        branches = [_resolved(each, root) for each in listed] if isinstance(listed, list) else [own]
        texts = [branch for branch in branches if "string" in str(branch.get("type", _type_of_values(branch)))]
        self.is_text = bool(texts)
        """Whether it is written as a string, which it may be if it has no type."""
        self.may_be_null = any("null" in str(branch.get("type")) for branch in branches)
        choices = [_values(branch) for branch in texts]
        self.choices = [value for some in choices for value in some if isinstance(value, str)] if all(choices) else []
        """The strings that it may be, if its schema lists them."""


def _values(schema: Schema) -> list[Any]:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else []


def _type_of_values(schema: Schema) -> str:
    is_structured = "properties" in schema or "items" in schema or "allOf" in schema
    return "" if is_structured or not all(isinstance(value, str) for value in _values(schema)) else "string"


def parameters_of(tool: Tool) -> list[Parameter]:
    return [Parameter(tool, name) for name in tool.parameters.get("properties", ())]
