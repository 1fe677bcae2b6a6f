"""A text file cut into chunks of tokens, as llama-perplexity cuts it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mxtile.formats.arrays import Ids
from mxtile.formats.errors import MxtileError
from mxtile.formats.logits_file import first_scored
from mxtile.formats.text import read_text
from mxtile.formats.tokenizer import Tokenizer

SPARE_TOKENS = 256
"""Where only the start of a text is tokenized, this many tokens before the cut are not trusted."""
CHARACTERS_PER_TOKEN = 6
"""A generous first guess."""


@dataclass(frozen=True)
class Chunks:
    tokens: Ids
    """[chunks, context]."""
    bos: int | None

    @property
    def context(self) -> int:
        return int(self.tokens.shape[1])

    def inputs(self, chunk: int) -> list[int]:
        """What the model reads: all but the last token, with BOS in place of the first if the model wants one."""
        first, *rest = self.tokens[chunk, :-1].tolist()
        return [first if self.bos is None else self.bos, *rest]

    def following(self) -> Ids:
        """The token to be predicted at each scored position, through all chunks."""
        return self.tokens[:, first_scored(self.context) + 1 :].ravel()


def _leading_tokens(tokenizer: Tokenizer, text: str, wanted: int | None) -> list[int]:
    """The text's tokens, or at least the first `wanted`."""
    length = len(text) if wanted is None else (wanted + SPARE_TOKENS) * CHARACTERS_PER_TOKEN
    while True:
        ids = tokenizer.encode(text[:length])
        if wanted is None or length >= len(text) or len(ids) >= wanted + SPARE_TOKENS:
            return ids
        length *= 2


def read_chunks(path: Path, tokenizer: Tokenizer, context: int, count: int | None = None) -> Chunks:
    """The first `count` whole chunks, or all there are."""
    text = read_text(path).removesuffix("\n")
    ids = [] if tokenizer.bos is None else [tokenizer.bos]
    ids += _leading_tokens(tokenizer, text, None if count is None else count * context)
    if not (whole := len(ids) // context):
        raise MxtileError(
            f"{path} is too short: it has {len(ids)} tokens, and one chunk takes {context}. "
            "Use a longer text or a smaller -c"
        )
    count = min(whole, count or whole)
    return Chunks(np.array(ids[: count * context], np.int32).reshape(count, context), tokenizer.bos)
