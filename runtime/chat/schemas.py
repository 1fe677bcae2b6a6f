"""Prepares JSON schemas for llguidance."""

import json
from typing import Any

from mxtile.runtime.chat.messages import Schema, Tool

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""One line, as `json.dumps` writes it. Given free white space, a small model may never write anything else."""
_DEFINITIONS = ("$defs", "definitions")
_MAPS, _SUBSCHEMAS = ("properties", *_DEFINITIONS), ("items", "prefixItems", "anyOf", "oneOf", "additionalProperties")
_OPEN = ("additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref")
_FRAGILE = ("pattern", "patternProperties", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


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


def loosened(schema: Any) -> Any:
    """A schema without the keywords for which llguidance refuses some values, such as a pattern that looks ahead."""
    if isinstance(schema, list):
        return list(map(loosened, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key not in _FRAGILE}
    kept |= {key: loosened(kept[key]) for key in (*_SUBSCHEMAS, "allOf") if key in kept}
    maps = (key for key in _MAPS if isinstance(kept.get(key), dict))
    return kept | {key: {name: loosened(each) for name, each in kept[key].items()} for key in maps}


def for_llguidance(schema: Schema, *, is_lenient: bool = False) -> dict[str, Any]:
    """A lenient schema may have keywords that llguidance cannot enforce. They are then ignored, not refused."""
    narrowed = dict(schema) if '"allOf"' in json.dumps(schema) else _closed(dict(schema))
    return {**narrowed, "x-guidance": _SPACING | {"lenient": is_lenient, "coerce_one_of": is_lenient}}


def arguments_schema(tool: Tool) -> dict[str, Any]:
    is_bare = not any(tool.parameters.get(key) for key in ("properties", "required", *_OPEN, "allOf"))
    return for_llguidance(
        {**tool.parameters, "type": "object"} | ({"additionalProperties": False} if is_bare else {}), is_lenient=True
    )
