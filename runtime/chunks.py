"""A text file cut into chunks of tokens, as llama-perplexity cuts it."""

import math
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from mxtile.formats.arrays import Ids
from mxtile.formats.errors import MxtileError
from mxtile.formats.logits_file import first_scored
from mxtile.formats.text import read_text
from mxtile.formats.tokenizer import Tokenizer

PIECE = 1 << 16
"""A text is tokenized about this many characters at a time, since a tokenizer takes some 35 bytes for each."""
MARGIN = 256
"""The characters on each side of a cut that are taken to decide the tokens there."""
CUTS_TRIED = 16
_END_OF_WORD = re.compile(r"(?<=\S)\s")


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


def _before(text: str, place: int) -> str:
    return text[max(place - MARGIN, 0) : place]


def _next_cut(tokenizer: Tokenizer, text: str, start: int) -> int:
    """A place past the piece from `start` where what follows leaves the tokens before it alone."""
    for near in range(start + PIECE, len(text), PIECE):
        for cut in (match.start() for match in islice(_END_OF_WORD.finditer(text, near, near + PIECE), CUTS_TRIED)):
            alone = tokenizer.encode(_before(text, cut))
            if tokenizer.encode(_before(text, cut) + text[cut : cut + MARGIN])[: len(alone)] == alone:
                return cut
    return len(text)


def text_tokens(tokenizer: Tokenizer, text: str, wanted: float = math.inf) -> Ids:
    """BOS if the model wants one, then the text's tokens, or at least the first `wanted`."""
    pieces = [np.array([] if tokenizer.bos is None else [tokenizer.bos], np.int32)]
    start = 0
    while start < len(text) and sum(map(len, pieces)) < wanted:
        lead, end = _before(text, start), _next_cut(tokenizer, text, start)
        ids = tokenizer.encode(lead + text[start:end])
        pieces.append(np.array(ids[len(tokenizer.encode(lead)) if lead else 0 :], np.int32))
        start = end
    return np.concatenate(pieces)


def read_chunks(
    path: Path, tokenizer: Tokenizer, context: int, count: int | None = None, *, keep_line_ends: bool = False
) -> Chunks:
    """The first `count` whole chunks, or all there are."""
    text = read_text(path, keep_line_ends=keep_line_ends).removesuffix("\n")
    ids = text_tokens(tokenizer, text, math.inf if count is None else count * context)
    if not (whole := len(ids) // context):
        raise MxtileError(
            f"{path} is too short: it has {len(ids)} tokens, and one chunk takes {context}. "
            "Use a longer text or a smaller -c"
        )
    count = min(whole, count or whole)
    return Chunks(ids[: count * context].reshape(count, context), tokenizer.bos)
