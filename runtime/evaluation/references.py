"""Opens the reference of an evaluation, and refuses what cannot be compared."""

import logging
from pathlib import Path

import numpy as np

from mxtile.formats.checkpoint.files import check_revision
from mxtile.formats.gguf.hub_names import is_on_hub, model_path
from mxtile.formats.gguf.reader import is_gguf
from mxtile.formats.logits_file import LogitsFile, is_logits_file
from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer import keys
from mxtile.runtime.architectures import vocabulary_size
from mxtile.runtime.evaluation.chunks import Chunks
from mxtile.runtime.model import Model
from mxtile.system.errors import MxtileError

log = logging.getLogger(__name__)


def open_reference(source: str, revision: str | None, *, download: bool) -> ModelFile | LogitsFile:
    """Opens a checkpoint, a GGUF or a logits file. Without `download`, a checkpoint's weights may not be readable."""
    check_revision(source, revision)
    if is_on_hub(path := model_path(source)):
        if revision is not None:
            raise MxtileError(f"--revision is for a checkpoint, and {source} is a GGUF. Leave it out")
        return Model.load(path).file
    if path.is_file() and path.suffix != ".safetensors":
        if is_gguf(path):
            return Model.load(path).file
        if is_logits_file(path):
            return LogitsFile.open(path)
        raise MxtileError(f"{path} is neither a GGUF nor a logits file. Name one of those, or a checkpoint's folder")
    if path.suffix in (".kld", ".gguf") and not path.exists():
        raise MxtileError(f"{path}: no such file. Check the path given to --reference")
    from mxtile.runtime.sources import open_source

    return open_source(source, revision=revision, download=download)


def _ordinary_tokens(model: ModelFile) -> dict[int, str]:
    """The normal tokens by id. Converters differ in how they spell padding and added tokens, so those are omitted."""
    tokens, types = model.metadata.get(keys.TOKENS, ()), model.metadata.get(keys.TOKEN_TYPES)
    if not isinstance(types, np.ndarray):
        return dict(enumerate(tokens))
    return {index: tokens[index] for index in np.flatnonzero(types[: len(tokens)] == keys.TokenType.NORMAL).tolist()}


def token_difference(first: ModelFile, other: ModelFile) -> str | None:
    """Describes the first token id at which the two vocabularies differ, or returns None."""
    ours = _ordinary_tokens(first)
    for index, token in _ordinary_tokens(other).items():
        if ours.get(index, token) != token:
            return f"token {index} is {ours[index]!r} in one and {token!r} in the other"
    return None


def check_vocabularies(first: ModelFile, others: list[ModelFile | LogitsFile]) -> None:
    def different(other: ModelFile | LogitsFile, how: str) -> MxtileError:
        return MxtileError(
            f"{first.path} and {other.path} have different vocabularies: {how}. Compare files of the same model"
        )

    size = vocabulary_size(first)
    for other in others:
        if (found := other.vocabulary if isinstance(other, LogitsFile) else vocabulary_size(other)) != size:
            raise different(other, f"{size} and {found} tokens")
        if isinstance(other, LogitsFile):
            continue
        if {file.metadata.get(keys.ADD_BOS) for file in (first, other)} == {True, False}:
            log.warning(
                "%s and %s disagree on whether a text begins with BOS; the first decides", first.path, other.path
            )
        if difference := token_difference(first, other):
            raise different(other, difference)


def stored_extent(stored: LogitsFile, context: int | None, count: int | None) -> tuple[int, int]:
    """The context and the number of chunks to use with a logits file: by default, its own."""
    held, own = stored.tokens.shape
    if context not in (None, own):
        raise MxtileError(
            f"{stored.path} was made with a context of {own}, not {context}. Give -c {own}, or save the reference again"
        )
    if count is not None and count > held:
        raise MxtileError(
            f"{stored.path} holds {held} chunks, not {count}. Give --chunks {held}, or save the reference again"
        )
    return own, count or held


def first_difference(stored: LogitsFile, chunks: Chunks) -> int | None:
    differing = np.flatnonzero(stored.tokens[: len(chunks.tokens)] != chunks.tokens)
    return int(differing[0]) if differing.size else None


def check_text(stored: LogitsFile, chunks: Chunks, text: Path) -> None:
    if (place := first_difference(stored, chunks)) is not None:
        raise MxtileError(
            f"{stored.path} was made from another text than {text}, or with another tokenizer: they differ at token "
            f"{place}. Give its own text, or save the reference again"
        )
