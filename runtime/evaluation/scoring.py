"""One pass over a text, in which several models and their reference take each batch in turn."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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


def _score_rows(
    following: Ids, models: Sequence[Floats], logits: Floats | None, records: Records | None, saving: bool, rows: slice
) -> tuple[list[Scores], bytes]:
    """Each model's scores for some rows, against a reference's `logits` or `records`. `saving` encodes the former."""
    saved = b""
    reference: Prediction | StoredPrediction | None = None
    if logits is not None:
        reference = Prediction.from_logits(logits[rows])
        saved = logits_file.encode(reference.logs, following[rows]).tobytes() if saving else b""
    elif records is not None:
        reference = StoredPrediction.from_records(records[rows], models[0].shape[1])
    return [score(Prediction.from_logits(each[rows]), reference, following[rows]) for each in models], saved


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
                count, vocabulary = logits[0].shape
                records = reference.read(done, count) if isinstance(reference, LogitsFile) else None
                batch = following[done : done + count], logits[: len(models)], logits[-1] if live else None, records
                step = max(1, BLOCK_LOGITS // vocabulary)
                blocks = (slice(start, start + step) for start in range(0, count, step))
                for scores, saved in pool.map(partial(_score_rows, *batch, save is not None), blocks):
                    parts.append(scores)
                    if save:
                        save.write(saved)
                done += count
            yield [np.concatenate(column) for column in zip(*parts, strict=True)]
