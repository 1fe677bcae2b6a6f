"""Runs calibration in resumable steps: complete the text, run each stage forward, round each on the way back, and tune.

A recipe that leaves formats open gets a survey first: a short backward sweep that rounds nothing, but finds each
tensor's sensitivity. Then the formats are chosen, and only those are rounded.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from mxtile.formats.arrays import Bytes
from mxtile.formats.progress import Progress, silent
from mxtile.formats.quant.table import Q8_0
from mxtile.native.program import Program
from mxtile.recipes.calibration.backward import probe_logits
from mxtile.recipes.calibration.duration import (
    BACKWARD_COST,
    GENERATION_COST,
    ROUNDING_COST,
    SURVEY_STRIDE,
    TUNING_COST,
)
from mxtile.recipes.calibration.fitting import Fitter
from mxtile.recipes.calibration.moments import MOST_COLUMNS, SURVEY_COLUMNS, Sample
from mxtile.recipes.calibration.results import Calibrated
from mxtile.recipes.calibration.saved import DAMAGE, SavedWork, saved_work
from mxtile.recipes.calibration.stages import Stage, cut_into_stages, multiplied, reading_gated
from mxtile.recipes.calibration.stand_in import Transposes, stand_in, transposed
from mxtile.recipes.calibration.statistics import Statistics
from mxtile.recipes.calibration.sweeps import Sweeps
from mxtile.recipes.calibration.texts import TEXTS_PER_BATCH, Texts
from mxtile.recipes.calibration.tuning import LEAST_ESTIMATE, Teacher, Tuned, Tuner
from mxtile.recipes.fingerprint import digest, model_digest, toolchain
from mxtile.recipes.parallel import Workers
from mxtile.recipes.planning.job import Job, to_calibrate, without_repeats
from mxtile.recipes.planning.plan import Plan, PlannedTensor
from mxtile.recipes.planning.planner import Surveyed
from mxtile.recipes.repack.export import in_scratch_file
from mxtile.recipes.rounding.encoding import Encoder
from mxtile.recipes.rounding.matrices import OutOfRangeError
from mxtile.runtime.architectures import build_program
from mxtile.system.output_file import scratch_file

log = logging.getLogger(__name__)


def _input_digests(jobs: Sequence[Job], texts: Texts, workers: Workers, progress: Progress) -> dict[str, str]:
    """Digests of the inputs that saved work depends on. A target size counts only if it decides what is rounded."""
    job, rest = jobs[0], (texts.generated, texts.openings)
    recipes = [(each.planner.recipe.toml(), each.planner.layout) for each in jobs]
    limits = [(each.budget.limit, each.planner.split_max_size) for each in jobs if each.budget and each.is_surveyed]
    weights = chain.from_iterable((name.encode(), each.tobytes()) for name, each in job.importance.items())
    return {
        "the source": model_digest(job.planner.model, workers, progress),
        "the calibration text": digest([texts.given.tobytes(), repr(rest).encode()]),
        "the importance matrix": digest(weights),
        "the recipe or layout": digest([repr(recipes).encode()]),
        "the size": digest([repr(limits).encode()]),
        "the effort": str(texts.effort),
    }


class _Step(NamedTuple):
    label: str
    cost: float
    work: Callable[[], Iterator[float]]
    """Yields the cost of each part that is done."""
    take: Callable[[Any], None] = lambda results: None
    """Takes in the results that the step has saved as JSON."""


def _label(stage: Stage) -> str:
    return stage.weights[-1].name.removesuffix(".weight")


class _Run:
    def __init__(
        self,
        jobs: Sequence[Job],
        program: Program,
        transposes: Transposes,
        saved: SavedWork,
        scratch: BinaryIO,
        workers: Workers,
    ) -> None:
        job = jobs[0]
        assert job.texts
        self._jobs, self._texts, self._output = jobs, job.texts, job.output
        candidates = [tensor for each in jobs for tensor in each.planner.calibrated()]
        self._surveyed = {t.name: t for j in jobs if j.is_surveyed for t in j.planner.calibrated() if t.is_rounded}
        self._program, self._transposes = program, transposes
        self._saved, self._scratch, self._workers = saved, scratch, workers
        self._stages, self._statistics = cut_into_stages(program), Statistics(scratch, workers)
        self._fitter = Fitter(saved, job.importance, reading_gated(program.ops), job.texts.tokens, workers)
        self._ids = np.zeros((job.texts.tokens // job.texts.length, job.texts.length), np.int32)
        self._sweeps = Sweeps(self._stages, self._ids, TEXTS_PER_BATCH, saved, workers, str(job.planner.model.path))
        self._places: list[Any] = []
        """For each finished step, the position of its results in the saved work."""
        self.calibrated = Calibrated(candidates, saved)
        self.steps = list(self._steps())

    def _steps(self) -> Iterator[_Step]:
        stages, texts = list(enumerate(self._stages)), self._texts
        products = sum(stage.products_per_token for stage in self._stages)
        each = GENERATION_COST * products
        yield _Step("writing text", each * texts.generated * texts.length, partial(self._generate, each))
        for number, stage in stages[:-1]:
            cost: float = texts.tokens * stage.products_per_token
            yield _Step(f"running {_label(stage)}", cost, partial(self._forward, number, cost))
        surveyed, expected = self._by_stage(self._surveyed.values()), self._by_stage(to_calibrate(self._jobs))
        for number, stage in reversed(stages) if surveyed else ():
            cost = BACKWARD_COST * texts.tokens * stage.products_per_token / SURVEY_STRIDE
            work = partial(self._survey, number, surveyed[number])
            yield _Step(f"surveying {_label(stage)}", cost, work, self._take_survey)
        for number, stage in reversed(stages):
            rounding = ROUNDING_COST * sum(tensor.weights for tensor in expected[number])
            cost = BACKWARD_COST * texts.tokens * stage.products_per_token + rounding
            yield _Step(f"rounding {_label(stage)}", cost, partial(self._round, number, rounding), self.calibrated.take)
        for index, job in enumerate(self._jobs):
            each = TUNING_COST * products * job.is_coarse
            work, take = partial(self._tune, index, each), partial(self._take_tuned, job)
            yield _Step(f"tuning {job.output.name}", each * texts.tokens, work, take)

    def _by_stage(self, tensors: Iterable[PlannedTensor]) -> dict[int, list[PlannedTensor]]:
        """Groups tensors by the first stage that uses them. Going backward, their statistics are complete there."""
        first_use = {w.name: number for number, stage in reversed(list(enumerate(self._stages))) for w in stage.weights}
        complete: dict[int, list[PlannedTensor]] = defaultdict(list)
        for tensor in tensors:
            complete[first_use[tensor.name]].append(tensor)
        return complete

    @cached_property
    def _plans(self) -> list[Plan]:
        """It is first read when the survey is complete."""
        return [job.planner.plan(job.assignment(self.calibrated.survey)) for job in self._jobs]

    @cached_property
    def _chosen(self) -> dict[int, list[PlannedTensor]]:
        """What each stage rounds."""
        return self._by_stage(without_repeats(t for plan in self._plans for t in plan.tensors if t.calibrated))

    def _generate(self, cost: float) -> Iterator[float]:
        for count in self._texts.complete(self._ids, self._program, self._workers.threads, self._output):
            yield count * cost
        self._places.append(self._saved.append(self._ids.tobytes()))

    def _forward(self, number: int, cost: float) -> Iterator[float]:
        self._places.append(self._sweeps.forward(number))
        yield cost

    def _backward(self, number: int, wanted: Collection[str], most_columns: int, stride: int = 1) -> Iterator[float]:
        stage, saved_input = self._stages[number], self._places[number] if number else None
        # A head's rows are too many, and most too rare, for moments of their own.
        own = {weight.name for weight in stage.weights if weight.name in wanted}
        sample = partial(Sample, own, most_columns, with_outputs=stage is not self._stages[-1])
        for count, seen, totals in self._sweeps.backward(
            number, saved_input, self._transposes, sample, lambda batch: (probe_logits, batch.start), stride
        ):
            self._statistics.add(seen, totals)
            yield BACKWARD_COST * count * stage.products_per_token

    def _record(self, results: Any) -> None:
        """Saves a step's results, and takes them as a resumed run would."""
        self._places.append(self._saved.append(text := json.dumps(results).encode()))
        self.steps[len(self._places) - 1].take(json.loads(text))

    def _survey(self, number: int, complete: Sequence[PlannedTensor]) -> Iterator[float]:
        yield from self._backward(number, self._surveyed, SURVEY_COLUMNS, SURVEY_STRIDE)
        found = self._fitter.survey(complete, self._statistics)
        self._statistics.forget(found)
        self._record(found)

    def _take_survey(self, found: Any) -> None:
        self.calibrated.survey |= {name: Surveyed(*map(float, numbers)) for name, numbers in found.items()}

    def _round(self, number: int, cost: float) -> Iterator[float]:
        """`cost` is spread over the rounding. It was estimated before a survey had chosen the formats."""
        complete, most_columns = self._chosen[number], MOST_COLUMNS * self._texts.effort
        total = sum(tensor.weights for tensor in complete)
        yield from self._backward(number, {t.name for some in self._chosen.values() for t in some}, most_columns)
        records: list[dict[str, Any]] = []
        for weights in self._fitter.fit(complete, self._statistics, most_columns, records):
            yield cost * weights / total
        self._statistics.forget({tensor.name for tensor in complete})
        self._record(records)

    @cached_property
    def _teacher(self) -> Teacher | None:
        """A copy in Q8_0, if that can hold the model. The one in MXFP6 is too far from the original to aim at."""
        model, workers = self._jobs[0].planner.model, self._workers
        with suppress(OutOfRangeError), stand_in(model, self._output, workers, silent, Q8_0) as program:
            return Teacher.of(cut_into_stages(program), self._transposes, self._ids, self._scratch, workers)
        return None

    def _tune(self, index: int, cost: float) -> Iterator[float]:
        yield 0  # The first step of tuning is minutes away on a large model, so say that it has begun.
        encoder = Encoder(plan := self._plans[index], self._jobs[index].importance, self.calibrated.prepared)
        estimate = sum(prepared.divergence for prepared in encoder.prepared.values())
        if not estimate >= LEAST_ESTIMATE or not (teacher := self._teacher):
            self._record(None)
            return
        with in_scratch_file(plan, encoder.data(self._workers, silent), self._output) as rounded:
            tuner = Tuner(cut_into_stages(build_program(rounded)), teacher, self._scratch, self._workers)
            tuned = yield from tuner.tune(cost)
        factors = {name: values.tolist() for name, values in tuned.factors.items()}
        self._record([factors, tuned.before, tuned.after] if factors else None)

    def _take_tuned(self, job: Job, found: Any) -> None:
        if found is not None:
            factors = {name: np.array(values, np.float32) for name, values in found[0].items()}
            self.calibrated.tuned[job.output] = Tuned(factors, float(found[1]), float(found[2]))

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
        for step, place in islice(zip(self.steps, self._places, strict=False), len(self._stages), None):
            step.take(json.loads(self._saved.read(*place).tobytes()))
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
            scratch_file(job.output, 0) as scratch,
            stand_in(job.planner.model, job.output, workers, lambda done, total, name: progress(0, 1, name)) as program,
            transposed(job.planner.model, multiplied(program.ops), job.output, workers) as transposes,
        ):
            try:
                run, done = _resumed(partial(_Run, jobs, program, transposes, saved, scratch, workers), saved, last)
                calibrated = run.finish(done, progress)
            except BaseException:
                workers.close()  # Stop them before closing the files that they write to.
                raise
        del run, program, transposes  # They map scratch files that are now closed.
        yield calibrated
