"""Expands the comma-separated options of `bench` into the settings and tests that it runs."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from mxtile.cli.engine_options import require_single_token_decode
from mxtile.cli.options import LONGEST_DRAFT, Words, split_words, whole_number
from mxtile.formats import limits
from mxtile.runtime.engine_options import EngineOptions

if TYPE_CHECKING:
    from mxtile.runtime.benchmark.models import Setting
    from mxtile.runtime.benchmark.workloads import Workload


def counts(given: Words, default: int | str, flag: str, least: int = 0, most: int = 999_999_999) -> list[int]:
    return list(dict.fromkeys(map(whole_number(least, most, flag), split_words(given or [str(default)]))))


def parse_shapes(given: Words) -> list[tuple[int, int]]:
    found = [re.fullmatch(r"(\d{1,7})x(\d{1,7})", word) for word in split_words(given)]
    if not all(found):
        raise typer.BadParameter("a shape is rows and columns, as in 4096x14336", param_hint="--shape")
    return [(int(match[1]), int(match[2])) for match in found if match]


def chosen_settings(
    engines: Sequence[EngineOptions], steps: Words, specs: Words, models: Sequence[Path], profile: bool
) -> list["Setting"]:
    """Every combination of the options. Kernel benchmarks (no `models`) default to every CPU target."""
    from mxtile.native.backends import single_target_backends
    from mxtile.runtime.benchmark.models import Setting
    from mxtile.runtime.model import Model
    from mxtile.runtime.speculation.method import Method

    step_counts = counts(steps, 1, "--step", 1, min(1 + LONGEST_DRAFT, *(engine.batch for engine in engines)))
    spec_names = split_words(specs) or ["off"]
    require_single_token_decode(engines, "--step", step_counts != [1])
    require_single_token_decode(engines, "--spec", spec_names != ["off"])
    if not models and not engines[0].backend_name:
        names = [backend.name for backend in single_target_backends() if backend.is_cpu and not backend.obstacle()]
        engines = [replace(engine, backend_name=name) for name in names for engine in engines]
    methods = [Method(spec, model) for model in map(Model.load, models) for spec in spec_names]
    threads = max(engine.threads for engine in engines)
    programs = [program for method in methods for program in method.programs(threads, keep=False)]
    streams = dict.fromkeys(engine.streaming for engine in engines)
    backends = {  # Only a CPU can time single ops.
        engine: replace(engine, gpu_layers=0 if profile else engine.gpu_layers).select_backend(programs)
        for engine in dict.fromkeys(replace(engine, streaming=None) for engine in engines)
    }
    settings = (
        Setting(
            **vars(replace(engine, backend_name=None, streaming=stream)),
            backend=backends[engine],
            step=step,
            speculation=spec,
        )
        for engine, step, spec, stream in itertools.product(backends, step_counts, spec_names, streams)
    )
    return list(dict.fromkeys(settings))


def chosen_tests(prompts: Words, generations: Words, depths: Words, kernels: bool, replies: bool) -> list["Workload"]:
    from mxtile.runtime.benchmark.workloads import Workload, workloads

    if replies:
        return [Workload("gen", count) for count in counts(generations, 128, "-n", 1)]
    lengths = counts(prompts, 128, "-p", 0, limits.BATCH.most) if kernels else counts(prompts, 512, "-p")
    steps = counts(generations, 1 if kernels else 128, "-n")
    if kernels and max(steps) > 1:
        raise typer.BadParameter("a kernel decodes one token, so give 1, or 0 for no such test", param_hint="-n")
    if not (tests := workloads(lengths, steps, counts(depths, 0, "-d"))):
        raise typer.BadParameter("with -p 0 and -n 0 there is nothing to measure")
    return tests
