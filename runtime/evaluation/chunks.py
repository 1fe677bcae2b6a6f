"""A text file cut into chunks of tokens, as llama-perplexity cuts it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mxtile.formats.arrays import Ids
from mxtile.formats.logits_file import first_scored
from mxtile.formats.text import read_blocks, without_last_line_feed
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.long_text import encode_blocks
from mxtile.system.errors import MxtileError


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


def text_tokens(tokenizer: Tokenizer, blocks: Iterable[str], wanted: float = math.inf) -> Ids:
    """BOS if the model wants one, then the tokens of the text in `blocks`, or at least the first `wanted`."""
    runs = [np.array([] if tokenizer.bos is None else [tokenizer.bos], np.int32)]
    count = len(runs[0])
    for ids in encode_blocks(tokenizer.encode, blocks):
        runs.append(np.array(ids, np.int32))
        if (count := count + len(ids)) >= wanted:
            break
    return np.concatenate(runs)


def read_chunks(
    path: Path, tokenizer: Tokenizer, context: int, count: int | None = None, *, keep_line_ends: bool = False
) -> Chunks:
    """The first `count` whole chunks, or all there are. Little more of the file is read than they need."""
    blocks = without_last_line_feed(read_blocks(path, keep_line_ends=keep_line_ends))
    ids = text_tokens(tokenizer, blocks, math.inf if count is None else count * context)
    if not (whole := len(ids) // context):
        raise MxtileError(
            f"{path} is too short: it has {len(ids)} tokens, and one chunk takes {context}. "
            "Use a longer text or a smaller -c"
        )
    count = min(whole, count or whole)
    return Chunks(ids[: count * context].reshape(count, context), tokenizer.bos)
