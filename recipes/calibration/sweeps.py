"""A forward sweep that saves each stage's input, and a backward sweep that gathers statistics, stage by stage."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np

from mxtile.formats.arrays import Bytes, Floats, Ids
from mxtile.formats.model import ModelFile
from mxtile.formats.quant.table import BF16
from mxtile.native.operands import Weight
from mxtile.recipes.calibration.backward import Backward, probe_logits
from mxtile.recipes.calibration.moments import Sample
from mxtile.recipes.calibration.saved import SavedWork
from mxtile.recipes.calibration.stages import Runner, Stage, require_finite
from mxtile.recipes.calibration.stand_in import transposed
from mxtile.recipes.calibration.statistics import Statistics
from mxtile.recipes.parallel import Workers
from mxtile.system.mapping import release

TEXTS_PER_BATCH = 2
BATCHES_PER_SUM = 8
"""The samples of this many batches are held in memory at once."""


class Sweeps:
    def __init__(self, model: ModelFile, stages: Sequence[Stage], ids: Ids, saved: SavedWork, workers: Workers) -> None:
        """`ids` may be filled later."""
        self._model, self._stages, self._ids, self._saved, self._workers = model, stages, ids.ravel(), saved, workers
        self._runner = Runner(ids.shape[1])
        self.stream = np.zeros((ids.size, stages[0].stream.width), np.float32)
        """The activations on the way forward, and their gradient on the way back."""

    def _batches(self, texts: int, stride: int = 1) -> list[slice]:
        step, whole = texts * self._runner.length, TEXTS_PER_BATCH * self._runner.length
        starts = (start for start in range(0, len(self._ids), step) if start // whole % stride == 0)
        return [slice(start, min(start + step, len(self._ids))) for start in starts]

    def forward(self, number: int) -> int:
        """Runs a stage and saves its output, the next one's input, in BF16. Returns the offset in the saved work."""

        def advance(batch: slice) -> Bytes:
            self._runner.advance(self._stages[number], self.stream[batch], self._ids[batch].tolist())
            require_finite(self.stream[batch], self._model.path)
            return BF16.encode(self.stream[batch])

        spans = [self._saved.append(data.data) for data in self._workers.map(advance, self._batches(TEXTS_PER_BATCH))]
        release(self._stages[number].weights[0].data)
        return spans[0][0]

    def _input(self, at: int | None, batch: slice) -> Floats:
        if at is None:
            return self.stream[batch]
        row_bytes = self.stream[0].nbytes // 2
        data = self._saved.read(at + batch.start * row_bytes, (batch.stop - batch.start) * row_bytes)
        return BF16.decode(data).reshape(-1, self.stream.shape[1])

    def _transposes(self, stage: Stage) -> dict[tuple[str, int], Weight]:
        keys = [(weight.name, expert) for weight in stage.multiplied for expert in range(weight.experts)]
        return dict(zip(keys, self._workers.map(lambda key: transposed(self._model, *key), keys), strict=True))

    def backward(
        self, number: int, at: int | None, wanted: Collection[str], statistics: Statistics, stride: int = 1
    ) -> Iterator[int]:
        """Backpropagates one batch in each `stride` through a stage, yielding token counts.

        `at` is the offset of the stage's saved input. The embedding has none.
        """
        stage, is_head = self._stages[number], number == len(self._stages) - 1
        transposes = self._transposes(stage)

        def observe(batch: slice) -> Sample:
            # A head's rows are too many, and most too rare, for moments of their own.
            sample, random = Sample(wanted, with_outputs=not is_head), np.random.default_rng(batch.start)
            after = partial(probe_logits, random=random) if is_head else self.stream[batch]
            with np.errstate(all="ignore"):  # Moments that are not finite are noticed when they are damped.
                back = Backward(self._runner, transposes, sample)
                self.stream[batch] = back.through(stage, self._input(at, batch), after)
            return sample

        batches = self._batches(1 if is_head else TEXTS_PER_BATCH, stride)
        for first in range(0, len(batches), BATCHES_PER_SUM):
            some = batches[first : first + BATCHES_PER_SUM]
            statistics.add(list(self._workers.map(observe, some)), self._workers)
            yield sum(batch.stop - batch.start for batch in some)
        release(stage.weights[0].data)
