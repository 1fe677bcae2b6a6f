"""An earlier run's JSON, to hold new results against."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from mxtile.formats import limits
from mxtile.formats.errors import MxtileError
from mxtile.formats.text import parse_json, read_text
from mxtile.native.topology import cpu_name
from mxtile.runtime.benchmark.ratios import unpaired_ratio
from mxtile.runtime.benchmark.results import Comparison, Result, Setup
from mxtile.runtime.benchmark.workloads import Workload

STREAMING = ("cache_mb", "io_threads", "overlap", "drop_cold_experts")
SETTINGS = (
    "backend",
    "threads",
    "batch_size",
    "prefetch",
    "step",
    "speculation",
    "prompt_hash",
    "activations",
    *STREAMING,
)

log = logging.getLogger(__name__)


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
                record["model"], record["samples"] = Path(record["model"]), [float(x) for x in record["samples"]]
                if not record["samples"] or not all(math.isfinite(rate) and rate > 0 for rate in record["samples"]):
                    raise ValueError
            cpu = report.get("machine", {}).get("cpu")
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, MxtileError) as error:
            raise MxtileError(f"{path} is not a report of `mxtile bench --json`") from error
        if cpu not in (None, cpu_name()):
            log.warning("%s was measured on %s, and this is %s", path, cpu, cpu_name())

    def _samples(self, setup: Setup, test: Workload) -> list[float] | None:
        """Those of the same test and settings, for the same path or else the only file of that name."""
        alike = [
            record
            for record in self._records
            if (record.get("test"), record.get("depth", 0)) == (test.name, test.depth)
            and all(record.get(key, getattr(setup, key)) == getattr(setup, key) for key in SETTINGS)
            and record["model"].name == Path(setup.model).name
        ]
        same = [record for record in alike if record["model"] == Path(setup.model)]
        return (same or alike)[0]["samples"] if same or len(alike) == 1 else None

    def require(self, planned: Sequence[tuple[Setup, Workload]], is_gate: bool) -> None:
        """A gate needs a figure for every test, or it could pass having compared nothing."""
        for setup, test in planned:
            if self._samples(setup, test) is None:
                settings = ", ".join(
                    f"{key} {getattr(setup, key)}" for key in SETTINGS if getattr(setup, key) is not None
                )
                problem = f"{self._path} has no {test.label} of {setup.model} with {settings}"
                if is_gate:
                    raise MxtileError(f"{problem}. Measure the baseline with the same options")
                log.warning("%s", problem)

    def compare(self, results: Sequence[Result]) -> list[Comparison]:
        return [
            Comparison(result, None, unpaired_ratio(result.rates, earlier))
            for result in results
            if not result.setup.peer and not result.fault and (earlier := self._samples(result.setup, result.workload))
        ]
