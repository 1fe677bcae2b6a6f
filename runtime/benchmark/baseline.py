"""An earlier run's JSON report, to compare new results with."""

import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from mxtile.formats import limits
from mxtile.formats.text import parse_json, read_text
from mxtile.native.cpu.read_pattern import READ_PATTERNS
from mxtile.runtime.benchmark.machine import Peaks, median_peaks
from mxtile.runtime.benchmark.ratios import Ratio, unpaired_ratio
from mxtile.runtime.benchmark.results import SETTINGS, Comparison, Result, Setup
from mxtile.runtime.benchmark.workloads import Workload
from mxtile.system.cpu_info import cpu_name
from mxtile.system.errors import MxtileError

STREAMING = ("cache_mb", "io_threads", "overlap", "drop_cold_experts")
MATCHED = (*SETTINGS, "prompt_hash")
"""The fields in which a result and its baseline have to agree."""

Record = dict[str, Any]

log = logging.getLogger(__name__)


def _rate(value: Any) -> float:
    if not 0 < (rate := float(value)) < math.inf:
        raise ValueError
    return rate


def _agree(key: str, recorded: object, wanted: object) -> bool:
    """The prefetch distances that `auto` picks count as one, as the baseline may be from another kind of CPU."""
    automatic = [pattern.prefetch for pattern in READ_PATTERNS]
    return recorded == wanted or (key == "prefetch" and recorded in automatic and wanted in automatic)


class Baseline:
    def __init__(self, path: Path) -> None:
        self._path = path
        text = read_text(path, limits.JSON_BYTES)
        try:
            report = parse_json(text, path)
            self._records = [
                dict.fromkeys(STREAMING) | record
                for record in report["results"]
                if not record.get("peer") and not record.get("fault")
            ]
            for record in self._records:
                record["model"], record["samples"] = Path(record["model"]), list(map(_rate, record["samples"]))
                if not record["samples"]:
                    raise ValueError
            machine = report.get("machine", {})
            cpu, names = machine.get("cpu"), [field.name for field in fields(Peaks)]
            self._peaks = {p["threads"]: Peaks(*(_rate(p[name]) for name in names)) for p in machine.get("peaks", ())}
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, MxtileError) as error:
            raise MxtileError(f"{path} is not a report of `mxtile bench --json`") from error
        if cpu not in (None, cpu_name()):
            log.warning("%s was measured on %s, and this is %s", path, cpu, cpu_name())

    def _matches(self, setup: Setup, test: Workload) -> list[Record]:
        """The records of the same test and settings: for the same path, else the same name, else the same model.

        A model is known by its shapes, so a baseline applies to its next build, whatever that is called. A report that
        gives no shapes may be of any model.
        """
        unstated = {"cache_type": setup.cache_type and "f16"}
        alike = [
            record
            for record in self._records
            if (record.get("test"), record.get("depth", 0)) == (test.name, test.depth)
            and all(
                _agree(key, (unstated | record).get(key, getattr(setup, key)), getattr(setup, key)) for key in MATCHED
            )
        ]
        found = [record for record in alike if record["model"].name == Path(setup.model).name]
        if not found and setup.shape_hash:
            found = [record for record in alike if record.get("shape_hash", setup.shape_hash) == setup.shape_hash]
        for key, wanted in (
            ("model", Path(setup.model)),
            ("format", setup.format),
            ("layout", setup.layout),
            ("prefetch", setup.prefetch),
        ):
            found = [record for record in found if record.get(key) == wanted] or found
        return list({record["model"]: record for record in found}.values())

    def require(self, setups: Sequence[Setup], tests: Sequence[Workload], is_gate: bool) -> None:
        """Checks that each test has one baseline record. A gate insists, or it could pass having compared nothing."""
        for setup, test in itertools.product(setups, tests):
            if len(found := self._matches(setup, test)) == 1:
                continue
            settings = ", ".join(f"{key} {getattr(setup, key)}" for key in MATCHED if getattr(setup, key) is not None)
            problem = f"{self._path} has no {test.label} of {setup.model} with {settings}"
            remedy = "Measure the baseline with the same model and options"
            if found:
                problem = f"{self._path} has both {found[0]['model']} and {found[1]['model']} for {setup.model}"
                remedy = "Give the file one of those names, or measure a baseline of one"
            if is_gate:
                raise MxtileError(f"{problem}. {remedy}")
            log.warning("%s", problem)

    def _slowdown(self, result: Result) -> float:
        """How much slower the machine itself is now, at the limit that binds this test. At least 1."""
        if result.work is None or (then := self._peaks.get(result.setup.threads)) is None:
            return 1.0
        before, now = (max(p.least_seconds(result.work).values()) for p in (then, median_peaks(result.peaks)))
        return max(now / before, 1.0)

    def compare(self, result: Result) -> Comparison | None:
        """Compares with the baseline. The interval's top is raised to allow for the machine itself being slower now."""
        if result.setup.peer or result.fault or len(found := self._matches(result.setup, result.workload)) != 1:
            return None
        ratio = unpaired_ratio(result.rates, found[0]["samples"])
        if ratio.interval:
            ratio = Ratio(ratio.value, (ratio.interval[0], ratio.interval[1] * self._slowdown(result)))
        return Comparison(result, None, ratio)
