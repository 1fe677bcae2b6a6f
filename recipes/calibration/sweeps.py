"""Calibration as a whole: a sweep forward that keeps each stage's input, and one back that measures and rounds."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from threadpoolctl import threadpool_limits

from mxtile.formats.arrays import Floats, Ids
from mxtile.formats.model import ModelFile
from mxtile.formats.output_file import scratch_file
from mxtile.formats.progress import Progress
from mxtile.formats.table import BF16
from mxtile.native.program import Weight
from mxtile.recipes.calibration.backward import Backward, probe_logits
from mxtile.recipes.calibration.fitting import Fallbacks, Fitter
from mxtile.recipes.calibration.moments import Sample, Statistics
from mxtile.recipes.calibration.stages import Runner, Stage, cut_into_stages
from mxtile.recipes.calibration.stand_in import stand_in, transposed
from mxtile.recipes.calibration.texts import Texts
from mxtile.recipes.matrices import Prepared
from mxtile.recipes.parallel import Workers
from mxtile.recipes.plan import PlannedTensor
from mxtile.runtime.sampling import require_finite

TEXTS_PER_BATCH = 2
BATCHES_PER_SUM = 8
"""What so many batches showed is held in memory at once."""

# For the time estimate: the cost of each step, in products of the forward sweep.
WRITING_COST, BACKWARD_COST, ROUNDING_COST = 2.0, 3.0, 3000


@dataclass(frozen=True)
class Calibrated:
    prepared: Mapping[tuple[str, str], Prepared]
    """By the names of the tensor and the format."""
    fallbacks: Fallbacks


@dataclass
class _Meter:
    progress: Progress
    total: float
    done: float = 0.0

    def advance(self, cost: float, step: str) -> None:
        self.done += cost
        self.progress(int(min(self.done, self.total)), int(self.total), step)


class _Sweeps:
    def __init__(self, model: ModelFile, stages: Sequence[Stage], ids: Ids, kept: BinaryIO, workers: Workers) -> None:
        self._model, self._stages, self._ids, self._kept, self._workers = model, stages, ids.ravel(), kept, workers
        self._runner = Runner(ids.shape[1])
        self._stream = np.empty((ids.size, stages[0].stream.width), np.float32)
        """The activations on the way forward, and their gradient on the way back."""

    def _batches(self, texts: int) -> list[slice]:
        step = texts * self._runner.length
        return [slice(start, min(start + step, len(self._ids))) for start in range(0, len(self._ids), step)]

    def forward(self, number: int) -> None:
        """Keeps the stage's output, which is the next one's input, in BF16."""

        def advance(batch: slice) -> Floats:
            self._runner.advance(self._stages[number], self._stream[batch], self._ids[batch].tolist())
            require_finite(self._stream[batch], self._model.path)
            return self._stream[batch]

        for data in self._workers.map(lambda batch: BF16.encode(advance(batch)), self._batches(TEXTS_PER_BATCH)):
            self._kept.write(data.data)
        self._kept.flush()

    def _input(self, number: int, batch: slice) -> Floats:
        if not number:
            return self._stream[batch]  # The embedding has none.
        row_bytes = self._stream[0].nbytes // 2
        start = ((number - 1) * len(self._ids) + batch.start) * row_bytes
        data = os.pread(self._kept.fileno(), (batch.stop - batch.start) * row_bytes, start)
        return BF16.decode(np.frombuffer(data, np.uint8)).reshape(-1, self._stream.shape[1])

    def _transposes(self, stage: Stage) -> dict[tuple[str, int], Weight]:
        keys = [(weight.name, expert) for weight in stage.multiplied for expert in range(weight.experts)]
        return dict(zip(keys, self._workers.map(lambda key: transposed(self._model, *key), keys), strict=True))

    def backward(self, number: int, wanted: set[str], statistics: Statistics) -> Iterator[int]:
        """Yields the number of tokens done, now and then."""
        stage, is_head = self._stages[number], number == len(self._stages) - 1
        transposes = self._transposes(stage)

        def observe(batch: slice) -> Sample:
            # A head's rows are too many, and most too rare, for moments of their own.
            sample, random = Sample(wanted, with_outputs=not is_head), np.random.default_rng(batch.start)
            after = partial(probe_logits, random=random) if is_head else self._stream[batch]
            with np.errstate(all="ignore"):  # Moments that are not finite are noticed when they are damped.
                back = Backward(self._runner, transposes, sample)
                self._stream[batch] = back.through(stage, self._input(number, batch), after)
            return sample

        batches = self._batches(1 if is_head else TEXTS_PER_BATCH)
        for first in range(0, len(batches), BATCHES_PER_SUM):
            some = batches[first : first + BATCHES_PER_SUM]
            statistics.add(list(self._workers.map(observe, some)), self._workers)
            yield some[-1].stop - some[0].start


def _label(stage: Stage) -> str:
    return stage.weights[-1].name.removesuffix(".weight")


@contextmanager
def calibrate(
    model: ModelFile,
    tensors: Sequence[PlannedTensor],
    texts: Texts,
    importance: Mapping[str, Floats],
    beside: Path,
    workers: Workers,
    progress: Progress,
) -> Iterator[Calibrated]:
    """Rounds `tensors`, among which one may stand in several formats. The results last until the block ends.

    Scratch files go on the disk of `beside`.
    """
    rounded_bytes = sum(tensor.stored_bytes for tensor in tensors)
    with scratch_file(beside, rounded_bytes) as results:
        fitter = Fitter(results, importance, texts.tokens, workers)
        # Threaded BLAS changes last bits from run to run, and feedback would amplify them.
        with (
            threadpool_limits(1, "blas"),
            stand_in(model, beside, workers, lambda done, total, name: progress(0, 1, name)) as program,
        ):
            stages = cut_into_stages(program)
            products = sum(stage.products_per_token for stage in stages)
            meter = _Meter(
                progress, products * (texts.own * texts.length * WRITING_COST + texts.tokens * (1 + BACKWARD_COST))
            )
            meter.total += ROUNDING_COST * sum(tensor.weights for tensor in tensors)
            kept_bytes = 2 * texts.tokens * stages[0].stream.width * len(stages)
            with scratch_file(beside, kept_bytes + 2 * rounded_bytes) as kept:
                ids = texts.complete(
                    program,
                    workers.threads,
                    lambda count: meter.advance(count * products * WRITING_COST, "writing text"),
                )
                sweeps = _Sweeps(model, stages, ids, kept, workers)
                for number, stage in enumerate(stages[:-1]):
                    sweeps.forward(number)
                    meter.advance(ids.size * stage.products_per_token, f"running {_label(stage)}")
                _sweep_back(sweeps, stages, tensors, fitter, meter)
        yield Calibrated(fitter.prepared, fitter.fallbacks)


def _sweep_back(
    sweeps: _Sweeps, stages: Sequence[Stage], tensors: Sequence[PlannedTensor], fitter: Fitter, meter: _Meter
) -> None:
    statistics, wanted = Statistics(), {tensor.name for tensor in tensors}
    first_use = {weight.name: number for number, stage in reversed(list(enumerate(stages))) for weight in stage.weights}
    for number, stage in reversed(list(enumerate(stages))):
        for count in sweeps.backward(number, wanted, statistics):
            meter.advance(count * stage.products_per_token * BACKWARD_COST, f"measuring {_label(stage)}")
        complete = [tensor for tensor in tensors if first_use[tensor.name] == number]
        fitter.fit(complete, statistics)
        meter.advance(ROUNDING_COST * sum(tensor.weights for tensor in complete), f"rounded {_label(stage)}")
