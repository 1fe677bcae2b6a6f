"""llama.cpp's names for the ways in which BPE tokenizers split text before they merge it."""

from typing import Any, NamedTuple

SPACE_MARK = "▁"

_CONTRACTIONS = r"'s|'t|'re|'ve|'m|'ll|'d"
_ENDING = f"(?i:{_CONTRACTIONS})"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKED = r"[\p{L}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_PUNCTUATION_AND_SYMBOLS = r" ?[\p{P}\p{S}]+[\r\n]*"
_LINES = r"[^\n]+|[\n]+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
_UP_TO_THOUSANDS = rf"\P{{N}}+(?:{_THOUSANDS})?|{_THOUSANDS}"

ONE_DIGIT, THREE_DIGITS, DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
PUNCTUATION = r"[\p{P}\$\+<=>\^~\|`]+"
GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str, letter: str = r"\p{L}", symbols: str = _SYMBOLS, spaces: str = _SPACES) -> str:
    return f"{_ENDING}|{_LEAD}{letter}+|{digits}|{symbols}|{spaces}"


def _cased_words(ending: str = "") -> str:
    return f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"


def _by_case(digits: str, ending: str = "") -> str:
    return f"{_cased_words(ending)}|{digits}|{_SYMBOLS_AND_SLASHES}|{_SPACES}"


def _without_case(*others: str) -> str:
    """llama.cpp's effective pattern when it is given, unadapted, one that splits words where the case changes."""
    return "|".join((f"{_LEAD}{_MARKED}+{_ENDING}?", *others, _SPACES))


def _by_scripts(rest: str = f"{_PUNCTUATION_AND_SYMBOLS}|{_SPACES}") -> str:
    return r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|""" + rest


_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LETTERS = (
    "[A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943]+"
)
_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+|"
    f"[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f"
    "\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_HAN = "\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f"
_KIMI_IN_LLAMA_CPP = rf"[{_HAN}]+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+{_ENDING}?|{THREE_DIGITS}|{_SYMBOLS}|{_SPACES}"
_KIMI_WORDS = _cased_words(f"{_ENDING}?").replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
KIMI = rf"[\p{{Han}}]+|{_KIMI_WORDS}|{THREE_DIGITS}|{_SYMBOLS}|{_SPACES}"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HALVED_SPACES = "".join(rf"\s{{{count}}}(?!\S)|" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2"))
_IMAGE_TOKENS = ("<sentinel:[0-9]+>", "(IMGIMG)((A|B|C|D|E|F|G|H|I){1,4})Z")


class Pretokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """The regexes that split the text, applied in order."""
    ignores_merges: bool = False
    """Whether a word that is itself a token skips the merges."""
    adds_bos: bool = False
    """Whether to add BOS if the GGUF has no key for that."""
    byte_level: bool = True
    """Whether tokens are spelled in characters that stand for bytes, rather than in the text's own characters."""
    replacements: tuple[tuple[str, str], ...] = ()
    """Patterns, and what takes their place before the text is split."""
    lowercase: bool = False


_MARK_SPACES = ((" ", SPACE_MARK),)

FALLBACK = "default"
"""The pre-tokenizer that llama.cpp assumes if a file names none."""

