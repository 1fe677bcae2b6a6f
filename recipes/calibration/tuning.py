"""Tunes the norms' gains of a rounded model by gradient descent on its KL divergence from the unrounded one.

Rounding to few bits shrinks and skews every matrix a little, and over the layers that adds up. The gains are F32 in
every file, so they can undo much of it at no cost in size.
"""

import copy
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from mxtile.formats.arrays import Bytes, Floats, Ids
from mxtile.formats.quant.table import BF16
from mxtile.native.cpu.exponential import exponentiate
from mxtile.native.ops import Norm
from mxtile.recipes.calibration.activations import LOWEST_EXPONENT
from mxtile.recipes.calibration.backward import Observer
from mxtile.recipes.calibration.stages import Runner, Stage
from mxtile.recipes.calibration.stand_in import Transposes
from mxtile.recipes.calibration.sweeps import Loss, Sweeps
from mxtile.recipes.calibration.texts import TEXTS_PER_BATCH
from mxtile.recipes.parallel import Workers
from mxtile.system.file_io import read_exactly, write_at

LEAST_ESTIMATE, LEAST_DIVERGENCE = 0.06, 0.08
"""Tuning does not pay for a model whose estimated KL divergence, or then its measured one, is below these."""
HELD_OUT_SLACK = 1.05
"""The held-out sequences may get this much worse. Rounding was fitted to them too, so they have under half the
divergence of new text, and a correction that suits new text overshoots on them."""
TEXTS_PER_STEP = 4
CHANNEL_RATE, NORM_RATE = 0.02, 0.008
"""The step of a gain's logarithm and of all a norm's together, at a divergence of 1. They go with its square root."""
MOMENTUM, SQUARES_DECAY = 0.5, 0.95


class GainGradients(Observer):
    """Collects the gradient of each gain's logarithm."""

    def __init__(self) -> None:
        self.totals: dict[str, Floats] = {}

    def norm(self, op: Norm, normed: Floats, gradient: Floats) -> None:
        if op.name:  # Ops that have one name have one array of gains.
            own = np.einsum("ij,ij->j", *(runs.reshape(-1, op.gain.size) for runs in (normed, gradient)))
            self.totals[op.name] = self.totals.get(op.name, 0) + own


class _Adam:
    def __init__(self) -> None:
        self._mean = self._squares = np.zeros(1, np.float32)
        self._steps = 0

    def direction(self, gradient: Floats) -> Floats:
        self._steps += 1
        self._mean = MOMENTUM * self._mean + (1 - MOMENTUM) * gradient
        self._squares = SQUARES_DECAY * self._squares + (1 - SQUARES_DECAY) * np.square(gradient)
        size = np.sqrt(self._squares / (1 - SQUARES_DECAY**self._steps))
        return np.asarray(np.nan_to_num(self._mean / (1 - MOMENTUM**self._steps) / size, posinf=0, neginf=0))


class _Scratch:
    """A sweep's store that starts at the beginning of its file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.end = file, 0

    def append(self, data: bytes | memoryview) -> tuple[int, int]:
        write_at(self._file.fileno(), start := self.end, whole := np.frombuffer(data, np.uint8))
        self.end += whole.size
        return start, whole.size

    def read(self, start: int, size: int) -> Bytes:
        return read_exactly(self._file, start, size)


def _softmax(logits: Floats) -> Floats:
    """Overwrites the logits."""
    logits -= logits.max(axis=1, keepdims=True)
    exponentiate(np.maximum(logits, np.float32(LOWEST_EXPONENT), out=logits))
    logits /= logits.sum(axis=1, keepdims=True)
    return logits


def _probabilities(runner: Runner, head: Stage, saved: Bytes) -> Floats:
    return _softmax(runner.values(head, BF16.decode(saved).reshape(-1, head.stream.width))[head.ops[-1].writes[0]])


def _divergence(runner: Runner, teacher: Stage, target: Bytes, student: Stage, saved: Bytes) -> float:
    wanted, found = _probabilities(runner, teacher, target), _probabilities(runner, student, saved)
    return float(np.vecdot(wanted, np.log(np.divide(wanted, found, out=found), out=found)).mean())


def _divergence_gradient(logits: Floats, runner: Runner, teacher: Stage, target: Bytes) -> Floats:
    return np.subtract(_softmax(logits), _probabilities(runner, teacher, target), out=logits)


@dataclass(frozen=True)
class Tuned:
    factors: Mapping[str, Floats]
    """What each norm's gains are multiplied by. Empty if tuning was not worth it, or did harm."""
    before: float
    after: float
    """The mean divergence on the sequences that were held out."""


