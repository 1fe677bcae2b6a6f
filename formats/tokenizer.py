"""Text to token ids and back, by the tokenizer that a model's metadata holds."""

import codecs
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from mxtile.formats import ggml_tokenizer, limits
from mxtile.formats import tokenizer_keys as keys
from mxtile.formats.errors import MxtileError
from mxtile.formats.model import ModelFile
from mxtile.formats.sentencepiece import SentencePiece
from mxtile.formats.text import parse_json
from mxtile.formats.tokenizer_steps import cautiously, without_late_digits

SHORT_TEXT = 4000
"""Up to this many characters, compiling the few tokens that a text can use is quicker than compiling them all."""

_VISIBLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF_LETTER = {chr(byte): bytes([byte]) for byte in _VISIBLE_BYTES} | {
    chr(0x100 + rank): bytes([byte]) for rank, byte in enumerate(sorted({*range(0x100)} - _VISIBLE_BYTES))
}
_BYTE_OF_FALLBACK = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(0x100)}
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)


@contextmanager
def _as_value_errors() -> Iterator[None]:
    """Versions before 1.0, which transformers requires, raise plain `Exception`. A panic in Rust is not even that."""
    try:
        yield
    except MemoryError:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"{error} (tokenizers {tokenizers.__version__})") from error


def compile_tokenizer(source: Mapping[str, Any]) -> Any:
    """The library's encoder for the content of a tokenizer.json. Raises ValueError if there can be none."""
    with _as_value_errors():
        loaded = tokenizers.Tokenizer.from_str(json.dumps(without_late_digits(source)))
        return loaded.compile() if hasattr(loaded, "compile") else loaded  # There is no such step before 1.0.