PRETOKENIZERS = {
    "gpt-2": Pretokenizer((GPT2,)),
    "smollm": Pretokenizer((ONE_DIGIT, GPT2)),
    "llama-bpe": Pretokenizer((_by_words(THREE_DIGITS),), ignores_merges=True, adds_bos=True),
    "glm4": Pretokenizer((_by_words(THREE_DIGITS),), ignores_merges=True),
    "dbrx": Pretokenizer((_by_words(THREE_DIGITS),)),
    "qwen2": Pretokenizer((_by_words(ONE_DIGIT),)),
    "qwen35": Pretokenizer((_by_words(ONE_DIGIT, _MARKED, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "tekken": Pretokenizer((_by_case(ONE_DIGIT),), ignores_merges=True, adds_bos=True),
    "tekken-num3": Pretokenizer((_by_case(_THOUSANDS + r"|\p{N}{1,2}"),), ignores_merges=True, adds_bos=True),
    "nemotron-3.5-embed": Pretokenizer(
        (_by_case(ONE_DIGIT),), ignores_merges=True, adds_bos=True, replacements=(("\\[\u200c", "["), ("<\u200c", "<"))
    ),
    "gpt-4o": Pretokenizer((_by_case(THREE_DIGITS, f"{_ENDING}?"),)),
    "granite-embed-multi-97m": Pretokenizer((_by_case(THREE_DIGITS, f"{_ENDING}?"),), ignores_merges=True),
    "deepseek-v3": Pretokenizer((THREE_DIGITS, _HAN_AND_KANA, _by_scripts())),
    "deepseek-coder": Pretokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, ONE_DIGIT)),
    "deepseek-llm": Pretokenizer(
        (r"[\r\n]", rf"\s?{_DEEPSEEK_LETTERS}", _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_CJK, DIGITS)
    ),
    "spark2_5": Pretokenizer(
        (THREE_DIGITS, _HAN_AND_KANA, _by_scripts(r" ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+"), ONE_DIGIT)
    ),
    "afmoe": Pretokenizer((_UP_TO_THOUSANDS, _AFMOE_SCRIPTS, _by_scripts())),
    "flint": Pretokenizer((THREE_DIGITS, _HAN_AND_KANA, _without_case(_PUNCTUATION_AND_SYMBOLS))),
    "youtu": Pretokenizer((_YOUTU_SCRIPTS, _without_case(ONE_DIGIT, _SYMBOLS_AND_SLASHES)), ignores_merges=True),
    "tiny_aya": Pretokenizer((_UP_TO_THOUSANDS, _without_case(THREE_DIGITS, _SYMBOLS_AND_SLASHES))),
    "kimi-k2": Pretokenizer((KIMI,)),
    "seed-coder": Pretokenizer((_by_words(ONE_DIGIT, symbols=r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    "minicpm5": Pretokenizer((THREE_DIGITS, _by_words(DIGITS)), ignores_merges=True),
    "jais-2": Pretokenizer((_by_words(THREE_DIGITS, spaces=rf"\s*[\r\n]+|{_HALVED_SPACES}\s{{1}}"),)),
    "k2-horizon": Pretokenizer((_by_words(THREE_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]"),)),
    "ufakzeka": Pretokenizer((_by_words(ONE_DIGIT).removeprefix(f"{_ENDING}|"),)),
    "laguna": Pretokenizer((_LINES, _by_words(ONE_DIGIT))),
    "exaone-moe": Pretokenizer(
        (_by_words(ONE_DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)", r" ?[^\s\p{L}\p{N}]+[\r\n/]?"),)
    ),
    "bloom": Pretokenizer((_BLOOM,)),
    "viking": Pretokenizer((_BLOOM, ONE_DIGIT)),
    "superbpe": Pretokenizer((DIGITS, r"(?=(\d{3})+(?!\d))")),
    "zonos3": Pretokenizer((r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    "chameleon": Pretokenizer(
        (*_IMAGE_TOKENS, r"([\t\n]|    |  )", ONE_DIGIT, r"[\p{P}!-/:-@\[-`{-~]", GPT2), adds_bos=True
    ),
    "falcon": Pretokenizer((PUNCTUATION, GPT2, "[0-9][0-9][0-9]")),
    "gemma4": Pretokenizer((_LINES,), adds_bos=True, byte_level=False, replacements=_MARK_SPACES),
    "sarvam-moe": Pretokenizer((_LINES,), byte_level=False, replacements=_MARK_SPACES),
    "mmbert": Pretokenizer(
        (_LINES, f"{SPACE_MARK}[^{SPACE_MARK}]*"),
        byte_level=False,
        replacements=(*_MARK_SPACES, (rf"(?<![^\n])(?=[^\n{SPACE_MARK}])", SPACE_MARK)),
    ),
    "soprano": Pretokenizer(
        (ONE_DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"),
        byte_level=False,
        replacements=((r"\s+", " "),),
        lowercase=True,
    ),
    FALLBACK: Pretokenizer((PUNCTUATION.replace("`", ""), GPT2, DIGITS, "[0-9][0-9][0-9]")),
}
"""The pre-tokenizers by name. Among equivalent ones, the name that more llama.cpp builds know comes first."""

RECENT = frozenset(
    {
        "tekken-num3",
        "nemotron-3.5-embed",
        "granite-embed-multi-97m",
        "spark2_5",
        "flint",
        "minicpm5",
        "k2-horizon",
        "ufakzeka",
        "laguna",
        "zonos3",
        "mmbert",
        "soprano",
    }
)
"""The pre-tokenizer names that llama.cpp's build 9222 refuses."""

_OTHER_NAMES = {
    "gpt-2": "phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b mellum2",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
    "glm4": "glm5",
    "dbrx": "smaug-bpe chatglm-bpe",
    "qwen2": "deepseek-r1-qwen stablelm2 hunyuan megrez solar-open kormo f2llmv2 domyn-edge grok-2 "
    "bailingmoe bailingmoe2 llada-moe",
    "tekken": "pixtral",
    "gpt-4o": "llama4 minimax-m2 kanana2 talkie",
    "granite-embed-multi-97m": "inkling2",
    "deepseek-v3": "hunyuan-dense joyai-llm hy_v4",
    "tiny_aya": "cohere2moe",
    "bloom": "poro-chat gpt3-finnish",
    "gemma4": "granite-embed-multi-311m",
    "sarvam-moe": "domyn-small",
}
SYNONYMS = {other: name for name, others in _OTHER_NAMES.items() for other in others.split()}

_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    r"\p{N}{1}": ONE_DIGIT,
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+": _DEEPSEEK_CJK,
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _ENDING,
    "'(?i:[sdmt]|ll|ve|re)": _ENDING,
    "'(?:[sdmt]|ll|ve|re)": _CONTRACTIONS,
    _LEAD + r"+\p{L}": _LEAD + r"\p{L}",
    r"\p{N}]++": r"\p{N}]+",
    r"\s*[\r\n]|": r"\s*[\r\n]+|",
    r"(?:\p{L}|\p{M}|\u200C|\u200D)": "[\\p{L}\\p{M}\u200c\u200d]",
    "|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])": "|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)",
}
"""Equivalent regex spellings found in tokenizers, mapped to the spelling used here."""

_APPROXIMATIONS = {
    KIMI: _KIMI_IN_LLAMA_CPP,
    _UPPER: r"[\p{L}\p{M}&&[^a-z]]",
    _LOWER: r"[\p{L}\p{M}&&[^A-Z]]",
    r"\d": "[0-9]",
    _DEEPSEEK_CJK: _DEEPSEEK_CJK.replace("]", r"&&\S]"),
    _DEEPSEEK_PUNCTUATION: _DEEPSEEK_PUNCTUATION.replace("\u3000", "\u3001"),
}
"""How llama.cpp's regexes differ: case and `\\d` are ASCII only, and a character range never matches whitespace."""


def _replaced(pattern: str, table: dict[str, str]) -> str:
    for old, new in table.items():
        pattern = pattern.replace(old, new)
    return pattern


def canonical_regex(regex: Any) -> str:
    """Normalizes a tokenizer.json's `Regex` value to the spelling that `PRETOKENIZERS` uses."""
    return _replaced(str(regex["pattern"] if isinstance(regex, dict) else regex), _SPELLINGS)


def as_llama_cpp_runs(pattern: str) -> str:
    return _replaced(pattern, _APPROXIMATIONS)


_KNOWN = {
    spelling
    for pretokenizer in PRETOKENIZERS.values()
    for pattern in (*pretokenizer.patterns, *dict(pretokenizer.replacements))
    for spelling in (pattern, as_llama_cpp_runs(pattern))
}


def is_known_pattern(regex: Any) -> bool:
    """Whether a tokenizer.json's `Regex` value is a pattern of a known pre-tokenizer."""
    return canonical_regex(regex) in _KNOWN
