"""From a checkpoint to a GGUF: the function behind `mxtile quantize`."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from mxtile.formats.progress import Progress, silent
from mxtile.formats.quant.table import F32
from mxtile.recipes import notices
from mxtile.recipes.calibration.results import Calibrated, Fallbacks
from mxtile.recipes.calibration.saved import removing_saved
from mxtile.recipes.calibration.steps import calibrate
from mxtile.recipes.calibration.tuning import Tuned
from mxtile.recipes.cluster import Cluster
from mxtile.recipes.destination import Destination
from mxtile.recipes.parallel import Workers
from mxtile.recipes.planning.disk_estimate import peak_disk_bytes
from mxtile.recipes.planning.job import SAVE_FLAG, Job, Request, prepare, with_weights
from mxtile.recipes.planning.plan import Method, Plan, PlannedTensor, report_plan
from mxtile.recipes.planning.recipe import Recipe
from mxtile.recipes.repack.export import in_scratch_file, mock_file
from mxtile.recipes.repack.loaders import obstacles
from mxtile.recipes.repack.repacking import write_in_layout
from mxtile.recipes.rounding.encoding import Encoder
from mxtile.recipes.rounding.matrices import Matrix, Prepared, RoundingError, sum_of_squares
from mxtile.recipes.written import Change, Written
from mxtile.system.errors import MxtileError
from mxtile.system.mapping import closing_mappings
from mxtile.system.output_file import atomic_output, scratch_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantized(Written):
    recipe: Recipe
    """With the formats that were chosen."""
    layout: str
    method: Method
    fallbacks: Fallbacks
    tuned: Tuned | None
    altered_by_layout: Sequence[str]
    """The tensors whose rounded values the ggml layout could not keep exactly."""


def _tuned_norms(plan: Plan, tuned: Tuned) -> dict[tuple[str, int], Prepared]:
    def prepared(tensor: PlannedTensor) -> Prepared:
        gains = F32.decode(Matrix(tensor, 0).rows(0, 1).encode().data)
        values, one = gains * tuned.factors[tensor.name], np.ones(1, np.float32)
        error = RoundingError(sum_of_squares(gains), sum_of_squares(values - gains))
        return Prepared(lambda: iter([F32.encode(values)]), one, one, error, 0.0)

    return {tensor.key: prepared(tensor) for tensor in plan.tensors if tensor.name in tuned.factors}


def _write(
    job: Job, plan: Plan, encoder: Encoder, destination: Destination, workers: Workers, progress: Progress
) -> Written:
    """Writes the file. The result lists only the changes that the layout caused."""
    data, output = encoder.data(workers, progress), job.output
    if job.planner.layout == "ggml":
        is_open = destination.is_open
        with in_scratch_file(plan, data, output) if is_open else nullcontext(mock_file(plan, output)) as staged:
            return write_in_layout(staged, destination, "ggml", workers, progress)
    files = destination.write(plan.metadata, plan.entries, data)
    return Written(files, plan.entries, {}, obstacles=obstacles(job.planner.model, plan.entries, parts=len(files)))


def _changes(plan: Plan, encoder: Encoder, by_layout: Mapping[str, Change]) -> dict[str, Change]:
    changes = {}
    for tensor in plan.tensors:
        change = tensor.change
        if error := encoder.errors.get(tensor.name):
            change = replace(change, error=error.relative)
        if prepared := encoder.prepared.get(tensor.name):
            is_norm = tensor.format is F32
            change = (
                replace(change, note="tuned", exact=False)
                if is_norm
                else replace(change, divergence=prepared.divergence)
            )
        if then := by_layout.get(tensor.name):
            note = "; ".join(filter(None, (change.note, then.note)))
            change = replace(change, note=note, exact=change.exact and then.exact, layout_error=then.layout_error)
        changes[tensor.name] = change
    return changes


@contextmanager
def _outputs(
    request: Request, jobs: Sequence[Job], destinations: Sequence[Destination], used: Sequence[Path]
) -> Iterator[None]:
    """Opens and locks the output files. The locks also keep other runs away from the saved work.

    On exit the resume folders in `used` are deleted under the locks, but only once nothing can prevent the outputs
    from being renamed into place.
    """
    room = peak_disk_bytes(jobs)
    request.folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as afterwards, ExitStack() as opened:
        for destination in destinations:
            destination.open(opened, room)
        yield
        for destination in destinations:
            destination.finish()
        for folder in used:
            afterwards.enter_context(removing_saved(folder))
    for job in jobs:
        notices.report_saved_work(job.output)


def _finish(
    job: Job, calibrated: Calibrated | None, destination: Destination, workers: Workers, progress: Progress
) -> Quantized:
    """Chooses the formats and writes the file."""
    planner = job.planner
    survey, tuned = (calibrated.survey, calibrated.tuned.get(job.output)) if calibrated else ({}, None)
    notices.report_too_large(planner.out_of_range(survey))
    plan = planner.plan(assignment := job.assignment(survey))
    report_plan(planner.model, plan)
    prepared = (calibrated.prepared if calibrated else {}) | (_tuned_norms(plan, tuned) if tuned else {})
    encoder = Encoder(plan, job.importance, prepared)
    written = _write(job, plan, encoder, destination, workers, silent if calibrated else progress)
    notices.report_vanished(plan, encoder.errors)
    notices.report_uncalibrated(plan, planner.method)
    fallbacks = calibrated.fallbacks if calibrated else Fallbacks()
    facts = planner.resolved(assignment), planner.layout, planner.method, fallbacks, tuned, written.inexact
    changes = _changes(plan, encoder, written.changes)
    return Quantized(written.files, written.tensors, changes, *facts, obstacles=written.obstacles)


def _prepare(requests: Sequence[Request]) -> list[Job]:
    jobs = list(map(prepare, requests))
    for output, count in Counter(job.output for job in jobs).items():
        if count > 1:
            raise MxtileError(f"{count} of the files would be named {output}. Give each recipe a name of its own")
    return jobs


def _calibrating(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if job.texts]


@closing_mappings()
def quantize_all(requests: Sequence[Request], threads: int, progress: Progress) -> list[Quantized]:
    """Writes a file for each request, from one calibration. They differ only in their recipes and targets.

    A dry run gives the same results, except for the rounding errors and the formats chosen from them.
    """
    request, calibrated, cluster = requests[0], None, None
    jobs = _prepare(requests)
    destinations = [Destination(job.output, request.split_max_size, request.force, job.inputs) for job in jobs]
    used: list[Path] = []
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, "blas"))  # Each worker merges an adapter into rows of its own.
        if not request.dry_run:
            stack.enter_context(_outputs(request, jobs, destinations, used))
            cluster = None if request.cluster is None else stack.enter_context(Cluster(request.cluster, threads))
        notices.report_duration(_calibrating(jobs), threads)
        jobs = list(map(with_weights, requests, jobs))
        if jobs[0].is_remote:
            with scratch_file(jobs[0].output, peak_disk_bytes(jobs)):  # The download may have taken the room.
                pass
        workers = cluster or stack.enter_context(Workers(threads))
        if _calibrating(jobs) and not request.dry_run:
            calibrated = stack.enter_context(calibrate(_calibrating(jobs), workers, progress))
            used.append(calibrated.folder)
            notices.report_fallbacks(calibrated.fallbacks)
        elif any(job.budget for job in _calibrating(jobs)):
            log.info("A dry run measures nothing, so the formats are only an example of that size")
        results = [
            _finish(job, calibrated if job.texts else None, destination, workers, progress)
            for job, destination in zip(jobs, destinations, strict=True)
        ]
    if request.save_recipe and request.dry_run:
        log.info("A dry run writes nothing, so the recipe is not saved in %s", request.save_recipe)
    elif request.save_recipe:
        text = results[0].recipe.toml().encode()
        with atomic_output(
            request.save_recipe, len(text), force=request.force, inputs=jobs[0].inputs, flag=SAVE_FLAG
        ) as file:
            file.write(text)
    return results


def quantize(
    source: str, output: Path | None = None, *, threads: int = 1, progress: Progress = silent, **options: Any
) -> Quantized:
    """Writes one file. `options` are the other fields of a `Request`."""
    return quantize_all([Request(source, output, **options)], threads, progress)[0]
