"""Reads SentencePiece's tokenizer.model, a protocol buffer. Its library does not show the normalizer's settings."""

import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mxtile.formats import limits
from mxtile.formats.text import LFS_POINTER
from mxtile.formats.tokenizer.converted import (
    SAVE_WITH_TRANSFORMERS,
    Converted,
    added_token,
    listed_tokens,
    merges_of,
    tokenizer_json,
)
from mxtile.formats.tokenizer.keys import TokenType
from mxtile.formats.tokenizer.pretokenizers import SPACE_MARK
from mxtile.system.errors import MxtileError
from mxtile.system.paths import open_regular

# The numbers of the fields in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_ROLE_PIECES = {"bos_token": (46, "<s>"), "eos_token": (47, "</s>"), "pad_token": (48, "<pad>")}
_RULES, _DUMMY_PREFIX, _COLLAPSES_SPACES, _MARKS_SPACES = 2, 3, 4, 5

_MODEL_TYPES = {1: "Unigram", 2: "BPE", 3: "word", 4: "character"}
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_TIKTOKEN_LINE = re.compile(rb"[\w+/=]+ 0\r?\n")

Message = Mapping[int, Any]


class _Piece(NamedTuple):
    text: str
    score: float
    kind: TokenType


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise ValueError("a number is cut short")


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its value as an integer or as bytes."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        number, kind = divmod(key, 8)
        if kind not in (_VARINT, _SIZED, *_FIXED_BYTES):
            raise ValueError("it is no protocol buffer")
        value, at = (_FIXED_BYTES[kind], at) if kind in _FIXED_BYTES else _varint(data, at)
        if kind == _VARINT:
            yield number, value
        elif (at := at + value) > len(data):
            raise ValueError("it is cut short")
        else:
            yield number, data[at - value : at]


def _parse(path: Path) -> tuple[list[_Piece], Message, Message]:
    """The pieces, the trainer's settings and the normalizer's."""
    limits.HEADER_BYTES.check(path.stat().st_size, path)
    with open_regular(path) as file:
        data = file.read()
    if data.startswith(LFS_POINTER.encode()):
        raise MxtileError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
    if _TIKTOKEN_LINE.match(data):
        raise MxtileError(
            f"{path} is tiktoken's, and does not say how text is split. Instead, {SAVE_WITH_TRANSFORMERS}"
        )
    pieces: list[_Piece] = []
    others: dict[int, Message] = {}
    try:
        for number, content in _fields(data):
            if number == _PIECES:
                piece = dict(_fields(content))
                (score,) = struct.unpack("<f", piece.get(_SCORE, bytes(4)))
                pieces.append(_Piece(piece[_TEXT].decode(), score, TokenType(piece.get(_TYPE, TokenType.NORMAL))))
                limits.VOCABULARY.check(len(pieces), path)
            elif number in (_TRAINER, _NORMALIZER):
                others[number] = dict(_fields(content))
        return pieces, others[_TRAINER], others[_NORMALIZER]
    except (ValueError, TypeError, LookupError, AttributeError, struct.error) as error:
        cause = "a part is missing" if isinstance(error, LookupError) else error
        raise MxtileError(f"{path} is not a whole SentencePiece model: {cause}. Download it again") from error


def _check_supported(path: Path, trainer: Message, normalizer: Message) -> None:
    if (kind := _MODEL_TYPES.get(trainer.get(_MODEL_TYPE, 1), "unknown")) != "BPE":
        raise MxtileError(f"{path} is a {kind} tokenizer; only byte-level and SentencePiece-style BPE are supported")
    for setting, is_set in {
        "rules that normalize text": normalizer.get(_RULES),
        "remove_extra_whitespaces": normalizer.get(_COLLAPSES_SPACES, True),
        "escape_whitespaces turned off": not normalizer.get(_MARKS_SPACES, True),
        "treat_whitespace_as_suffix": trainer.get(_SPACE_AS_SUFFIX),
    }.items():
        if is_set:
            raise MxtileError(f"{path} has {setting}, which mxtile does not read. Instead, {SAVE_WITH_TRANSFORMERS}")


def _steps(adds_space: bool, is_legacy: bool) -> dict[str, Any]:
    """With `is_legacy`, every text gets a leading space as in SentencePiece, even after an added token."""

    def swap(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    decoders = [swap(SPACE_MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
    steps = {"decoder": {"type": "Sequence", "decoders": decoders}}
    if adds_space and not is_legacy:
        marks = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": "first", "split": False}
        return {**steps, "pre_tokenizer": marks}
    normalizers = [*[{"type": "Prepend", "prepend": SPACE_MARK}] * adds_space, swap(" ", SPACE_MARK)]
    return {**steps, "normalizer": {"type": "Sequence", "normalizers": normalizers}}


def read_sentencepiece(path: Path, settings: Mapping[str, Any]) -> Converted:
    pieces, trainer, normalizer = _parse(path)
    _check_supported(path, trainer, normalizer)
    known = {piece.text for piece in pieces}
    if len(known) < len(pieces):
        raise MxtileError(f"{path} is damaged: it repeats a token. Download it again")
    for index, text in listed_tokens(settings).items():  # A fine-tune may have given a spare token a new text.
        if 0 <= index < len(pieces) and text not in known:
            pieces[index] = _Piece(text, 0, TokenType.CONTROL)
    stated = settings.get("add_prefix_space")
    adds_space = bool(normalizer.get(_DUMMY_PREFIX, True) if stated is None else stated)

    added = [
        added_token(index, text, special=not is_word, normalized=is_word and not adds_space)
        for index, (text, _, kind) in enumerate(pieces)
        if (is_word := kind == TokenType.USER_DEFINED) or kind in (TokenType.CONTROL, TokenType.UNKNOWN)
    ]
    scores = {text: score for text, score, kind in pieces if kind in (TokenType.NORMAL, TokenType.USER_DEFINED)}
    # Among equal scores SentencePiece joins the leftmost pair, so that a run of spaces grows from its start.
    best_first = sorted(scores, key=lambda text: (-scores[text], -len(text)))
    vocab = {piece.text: index for index, piece in enumerate(pieces)}
    unknown = next((piece.text for piece in pieces if piece.kind == TokenType.UNKNOWN), None)
    model = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": bool(trainer.get(_BYTE_FALLBACK))}
    tokenizer = tokenizer_json(
        added,
        {**model, "vocab": vocab, "merges": merges_of(best_first, scores, path)},
        **_steps(adds_space, settings.get("legacy") is not False),
    )
    roles = {role: trainer[at].decode() if at in trainer else usual for role, (at, usual) in _ROLE_PIECES.items()}
    named = {role: text for role, text in (roles | {"unk_token": unknown}).items() if text in vocab}
    return Converted(tokenizer, {**named, "add_bos_token": True})
