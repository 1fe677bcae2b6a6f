"""Vocabularies that list byte strings in order of rank: Mistral's tekken.json and Kimi's tiktoken.model."""

from base64 import b64decode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mxtile.formats import limits
from mxtile.formats.settings import Settings
from mxtile.formats.text import read_json, read_text
from mxtile.formats.tokenizer.bpe import BYTE_OF_LETTER
from mxtile.formats.tokenizer.converted import (
    SAVE_WITH_TRANSFORMERS,
    Converted,
    added_token,
    listed_tokens,
    merges_of,
    tokenizer_json,
)
from mxtile.formats.tokenizer.pretokenizers import KIMI
from mxtile.system.errors import MxtileError

_LETTER_OF_BYTE = {byte[0]: letter for letter, byte in BYTE_OF_LETTER.items()}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
_EARLY_TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
"""The special tokens of a tekken.json that lists none."""
_TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_KIMI_CLASS, _KIMI_RESERVED = "TikTokenTokenizer", 256


def _tokenizer(
    path: Path, ranked: Sequence[tuple[Any, str]], first_id: int, specials: Mapping[int, str], pattern: str
) -> dict[str, Any]:
    """`ranked` has each token's rank and its bytes in Base64."""
    limits.VOCABULARY.check(len(ranked) + len(specials), path)
    if [rank for rank, _ in ranked] != list(range(len(ranked))):
        raise MxtileError(f"{path} is damaged: its tokens are not numbered in order from 0. Download it again")
    tokens = [b64decode(text, validate=True).decode("latin-1").translate(_LETTER_OF_BYTE) for _, text in ranked]
    vocab = {token: first_id + rank for rank, token in enumerate(tokens)}
    if len(vocab) < len(tokens) or not vocab.keys() >= BYTE_OF_LETTER.keys():
        raise MxtileError(f"{path} is damaged: it repeats a token or lacks one of the 256 bytes. Download it again")
    merges = merges_of(tokens, vocab, path)
    leading = {text: index for index, text in specials.items() if index < first_id}
    if twice := leading.keys() & vocab.keys():
        raise MxtileError(f"{path}: {min(twice)} is both a special token and an ordinary one, which is not supported")
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return tokenizer_json(
        [added_token(index, text) for index, text in specials.items()],
        {"ignore_merges": True, "vocab": leading | vocab, "merges": merges},
        pre_tokenizer={"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL]},
        decoder=_BYTE_LEVEL,
    )


def read_tekken(path: Path, settings: Mapping[str, Any]) -> Converted:
    """The special tokens come first, and the model uses only as many of the others as its config says."""
    content = read_json(path)
    config = Settings(path, Settings(path, content).table("config"))
    reserved = config.count("default_num_special_tokens", limit=limits.VOCABULARY)
    used = config.count("default_vocab_size", least=reserved) - reserved
    named = dict(enumerate(_EARLY_TEKKEN_SPECIALS))
    if content.get("special_tokens") is not None:
        named = {token["rank"]: token["token_str"] for token in content["special_tokens"]}
    named |= listed_tokens(settings)
    specials = {index: named.get(index, f"<SPECIAL_{index}>") for index in range(reserved)}
    ranked = [(token["rank"], token["token_bytes"]) for token in content["vocab"][:used]]
    roles = {role: text for role, text in _TEKKEN_ROLES.items() if text in specials.values()}
    tokenizer = _tokenizer(path, ranked, reserved, specials, config.text("pattern"))
    return Converted(tokenizer, {**roles, "add_bos_token": True})


def read_tiktoken(path: Path, settings: Mapping[str, Any]) -> Converted:
    """The file does not say how text is split. That is in the model's own code, and is known only for Kimi's."""
    if (kind := settings.get("tokenizer_class")) != _KIMI_CLASS:
        raise MxtileError(
            f"{path} does not say how text is split, and mxtile knows that only for Kimi's tokenizer_class, "
            f"{_KIMI_CLASS}, not for {kind}. Instead, {SAVE_WITH_TRANSFORMERS}"
        )
    lines = map(str.split, read_text(path, limits.JSON_BYTES).splitlines())
    ranked, named = [(int(rank), text) for text, rank in filter(None, lines)], listed_tokens(settings)
    reserved = range(len(ranked), len(ranked) + _KIMI_RESERVED)
    specials = {index: named.get(index, f"<|reserved_token_{index}|>") for index in reserved}
    return Converted(_tokenizer(path, ranked, 0, specials, KIMI), {})
