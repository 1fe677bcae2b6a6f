"""Text to token ids and back, by the tokenizer that a model's metadata holds."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from mxtile.formats import limits
from mxtile.formats.model import ModelFile
from mxtile.formats.text import parse_json
from mxtile.formats.tokenizer import ggml_tokenizer, keys
from mxtile.formats.tokenizer.bpe import BYTE_OF_FALLBACK, BYTE_OF_LETTER, SHORT_TEXT, Bpe
from mxtile.formats.tokenizer.control_tokens import ControlTokens, Segments, joined
from mxtile.formats.tokenizer.long_text import encode_blocks
from mxtile.formats.tokenizer.pretokenizers import SPACE_MARK
from mxtile.formats.tokenizer.sentencepiece import SentencePiece
from mxtile.formats.tokenizer.steps import confined_if_unusual, merge_pairs
from mxtile.system.errors import MxtileError

LONG_TEXT = 1 << 20
"""Past this many characters, a text is tokenized a window at a time."""

_CONTROL_LIKE = re.compile(r"<[|\uff5c].*>|<.*[|\uff5c]>")
_TAG = re.compile(r"\s*[^\w\s]\W*\w")
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)


def as_unicode(text: str) -> str:
    """Decodes a command-line argument as UTF-8. Under an ASCII locale, its bytes arrive as surrogates."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except (UnicodeEncodeError, UnicodeDecodeError) as error:
        raise MxtileError(f"the text is not valid UTF-8 at position {error.start + 1}") from error


