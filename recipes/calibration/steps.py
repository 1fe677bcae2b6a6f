"""Runs calibration in resumable steps: generate the text, run each stage forward, then each stage backward."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from mxtile.formats.arrays import Bytes
from mxtile.formats.progress import Progress
from mxtile.native.program import Program
from mxtile.recipes.calibration.duration import BACKWARD_COST, GENERATION_COST, ROUNDING_COST
from mxtile.recipes.calibration.fitting import Fitter
from mxtile.recipes.calibration.results import Calibrated
from mxtile.recipes.calibration.saved import DAMAGE, SavedWork, saved_work
from mxtile.recipes.calibration.stages import Stage, cut_into_stages
from mxtile.recipes.calibration.stand_in import stand_in
from mxtile.recipes.calibration.statistics import Statistics
from mxtile.recipes.calibration.sweeps import Sweeps
from mxtile.recipes.calibration.texts import Texts
from mxtile.recipes.fingerprint import digest, model_digest, toolchain
from mxtile.recipes.parallel import Workers
from mxtile.recipes.planning.job import Job
from mxtile.recipes.planning.plan import PlannedTensor
from mxtile.system.output_file import scratch_file

log = logging.getLogger(__name__)


def _input_digests(job: Job, texts: Texts, workers: Workers, progress: Progress) -> dict[str, str]:
    """Digests of the inputs that saved work depends on. Not the target size: formats are chosen afterwards."""
    choosable = job.planner.choosable()
    formats = [(t.name, t.layout.gguf_type, t.name in choosable) for t in job.planner.calibrated()]
    weights = chain.from_iterable((name.encode(), each.tobytes()) for name, each in job.importance.items())
    return {
        "the source": model_digest(job.planner.model, workers, progress),
        "the calibration text": digest([texts.given.tobytes(), repr((texts.generated, texts.openings)).encode()]),
        "the importance matrix": digest(weights),
        "the recipe or layout": digest([repr(formats).encode()]),
    }


class _Step(NamedTuple):
    label: str
    cost: float
    work: Callable[[], Iterator[float]]
    """Yields the cost of each part that is done."""


def _label(stage: Stage) -> str:
    return stage.weights[-1].name.removesuffix(".weight")


class _Run:
    def __init__(self, job: Job, program: Program, saved: SavedWork, moments: BinaryIO, workers: Workers) -> None:
        assert job.texts
        self._texts, self._tensors, self._output = job.texts, job.planner.calibrated(), job.output
        self._program, self._saved, self._workers = program, saved, workers
        self._stages, self._statistics = cut_into_stages(program), Statistics(moments)
        self._fitter = Fitter(saved, job.importance, job.texts.tokens, job.planner.choosable(), workers)
        self._ids = np.zeros((job.texts.tokens // job.texts.length, job.texts.length), np.int32)
        self._sweeps = Sweeps(job.planner.model, self._stages, self._ids, saved, workers)
        self._places: list[Any] = []
        """For each finished step, the position of its results in the saved work."""
        self.calibrated = Calibrated(self._tensors, saved)
        self.steps = list(self._steps())

    def _steps(self) -> Iterator[_Step]:
        stages, texts = list(enumerate(self._stages)), self._texts
        each = GENERATION_COST * sum(stage.products_per_token for stage in self._stages)
        yield _Step("writing text", each * texts.generated * texts.length, partial(self._generate, each))
        for number, stage in stages[:-1]:
            cost: float = texts.tokens * stage.products_per_token
            yield _Step(f"running {_label(stage)}", cost, partial(self._forward, number, cost))
        first_use = {weight.name: number for number, stage in reversed(stages) for weight in stage.weights}
        complete: dict[int, list[PlannedTensor]] = defaultdict(list)
        for tensor in self._tensors:
            complete[first_use[tensor.name]].append(tensor)
        for number, stage in reversed(stages):
            cost = BACKWARD_COST * texts.tokens * stage.products_per_token
            cost += ROUNDING_COST * sum(tensor.weights for tensor in complete[number])
            yield _Step(f"rounding {_label(stage)}", cost, partial(self._backward, number, complete[number]))

    def _generate(self, cost: float) -> Iterator[float]:
        for count in self._texts.complete(self._ids, self._program, self._workers.threads, self._output):
            yield count * cost
        self._places.append(self._saved.append(self._ids.tobytes()))

    def _forward(self, number: int, cost: float) -> Iterator[float]:
        self._places.append(self._sweeps.forward(number))
        yield cost

    def _backward(self, number: int, complete: Sequence[PlannedTensor]) -> Iterator[float]:
        saved_input, wanted = self._places[number] if number else None, {tensor.name for tensor in self._tensors}
        for count in self._sweeps.backward(number, saved_input, wanted, self._statistics):
            yield BACKWARD_COST * count * self._stages[number].products_per_token
        records: list[dict[str, Any]] = []
        for weights in self._fitter.fit(complete, self._statistics, records):
            yield ROUNDING_COST * weights
        self._statistics.forget({tensor.name for tensor in complete})
        self._places.append(self._saved.append(json.dumps(records).encode()))
        self.calibrated.take(records)

    def finish(self, first: int, progress: Progress) -> Calibrated:
        """Runs the steps from `first` on, and saves the work after each."""
        done, total = 0.0, sum(step.cost for step in self.steps[first:])
        for step in self.steps[first:]:
            for cost in step.work():
                done += cost
                progress(int(min(done, total)), int(total), step.label)
            self._save()
        return self.calibrated

    def _save(self) -> None:
        stream = self._sweeps.stream.reshape(-1).view(np.uint8)
        facts = {"places": self._places, "statistics": self._statistics.facts()}
        self._saved.finish_step(facts, chain([stream], self._statistics.data()))

    def restore(self, facts: Any, data: Bytes) -> int:
        """Returns how many steps are finished."""
        self._places, stream = list(facts["places"]), self._sweeps.stream
        self._ids[:] = self._saved.read(*self._places[0]).view(np.int32).reshape(self._ids.shape)
        if len(self._places) > len(self.steps) or self._ids.min() < 0 or self._ids.max() >= self._program.vocabulary:
            raise ValueError
        stream.reshape(-1).view(np.uint8)[:] = data[: stream.nbytes]
        self._statistics.restore(facts["statistics"], data[stream.nbytes :])
        for place in self._places[len(self._stages) :]:
            self.calibrated.take(json.loads(self._saved.read(*place).tobytes()))
        return len(self._places)


def _resumed(start: Callable[[], _Run], saved: SavedWork, last: list[tuple[Any, Bytes]]) -> tuple[_Run, int]:
    if last:
        try:
            done = (run := start()).restore(*last.pop())
            log.info("Resuming from %s, where %d of %d steps are finished", saved.folder, done, len(run.steps))
            return run, done
        except DAMAGE:
            saved.drop("is damaged")
    return start(), 0


@contextmanager
def calibrate(job: Job, workers: Workers, progress: Progress) -> Iterator[Calibrated]:
    """Yields results valid until exit. The caller holds the output's lock, and has checked the disk space."""
    assert job.texts
    with saved_work(job.output, _input_digests(job, job.texts, workers, progress), toolchain()) as saved:
        last = list(filter(None, [saved.last_step()]))  # A list, so that its large data is freed once it is used.
        # Threaded BLAS changes last bits from run to run, and feedback would amplify them.
        with (
            threadpool_limits(1, "blas"),
            scratch_file(job.output, 0) as moments,
            stand_in(job.planner.model, job.output, workers, lambda done, total, name: progress(0, 1, name)) as program,
        ):
            try:
                run, done = _resumed(partial(_Run, job, program, saved, moments, workers), saved, last)
                calibrated = run.finish(done, progress)
            except BaseException:
                workers.close()  # Stop them before closing the files that they write to.
                raise
        del run, program  # They map scratch files that are now closed.
        yield calibrated
