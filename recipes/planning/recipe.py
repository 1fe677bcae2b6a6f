"""Recipes: ordered rules from tensor names to formats, read from TOML."""

import difflib
import json
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from fnmatch import translate
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from mxtile.formats import limits
from mxtile.formats.quant.codec import Codec
from mxtile.formats.quant.table import LAYOUTS, WRITTEN_FORMATS, Format
from mxtile.formats.text import read_text
from mxtile.recipes.planning.namesakes import NAMESAKES
from mxtile.system.confinement import confined
from mxtile.system.errors import MxtileError

PRESET_FOLDER = Path(__file__).parents[1] / "presets"
DEFAULT_RECIPE = "mxfp6_m"
PLAIN_RECIPE = "mxfp6"
"""The default recipe's equivalent without calibration. The default output is named after it either way."""
KEEP = "keep"
"""A pseudo-format that keeps the source's format. Also the name of the recipe that keeps every tensor's."""
MIXED_RECIPE = "mixed"
MOST_BITS = 32


class Auto(Enum):
    """A pseudo-format: the tensor gets the format with the best quality per byte, within the file's target size."""

    auto = "auto"


AUTO = Auto.auto


@dataclass(frozen=True)
class Rule:
    match: str
    format: Format | Auto | None
    """None keeps the source's format."""
    optional: bool = False
    """Whether it may match nothing."""
    origin: str = field(default="", compare=False)
    """Where the user wrote it, for messages."""
    lift: Codec | None = None
    """A wider format, for the matched tensors that calibration finds most hurt by `format`."""
    lower: Codec | None = None
    """A narrower format, for the tensors hurt least. The bytes saved let an otherwise too large head be lifted."""

    @property
    def format_name(self) -> str:
        return self.format.name if self.format else KEEP

    def table(self) -> dict[str, Any]:
        others = {key: format.name for key, format in (("lift", self.lift), ("lower", self.lower)) if format}
        return {"match": self.match, "format": self.format_name, **others, "optional": self.optional}

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(translate(self.match))

    def matches(self, *names: str) -> bool:
        return any(self._pattern.match(name) or self._pattern.match(name.removesuffix(".weight")) for name in names)


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    rules: tuple[Rule, ...]
    """The last rule that matches a tensor decides its format."""
    bpw: float | None = None
    """The bits per weight that `auto` aims at, unless the user gives a target."""
    lift_share: float | None = None
    """The share of the bytes that lifted tensors may add, unless the user gives a target."""
    choices: tuple[Codec, ...] = ()
    """The formats that `auto` chooses from, if not the usual three."""
    layout: str | None = None
    """The layout, unless the user gives one."""
    namesake: str | None = None
    """A type of llama-quantize's. It names the file's type, and its size is the limit unless there is a target."""

    def rule_for(self, *names: str) -> Rule | None:
        return next((rule for rule in reversed(self.rules) if rule.matches(*names)), None)

    def resolved(self, formats: Mapping[str, Format]) -> "Recipe":
        """A copy with an explicit rule for each tensor in `formats`, and nothing left to `auto` or to a lift."""
        fixed = [replace(rule, lift=None, lower=None) for rule in self.rules if rule.format is not AUTO]
        rules = (*fixed, *(Rule(name, format) for name, format in formats.items()))
        return Recipe(
            self.name,
            "Each matrix in the format that was chosen for it",
            rules,
            layout=self.layout,
            namesake=self.namesake,
        )

    def with_overrides(self, overrides: Sequence[str]) -> "Recipe":
        """Adds a rule for each `GLOB=FORMAT`."""
        rules = list(self.rules)
        for override in overrides:
            match, _, format = (part.strip() for part in override.rpartition("="))
            if not match:
                raise MxtileError(f"--set {override} is not of the form GLOB=FORMAT, as in --set '*ffn_down*=mxfp6'")
            rules.append(Rule(match, _format(format, f"--set {override}"), origin=f"--set {override}"))
        return replace(self, rules=tuple(rules))

    def table(self) -> dict[str, Any]:
        """Plain data with a recipe file's keys."""
        head = {"name": self.name, "description": self.description, "bpw": self.bpw, "lift_share": self.lift_share}
        head |= {"layout": self.layout, "namesake": self.namesake}
        return head | {
            "choices": [format.name for format in self.choices],
            "rules": [rule.table() for rule in self.rules],
        }

    def toml(self) -> str:
        """The text of a file that loads as this recipe. It is ASCII, so it stays valid in any locale's output."""
        rules = (head := self.table()).pop("rules")
        return "\n[[rules]]\n".join(map(_toml_table, (head, *rules)))


def _escaped(found: re.Match[str]) -> str:
    """TOML has no escape for a lone surrogate, which stands for an undecodable byte in a file's name."""
    code = 0xFFFD if 0xD800 <= (code := ord(found[0])) <= 0xDFFF else code
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _toml_table(table: Mapping[str, Any]) -> str:
    """The keys that are set. TOML's values are JSON's, except for DEL and how characters past 16 bits are escaped."""
    given = {key: json.dumps(value, ensure_ascii=False) for key, value in table.items() if value or value == ""}
    return "".join(f"{key} = {re.sub('[^ -~]', _escaped, value)}\n" for key, value in given.items())


def suggestion(word: str, choices: Collection[str]) -> str:
    """A "did you mean" suffix for a mistyped word, or an empty string if no choice is close."""
    return "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(word, choices, 1))


