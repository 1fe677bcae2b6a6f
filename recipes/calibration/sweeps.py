"""A forward sweep that saves each stage's input, and a backward sweep that shows each stage to observers.

Each batch of each stage is a task that carries its data, so that a cluster can run it.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from mxtile.formats.arrays import Bytes, Floats, Ids
from mxtile.formats.quant.table import BF16
from mxtile.native.operands import Buffer
from mxtile.recipes.calibration.backward import Backward, Observer
from mxtile.recipes.calibration.stages import Runner, Stage, joined, multiplied, require_finite
from mxtile.recipes.calibration.stand_in import Transposes
from mxtile.recipes.parallel import Lazy, Task, Workers
from mxtile.system.mapping import release

SomeObserver = TypeVar("SomeObserver", bound=Observer)
Loss = tuple[Any, ...]
"""A function that turns logits into their gradient, followed by its further arguments, which may be tasks."""


class Store(Protocol):
    def append(self, data: bytes | memoryview) -> tuple[int, int]: ...

    def read(self, start: int, size: int) -> Bytes: ...


def _width(buffers: Sequence[Buffer]) -> int:
    return sum(buffer.width for buffer in buffers)


def _advance(runner: Runner, stage: Stage, inputs: Floats, ids: Ids, source: str) -> tuple[Floats, Bytes]:
    """The stage's outputs, and the stream among them in BF16."""
    values = runner.values(stage, inputs.copy(), ids.tolist())
    require_finite(outputs := joined(values, stage.outputs), source)
    return outputs, BF16.encode(values[stage.stream])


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
    inputs = cast(Floats, after) if saved is None else BF16.decode(saved).reshape(-1, _width(stage.inputs))
    with np.errstate(all="ignore"):  # Sums that are not finite are noticed where they are used.
        backward = Backward(runner, transposes, observer)
        gradient = backward.through(stage, inputs, (lambda logits: after(logits, *more)) if callable(after) else after)
    return (gradient, observer.totals), observer


class Sweeps:
    def __init__(self, stages: Sequence[Stage], ids: Ids, texts: int, store: Store, workers: Workers, source: str):
        """`texts` sequences make a batch. `ids` may be filled later. Errors call the model `source`."""
        self._stages, self._ids, self._texts = stages, ids.ravel(), texts
        self._store, self._workers, self._source, self._runner = store, workers, source, Runner(ids.shape[1])
        self._runner.pool()
        passed = [stages[0].stream, *(buffer for stage in stages for buffer in stage.gives)]
        self._starts = {buffer: _width(passed[:at]) for at, buffer in enumerate(passed)}
        self.stream = np.zeros((ids.size, _width(passed)), np.float32)
        """The residual stream and, beside it, all else that stages pass on. On the way back, their gradients."""

    def _columns(self, buffers: Sequence[Buffer]) -> Any:
        if len(buffers) == 1:
            return slice(first := self._starts[buffers[0]], first + buffers[0].width)
        return np.concatenate([self._starts[buffer] + np.arange(buffer.width) for buffer in buffers])

    def _batches(self, texts: int, stride: int = 1) -> list[slice]:
        step, whole = texts * self._runner.length, self._texts * self._runner.length
        starts = (start for start in range(0, len(self._ids), step) if start // whole % stride == 0)
        return [slice(start, min(start + step, len(self._ids))) for start in starts]

    def forward(self, number: int) -> int:
        """Runs a stage and saves the next one's inputs in BF16. Returns the offset in the store."""
        workers, starts, (own, following) = self._workers, [], self._stages[number : number + 2]
        stage, inputs = workers.share(own), self._columns(own.inputs)
        started = (
            (
                batch,
                workers.dispatch(
                    _advance, self._runner, stage, self.stream[batch, inputs], self._ids[batch], self._source
                ),
            )
            for batch in self._batches(self._texts)
        )
        for batch, task in workers.prefetch(started):
            self.stream[batch, self._columns(own.outputs)], halved = task.result()
            if following.takes:
                halved = BF16.encode(np.ascontiguousarray(self.stream[batch, self._columns(following.inputs)]))
            starts.append(self._store.append(halved.data)[0])
        release(own.weights[0].data)
        return starts[0]

    def saved(self, at: int, batch: slice, number: int = -1) -> Lazy:
        """Some tokens' rows of a stage's inputs, by default the head's, that were saved at the offset `at`."""
        row_bytes = 2 * _width(self._stages[number].inputs)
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
            after = loss(batch) if is_head else (self.stream[batch, self._columns(stage.outputs)],)
            saved = None if at is None else self.saved(at, batch, number)
            both = workers.dispatch(_backpropagate, *common, observer(), saved, *after)
            return batch, workers.part(both, itemgetter(0)), workers.part(both, itemgetter(1))

        for batch, small, seen in workers.prefetch(map(start, self._batches(1 if is_head else self._texts, stride))):
            gradient, totals = small.result()
            self.stream[batch, : stage.stream.width] = gradient[:, : stage.stream.width]
            if is_head:
                self.stream[batch, stage.stream.width :] = 0
            elif stage.takes:
                self.stream[batch, self._columns(stage.takes)] += gradient[:, stage.stream.width :]
            yield batch.stop - batch.start, seen, totals
        for weight in (stage.weights[0], *list(own.values())[:1]):
            release(weight.data)
