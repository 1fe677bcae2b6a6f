"""llama.cpp's file of reference logits: a text's tokens, then 16-bit log-probabilities for each scored position."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mxtile.formats import limits
from mxtile.formats.arrays import Floats, Ids
from mxtile.system.errors import MxtileError
from mxtile.system.paths import open_regular

MAGIC = b"_logits_"
LARGEST_CODE = 0xFFFF
DEPTH = 24.0
"""The range of log-probabilities stored below the top token's. llama.cpp stores 16, and reads either."""

_HEADER = struct.Struct("<8siii")
_MIN_CLAMPED_RANGE = 15.999
_MARGIN = 0.01
"""Keeps the lowest unclamped value away from code 0."""

Records = NDArray[np.void]


def first_scored(context: int) -> int:
    """The first position of a chunk whose prediction counts. The last position predicts nothing."""
    return context // 2


def scored_positions(context: int) -> int:
    return context - 1 - first_scored(context)


def _record_type(vocabulary: int) -> np.dtype[Any]:
    return np.dtype([("scale", "<f4"), ("minimum", "<f4"), ("codes", "<u2", (vocabulary + vocabulary % 2,))])


def file_size(chunks: int, context: int, vocabulary: int) -> int:
    return _HEADER.size + chunks * (4 * context + scored_positions(context) * _record_type(vocabulary).itemsize)


def header(tokens: Ids, vocabulary: int) -> bytes:
    """The bytes before the records, for tokens [chunks, context]."""
    chunks, context = tokens.shape
    return _HEADER.pack(MAGIC, context, vocabulary, chunks) + tokens.astype("<i4").tobytes()


def encode(logs: Floats, following: Ids) -> Records:
    """Encodes log-probabilities [rows, vocabulary] as records. The actual next token's is never clamped."""
    rows, vocabulary = logs.shape
    top = logs.max(axis=1)
    minimum = np.maximum(logs.min(axis=1), np.minimum(top - DEPTH, logs[np.arange(rows), following])) - _MARGIN
    scale = (top - minimum) / LARGEST_CODE
    steps = logs - minimum[:, None]
    steps /= scale[:, None]
    records = np.zeros(rows, _record_type(vocabulary))
    records["scale"], records["minimum"] = scale, minimum
    records["codes"][:, :vocabulary] = np.rint(steps.clip(0, LARGEST_CODE, out=steps), out=steps)
    return records


def decode(records: Records, vocabulary: int) -> tuple[Floats, NDArray[np.bool_]]:
    """The log-probabilities, and a mask of the ones that were clamped and so are only upper bounds."""
    codes, scale = records["codes"][:, :vocabulary], records["scale"][:, None]
    logs = codes.astype(np.float32)
    logs *= scale
    logs += records["minimum"][:, None]
    return logs, codes < (scale * LARGEST_CODE > _MIN_CLAMPED_RANGE).astype(np.uint16)


def is_logits_file(path: Path) -> bool:
    with open_regular(path) as file:
        return file.read(len(MAGIC)) == MAGIC


def _damaged(path: Path, problem: str) -> MxtileError:
    return MxtileError(f"{path} is not a whole logits file: {problem}. Save the reference again")


@dataclass(frozen=True)
class LogitsFile:
    """Records are read when asked for, not mapped, so the file takes up no memory."""

    path: Path
    vocabulary: int
    tokens: Ids
    """[chunks, context], as in the text: BOS does not replace a chunk's first token here."""

    @classmethod
    def open(cls, path: Path) -> Self:
        size = path.stat().st_size
        with path.open("rb") as file:
            magic, context, vocabulary, chunks = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
            if magic != MAGIC:
                raise _damaged(path, f"it does not start with {MAGIC.decode()}")
            if min(scored_positions(context), vocabulary, chunks) < 1:
                raise _damaged(path, f"it claims {chunks} chunks of {context} tokens and a vocabulary of {vocabulary}")
            limits.VOCABULARY.check(vocabulary, path)
            limits.CONTEXT.check(context, path)
            if size != (expected := file_size(chunks, context, vocabulary)):
                raise _damaged(path, f"it has {size} bytes, and its header calls for {expected}")
            tokens = np.frombuffer(file.read(4 * chunks * context), "<i4")
        return cls(path, vocabulary, tokens.reshape(chunks, context))

    def read(self, first: int, count: int) -> Records:
        """Reads `count` records from number `first`, numbered consecutively across chunks."""
        kind = _record_type(self.vocabulary)
        start = _HEADER.size + self.tokens.nbytes + first * kind.itemsize
        records = np.fromfile(self.path, kind, count, offset=start)
        if len(records) < count:
            raise _damaged(self.path, "it was cut short while being read")
        with np.errstate(all="ignore"):
            top = records["minimum"] + records["scale"] * LARGEST_CODE
            # The top token's probability lies between 1 / vocabulary and 1.
            sound = (records["scale"] >= 0) & (top < 0.01) & (top > -np.log(self.vocabulary) - 0.01)
        if not (sound & ((records["scale"] > 0) | (records["minimum"] < 0))).all():
            raise _damaged(self.path, f"one of the records from number {first} on holds no probabilities")
        return records
