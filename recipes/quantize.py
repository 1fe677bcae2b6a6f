"""From a checkpoint to a GGUF: the function behind `mxtile quantize`."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mxtile.formats.errors import MxtileError
from mxtile.formats.gguf_writer import gguf_size, write_gguf
from mxtile.formats.output_file import whole_file
from mxtile.formats.progress import Progress, silent
from mxtile.formats.table import Format
from mxtile.recipes.budget import Assignment, guessed_loss
from mxtile.recipes.calibration.fitting import Fallbacks
from mxtile.recipes.calibration.sweeps import Calibrated, calibrate
from mxtile.recipes.encoding import Encoder
from mxtile.recipes.export import foreseen, spooled
from mxtile.recipes.job import SAVE_FLAG, Job, Request, prepare
from mxtile.recipes.notices import report_fallbacks, report_missing, report_vanished
from mxtile.recipes.parallel import Workers
from mxtile.recipes.plan import Method, Plan, report_plan
from mxtile.recipes.repack import write_in_layout
from mxtile.recipes.written import Change, Written

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantized(Written):
    recipe: str
    method: Method
    fallbacks: Fallbacks
    altered_by_layout: Sequence[str]
    """The tensors whose rounded values the ggml layout could not keep exactly."""


def _assignment(job: Job, calibrated: Calibrated | None) -> Assignment:
    def measured(name: str, format: Format) -> float:
        """A tensor that calibration left alone is the source's own, or a draft head's, which changes no output."""
        assert calibrated
        return prepared.divergence if (prepared := calibrated.prepared.get((name, format.name))) else 0.0

    return job.budget.choose(measured if calibrated else guessed_loss) if job.budget else {}


def _write(request: Request, job: Job, plan: Plan, encoder: Encoder, workers: Workers, progress: Progress) -> Written:
    """The result's changes are those of the layout alone."""
    data, output = encoder.data(workers, progress), job.output
    if request.layout == "ggml":
        with foreseen(plan, output) if request.dry_run else spooled(plan, data, output) as file:
            return write_in_layout(
                file, output, "ggml", workers, progress, force=request.force, inputs=job.inputs, dry_run=request.dry_run
            )
    if not request.dry_run:
        write_gguf(output, plan.metadata, plan.entries, data, force=request.force, inputs=job.inputs)
    return Written(output, gguf_size(plan.metadata, plan.entries), plan.entries, {})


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


def quantize(
    source: str, output: Path | None = None, *, threads: int = 1, progress: Progress = silent, **options: Any
) -> Quantized:
    """`options` are the other fields of a `Request`.

    A dry run gives the same result, but for the errors and for formats that are chosen by them.
    """
    request = Request(source, output, **options)
    if request.dry_run and request.save_recipe:
        raise MxtileError(f"a dry run measures and writes nothing, so it cannot {SAVE_FLAG}. Leave one of them out")
    job, calibrated = prepare(request), None
    mixing = job.mixing
    with Workers(threads) as workers, ExitStack() as stack:
        if job.texts and not request.dry_run:
            work = (
                mixing.model,
                [tensor for tensor in mixing.candidates() if tensor.calibrated],
                job.texts,
                job.importance,
                job.output,
            )
            calibrated = stack.enter_context(calibrate(*work, workers, progress))
            report_fallbacks(calibrated.fallbacks)
        elif job.budget and request.dry_run:
            log.info("A dry run measures nothing, so the formats are only an example of that size")
        assignment = _assignment(job, calibrated)
        plan = mixing.plan(assignment)
        report_plan(mixing.model, plan)
        encoder = Encoder(plan, job.importance, calibrated.prepared if calibrated else None)
        written = _write(request, job, plan, encoder, workers, silent if calibrated else progress)
    if request.save_recipe:
        text = mixing.resolved(assignment).toml().encode()
        with whole_file(request.save_recipe, len(text), force=request.force, inputs=job.inputs, flag=SAVE_FLAG) as file:
            file.write(text)
    report_vanished(plan, encoder.errors)
    report_missing(plan, mixing.method)
    facts = mixing.recipe.name, mixing.method, calibrated.fallbacks if calibrated else Fallbacks(), written.inexact
    return Quantized(written.output, written.bytes, written.tensors, _changes(plan, encoder, written.changes), *facts)
