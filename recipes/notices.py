"""The notices and warnings of `quantize`."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from mxtile.recipes.calibration.duration import calibration_seconds, rough_duration
from mxtile.recipes.calibration.fitting import FEW_TOKENS
from mxtile.recipes.calibration.results import Fallbacks
from mxtile.recipes.calibration.saved import saved_bytes, saved_folders
from mxtile.recipes.planning.job import Job, to_calibrate
from mxtile.recipes.planning.plan import Method, Plan
from mxtile.recipes.rounding.matrices import RoundingError
from mxtile.recipes.written import name_some

log = logging.getLogger(__name__)


def report_duration(jobs: Sequence[Job], threads: int) -> None:
    """Logs calibration's estimated duration. Called before the download, while stopping costs nothing."""
    if (tensors := to_calibrate(jobs)) and (job := jobs[0]).texts:
        surveyed, tuned = any(each.is_surveyed for each in jobs), sum(each.is_coarse for each in jobs)
        seconds = calibration_seconds(job.planner.model, tensors, job.texts, threads, surveyed=surveyed, tuned=tuned)
        log.info(
            "Calibrating on %d tokens takes about %s with %s. --calibration none is quick, but less accurate",
            *(job.texts.tokens, rough_duration(seconds), f"{threads} thread{'s' * (threads > 1)}"),
        )


def report_saved_work(output: Path) -> None:
    for folder in saved_folders(output):
        log.info(
            "%s still holds %.0f MB of a stopped calibration, whose command goes on from there. "
            "Delete that folder if you do not need it",
            *(folder, saved_bytes(folder) / 1e6),
        )


def report_uncalibrated(plan: Plan, method: Method) -> None:
    if not method.tokens and any(tensor.needs_calibration for tensor in plan.tensors):
        log.info(
            "Not calibrated: what was rounded has no error feedback and no input scales. --calibration self adds both"
        )


def report_vanished(plan: Plan, errors: Mapping[str, RoundingError]) -> None:
    for tensor in plan.tensors:
        if 2 * (count := errors.get(tensor.name, RoundingError()).vanished) > tensor.weights:
            log.warning(
                "%d%% of %s rounds to zero, as its weights lie outside the range of %s. "
                "Give it a format with a wider one, as with --set %s=mxfp6",
                *(100 * count // tensor.weights, tensor.name, tensor.format.name, tensor.name),
            )


def report_too_large(found: Collection[tuple[str, str]]) -> None:
    for name, format in sorted(found):
        log.warning("%s holds weights too large for %s, so it gets one of its other formats", name, format)


def report_fallbacks(found: Fallbacks) -> None:
    def count_experts(by_tensor: Mapping[str, list[int]]) -> int:
        return len({(name.rsplit(".", 2)[0], expert) for name, experts in by_tensor.items() for expert in experts})

    for experts, how in (
        (found.unreached_experts, "no token"),
        (found.seldom_reached_experts, f"under {FEW_TOKENS} tokens"),
    ):
        if experts:
            log.info(
                "%d of the experts got %s (in %s), so they lean on their layers. More --calibration-tokens helps",
                *(count_experts(experts), how, name_some(sorted(experts))),
            )
    if found.dead_channels:
        count, names = sum(found.dead_channels.values()), name_some(sorted(found.dead_channels))
        log.info(
            "The inputs of %d columns were never active (in %s), so those are rounded without feedback", count, names
        )
    if found.singular:
        log.warning(
            "%s: the statistics are singular, so some weights are rounded without feedback", name_some(found.singular)
        )
