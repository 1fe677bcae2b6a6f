"""The tokenizer and sampling keys that llama.cpp needs, and the tokenizer features that those keys cannot express."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from mxtile.formats.model import ModelFile
from mxtile.formats.text import parse_json
from mxtile.formats.tokenizer import keys, pretokenizers
from mxtile.formats.tokenizer.bpe import compile_tokenizer
from mxtile.formats.tokenizer.chat_template import ChatTemplate
from mxtile.formats.tokenizer.encoding import MALFORMED, Tokenizer
from mxtile.formats.tokenizer.pretokenizers import (
    FALLBACK,
    PRETOKENIZERS,
    RECENT,
    SPACE_MARK,
    SYNONYMS,
    canonical_regex,
)
from mxtile.formats.tokenizer.steps import Json, merge_pairs, steps
from mxtile.system.errors import MxtileError


def _pattern(step: Json) -> str | None:
    """The pattern whose matches the step cuts out as words, if that is all that it does."""
    kind, behavior = step["type"], str(step.get("behavior", "isolated")).lower()
    if kind == "Digits":
        return pretokenizers.ONE_DIGIT if step.get("individual_digits") else pretokenizers.DIGITS
    if kind == "Punctuation" and behavior == "contiguous":
        return pretokenizers.PUNCTUATION
    if kind != "Split" or "Regex" not in step["pattern"]:
        return None
    pattern = canonical_regex(step["pattern"]["Regex"])
    matches_all = pattern.endswith(r"|\s+") and r"?[^\s\p{L}" in pattern and r"\p{N}" in re.sub(r"\[.*?]", "", pattern)
    return pattern if behavior == "isolated" or (behavior == "removed" and step.get("invert") and matches_all) else None


def _patterns(tokenizer: Json) -> Iterator[str | None]:
    sees_bytes = any(step["type"] == "ByteLevel" for step in steps(tokenizer, "normalizer"))
    for step in steps(tokenizer, "pre_tokenizer"):
        if step["type"] != "ByteLevel":
            yield None if sees_bytes else _pattern(step)
            continue
        if step.get("use_regex", True):
            yield None if sees_bytes else pretokenizers.GPT2
        sees_bytes = True


def _matching_names(tokenizer: Json) -> list[str]:
    patterns = tuple(_patterns(tokenizer))
    plain = (name for name, known in PRETOKENIZERS.items() if known.byte_level and not known.replacements)
    return [name for name in plain if PRETOKENIZERS[name].patterns == patterns]


def pretokenizer_name(tokenizer: Json) -> str:
    """The `tokenizer.ggml.pre` for the content of a byte-level tokenizer.json."""
    names, ignores = _matching_names(tokenizer) or [FALLBACK], bool(tokenizer["model"].get("ignore_merges"))
    exact = min(names, key=lambda name: PRETOKENIZERS[name].ignores_merges != ignores)
    return names[0] if exact in RECENT and (exact == names[0] or not _unreachable_token(tokenizer)) else exact


def _unreachable_token(tokenizer: Json) -> str | None:
    """Finds a token that the merges do not build from its own text. `ignore_merges` matters only for such tokens."""
    vocab, added = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    model = {"type": "BPE", "vocab": vocab, "merges": merge_pairs(tokenizer)}
    encoder = compile_tokenizer({"version": "1.0", "added_tokens": [], "model": model})
    return next((token for token in vocab if token not in added and len(encoder.encode(token).ids) > 1), None)


def _byte_level_obstacles(tokenizer: Json, name: str) -> Iterator[str]:
    for step in steps(tokenizer, "normalizer", "piece_normalizer", "pre_tokenizer"):
        if step["type"] == "PrefixSpace" or step.get("add_prefix_space"):
            yield "llama.cpp cannot put a space before the text, as the tokenizer does"
    for step in steps(tokenizer, "normalizer", "piece_normalizer"):
        if step["type"] not in ("NFC", "ByteLevel"):
            yield f"llama.cpp lacks the tokenizer's {step['type']} normalizer"
    if name not in (matching := _matching_names(tokenizer)):
        yield (
            f"{keys.PRE} is {name}, and the tokenizer splits text as {matching[0]} does"
            if matching
            else "llama.cpp has no pre-tokenizer that splits text as this model's does"
        )
    elif PRETOKENIZERS[name].ignores_merges != bool(tokenizer["model"].get("ignore_merges")) and (
        token := _unreachable_token(tokenizer)
    ):
        yield f"llama.cpp's pre-tokenizer {name} differs in ignore_merges, which matters for the token {token!r}"


def _suits_sentencepiece(step: Json, words: str) -> bool:
    """Whether llama.cpp, which only marks spaces, matches the step. No split may cut the NUL-separated `words`."""
    kind, text = step["type"], step.get("pattern", {}).get("String")
    if kind == "Metaspace":
        cuts = step.get("split", "prepend" not in step) and re.search(f"[^\0]{SPACE_MARK}", words)
        return step["replacement"] == SPACE_MARK and step.get("whitespace_match") in (None, "only_space") and not cuts
    if kind == "Split" and text == SPACE_MARK and step.get("behavior") in ("MergedWithNext", "merged_with_next"):
        return not re.search(f"[^\0]{SPACE_MARK}", words)
    if kind == "Digits":
        neighbour = "[^\0]" if step.get("individual_digits") else "[^\0\\d]"
        return not re.search(rf"{neighbour}\d|\d{neighbour}", words)
    return (
        kind == "NFC"
        or (kind == "Prepend" and step["prepend"] == SPACE_MARK)
        or (kind == "Replace" and (text, step["content"]) == (" ", SPACE_MARK))
        or (kind == "Split" and text == " ")  # Gemma's split; its normalizer has already replaced all spaces.
    )


def _sentencepiece_obstacles(tokenizer: Json) -> Iterator[str]:
    model = tokenizer["model"]
    words = "\0".join(map("".join, merge_pairs(tokenizer)))
    for step in steps(tokenizer, "normalizer", "piece_normalizer", "pre_tokenizer"):
        if not _suits_sentencepiece(step, words):
            yield f"llama.cpp's SentencePiece lacks the tokenizer's {step['type']} step"
    if SPACE_MARK not in model["vocab"] or not model.get("byte_fallback"):
        yield f"llama.cpp's SentencePiece needs {SPACE_MARK} for a space and byte_fallback, and the tokenizer lacks one"
    if model.get("ignore_merges") and (token := _unreachable_token(tokenizer)):
        yield f"llama.cpp's SentencePiece lacks ignore_merges, which matters for the token {token!r}"


def _gemma4_obstacles(tokenizer: Json) -> Iterator[str]:
    """llama.cpp cuts such a text into lines and runs of line feeds before it merges."""
    yield from _sentencepiece_obstacles(tokenizer)
    if token := next(
        (each for each in map("".join, merge_pairs(tokenizer)) if "\n" in each and each.strip("\n")), None
    ):
        yield f"llama.cpp's {keys.GEMMA4} tokenizer splits at line feeds, and so within the token {token!r}"


def _sample_chat(metadata: Mapping[str, Any]) -> str:
    named = parse_json(metadata.get(keys.TEMPLATE_TOKENS, "{}"), keys.TEMPLATE_TOKENS)
    with suppress(MxtileError):  # A template that fails writes nothing.
        template = ChatTemplate(metadata.get(keys.CHAT_TEMPLATE, ""), named, "")
        return template.render([{"role": role, "content": "a"} for role in ("user", "assistant", "user")])
    return ""


def _added_token_obstacles(tokenizer: Json, metadata: Mapping[str, Any]) -> Iterator[str]:
    """Reports added-token flags that llama.cpp lacks. A special token's matter only if the template writes it."""
    neighbours = {"lstrip": r"\s{0}", "rstrip": r"{0}\s", "single_word": r"\w{0}|{0}\w"}
    flagged = [(token, flag) for token in tokenizer["added_tokens"] for flag in neighbours if token.get(flag)]
    chat = _sample_chat(metadata) if flagged else ""
    for token, flag in flagged:
        if not token["special"] or re.search(neighbours[flag].format(re.escape(token["content"])), chat):
            yield f"llama.cpp has no key for the {flag} flag of the token {token['content']}"


