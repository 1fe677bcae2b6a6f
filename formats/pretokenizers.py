"""llama.cpp's names for the ways in which byte-level tokenizers split text before they merge it."""

from collections.abc import Iterator, Mapping
from typing import Any

_CONTRACTIONS = r"'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

ONE_DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str, letter: str = r"\p{L}", not_symbol: str = r"\p{L}") -> str:
    return rf"(?i:{_CONTRACTIONS})|{_LEAD}{letter}+|{digits}| ?[^\s{not_symbol}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_V3 = (
    THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _SPACES,
)

FALLBACK = "default"
"""What llama.cpp assumes of a file that names no splitter."""

SPLITTERS: dict[str, tuple[tuple[str, ...], bool]] = {
    "gpt-2": ((GPT2,), False),
    "smollm": ((ONE_DIGIT, GPT2), False),
    "llama-bpe": ((_by_words(THREE_DIGITS),), True),
    "dbrx": ((_by_words(THREE_DIGITS),), False),
    "qwen2": ((_by_words(ONE_DIGIT),), False),
    "qwen35": ((_by_words(ONE_DIGIT, r"[\p{L}\p{M}]", r"\p{L}\p{M}"),), False),
    "tekken": ((_by_case(ONE_DIGIT),), True),
    "gpt-4o": ((_by_case(THREE_DIGITS, f"(?i:{_CONTRACTIONS})?"),), False),
    "deepseek-v3": (_DEEPSEEK_V3, False),
    "deepseek-coder": ((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, ONE_DIGIT), False),
    "seed-coder": ((_by_words(ONE_DIGIT).replace(r"\p{N}]+[\r\n]*", r"\p{N}\r\n]+"),), False),
    "minicpm5": ((THREE_DIGITS, _by_words(r"\p{N}+")), True),
    "falcon": ((r"[\p{P}\$\+<=>\^~\|`]+", GPT2, "[0-9][0-9][0-9]"), False),
    FALLBACK: ((r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]"), False),
}
"""The patterns applied in turn, and whether a word that is itself a token skips the merges."""

_OTHER_NAMES = {
    "gpt-2": "phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b mellum2",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
    "dbrx": "smaug-bpe chatglm-bpe",
    "qwen2": "deepseek-r1-qwen stablelm2 hunyuan megrez solar-open kormo",
    "tekken": "pixtral",
    "gpt-4o": "llama4 minimax-m2 kanana2",
    "deepseek-v3": "hunyuan-dense joyai-llm",
}
SYNONYMS = {other: name for name, others in _OTHER_NAMES.items() for other in others.split()}

_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    r"\p{N}{1}": ONE_DIGIT,
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+": _DEEPSEEK_CJK,
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": f"(?i:{_CONTRACTIONS})",
}


def _respelled(regex: Any) -> str:
    pattern = str(regex["pattern"] if isinstance(regex, dict) else regex)
    for other, ours in _SPELLINGS.items():
        pattern = pattern.replace(other, ours)
    return pattern


def is_known_pattern(regex: Any) -> bool:
    """For what a tokenizer.json has under `Regex`."""
    return any(regex in patterns or _respelled(regex) in patterns for patterns, _ in SPLITTERS.values())


def _patterns(step: Mapping[str, Any] | None) -> Iterator[str]:
    if step is None:
        return
    if step["type"] == "Sequence":
        for part in step["pretokenizers"]:
            yield from _patterns(part)
    elif step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        yield from [GPT2] if step.get("use_regex", True) else []
    elif step["type"] == "Digits" and step.get("individual_digits"):
        yield ONE_DIGIT
    elif step["type"] == "Split" and "Regex" in step["pattern"]:
        yield _respelled(step["pattern"]["Regex"])
    else:
        yield step["type"]


def splitter_name(tokenizer: Mapping[str, Any]) -> str | None:
    """The `tokenizer.ggml.pre` for the content of a tokenizer.json, if llama.cpp has one."""
    patterns = tuple(_patterns(tokenizer.get("pre_tokenizer")))
    skips = bool(tokenizer["model"].get("ignore_merges"))
    alike = [name for name, (theirs, _) in SPLITTERS.items() if theirs == patterns]
    return min(alike, key=lambda name: SPLITTERS[name][1] != skips, default=None)
