"""A forward sweep that saves each stage's input, and a backward sweep that shows each stage to observers.

Each batch of each stage is a task that carries its data, so that a cluster can run it.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from mxtile.formats.arrays import Bytes, Floats, Ids
from mxtile.formats.quant.table import BF16
from mxtile.recipes.calibration.backward import Backward, Observer
from mxtile.recipes.calibration.stages import Runner, Stage, multiplied, require_finite
from mxtile.recipes.calibration.stand_in import Transposes
from mxtile.recipes.parallel import Lazy, Task, Workers
from mxtile.system.mapping import release

SomeObserver = TypeVar("SomeObserver", bound=Observer)
Loss = tuple[Any, ...]
"""A function that turns logits into their gradient, followed by its further arguments, which may be tasks."""


class Store(Protocol):
    def append(self, data: bytes | memoryview) -> tuple[int, int]: ...

    def read(self, start: int, size: int) -> Bytes: ...


def _advance(runner: Runner, stage: Stage, stream: Floats, ids: Ids, source: str) -> tuple[Floats, Bytes]:
    require_finite(stream := runner.output(stage, stream.copy(), ids.tolist()), source)
    return stream, BF16.encode(stream)


def _backpropagate(
    runner: Runner,
    stage: Stage,
    transposes: Transposes,
    observer: Observer,
    saved: Bytes | None,
    after: Floats | Callable[..., Floats],
    *more: Any,
) -> tuple[tuple[Floats, Any], Observer]:
    """`after` is the gradient of the stage's output. For the head it is a function of the logits and of `more`."""
    stream = cast(Floats, after) if saved is None else BF16.decode(saved).reshape(-1, stage.stream.width)
    with np.errstate(all="ignore"):  # Sums that are not finite are noticed where they are used.
        backward = Backward(runner, transposes, observer)
        gradient = backward.through(stage, stream, (lambda logits: after(logits, *more)) if callable(after) else after)
    return (gradient, observer.totals), observer


class Sweeps:
    def __init__(self, stages: Sequence[Stage], ids: Ids, texts: int, store: Store, workers: Workers, source: str):
        """`texts` sequences make a batch. `ids` may be filled later. Errors call the model `source`."""
        self._stages, self._ids, self._texts = stages, ids.ravel(), texts
        self._store, self._workers, self._source, self._runner = store, workers, source, Runner(ids.shape[1])
        self._runner.pool()
        self.stream = np.zeros((ids.size, stages[0].stream.width), np.float32)
        """The activations on the way forward, and their gradient on the way back."""

    def _batches(self, texts: int, stride: int = 1) -> list[slice]:
        step, whole = texts * self._runner.length, self._texts * self._runner.length
        starts = (start for start in range(0, len(self._ids), step) if start // whole % stride == 0)
        return [slice(start, min(start + step, len(self._ids))) for start in starts]

    def forward(self, number: int) -> int:
        """Runs a stage and saves its output, the next one's input, in BF16. Returns the offset in the store."""
        workers, starts = self._workers, []
        stage = workers.share(self._stages[number])
        started = (
            (batch, workers.dispatch(_advance, self._runner, stage, self.stream[batch], self._ids[batch], self._source))
            for batch in self._batches(self._texts)
        )
        for batch, task in workers.prefetch(started):
            self.stream[batch], halved = task.result()
            starts.append(self._store.append(halved.data)[0])
        release(self._stages[number].weights[0].data)
        return starts[0]

    def saved(self, at: int, batch: slice) -> Lazy:
        """Some tokens' rows of the stage's input that was saved at the offset `at`."""
        row_bytes = self.stream[0].nbytes // 2
        return Lazy(lambda: self._store.read(at + batch.start * row_bytes, (batch.stop - batch.start) * row_bytes))

    def backward(
        self,
        number: int,
        at: int | None,
        transposes: Transposes,
        observer: Callable[[], SomeObserver],
        loss: Callable[[slice], Loss],
        stride: int = 1,
    ) -> Iterator[tuple[int, Task[SomeObserver], Any]]:
        """Backpropagates one batch in each `stride` through a stage. Yields its tokens, its observer and their totals.

        `at` is the offset of the stage's saved input. The embedding has none.
        """
        workers, stage, is_head = self._workers, self._stages[number], number == len(self._stages) - 1
        own = {(w.name, at): transposes[w.name, at] for w in multiplied(stage.ops) for at in range(w.experts)}
        common = self._runner, workers.share(stage), workers.share(own)

        def start(batch: slice) -> tuple[slice, Task[tuple[Floats, Any]], Task[SomeObserver]]:
            after = loss(batch) if is_head else (self.stream[batch],)
            saved = None if at is None else self.saved(at, batch)
            both = workers.dispatch(_backpropagate, *common, observer(), saved, *after)
            return batch, workers.part(both, itemgetter(0)), workers.part(both, itemgetter(1))

        for batch, small, seen in workers.prefetch(map(start, self._batches(1 if is_head else self._texts, stride))):
            self.stream[batch], totals = small.result()
            yield batch.stop - batch.start, seen, totals
        for weight in (stage.weights[0], *list(own.values())[:1]):
            release(weight.data)
