"""The steps of a tokenizer.json's pipeline, and whether they are safe to run without time and memory limits."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from mxtile.formats.tokenizer.pretokenizers import is_known_pattern
from mxtile.system.confinement import confined

Json = Mapping[str, Any]
T = TypeVar("T")

_USUAL_COUNTS = Counter(
    {"Sequence": 2, "Split": 8, "Replace": 2}
    | dict.fromkeys(("ByteLevel", "Metaspace", "Digits", "Punctuation", "NFC", "NFKC", "Prepend"), 1)
    | dict.fromkeys(("ByteFallback", "Fuse", "Strip"), 1)
)
"""How often each step may occur in an ordinary tokenizer. Repeating a step could grow the text exponentially."""
_USUAL_ADDED_CHARACTERS = 1 << 19
_TEXT_PER_ALLOWANCE = 1e6
_NUMERALS = frozenset("0123456789²³¹¼½¾")
"""The numerals among the characters that byte-level BPE uses for bytes."""


def _walk(component: object) -> Iterator[Json]:
    if isinstance(component, dict):
        yield component
        component = list(component.values())
    if isinstance(component, list):
        for part in component:
            yield from _walk(part)


def steps(tokenizer: Json, *parts: str) -> list[Json]:
    """Every step of these parts in order, however their sequences nest."""
    return [step for step in _walk(list(map(tokenizer.get, parts))) if step.get("type", "Sequence") != "Sequence"]


def merge_pairs(tokenizer: Json) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]


def without_late_digits(tokenizer: Json) -> Json:
    """An equivalent tokenizer without a `Digits` step after `ByteLevel`, as in Falcon3, which tokenizers 1.0 refuses.

    Splitting the text around numerals is the same as dropping the merges that would cross such a split.
    """
    splitting, model = tokenizer.get("pre_tokenizer") or {}, tokenizer["model"]
    chain = splitting.get("pretokenizers", [])
    if [step["type"] for step in chain[-2:]] != ["ByteLevel", "Digits"] or model.get("ignore_merges"):
        return tokenizer

    def is_cut(left: str, right: str) -> bool:
        numerals = (left[-1] in _NUMERALS) + (right[0] in _NUMERALS)
        return numerals == 1 or (numerals == 2 and chain[-1]["individual_digits"])

    model = model | {"merges": [pair for pair in merge_pairs(tokenizer) if not is_cut(*pair)]}
    return {**tokenizer, "pre_tokenizer": splitting | {"pretokenizers": chain[:-1]}, "model": model}


def _is_bounded(step: Json) -> bool:
    if "Regex" in step:
        return is_known_pattern(step["Regex"])
    inserted = (step.get(key, "") for key in ("content", "prepend", "replacement"))
    return step.get("String") != "" and all(len(str(text)) <= 1 for text in inserted)


def is_ordinary(tokenizer: Json) -> bool:
    """Whether the tokenizer has only the steps and patterns of well-known tokenizers."""
    if sum(len(token["content"]) for token in tokenizer["added_tokens"]) > _USUAL_ADDED_CHARACTERS:
        return False
    for part in ("normalizer", "piece_normalizer", "pre_tokenizer", "decoder"):
        found = list(_walk(tokenizer.get(part)))
        if Counter(str(step["type"]) for step in found if "type" in step) - _USUAL_COUNTS:
            return False
        if not all(map(_is_bounded, found)):
            return False
    return not any(map(tokenizer["model"].get, ("continuing_subword_prefix", "end_of_word_suffix")))


def confined_if_unusual(tokenizer: Json, function: Callable[..., T], *arguments: object, characters: int = 0) -> T:
    """Calls `function`, confined unless the tokenizer is ordinary. The limits grow with the text's `characters`."""
    if is_ordinary(tokenizer):
        return function(*arguments)
    return confined(function, *arguments, allowance=1 + characters / _TEXT_PER_ALLOWANCE)
