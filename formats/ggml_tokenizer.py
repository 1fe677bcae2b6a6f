"""Reads llama.cpp's `tokenizer.ggml.*` keys, which are all that most GGUFs say of their tokenizer."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from mxtile.formats import tokenizer_keys as keys
from mxtile.formats.errors import MxtileError
from mxtile.formats.model import ModelFile
from mxtile.formats.pretokenizers import FALLBACK, SPLITTERS, SYNONYMS
from mxtile.formats.tokenizer_keys import TokenType

ENDINGS = frozenset(
    ("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")
)
"""Special tokens that end a reply, whether or not a key says so."""

_SENTENCEPIECE_DEFAULTS = {
    keys.ROLE_IDS["unk_token"]: 0,
    keys.ROLE_IDS["bos_token"]: 1,
    keys.ROLE_IDS["eos_token"]: 2,
    keys.ADD_BOS: True,
    keys.ADD_SPACE_PREFIX: True,
}
_SPLITTERS_WITH_BOS = ("llama-bpe", "tekken")
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)

log = logging.getLogger(__name__)


def _splitter(metadata: Mapping[str, Any]) -> str:
    name = str(metadata.get(keys.PRE) or FALLBACK)
    return SYNONYMS.get(name, name)


def describes_tokenizer(metadata: Mapping[str, Any]) -> bool:
    """Whether the keys say in full how text is tokenized, and in a way that is implemented here."""
    kind, splitter = metadata.get(keys.MODEL), _splitter(metadata)
    return kind == keys.SENTENCEPIECE or (kind == keys.BYTE_LEVEL and splitter in SPLITTERS and splitter != FALLBACK)


def _byte_level_parts(model: ModelFile, vocab: Mapping[str, int]) -> dict[str, Any]:
    if (name := _splitter(model.metadata)) not in SPLITTERS:
        raise MxtileError(
            f"{model.path}: the pre-tokenizer {name} ({keys.PRE}) is not supported. "
            "Make a file from the model's checkpoint with `mxtile quantize`"
        )
    if name == FALLBACK:
        log.warning("%s does not say how its text is split (%s); using llama.cpp's guess", model.path, keys.PRE)
    patterns, skips = SPLITTERS[name]
    steps = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    pairs = (merge.partition(" ")[::2] for merge in model.metadata[keys.MERGES])
    merges = [(left, right) for left, right in pairs if left in vocab and right in vocab and left + right in vocab]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": skips},
    }


def tokenizer_source(model: ModelFile) -> dict[str, Any]:
    """The keys in the shape of a tokenizer.json. For SentencePiece the model has `scores`, by token, for merges."""
    metadata = model.metadata
    if keys.TOKENS not in metadata:
        raise MxtileError(f"{model.path} holds no tokenizer. Make the file from a checkpoint with `mxtile quantize`")
    if (kind := metadata.get(keys.MODEL)) not in (keys.BYTE_LEVEL, keys.SENTENCEPIECE):
        raise MxtileError(
            f"{model.path}: the tokenizer model {kind} is not supported, only {keys.BYTE_LEVEL} (byte-level BPE) "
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
        if token and role in _ADDED:
            special = role != TokenType.USER_DEFINED or token in ENDINGS
            added.append({"id": index, "content": token, "special": special, **flags})
        elif token and role != TokenType.UNUSED:
            vocab[token] = index
    source = {"version": "1.0", "added_tokens": added, "normalizer": None, "decoder": None}
    if kind == keys.BYTE_LEVEL:
        return source | _byte_level_parts(model, vocab)
    scores = by_token(keys.SCORES, 0)
    return source | {"model": {"vocab": vocab, "scores": {token: scores[index] for token, index in vocab.items()}}}


def with_defaults(metadata: Mapping[str, Any], names: Mapping[int, str]) -> dict[str, Any]:
    """Adds what llama.cpp assumes where a key is absent, and drops the roles of ids that `names` has no token for."""
    pieces = metadata[keys.MODEL] == keys.SENTENCEPIECE
    defaults = _SENTENCEPIECE_DEFAULTS if pieces else {keys.ADD_BOS: _splitter(metadata) in _SPLITTERS_WITH_BOS}
    endings = [index for index, token in names.items() if token in ENDINGS]
    found = {**defaults, keys.STOP_IDS: endings, **metadata}
    return {key: value for key, value in found.items() if key not in keys.ROLE_IDS.values() or value in names}
