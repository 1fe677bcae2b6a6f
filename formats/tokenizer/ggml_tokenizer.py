"""Reads llama.cpp's `tokenizer.ggml.*` keys, which are all that most GGUFs say of their tokenizer."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer import keys
from mxtile.formats.tokenizer.keys import TokenType
from mxtile.formats.tokenizer.pretokenizers import (
    FALLBACK,
    PRETOKENIZERS,
    SPACE_MARK,
    SYNONYMS,
    Pretokenizer,
    as_llama_cpp_runs,
)
from mxtile.system.errors import MxtileError

END_TOKENS = frozenset(
    {"</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"}
    | {"<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "[EOS]", "[EOT]"}
)
"""Special tokens that end a reply, whether or not a key says so."""
_MISTYPED = END_TOKENS - {"</s>"}
"""Tokens treated as control tokens even if a converter typed them as normal. Not `</s>`, which is HTML to Qwen."""
_GEMMA4_MARK, _HARMONY_MARKS = "<|tool_response>", {"<|return|>", "<|call|>"}

_SENTENCEPIECE_DEFAULTS = {
    keys.ROLE_IDS["unk_token"]: 0,
    keys.ROLE_IDS["bos_token"]: 1,
    keys.ROLE_IDS["eos_token"]: 2,
    keys.ADD_BOS: True,
    keys.ADD_SPACE_PREFIX: True,
}
_BPE_MODELS = (keys.BYTE_LEVEL, keys.GEMMA4)
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)

log = logging.getLogger(__name__)


def _pretokenizer_name(metadata: Mapping[str, Any]) -> str:
    name = keys.GEMMA4 if metadata.get(keys.MODEL) == keys.GEMMA4 else str(metadata.get(keys.PRE) or FALLBACK)
    return SYNONYMS.get(name, name)


def describes_tokenizer(metadata: Mapping[str, Any]) -> bool:
    """Whether the keys say in full how text is tokenized, and in a way that is implemented here."""
    kind, name = metadata.get(keys.MODEL), _pretokenizer_name(metadata)
    return kind == keys.SENTENCEPIECE or (kind in _BPE_MODELS and name in PRETOKENIZERS and name != FALLBACK)


def is_byte_level(metadata: Mapping[str, Any]) -> bool:
    """Whether the tokens are spelled in characters that stand for bytes."""
    pretokenizer = PRETOKENIZERS.get(_pretokenizer_name(metadata), PRETOKENIZERS[FALLBACK])
    return metadata.get(keys.MODEL) == keys.BYTE_LEVEL and pretokenizer.byte_level


def _pipeline(pretokenizer: Pretokenizer, marks_start: bool) -> dict[str, Any]:
    changes = [{"type": "Replace", "pattern": {"Regex": old}, "content": new} for old, new in pretokenizer.replacements]
    changes += [{"type": "Lowercase"}] * pretokenizer.lowercase
    patterns = map(as_llama_cpp_runs, pretokenizer.patterns)
    cuts = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns]
    if pretokenizer.byte_level:
        cuts.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    elif marks_start:
        cuts.insert(0, {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": "first", "split": False})
    return {
        "normalizer": {"type": "Sequence", "normalizers": changes} if changes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": cuts},
    }


def _bpe_parts(model: ModelFile, vocab: Mapping[str, int], unknown: str | None) -> dict[str, Any]:
    metadata = model.metadata
    if (pretokenizer := PRETOKENIZERS.get(name := _pretokenizer_name(metadata))) is None:
        raise MxtileError(
            f"{model.path}: the pre-tokenizer {name} ({keys.PRE}) is not supported. "
            "Make a file from the model's checkpoint with `mxtile quantize`"
        )
    if name == FALLBACK:
        log.warning("%s does not say how its text is split (%s); using llama.cpp's guess", model.path, keys.PRE)
    if (scheme := metadata.get(keys.PREPEND_SCHEME, "never")) != "never" and (
        scheme != "first" or pretokenizer.byte_level
    ):
        raise MxtileError(f"{model.path}: {keys.PREPEND_SCHEME} = {scheme} is not supported with {name}")
    pairs = ((merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in metadata[keys.MERGES])
    merges = [(left, right) for left, right in pairs if left in vocab and right in vocab and left + right in vocab]
    bpe = {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": pretokenizer.ignores_merges}
    if name == "soprano" and unknown:
        bpe |= {"vocab": {**vocab, unknown: metadata[keys.ROLE_IDS["unk_token"]]}, "unk_token": unknown}
    elif not pretokenizer.byte_level:
        bpe["byte_fallback"] = "<0x00>" in vocab
    return _pipeline(pretokenizer, scheme == "first") | {"model": bpe}


def tokenizer_source(model: ModelFile) -> dict[str, Any]:
    """Converts the keys to the structure of a tokenizer.json. SentencePiece has `scores` by token instead of merges."""
    metadata = model.metadata
    if keys.TOKENS not in metadata:
        raise MxtileError(f"{model.path} holds no tokenizer. Make the file from a checkpoint with `mxtile quantize`")
    if (kind := metadata.get(keys.MODEL)) not in (*_BPE_MODELS, keys.SENTENCEPIECE):
        raise MxtileError(
            f"{model.path}: the tokenizer model {kind} is not supported, only {' and '.join(_BPE_MODELS)} (BPE) "
            f"and {keys.SENTENCEPIECE} (SentencePiece)"
        )
    tokens = list(metadata[keys.TOKENS])

    def by_token(key: str, default: int) -> list[Any]:
        if (values := np.asarray(metadata.get(key, [default] * len(tokens)), float)).size < len(tokens):
            raise ValueError(f"{key} has fewer entries than there are tokens")
        return list(values[: len(tokens)].tolist())

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocab, added = {}, []
    for index, (token, role) in enumerate(zip(tokens, by_token(keys.TOKEN_TYPES, TokenType.NORMAL), strict=True)):
        if token == "</s>" and _GEMMA4_MARK in tokens:  # It is HTML to Gemma 4, whatever its type.
            vocab[token] = index
        elif token and (role in _ADDED or (role == TokenType.NORMAL and token in _MISTYPED)):
            special = role != TokenType.USER_DEFINED or token in END_TOKENS
            added.append({"id": index, "content": token, "special": special, **flags})
        elif token and role != TokenType.UNUSED:
            vocab[token] = index
    source = {"version": "1.0", "added_tokens": added, "normalizer": None, "decoder": None}
    if kind in _BPE_MODELS:
        unknown = dict(enumerate(tokens)).get(metadata.get(keys.ROLE_IDS["unk_token"], -1))
        return source | _bpe_parts(model, vocab, unknown)
    scores = by_token(keys.SCORES, 0)
    return source | {"model": {"vocab": vocab, "scores": {token: scores[index] for token, index in vocab.items()}}}


def with_defaults(metadata: Mapping[str, Any], names: Mapping[int, str]) -> dict[str, Any]:
    """Adds what llama.cpp assumes where a key is absent, and drops the roles of ids that `names` has no token for."""
    defaults: Mapping[str, Any] = _SENTENCEPIECE_DEFAULTS
    if metadata[keys.MODEL] in _BPE_MODELS:
        name = _pretokenizer_name(metadata)
        defaults = {keys.ADD_BOS: PRETOKENIZERS[name].adds_bos}
        metadata = {**metadata, keys.ADD_SPACE_PREFIX: metadata.get(keys.PREPEND_SCHEME) == "first"}
        metadata |= {keys.ADD_BOS: True} if name == keys.GEMMA4 else {}  # llama.cpp overrules the key.
    ends = {token: index for index, token in names.items() if token in END_TOKENS}
    if _GEMMA4_MARK in ends:
        ends.pop("</s>", None)
    if ends.keys() >= _HARMONY_MARKS:  # There it ends a message, of which a reply has several.
        ends.pop("<|end|>", None)
    endings = list(ends.values())
    found = {**defaults, keys.STOP_IDS: endings, **metadata}
    return {key: value for key, value in found.items() if key not in keys.ROLE_IDS.values() or value in names}
