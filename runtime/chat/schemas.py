"""Prepares JSON schemas for llguidance."""

import json
from collections.abc import Callable
from typing import Any

from mxtile.runtime.chat.messages import Schema, Tool

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""One line, as `json.dumps` writes it. Given free white space, a small model may never write anything else."""
_LENIENT = {"lenient": True, "coerce_one_of": True, "item_separator": ", ?", "key_separator": ": ?"}
_DEFINITIONS = ("$defs", "definitions")
_MAPS = ("properties", *_DEFINITIONS)
_SUBSCHEMAS = ("items", "prefixItems", "allOf", "anyOf", "oneOf", "additionalProperties")
_OPEN = ("additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_FRAGILE = ("pattern", "patternProperties", *BOUNDS)


def _with_parts(schema: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    """Applies `change` to the schemas that lie directly within this one."""

    def changed(part: Any) -> Any:
        return list(map(changed, part)) if isinstance(part, list) else change(part) if isinstance(part, dict) else part

    parts = {key: changed(schema[key]) for key in _SUBSCHEMAS if key in schema}
    maps = (key for key in _MAPS if isinstance(schema.get(key), dict))
    return schema | parts | {key: {name: changed(each) for name, each in schema[key].items()} for key in maps}


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """An object gets no keys beyond those that it lists, unless it asks for them. That only narrows what is valid."""
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, dict) and listed):
        return _with_parts(schema, _closed)
    if any(key in schema for key in ("anyOf", "oneOf", "$ref")):
        return schema  # Its branches may each list only some of the keys.
    lists_all = isinstance(required, list) and all(str(key) in listed for key in required)
    closes = lists_all and not any(key in schema for key in _OPEN)
    return _with_parts(schema, _closed) | ({"additionalProperties": False} if closes else {})


def loosened(schema: Schema) -> dict[str, Any]:
    """A schema without the keywords for which llguidance refuses some values, such as a pattern that looks ahead."""
    return _with_parts({key: value for key, value in schema.items() if key not in _FRAGILE}, loosened)


def for_llguidance(schema: Schema, *, is_lenient: bool = False) -> dict[str, Any]:
    """If it is lenient, keywords that llguidance cannot enforce are ignored, and the JSON may go without spaces."""
    narrowed = dict(schema) if '"allOf"' in json.dumps(schema) else _closed(dict(schema))
    return {**narrowed, "x-guidance": _SPACING | (_LENIENT if is_lenient else {})}


def arguments_schema(tool: Tool) -> dict[str, Any]:
    is_bare = not any(tool.parameters.get(key) for key in ("properties", "required", *_OPEN, "allOf"))
    return for_llguidance(
        {**tool.parameters, "type": "object"} | ({"additionalProperties": False} if is_bare else {}), is_lenient=True
    )