def _format(name: str, origin: str) -> Format | Auto | None:
    if (word := name.strip().lower()) not in (*WRITTEN_FORMATS, KEEP, AUTO.name):
        known = ", ".join(WRITTEN_FORMATS)
        raise MxtileError(f"{origin}: there is no format {name!r}. Choose one of {known}, {KEEP} or auto")
    return AUTO if word == AUTO.name else WRITTEN_FORMATS.get(word)


def _choices(names: Sequence[object], origin: str) -> tuple[Codec, ...]:
    formats = dict.fromkeys(_format(str(name), origin) for name in names)
    if len(codecs := tuple(format for format in formats if isinstance(format, Codec))) < len(formats):
        raise MxtileError(f"{origin}: choices should be block formats. `mxtile recipes stock` prints an example")
    return codecs


def _check_keys(table: Mapping[str, Any], kinds: Mapping[str, type], required: Sequence[str], origin: str) -> None:
    wording = {str: "a string in quotes", bool: "true or false", list: "a list of [[rules]] tables", float: "a number"}
    for key, value in table.items():
        limits.NAME_LENGTH.check(len(key), origin)
        if key not in kinds:
            raise MxtileError(f"{origin}: unknown key {key!r}{suggestion(key, kinds)}. The keys are {', '.join(kinds)}")
        if (float if type(value) is int else type(value)) is not kinds[key]:
            wanted = "a list of formats" if key == "choices" else wording[kinds[key]]
            raise MxtileError(f"{origin}: {key} should be {wanted}")
    for key in required:
        if not table.get(key):
            raise MxtileError(f"{origin}: {key} is missing or empty. `mxtile recipes nvfp4` prints an example")


def _rule(table: object, origin: str) -> Rule:
    if not isinstance(table, dict):
        raise MxtileError(f"{origin} should be a table with match and format. `mxtile recipes nvfp4` prints an example")
    _check_keys(
        table, {"match": str, "format": str, "lift": str, "lower": str, "optional": bool}, ("match", "format"), origin
    )
    limits.NAME_LENGTH.check(len(table["match"]), origin)
    rule = Rule(table["match"].strip(), _format(table["format"], origin), table.get("optional", False), origin)
    if not table.keys() & {"lift", "lower"}:
        return rule
    ladder = [_format(table[key], origin) for key in ("lower", "format", "lift") if key in table]
    blocks = [format for format in ladder if isinstance(format, Codec)]
    if "lift" not in table or blocks != ladder or any(a.bits >= b.bits for a, b in pairwise(blocks)):
        raise MxtileError(
            f"{origin}: lift should be a block format of more bits than format, and lower, which needs lift, one of "
            f"fewer. `mxtile recipes {DEFAULT_RECIPE}` prints an example"
        )
    return replace(rule, lift=blocks[-1], lower=blocks[0] if "lower" in table else None)


def _read(path: Path, origin: str) -> Recipe:
    text = read_text(path, limits.RECIPE_BYTES)
    try:
        # The parser's time and memory grow with the square of a dotted key's length.
        table = tomllib.loads(text) if path.parent == PRESET_FOLDER else confined(tomllib.loads, text)
    except ValueError as error:
        raise MxtileError(f"{origin} is not valid TOML: {error}") from error
    kinds = {"name": str, "description": str, "bpw": float, "lift_share": float, "rules": list}
    _check_keys(table, kinds | {"choices": list, "layout": str, "namesake": str}, ("rules",), origin)
    for key, known in (("layout", LAYOUTS), ("namesake", NAMESAKES)):
        if key in table and table[key] not in known:
            raise MxtileError(f"{origin}: {key} should be one of {', '.join(known)}")
    if not 0 < table.get("bpw", 1) <= MOST_BITS:
        raise MxtileError(f"{origin}: bpw should be above 0 and at most {MOST_BITS}")
    limits.RULES.check(len(table["rules"]), origin)
    rules = tuple(_rule(rule, f"{origin}, rule {number}") for number, rule in enumerate(table["rules"], 1))
    if ("lift_share" in table or any(rule.lift for rule in rules)) and not 0 < table.get("lift_share", 0) <= 1:
        raise MxtileError(f"{origin}: lift_share should be above 0 and at most 1, as 0.04 is for 4% more bytes")
    stem = path.stem.encode(errors="surrogateescape").decode(errors="replace")  # A GGUF holds the name as UTF-8.
    name, description = table.get("name") or stem, table.get("description", "")
    settings = {key: table.get(key) for key in ("bpw", "lift_share", "layout", "namesake")}
    return Recipe(name, description, rules, choices=_choices(table.get("choices", ()), origin), **settings)


def preset_names() -> list[str]:
    """The built-in recipes' names, with the default first."""
    return sorted((path.stem for path in PRESET_FOLDER.glob("*.toml")), key=lambda name: (name != DEFAULT_RECIPE, name))


def load_recipe(name: str) -> Recipe:
    """A built-in recipe by its name, or a TOML file by its path."""
    if name.lower() in preset_names():
        return _read(PRESET_FOLDER / f"{name.lower()}.toml", f"recipe {name}")
    if name.endswith(".toml") or Path(name).exists():
        return _read(Path(name), name)
    raise MxtileError(f"there is no recipe {name!r}. Name a .toml file or one of {', '.join(preset_names())}")
