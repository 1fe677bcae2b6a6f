"""What the readers of other vocabulary files share in writing a tokenizer.json."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mxtile.formats import limits

SAVE_WITH_TRANSFORMERS = (
    "write a tokenizer.json with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
)


class Converted(NamedTuple):
    tokenizer: dict[str, Any]
    defaults: Mapping[str, Any]
    """For what tokenizer_config.json does not set."""


def added_token(index: int, content: str, *, special: bool = True, normalized: bool = False) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    return {"id": index, "content": content, **flags, "normalized": normalized, "special": special}


def listed_tokens(settings: Mapping[str, Any]) -> dict[int, str]:
    """The texts that tokenizer_config.json gives to ids."""
    return {int(index): token["content"] for index, token in (settings.get("added_tokens_decoder") or {}).items()}


def merges_of(best_first: Iterable[str], parts: Collection[str], path: Path) -> list[list[str]]:
    """The merges for a BPE that ranks tokens instead of pairs: every way to join two of `parts` into each token."""
    merges = []
    for token in best_first:
        limits.NAME_LENGTH.check(len(token), path)
        cuts = (cut for cut in range(len(token) - 1, 0, -1) if token[:cut] in parts and token[cut:] in parts)
        merges += [[token[:cut], token[cut:]] for cut in cuts]
    limits.ARRAY_LENGTH.check(len(merges), path)
    return merges


def tokenizer_json(added: list[dict[str, Any]], model: Mapping[str, Any], **steps: Any) -> dict[str, Any]:
    absent = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"))
    return {"version": "1.0", "added_tokens": added, **absent, **steps, "model": {"type": "BPE", **model}}