def _obstacles(metadata: Mapping[str, Any]) -> Iterator[str]:
    tokenizer = parse_json(metadata[keys.HUGGING_FACE], "the tokenizer", any_depth=True)
    for setting in ("continuing_subword_prefix", "end_of_word_suffix"):
        if tokenizer["model"].get(setting):
            yield f"llama.cpp lacks the tokenizer's {setting}"
    if metadata[keys.MODEL] == keys.BYTE_LEVEL:
        name = metadata.get(keys.PRE, FALLBACK)
        yield from _byte_level_obstacles(tokenizer, SYNONYMS.get(name, name))
    elif metadata[keys.MODEL] == keys.GEMMA4:
        yield from _gemma4_obstacles(tokenizer)
    else:
        yield from _sentencepiece_obstacles(tokenizer)
    yield from _added_token_obstacles(tokenizer, metadata)


def llama_cpp_obstacle(metadata: Mapping[str, Any]) -> str | None:
    """Why stock llama.cpp would give other ids than the original tokenizer in a GGUF's metadata, if it would.

    It passes over the few differences that llama.cpp has from well-known tokenizers, which docs/gguf-files.md lists.
    """
    try:
        return next(_obstacles(metadata), None) if keys.HUGGING_FACE in metadata else None
    except (MxtileError, *MALFORMED) as error:
        return f"the tokenizer is damaged ({error})"