@dataclass(frozen=True)
class Teacher:
    """The unrounded model. Its transposed matrices serve for the rounded one's gradients too, and do as well."""

    head: Stage
    transposes: Transposes
    ids: Ids
    targets: Sequence[Bytes]
    """The head's input for each sequence, in BF16."""

    @classmethod
    def of(
        cls, stages: Sequence[Stage], transposes: Transposes, ids: Ids, scratch: BinaryIO, workers: Workers
    ) -> "Teacher":
        """Runs `stages`, which may be closed afterwards. They must be nearly exact, or tuning learns their errors."""
        store = _Scratch(scratch)
        sweeps = Sweeps(stages, ids, TEXTS_PER_BATCH, store, workers, "The model")
        for number in range(len(stages) - 1):
            store.end = 0
            sweeps.forward(number)
        return cls(copy.deepcopy(stages[-1]), transposes, ids, np.split(store.read(0, store.end), len(ids)))


@dataclass(frozen=True)
class Tuner:
    student: Sequence[Stage]
    """Its gains are changed in place."""
    teacher: Teacher
    scratch: BinaryIO
    workers: Workers

    def _forward(self, texts: Sequence[int]) -> tuple[Sweeps, list[int]]:
        ids = self.teacher.ids[list(texts)]
        sweeps = Sweeps(self.student, ids, 1, _Scratch(self.scratch), self.workers, "The quantized model")
        return sweeps, [sweeps.forward(number) for number in range(len(self.student) - 1)]

    def _divergence(self, texts: Sequence[int]) -> float:
        (sweeps, places), length = self._forward(texts), self.teacher.ids.shape[1]
        teacher, student = map(self.workers.share, (self.teacher.head, self.student[-1]))
        inputs = (sweeps.saved(places[-1], slice(at * length, (at + 1) * length)) for at in range(len(texts)))
        tasks = [
            self.workers.dispatch(_divergence, Runner(length), teacher, self.teacher.targets[text], student, saved)
            for text, saved in zip(texts, inputs, strict=True)
        ]
        return sum(task.result() for task in tasks) / len(tasks)

    def _gradients(self, texts: Sequence[int]) -> dict[str, Floats]:
        (sweeps, places), length = self._forward(texts), self.teacher.ids.shape[1]
        head, sums = self.workers.share(self.teacher.head), dict[str, Floats]()

        def loss(batch: slice) -> Loss:
            return _divergence_gradient, Runner(length), head, self.teacher.targets[texts[batch.start // length]]

        for number, at in reversed(list(enumerate(places, 1))):
            for _, _, totals in sweeps.backward(number, at, self.teacher.transposes, GainGradients, loss):
                sums |= {name: sums.get(name, 0) + gradient for name, gradient in totals.items()}
        return sums

    def tune(self, cost: float) -> Generator[float, None, Tuned]:
        """Goes once through the sequences, but for a few that judge the result. Yields `cost` for each token."""
        count, length = self.teacher.ids.shape
        steps = -(-count // TEXTS_PER_STEP)
        *batches, held_out = (range(first, count, steps) for first in range(steps))  # Each has all kinds of text.
        if (before := self._divergence(held_out)) < LEAST_DIVERGENCE or not batches:
            return Tuned({}, before, before)
        norms = {op.name: op for stage in self.student for op in stage.ops if isinstance(op, Norm) and op.name}
        gains = {name: op.gain.copy() for name, op in norms.items()}
        logs = {name: np.zeros_like(gain) for name, gain in gains.items()}
        optimizers = {name: (_Adam(), _Adam()) for name in norms}
        for step, texts in enumerate(batches):
            rate = math.sqrt(min(before, 1)) * min(1, 2 * (1 - step / len(batches)))
            for name, gradient in self._gradients(texts).items():
                each, whole = optimizers[name]
                with np.errstate(all="ignore"):
                    change = CHANNEL_RATE * each.direction(gradient) + NORM_RATE * whole.direction(gradient.sum()[None])
                logs[name] -= np.float32(rate) * change
                norms[name].gain[:] = gains[name] * exponentiate(logs[name].copy())
            yield cost * len(texts) * length
        if (after := self._divergence(held_out)) < HELD_OUT_SLACK * before:
            return Tuned({name: exponentiate(log) for name, log in logs.items()}, before, after)
        return Tuned({}, before, before)
