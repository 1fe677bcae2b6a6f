"""Runs calibration in resumable steps: generate the text, run each stage forward, then each stage backward.

A recipe with many formats to choose from gets a survey first: a short backward sweep that rounds nothing, but finds
each tensor's sensitivity. Then the formats are chosen, and only those are rounded.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from mxtile.formats.arrays import Bytes
from mxtile.formats.progress import Progress
from mxtile.native.program import Program
from mxtile.recipes.calibration.duration import BACKWARD_COST, GENERATION_COST, ROUNDING_COST, SURVEY_STRIDE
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
from mxtile.recipes.planning.job import Job, to_calibrate
from mxtile.recipes.planning.plan import PlannedTensor
from mxtile.system.output_file import scratch_file

log = logging.getLogger(__name__)


def _choosable(jobs: Sequence[Job]) -> set[str]:
    """The tensors whose format every job chooses after rounding, so that it can do without one that fails."""
    return set.intersection(*(set() if job.is_surveyed else job.planner.choosable() for job in jobs))


def _input_digests(jobs: Sequence[Job], texts: Texts, workers: Workers, progress: Progress) -> dict[str, str]:
    """Digests of the inputs that saved work depends on. A target size counts only if it decides what is rounded."""
    job, choosable = jobs[0], _choosable(jobs)
    formats = [(*t.key, t.name in choosable) for each in jobs for t in each.planner.calibrated()]
    limits = [each.budget.limit for each in jobs if each.budget and each.is_surveyed]
    weights = chain.from_iterable((name.encode(), each.tobytes()) for name, each in job.importance.items())
    return {
        "the source": model_digest(job.planner.model, workers, progress),
        "the calibration text": digest([texts.given.tobytes(), repr((texts.generated, texts.openings)).encode()]),
        "the importance matrix": digest(weights),
        "the recipe or layout": digest([repr(formats).encode()]),
        "the size": digest([repr(limits).encode()]),
    }


class _Step(NamedTuple):
    label: str
    cost: float
    work: Callable[[], Iterator[float]]
    """Yields the cost of each part that is done."""


def _label(stage: Stage) -> str:
    return stage.weights[-1].name.removesuffix(".weight")


class _Run:
    def __init__(
        self, jobs: Sequence[Job], program: Program, saved: SavedWork, moments: BinaryIO, workers: Workers
    ) -> None:
        job = jobs[0]
        assert job.texts
        self._jobs, self._texts, self._output = jobs, job.texts, job.output
        candidates = [tensor for each in jobs for tensor in each.planner.calibrated()]
        self._wanted = {tensor.name for tensor in candidates}
        self._surveyed = {t.name: t for each in jobs if each.is_surveyed for t in each.to_calibrate() if t.is_rounded}
        self._program, self._saved, self._workers = program, saved, workers
        self._stages, self._statistics = cut_into_stages(program), Statistics(moments)
        self._fitter = Fitter(saved, job.importance, job.texts.tokens, _choosable(jobs), workers)
        self._ids = np.zeros((job.texts.tokens // job.texts.length, job.texts.length), np.int32)
        self._sweeps = Sweeps(job.planner.model, self._stages, self._ids, saved, workers)
        self._places: list[Any] = []
        """For each finished step, the position of its results in the saved work."""
        self.calibrated = Calibrated(candidates, saved)
        self.steps = list(self._steps())

    def _steps(self) -> Iterator[_Step]:
        stages, texts = list(enumerate(self._stages)), self._texts
        each = GENERATION_COST * sum(stage.products_per_token for stage in self._stages)
        yield _Step("writing text", each * texts.generated * texts.length, partial(self._generate, each))
        for number, stage in stages[:-1]:
            cost: float = texts.tokens * stage.products_per_token
            yield _Step(f"running {_label(stage)}", cost, partial(self._forward, number, cost))
        surveyed, expected = self._by_stage(self._surveyed.values()), self._by_stage(to_calibrate(self._jobs))
        for number, stage in reversed(stages) if surveyed else ():
            cost = BACKWARD_COST * texts.tokens * stage.products_per_token / SURVEY_STRIDE
            yield _Step(f"surveying {_label(stage)}", cost, partial(self._survey, number, surveyed[number]))
        for number, stage in reversed(stages):
            rounding = ROUNDING_COST * sum(tensor.weights for tensor in expected[number])
            cost = BACKWARD_COST * texts.tokens * stage.products_per_token + rounding
            yield _Step(f"rounding {_label(stage)}", cost, partial(self._round, number, rounding))

    def _by_stage(self, tensors: Iterable[PlannedTensor]) -> dict[int, list[PlannedTensor]]:
        """Groups tensors by the first stage that uses them. Going backward, their statistics are complete there."""
        first_use = {w.name: number for number, stage in reversed(list(enumerate(self._stages))) for w in stage.weights}
        complete: dict[int, list[PlannedTensor]] = defaultdict(list)
        for tensor in tensors:
            complete[first_use[tensor.name]].append(tensor)
        return complete

    @cached_property
    def _chosen(self) -> dict[int, list[PlannedTensor]]:
        """What each stage rounds. It is first read when the survey is complete."""
        return self._by_stage(to_calibrate(self._jobs, self.calibrated.sensitivities))

    def _generate(self, cost: float) -> Iterator[float]:
        for count in self._texts.complete(self._ids, self._program, self._workers.threads, self._output):
            yield count * cost
        self._places.append(self._saved.append(self._ids.tobytes()))

    def _forward(self, number: int, cost: float) -> Iterator[float]:
        self._places.append(self._sweeps.forward(number))
        yield cost

    def _backward(self, number: int, wanted: Collection[str], stride: int = 1) -> Iterator[float]:
        saved_input = self._places[number] if number else None
        for count in self._sweeps.backward(number, saved_input, wanted, self._statistics, stride):
            yield BACKWARD_COST * count * self._stages[number].products_per_token

    def _survey(self, number: int, complete: Sequence[PlannedTensor]) -> Iterator[float]:
        yield from self._backward(number, self._surveyed, SURVEY_STRIDE)
        found = self._fitter.survey(complete, self._statistics)
        self._statistics.forget(found)
        self._places.append(self._saved.append(json.dumps(found).encode()))
        self.calibrated.sensitivities |= found

    def _round(self, number: int, cost: float) -> Iterator[float]:
        """`cost` is spread over the rounding. It was estimated before a survey had chosen the formats."""
        complete = self._chosen[number]
        total = sum(tensor.weights for tensor in complete)
        yield from self._backward(number, self._wanted)
        records: list[dict[str, Any]] = []
        for weights in self._fitter.fit(complete, self._statistics, records):
            yield cost * weights / total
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
        results = (json.loads(self._saved.read(*place).tobytes()) for place in self._places[len(self._stages) :])
        for found in islice(results, len(self._stages) if self._surveyed else 0):
            self.calibrated.sensitivities |= {name: float(value) for name, value in found.items()}
        for records in results:
            self.calibrated.take(records)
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
def calibrate(jobs: Sequence[Job], workers: Workers, progress: Progress) -> Iterator[Calibrated]:
    """Calibrates once for jobs that have the same source and text, and yields results that are valid until exit.

    The work is saved beside the first job's output. The caller holds its lock, and has checked the disk space.
    """
    job = jobs[0]
    assert job.texts
    with saved_work(job.output, _input_digests(jobs, job.texts, workers, progress), toolchain()) as saved:
        last = list(filter(None, [saved.last_step()]))  # A list, so that its large data is freed once it is used.
        # Threaded BLAS changes last bits from run to run, and feedback would amplify them.
        with (
            threadpool_limits(1, "blas"),
            scratch_file(job.output, 0) as moments,
            stand_in(job.planner.model, job.output, workers, lambda done, total, name: progress(0, 1, name)) as program,
        ):
            try:
                run, done = _resumed(partial(_Run, jobs, program, saved, moments, workers), saved, last)
                calibrated = run.finish(done, progress)
            except BaseException:
                workers.close()  # Stop them before closing the files that they write to.
                raise
        del run, program  # They map scratch files that are now closed.
        yield calibrated
