"""From a checkpoint to a GGUF: the function behind `mxtile quantize`."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from mxtile.formats.gguf.writer import fill_gguf, gguf_size
from mxtile.formats.progress import Progress, silent
from mxtile.formats.quant.table import Format
from mxtile.recipes import notices
from mxtile.recipes.calibration.results import Calibrated, Fallbacks
from mxtile.recipes.calibration.saved import removing_saved
from mxtile.recipes.calibration.steps import calibrate
from mxtile.recipes.cluster import Cluster
from mxtile.recipes.parallel import Workers
from mxtile.recipes.planning.budget import Assignment
from mxtile.recipes.planning.disk_estimate import peak_disk_bytes
from mxtile.recipes.planning.job import SAVE_FLAG, Job, Request, prepare, with_weights
from mxtile.recipes.planning.plan import Method, Plan, report_plan, staging_layout
from mxtile.recipes.planning.recipe import Recipe
from mxtile.recipes.repack.export import in_scratch_file, mock_file
from mxtile.recipes.repack.loaders import obstacles
from mxtile.recipes.repack.repacking import write_in_layout
from mxtile.recipes.rounding.encoding import Encoder
from mxtile.recipes.written import Change, Written
from mxtile.system.errors import MxtileError
from mxtile.system.file_io import sync
from mxtile.system.output_file import atomic_output, check_output, scratch_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantized(Written):
    recipe: Recipe
    """With the formats that were chosen."""
    layout: str
    method: Method
    fallbacks: Fallbacks
    altered_by_layout: Sequence[str]
    """The tensors whose rounded values the ggml layout could not keep exactly."""


def _assignment(job: Job, calibrated: Calibrated | None) -> Assignment:
    def measured(name: str, format: Format) -> float:
        """The measured KL divergence. 0 for a tensor kept from the source, or a draft head's: no output changes."""
        assert calibrated
        layout = staging_layout(format, job.planner.layout, job.planner.model.tensors[name].shape)
        return prepared.divergence if (prepared := calibrated.prepared.get((name, layout.gguf_type))) else 0.0

    if (budget := job.budget) and job.is_surveyed and calibrated and calibrated.sensitivities:
        return budget.choose(job.planner.predicted_loss(calibrated.sensitivities))
    if calibrated and calibrated.too_large:
        notices.report_too_large(calibrated.too_large)
        budget = replace(job.planner, too_large=calibrated.too_large).budget()
    return budget.choose(measured if calibrated else job.planner.guessed_loss) if budget else {}


def _write(
    job: Job, plan: Plan, encoder: Encoder, file: BinaryIO | None, workers: Workers, progress: Progress
) -> Written:
    """Writes the file. The result lists only the changes that the layout caused. A dry run has no `file`."""
    data, output = encoder.data(workers, progress), job.output
    if job.planner.layout == "ggml":
        with in_scratch_file(plan, data, output) if file else nullcontext(mock_file(plan, output)) as staged:
            return write_in_layout(staged, output, file, "ggml", workers, progress)
    if file:
        fill_gguf(file, plan.metadata, plan.entries, data)
    found = obstacles(job.planner.model, plan.entries)
    return Written(output, gguf_size(plan.metadata, plan.entries), plan.entries, {}, obstacles=found)


def _changes(plan: Plan, encoder: Encoder, by_layout: Mapping[str, Change]) -> dict[str, Change]:
    changes = {}
    for tensor in plan.tensors:
        change = tensor.change
        if error := encoder.errors.get(tensor.name):
            change = replace(change, error=error.relative)
        if prepared := encoder.prepared.get(tensor.name):
            change = replace(change, divergence=prepared.divergence)
        if then := by_layout.get(tensor.name):
            note = "; ".join(filter(None, (change.note, then.note)))
            change = replace(change, note=note, exact=change.exact and then.exact, layout_error=then.layout_error)
        changes[tensor.name] = change
    return changes


@contextmanager
def _outputs(request: Request, jobs: Sequence[Job], used: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """Opens and locks the output files. The locks also keep other runs away from the saved work.

    On exit the resume folders in `used` are deleted under the locks, but only once nothing can prevent the outputs
    from being renamed into place.
    """
    room = peak_disk_bytes(jobs)
    request.folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as afterwards, ExitStack() as opened:
        files = [
            opened.enter_context(atomic_output(j.output, room, force=request.force, inputs=j.inputs)) for j in jobs
        ]
        yield files
        for job, file in zip(jobs, files, strict=True):
            sync(file)
            check_output(job.output, force=request.force)
        for folder in used:
            afterwards.enter_context(removing_saved(folder))
    for job in jobs:
        notices.report_saved_work(job.output)


def _finish(
    job: Job, calibrated: Calibrated | None, file: BinaryIO | None, workers: Workers, progress: Progress
) -> Quantized:
    """Chooses the formats and writes the file."""
    planner = job.planner
    plan = planner.plan(assignment := _assignment(job, calibrated))
    report_plan(planner.model, plan)
    encoder = Encoder(plan, job.importance, calibrated.prepared if calibrated else None)
    written = _write(job, plan, encoder, file, workers, silent if calibrated else progress)
    notices.report_vanished(plan, encoder.errors)
    notices.report_uncalibrated(plan, planner.method)
    fallbacks = calibrated.fallbacks if calibrated else Fallbacks()
    facts = planner.resolved(assignment), planner.layout, planner.method, fallbacks, written.inexact
    changes = _changes(plan, encoder, written.changes)
    return Quantized(written.output, written.bytes, written.tensors, changes, *facts, obstacles=written.obstacles)


def _prepare(requests: Sequence[Request]) -> list[Job]:
    jobs = list(map(prepare, requests))
    for output, count in Counter(job.output for job in jobs).items():
        if count > 1:
            raise MxtileError(f"{count} of the files would be named {output}. Give each recipe a name of its own")
    return jobs


def _calibrating(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if job.texts]


def quantize_all(requests: Sequence[Request], threads: int, progress: Progress) -> list[Quantized]:
    """Writes a file for each request, from one calibration. They differ only in their recipes and targets.

    A dry run gives the same results, except for the rounding errors and the formats chosen from them.
    """
    request, calibrated, cluster = requests[0], None, None
    jobs = _prepare(requests)
    files: Sequence[BinaryIO | None] = [None] * len(jobs)
    used: list[Path] = []
    with ExitStack() as stack:
        if not request.dry_run:
            files = stack.enter_context(_outputs(request, jobs, used))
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
            _finish(job, calibrated if job.texts else None, file, workers, progress)
            for job, file in zip(jobs, files, strict=True)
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