class Tokenizer:
    """A byte-level or SentencePiece-style BPE with its special tokens."""

    def __init__(self, model: ModelFile, *, like_llama_cpp: bool = False) -> None:
        """With `like_llama_cpp`, text is read as llama-perplexity reads it: by llama.cpp's keys even where the file has
        the original tokenizer too, and with special tokens that are spelled out taken as ordinary text.
        """
        metadata = model.metadata
        self._path = model.path
        try:
            self._by_keys = keys.HUGGING_FACE not in metadata or (
                like_llama_cpp and ggml_tokenizer.describes_tokenizer(metadata)
            )
            if self._by_keys:
                self._source = ggml_tokenizer.tokenizer_source(model)
            else:
                self._source = parse_json(metadata[keys.HUGGING_FACE], f"{model.path}: the tokenizer", any_depth=True)
            self._vocab: dict[str, int] = self._source["model"]["vocab"]
            self._added = {token["id"]: token for token in self._source["added_tokens"]}
            self._ids = self._vocab | {token["content"]: index for index, token in self._added.items()}
            self._names: dict[int, str] = dict(zip(self._ids.values(), self._ids, strict=True))
            self._check_tokens()
            if self._by_keys:
                metadata = ggml_tokenizer.with_defaults(metadata, self._names)
            if like_llama_cpp:
                self._source["added_tokens"] = [token for token in self._added.values() if not token["special"]]
            roles = {role: int(metadata[key]) for role, key in keys.ROLE_IDS.items() if key in metadata}
            ends = [metadata[key] for key in keys.END_IDS if key in metadata]
            self.stop_ids = frozenset(map(int, (*ends, *metadata.get(keys.STOP_IDS, ()))))
            self.role_texts = {role: self._names[index] for role, index in roles.items()}
            """What a chat template calls `bos_token` and so on."""
            if keys.TEMPLATE_TOKENS in metadata:
                named = parse_json(metadata[keys.TEMPLATE_TOKENS], f"{model.path}: {keys.TEMPLATE_TOKENS}")
                self.role_texts = {name: str(text) for name, text in named.items()}
            self.bos = roles["bos_token"] if metadata.get(keys.ADD_BOS) else None
            """The id that a text is to begin with, if the model wants one."""
        except MALFORMED as error:
            raise self._damaged(error) from error
        self._byte_level = ggml_tokenizer.is_byte_level(metadata)
        self.adds_space = bool(metadata.get(keys.ADD_SPACE_PREFIX))
        """Whether a text is given a leading space that is no part of it."""

    def _check_tokens(self) -> None:
        if set(map(type, self._ids.values())) != {int} or min(self._names) < 0:
            raise ValueError("its ids should be whole numbers from 0")
        limits.VOCABULARY.check(max(self._names) + 1, self._path)
        "".join(self._ids).encode()  # JSON can spell what is not text.

    def _damaged(self, error: Exception) -> MxtileError:
        cause = f"{error!r}" if isinstance(error, LookupError) else error
        return MxtileError(f"{self._path}: the tokenizer is damaged ({cause}); quantize or download the file again")

    def _compile(self, tokens: Iterable[str], merges: Sequence[Any]) -> Any:
        """The ids in the result are its own; only the tokens' texts mean anything outside it."""
        vocab = {token: index for index, token in enumerate(tokens)}
        model = self._source["model"] | {"vocab": vocab, "merges": merges, "dropout": None}
        source = self._source | {"model": model, "post_processor": None, "padding": None, "truncation": None}
        return compile_tokenizer(source)

    def _pieces(self, compiled: Any, text: str) -> list[str]:
        # `id_to_token` would give an added token as the normalizer spells it.
        added = {compiled.token_to_id(token["content"]): token["content"] for token in self._source["added_tokens"]}
        with _as_value_errors():
            ids = compiled.encode(text).ids
        if len(ids) > (most := limits.TOKENIZER_GROWTH.most) * (len(text.encode()) + 1):
            raise ValueError(f"it makes more than {most} {limits.TOKENIZER_GROWTH.what}")
        return [added.get(index) or compiled.id_to_token(index) for index in ids]

    @cached_property
    def _whole(self) -> Any:
        return self._compile(self._vocab, self._source["model"]["merges"])

    @cached_property
    def _alphabet(self) -> dict[str, int]:
        """The tokens that text is spelled in before any merge."""
        others = (*_BYTE_OF_FALLBACK, self._source["model"].get("unk_token"))
        letters = {token: index for token, index in self._vocab.items() if len(token) == 1}
        return letters | {token: self._vocab[token] for token in others if token in self._vocab}

    def _narrowed(self, text: str) -> Any:
        """A tokenizer that treats `text` as the whole one does: a merge can apply only if its result occurs in it."""
        spelled = "".join(self._pieces(self._compile(self._alphabet, []), text))
        found = {token: index for token, index in self._vocab.items() if token in spelled}
        vocab, merges = self._alphabet | found, self._source["model"]["merges"]
        if merges and isinstance(merges[0], str):
            return self._compile(vocab, [merge for merge in merges if merge.replace(" ", "") in found])
        return self._compile(vocab, [merge for merge in merges if merge[0] + merge[1] in found])

    @cached_property
    def _scored(self) -> SentencePiece:
        added = [token["content"] for token in self._source["added_tokens"]]
        unknown = self.role_texts.get("unk_token", "<unk>")
        return SentencePiece(self._source["model"]["scores"], added, self.adds_space, unknown)

    def _split(self, text: str) -> list[str]:
        if self._by_keys and "scores" in self._source["model"]:
            return self._scored.pieces(text)
        model = self._source["model"]
        marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        return self._pieces(self._whole if marks_words or len(text) > SHORT_TEXT else self._narrowed(text), text)

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, in which special tokens may be spelled out. Nothing is added."""
        try:
            # Under an ASCII locale, an argument's UTF-8 bytes arrive as surrogates.
            text = text.encode(errors="surrogateescape").decode()
        except (UnicodeEncodeError, UnicodeDecodeError) as error:
            raise MxtileError(f"the text is not valid UTF-8 at position {error.start + 1}") from error
        try:
            return [self._ids[token] for token in cautiously(self._source, lambda: self._split(text), len(text))]
        except MALFORMED as error:
            raise self._damaged(error) from error

    def encode_prompt(self, text: str) -> list[int]:
        """As `encode`, beginning with BOS if the model wants it and the text does not bring it.

        A template may write blank lines before its BOS, and a fine-tune's may have another BOS than the base model.
        """
        ids = self.encode(text)
        if self.bos is None:
            return ids
        openers = {self.bos, self._ids.get(self.role_texts.get("bos_token", ""), self.bos)}
        first = next((index for index in ids if index in openers or not self.token_bytes(index).isspace()), None)
        return ids if first in openers else [self.bos, *ids]

    def padding_ids(self, rows: int) -> Collection[int]:
        """The ids below `rows` that stand for no token."""
        known = np.fromiter(self._names, np.int64)
        missing = np.ones(rows, bool)
        missing[known[known < rows]] = False
        if missing.all():
            raise self._damaged(ValueError(f"none of its ids is below the model's {rows}"))
        return [int(index) for index in np.flatnonzero(missing)]

    def token_bytes(self, index: int) -> bytes:
        """What a token adds to the output. Special tokens and padding add nothing."""
        name = self._names.get(index, "")
        if index in self._added and self._added[index].get("special"):
            return b""
        if not self._byte_level:
            return _BYTE_OF_FALLBACK.get(name) or name.replace(keys.SPACE_MARK, " ").encode()
        if index in self._added:
            return name.encode()
        return b"".join(_BYTE_OF_LETTER.get(letter) or letter.encode() for letter in name)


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
