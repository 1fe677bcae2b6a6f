"""Expands the comma-separated options of `bench` into the settings and tests that it runs."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from mxtile.cli import options, streaming
from mxtile.runtime.streaming.settings import Streaming
from mxtile.system.threads import MOST_THREADS

if TYPE_CHECKING:
    from mxtile.runtime.benchmark.models import Setting
    from mxtile.runtime.benchmark.workloads import Workload

Words = list[str] | None
"""The values of a repeatable option, each of which may be a comma-separated list."""


def split_words(given: Words) -> list[str]:
    return list(dict.fromkeys(word.strip() for part in given or () for word in part.split(",")))


def _counts(given: Words, default: int, flag: str, least: int = 0, most: int = 999_999_999) -> list[int]:
    words = split_words(given) or [str(default)]
    if not all(word.isdecimal() and len(word) < 10 and least <= int(word) <= most for word in words):
        problem = f"{','.join(words)!r} is not a list of counts from {least} to {most}, with commas between"
        raise typer.BadParameter(problem, param_hint=flag)
    return list(dict.fromkeys(map(int, words)))


def parse_shapes(given: Words) -> list[tuple[int, int]]:
    found = [re.fullmatch(r"(\d{1,7})x(\d{1,7})", word) for word in split_words(given)]
    if not all(found):
        raise typer.BadParameter("a shape is rows and columns, as in 4096x14336", param_hint="--shape")
    return [(int(match[1]), int(match[2])) for match in found if match]


def _choices(given: Words, known: Sequence[str], flag: str) -> list[str]:
    if unknown := [word for word in split_words(given) if word not in known]:
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}", param_hint=flag)
    return list(dict.fromkeys(split_words(given))) or ["auto"]


def chosen_settings(
    names: Words,
    threads: Words,
    batches: Words,
    prefetches: Words,
    steps: Words,
    specs: Words,
    streams: Sequence[Streaming | None],
    activations: Words,
    models: Sequence[Path],
) -> list["Setting"]:
    """Every combination of the options. Kernel benchmarks (no `models`) default to every CPU target."""
    from mxtile.native.backends import CpuBackend, select_backend, single_target_backends
    from mxtile.runtime.benchmark.models import Setting
    from mxtile.runtime.model import Model
    from mxtile.runtime.speculation.method import Method

    backend_names = _choices(names, options.BACKEND_NAMES, "--backend")
    activation_dtypes = [
        options.activation_dtype(name) for name in _choices(activations, options.ACTIVATION_NAMES, "--activations")
    ]
    sizes = _counts(batches, 512, "-b", 1, options.LARGEST_BATCH)
    spec_names = split_words(specs) or ["off"]
    lists = (
        _counts(threads, options.thread_count(None), "-t", 1, MOST_THREADS),
        sizes,
        _counts(prefetches, options.DEFAULT_PREFETCH, "--prefetch", 0, options.FARTHEST_PREFETCH),
        _counts(steps, 1, "--step", 1, min(1 + options.LONGEST_DRAFT, *sizes)),
        spec_names,
        streams,
    )
    streaming.require_single_token_decode(streams, "--step", lists[3] != [1])
    streaming.require_single_token_decode(streams, "--spec", spec_names != ["off"])
    if not models and not names:
        backend_names = [
            one.name for one in single_target_backends() if isinstance(one, CpuBackend) and not one.obstacle()
        ]
    methods = [Method(spec, model) for model in map(Model.load, models) for spec in spec_names]
    programs = [program for method in methods for program in method.programs]
    chosen = {}
    for name, activation_dtype in itertools.product(backend_names, activation_dtypes):
        backend = select_backend(name, activation_dtype=activation_dtype, streaming=any(streams), programs=programs)
        chosen[backend.name, activation_dtype] = backend
    return [
        Setting(backend, *values, activation_dtype)
        for (_, activation_dtype), backend in chosen.items()
        for values in itertools.product(*lists)
    ]


def chosen_tests(prompts: Words, generations: Words, depths: Words, kernels: bool, replies: bool) -> list["Workload"]:
    from mxtile.runtime.benchmark.workloads import Workload, workloads

    if replies:
        return [Workload("gen", count) for count in _counts(generations, 128, "-n", 1)]
    lengths = _counts(prompts, 128, "-p", 0, options.LARGEST_BATCH) if kernels else _counts(prompts, 512, "-p")
    steps = _counts(generations, 1 if kernels else 128, "-n")
    if kernels and max(steps) > 1:
        raise typer.BadParameter("a kernel decodes one token, so give 1, or 0 for no such test", param_hint="-n")
    if not (tests := workloads(lengths, steps, _counts(depths, 0, "-d"))):
        raise typer.BadParameter("with -p 0 and -n 0 there is nothing to measure")
    return tests