class Tokenizer:
    """A byte-level or SentencePiece-style BPE with its special tokens."""

    def __init__(self, model: ModelFile, *, like_llama_cpp: bool = False, parse_special: bool = False) -> None:
        """With `like_llama_cpp`, text is read as llama-perplexity reads it: by llama.cpp's keys even where the file has
        the original tokenizer too, and with special tokens that are spelled out taken as text, unless `parse_special`.
        """
        metadata = model.metadata
        self._path = model.path
        try:
            self._from_ggml_keys = keys.HUGGING_FACE not in metadata or (
                like_llama_cpp and ggml_tokenizer.describes_tokenizer(metadata)
            )
            if self._from_ggml_keys:
                self._source = ggml_tokenizer.tokenizer_source(model)
            else:
                self._source = parse_json(metadata[keys.HUGGING_FACE], f"{model.path}: the tokenizer", any_depth=True)
            self._vocab: dict[str, int] = self._source["model"]["vocab"]
            self._added = {token["id"]: token for token in self._source["added_tokens"]}
            self._ids = self._vocab | {token["content"]: index for index, token in self._added.items()}
            self._names: dict[int, str] = dict(zip(self._ids.values(), self._ids, strict=True))
            self._check_tokens()
            if self._from_ggml_keys:
                metadata = ggml_tokenizer.with_defaults(metadata, self._names)
            if like_llama_cpp and not parse_special:
                self._source["added_tokens"] = [token for token in self._added.values() if not token["special"]]
            roles = {role: int(metadata[key]) for role, key in keys.ROLE_IDS.items() if key in metadata}
            ends = [metadata[key] for key in keys.END_IDS if key in metadata]
            self.stop_ids = frozenset(
                map(int, (*ends, *metadata.get(keys.STOP_IDS, ()), *metadata.get(keys.EOS_IDS, ())))
            )
            self._suppressed = list(map(int, metadata.get(keys.SUPPRESSED, ())))
            self.role_texts = {role: self._names[index] for role, index in roles.items()}
            """The special tokens' texts by their chat template names, such as `bos_token`."""
            if keys.TEMPLATE_TOKENS in metadata:
                named = parse_json(metadata[keys.TEMPLATE_TOKENS], f"{model.path}: {keys.TEMPLATE_TOKENS}")
                self.role_texts = {name: str(text) for name, text in named.items()}
            self.bos = roles["bos_token"] if metadata.get(keys.ADD_BOS) else None
            """The id that a text is to begin with, if the model wants one."""
        except MALFORMED as error:
            raise self._damaged(error) from error
        self._literal_encoders: dict[frozenset[str], tuple[Bpe | SentencePiece, dict[str, int], dict[str, str]]] = {}
        self._byte_level = ggml_tokenizer.is_byte_level(metadata)
        self.adds_space = bool(metadata.get(keys.ADD_SPACE_PREFIX))
        """Whether a text is given a leading space that is no part of it."""

    def _check_tokens(self) -> None:
        if set(map(type, self._ids.values())) != {int} or min(self._names) < 0:
            raise ValueError("its ids should be whole numbers from 0")
        limits.VOCABULARY.check(max(self._names) + 1, self._path)
        "".join(self._ids).encode()  # Raises on lone surrogates, which JSON can encode.

    def _damaged(self, error: Exception) -> MxtileError:
        cause = f"{error!r}" if isinstance(error, LookupError) else error
        return MxtileError(f"{self._path}: the tokenizer is damaged ({cause}); quantize or download the file again")

    def control_tokens(self, template: str = "") -> ControlTokens:
        """The control tokens: special and stop tokens, and other added tokens that look like them or appear in
        the source of a chat template. Added words and runs of spaces are ordinary text.
        """
        found = {token["content"] for token in self._added.values() if token.get("special")}
        for index, token in self._added.items():
            text = token["content"]
            if index in self.stop_ids or _CONTROL_LIKE.fullmatch(text) or (_TAG.match(text) and text in template):
                found.add(text)
        return ControlTokens({text: self._ids[text] for text in found if text.strip()})

    def _encoder(self, source: Mapping[str, Any]) -> Bpe | SentencePiece:
        if not (self._from_ggml_keys and "scores" in source["model"]):
            return Bpe(source)
        added = [token["content"] for token in source["added_tokens"]]
        unknown = self.role_texts.get("unk_token", "<unk>")
        return SentencePiece(source["model"]["scores"], added, self.adds_space, unknown)

    @cached_property
    def _default_encoder(self) -> Bpe | SentencePiece:
        return self._encoder(self._source)

    def _encode_with(self, encoder: Bpe | SentencePiece, ids: Mapping[str, int], text: str) -> list[int]:
        def encode(part: str) -> list[int]:
            pieces = confined_if_unusual(self._source, encoder.pieces, part, characters=len(part))
            return [ids[piece] for piece in pieces]

        text = as_unicode(text)
        try:
            return encode(text) if len(text) <= LONG_TEXT else list(chain.from_iterable(encode_blocks(encode, [text])))
        except MALFORMED as error:
            raise self._damaged(error) from error

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, in which special tokens may be spelled out. Nothing is added."""
        return self._encode_with(self._default_encoder, self._ids, text)

    def _renamed(self, names: Mapping[str, str]) -> dict[str, Any]:
        """The tokenizer with new names for some added tokens, which no merge or normalizer leads to any more."""
        added = [
            token | {"content": names[token["content"]], "normalized": False, "single_word": False}
            if token["content"] in names
            else token
            for token in self._source["added_tokens"]
        ]
        model = self._source["model"]
        if not self._from_ggml_keys:  # In llama.cpp's keys a token has one type, so an added token is never in `vocab`.
            gone = {text for text in names if len(text) > 1 and text != model.get("unk_token")} - {*BYTE_OF_FALLBACK}
            vocab = {token: index for token, index in self._vocab.items() if token not in gone}
            merges = [pair for pair in merge_pairs(self._source) if gone.isdisjoint((*pair, "".join(pair)))]
            model = model | {"vocab": vocab, "merges": merges}
        return self._source | {"added_tokens": added, "model": model}

    def encode_segments(self, segments: Segments, control: ControlTokens) -> list[int]:
        """Encodes segments. A control token that is spelled out within a text segment stays text.

        The text is tokenized in one piece either way, so that what stands next to a control token keeps its ids.
        """
        if list(segments) == control.split(text := joined(segments)):
            ids, controls = self.encode(text), set(control.ids.values())
            # A normalizer or a merge can make a control token of other text.
            if Counter(index for index in ids if index in controls) <= Counter(map(control.ids.get, segments[1::2])):
                return ids
        if (key := frozenset(control.ids)) not in self._literal_encoders:
            secret = os.urandom(8).hex()
            names = {token: f"\ufdd0{secret}{index}\ufdd1" for token, index in control.ids.items()}
            try:
                encoder = self._encoder(self._renamed(names))
            except MALFORMED as error:
                raise self._damaged(error) from error
            known = self._ids | {name: control.ids[token] for token, name in names.items()}
            self._literal_encoders[key] = encoder, known, names
        encoder, known, names = self._literal_encoders[key]
        return self._encode_with(encoder, known, joined(segments, token=names.__getitem__))

    def warm_up(self) -> None:
        """Compiles the whole vocabulary, which pays if many texts are to come."""
        self.encode("a " * SHORT_TEXT)

    def with_bos(self, ids: list[int]) -> list[int]:
        """Prepends BOS if the model wants it and `ids` do not already begin with one.

        A template may write blank lines before its BOS, and a fine-tune's may have another BOS than the base model.
        """
        if self.bos is None:
            return ids
        openers = {self.bos, self._ids.get(self.role_texts.get("bos_token", ""), self.bos)}
        first = next((index for index in ids if index in openers or not self.token_bytes(index).isspace()), None)
        return ids if first in openers else [self.bos, *ids]

    def encode_prompt(self, text: str) -> list[int]:
        return self.with_bos(self.encode(text))

    def padding_ids(self, rows: int) -> Collection[int]:
        """The ids below `rows` that stand for no token."""
        known = np.fromiter(self._names, np.int64)
        missing = np.ones(rows, bool)
        missing[known[known < rows]] = False
        if missing.all():
            raise self._damaged(ValueError(f"none of its ids is below the model's {rows}"))
        return [int(index) for index in np.flatnonzero(missing)]

    def banned_ids(self, rows: int) -> Collection[int]:
        """The ids that must never be sampled: padding, and the tokens that the model suppresses."""
        return [*self.padding_ids(rows), *(index for index in self._suppressed if 0 <= index < rows)]

    def special_text(self, index: int) -> str:
        """The text of a special token; empty for any other token."""
        return self._names.get(index, "") if self._added.get(index, {}).get("special") else ""

    def token_bytes(self, index: int) -> bytes:
        """What a token adds to the output. Special tokens and padding add nothing."""
        name = self._names.get(index, "")
        if self.special_text(index):
            return b""
        if not self._byte_level:
            return BYTE_OF_FALLBACK.get(name) or name.replace(SPACE_MARK, " ").encode()
        if index in self._added:
            return name.encode()
        return b"".join(BYTE_OF_LETTER.get(letter) or letter.encode() for letter in name)


class Detokenizer:
    """Turns tokens into text as they come, holding back the first bytes of a character until the rest arrive."""

    def __init__(self, tokenizer: Tokenizer, starts_text: bool = False) -> None:
        """With `starts_text`, the space that a SentencePiece tokenizer puts before every text is taken off."""
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = starts_text and tokenizer.adds_space

    def add(self, ids: Iterable[int]) -> str:
        text = self._decoder.decode(b"".join(map(self._tokenizer.token_bytes, ids)))
        if text and self._drop_space:
            self._drop_space = False
            return text.removeprefix(" ")
        return text
