"""One pass over a text, in which several models and their reference take each batch in turn."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np

from mxtile.formats import logits_file
from mxtile.formats.arrays import Floats, Ids
from mxtile.formats.logits_file import LogitsFile, Records
from mxtile.runtime.evaluation.chunks import Chunks
from mxtile.runtime.evaluation.scores import Prediction, Scores, StoredPrediction, score
from mxtile.runtime.generation.context import Context

BLOCK_LOGITS = 1 << 16
"""Logits per scoring block: few enough for the working copies to stay in a core's cache."""


@dataclass(frozen=True)
class _Batch:
    following: Ids
    models: Sequence[Floats]
    logits: Floats | None
    """The reference's logits, if it is a model."""
    records: Records | None
    """The reference's records, if it is a logits file."""

    def blocks(self) -> list[slice]:
        width = (self.models[0] if self.logits is None else self.logits).shape[1]
        step = max(1, BLOCK_LOGITS // width)
        return [slice(start, start + step) for start in range(0, len(self.following), step)]

    def score(self, saving: bool, rows: slice) -> tuple[list[Scores], bytes]:
        """Each model's scores for some rows, and if `saving` the reference's records."""
        following, saved = self.following[rows], b""
        reference: Prediction | StoredPrediction | None = None
        if self.logits is not None:
            reference = Prediction.from_logits(self.logits[rows])
            saved = logits_file.encode(reference.logs, following).tobytes() if saving else b""
        elif self.records is not None:
            reference = StoredPrediction.from_records(self.records[rows], self.models[0].shape[1])
        return [score(Prediction.from_logits(logits[rows]), reference, following) for logits in self.models], saved


def score_text(
    chunks: Chunks,
    models: Sequence[Context],
    reference: Context | LogitsFile | None,
    threads: int,
    save: BinaryIO | None = None,
) -> Iterator[list[Scores]]:
    """Yields each model's scores, chunk by chunk. A reference that is a model has its records written to `save`."""
    live = [reference] if isinstance(reference, Context) else []
    following, first, done = chunks.following(), logits_file.first_scored(chunks.context), 0
    with ThreadPoolExecutor(threads) as pool:
        for chunk in range(len(chunks.tokens)):
            inputs, parts = chunks.inputs(chunk), []
            for logits in zip(*(context.predict(inputs, first) for context in (*models, *live)), strict=True):
                count = len(logits[0])
                records = reference.read(done, count) if isinstance(reference, LogitsFile) else None
                batch = _Batch(
                    following[done : done + count], logits[: len(models)], logits[-1] if live else None, records
                )
                for scores, saved in pool.map(partial(batch.score, save is not None), batch.blocks()):
                    parts.append(scores)
                    if save:
                        save.write(saved)
                done += count
            yield [np.concatenate(column) for column in zip(*parts, strict=True)]