def _end_keys(model: ModelFile) -> dict[str, Any]:
    """The stop token keys. llama.cpp has only three, so the template's end-of-turn tokens come right after EOS."""
    metadata, tokenizer, source = model.metadata, Tokenizer(model), str(model.metadata[keys.CHAT_TEMPLATE])
    try:
        ends = ChatTemplate(source, tokenizer.role_texts, model.path).turn_end(tokenizer.control_tokens(source)).ids
    except MxtileError:  # A chat will report it.
        return {}
    named = [int(metadata[key]) for key in keys.END_IDS if key in metadata]
    if set(ends) <= set(named):
        return {}
    eos = [int(metadata[key]) for key in keys.END_IDS[:1] if key in metadata]
    stops = list(dict.fromkeys([*eos, *ends, *named, *sorted(tokenizer.stop_ids)]))
    return {**dict(zip(keys.END_IDS, stops, strict=False)), keys.STOP_IDS: np.array(stops, np.int32)}


def for_llama_cpp(model: ModelFile) -> dict[str, Any]:
    """The model's metadata, with keys for what mxtile works out by itself and llama.cpp would not.

    Those are the end of a turn, the sampling settings that are neutral, and the name of the pre-tokenizer.
    """
    metadata = dict(model.metadata)
    if keys.HUGGING_FACE not in metadata:
        return metadata  # Its keys were written for llama.cpp.
    if (metadata.get(keys.MODEL), metadata.get(keys.PRE)) == (keys.BYTE_LEVEL, FALLBACK):
        with suppress(*MALFORMED):  # `llama_cpp_obstacle` reports it.
            source = parse_json(metadata[keys.HUGGING_FACE], f"{model.path}: the tokenizer", any_depth=True)
            metadata[keys.PRE] = pretokenizer_name(source)
    if metadata.get(keys.CHAT_TEMPLATE):
        metadata |= _end_keys(model)
    if len(stops := metadata.get(keys.STOP_IDS, ())) > 1:
        metadata[keys.EOS_IDS] = stops
    if any(key in metadata for key in keys.SAMPLING.values()):
        for name, neutral in keys.NEUTRAL.items():
            metadata.setdefault(keys.SAMPLING[name], np.int32(neutral) if name == "top_k" else neutral)
    return metadata
