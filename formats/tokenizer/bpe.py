"""BPE by a list of merges, as a tokenizer.json describes it. The `tokenizers` library does the work."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import tokenizers

from mxtile.formats import limits
from mxtile.formats.tokenizer.steps import without_late_digits

SHORT_TEXT = 4000
"""Up to this many characters, compiling the few tokens that a text can use is quicker than compiling them all."""

BYTE_OF_FALLBACK = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(0x100)}
_VISIBLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
BYTE_OF_LETTER = {chr(byte): bytes([byte]) for byte in _VISIBLE_BYTES} | {
    chr(0x100 + rank): bytes([byte]) for rank, byte in enumerate(sorted({*range(0x100)} - _VISIBLE_BYTES))
}
"""The characters in which byte-level BPE spells its tokens."""


@contextmanager
def _as_value_errors() -> Iterator[None]:
    """Turns `tokenizers` errors into ValueError: Rust panics, and plain `Exception` before 1.0 (transformers' pin)."""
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


def loaded_vocabulary(source: Mapping[str, Any]) -> dict[str, int]:
    """Each token's id as the library numbers it."""
    return dict(compile_tokenizer(source).get_vocab())


class Bpe:
    def __init__(self, source: Mapping[str, Any]) -> None:
        self._source = dict(source)
        self._vocab: Mapping[str, int] = source["model"]["vocab"]

    def _compile(self, tokens: Iterable[str], merges: Sequence[Any]) -> Any:
        """Compiles a tokenizer from these tokens and merges. It renumbers them, so only their texts are usable."""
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
        others = (*BYTE_OF_FALLBACK, self._source["model"].get("unk_token"))
        letters = {token: index for token, index in self._vocab.items() if len(token) == 1}
        return letters | {token: self._vocab[token] for token in others if token in self._vocab}

    def _pruned_for(self, text: str) -> Any:
        """A smaller tokenizer with the same result on `text`: a merge can apply only if its result occurs there."""
        spelled = "".join(self._pieces(self._compile(self._alphabet, []), text))
        found = {token: index for token, index in self._vocab.items() if token in spelled}
        vocab, merges = self._alphabet | found, self._source["model"]["merges"]
        if merges and isinstance(merges[0], str):
            return self._compile(vocab, [merge for merge in merges if merge.replace(" ", "") in found])
        return self._compile(vocab, [merge for merge in merges if merge[0] + merge[1] in found])

    def pieces(self, text: str) -> list[str]:
        model = self._source["model"]
        marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        is_whole = marks_words or len(text) > SHORT_TEXT or "_whole" in vars(self)
        return self._pieces(self._whole if is_whole else self._pruned_for(text), text)
