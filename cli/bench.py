"""`mxtile bench`."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mxtile.cli import completion, options, output, streaming
from mxtile.cli.options import Style
from mxtile.formats.errors import MxtileError
from mxtile.formats.text import read_text
from mxtile.native.threads import MOST_THREADS
from mxtile.runtime.streaming.settings import Streaming

if TYPE_CHECKING:
    from mxtile.runtime.benchmark.models import Setting
    from mxtile.runtime.benchmark.report import Report
    from mxtile.runtime.benchmark.workloads import Workload

Words = list[str] | None
"""Each of them may be several, with commas between."""


def _words(given: Words) -> list[str]:
    return list(dict.fromkeys(word.strip() for part in given or () for word in part.split(",")))


def _counts(given: Words, default: int, flag: str, least: int = 0, most: int = 999_999_999) -> list[int]:
    words = _words(given) or [str(default)]
    if not all(word.isdecimal() and len(word) < 10 and least <= int(word) <= most for word in words):
        problem = f"{','.join(words)!r} is not a list of counts from {least} to {most}, with commas between"
        raise typer.BadParameter(problem, param_hint=flag)
    return list(dict.fromkeys(map(int, words)))


def _shapes(given: Words) -> list[tuple[int, int]]:
    found = [re.fullmatch(r"(\d{1,7})x(\d{1,7})", word) for word in _words(given)]
    if not all(found):
        raise typer.BadParameter("a shape is rows and columns, as in 4096x14336", param_hint="--shape")
    return [(int(match[1]), int(match[2])) for match in found if match]


def _choices(given: Words, known: Sequence[str], flag: str) -> list[str]:
    if unknown := [word for word in _words(given) if word not in known]:
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}", param_hint=flag)
    return list(dict.fromkeys(_words(given))) or ["auto"]


def _settings(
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
    """Every combination. Without models it is for kernels, and the default is every CPU target."""
    from mxtile.native.backends import CpuBackend, select_backend, single_target_backends
    from mxtile.runtime.benchmark.models import Setting
    from mxtile.runtime.model import Model
    from mxtile.runtime.speculation.method import Method

    backend_names = _choices(names, options.BACKEND_NAMES, "--backend")
    narrowings = [options.narrowing(name) for name in _choices(activations, options.ACTIVATION_NAMES, "--activations")]
    sizes = _counts(batches, 512, "-b", 1, options.LARGEST_BATCH)
    spec_names = _words(specs) or ["off"]
    lists = (
        _counts(threads, options.thread_count(None), "-t", 1, MOST_THREADS),
        sizes,
        _counts(prefetches, options.DEFAULT_PREFETCH, "--prefetch", 0, options.FARTHEST_PREFETCH),
        _counts(steps, 1, "--step", 1, min(1 + options.LONGEST_DRAFT, *sizes)),
        spec_names,
        streams,
    )
    streaming.require_lone_tokens(streams, "--step", lists[3] != [1])
    streaming.require_lone_tokens(streams, "--spec", spec_names != ["off"])
    if not models and not names:
        backend_names = [
            one.name for one in single_target_backends() if isinstance(one, CpuBackend) and not one.obstacle()
        ]
    methods = [Method(spec, model) for model in map(Model.load, models) for spec in spec_names]
    programs = [program for method in methods for program in method.programs]
    chosen = {}
    for name, narrowing in itertools.product(backend_names, narrowings):
        backend = select_backend(name, narrowing=narrowing, streaming=any(streams), programs=programs)
        chosen[backend.name, narrowing] = backend
    return [
        Setting(backend, *values, narrowing)
        for (_, narrowing), backend in chosen.items()
        for values in itertools.product(*lists)
    ]


def _refuse(is_given: bool, flag: str, excluded: dict[str, object], dependent: dict[str, object]) -> None:
    for other, value in (excluded if is_given else dependent).items():
        if value:
            raise typer.BadParameter(f"{flag} takes no {other}" if is_given else f"{other} needs {flag}")


def _tests(prompts: Words, generations: Words, depths: Words, kernels: bool, replies: bool) -> list["Workload"]:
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


def _check_plot(path: Path, inputs: Sequence[Path], force: bool) -> None:
    from mxtile.cli.plots import check_plot
    from mxtile.formats.output_file import check_output

    check_plot(path)
    check_output(path, force=force, flag="--plot", inputs=inputs)


def _show(report: "Report", style: Style, plot: Path | None, force: bool) -> None:
    from mxtile.cli import bench_report
    from mxtile.cli.plots import Bar, plot_rates
    from mxtile.native.topology import cpu_name

    if style is Style.JSON:
        bench_report.print_json(report)
    elif style is Style.CSV:
        bench_report.print_csv(report)
    else:
        bench_report.print_tables(report, style is Style.MARKDOWN)
    if plot:
        name = bench_report.namer(report.results)
        bars = [Bar(r.workload.label, name(r.setup), [] if r.fault else r.rates) for r in report.results]
        plot_rates(plot, bars, cpu_name(), force)


def _judge(report: "Report", fail_below: float | None) -> None:
    from mxtile.cli.bench_report import namer

    name = namer(report.results)
    if faults := dict.fromkeys(f"{name(r.setup)}: {r.fault}" for r in report.results if r.fault):
        raise MxtileError("these figures are void, because the results are wrong:\n" + "\n".join(faults))
    missed = [c for c in report.comparisons if not c.other and fail_below is not None and c.ratio.value < fail_below]
    for c in missed:
        output.notice(
            f"{name(c.result.setup)}: {c.result.workload.label} is {c.ratio.value:.3f} of the baseline, "
            f"which is below --fail-below {fail_below:g}"
        )
    if missed:
        raise typer.Exit(options.GATE_MISSED)


def command(
    models: Annotated[
        list[Path] | None, typer.Argument(metavar="MODEL.gguf...", help="The files to measure.", show_default=False)
    ] = None,
    prompts: Annotated[
        Words,
        typer.Option(
            "--n-prompt", "-p", metavar="N,...", help="Prompt lengths; 0 for none. Default: 512, or 128 for kernels."
        ),
    ] = None,
    generations: Annotated[
        Words, typer.Option("--n-gen", "-n", metavar="N,...", help="Tokens to decode; 0 for none. Default: 128.")
    ] = None,
    depths: Annotated[
        Words, typer.Option("--n-depth", "-d", metavar="N,...", help="Tokens already in the context. Default: 0.")
    ] = None,
    repetitions: Annotated[
        int, typer.Option("--repetitions", "-r", min=1, metavar="N", help="Timed runs of each test, after a warm-up.")
    ] = 5,
    peers: Annotated[
        list[str] | None,
        typer.Option("--peer", metavar="COMMAND", help='Take turns with "llama-bench -m FILE". Repeatable.'),
    ] = None,
    backend_names: Annotated[
        Words,
        typer.Option(
            "--backend",
            metavar="NAME,...",
            autocompletion=completion.comma_list(*options.BACKEND_NAMES),
            help="auto, or names from `mxtile backends`.",
        ),
    ] = None,
    activations: Annotated[
        Words, typer.Option("--activations", metavar="TYPE,...", help=options.ACTIVATIONS_HELP)
    ] = None,
    threads: Annotated[
        Words, typer.Option("--threads", "-t", metavar="N,...", help="Thread counts. Default: about one for each core.")
    ] = None,
    batches: Annotated[
        Words, typer.Option("--batch-size", "-b", metavar="N,...", help="Prompt tokens per forward pass. Default: 512.")
    ] = None,
    prefetches: Annotated[
        Words,
        typer.Option(
            "--prefetch", metavar="BYTES,...", help=f"{options.PREFETCH_HELP} Default: {options.DEFAULT_PREFETCH}."
        ),
    ] = None,
    steps: Annotated[
        Words, typer.Option("--step", metavar="N,...", help="Tokens in each pass of tg, as in speculation. Default: 1.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", metavar="FILE", help="Time a greedy reply to this prompt, in place of pp and tg."),
    ] = None,
    specs: Annotated[
        Words, typer.Option("--spec", metavar="METHOD,...", help="With -f: off, ngram, mtp or a draft model's GGUF.")
    ] = None,
    moe_stream: streaming.MoeStream = False,
    caches: Annotated[
        Words, typer.Option("--cache-mb", metavar="N|auto,...", help=streaming.HELP["--cache-mb"])
    ] = None,
    lanes: Annotated[Words, typer.Option("--io-threads", metavar="N,...", help=streaming.HELP["--io-threads"])] = None,
    overlaps: Annotated[
        list[bool] | None,
        typer.Option(
            "--overlap/--no-overlap",
            help="Compute cached experts while others are read. Give both to compare.",
            show_default=False,
        ),
    ] = None,
    droppings: Annotated[
        Words, typer.Option("--drop-cold-experts", metavar="X,...", help=streaming.HELP["--drop-cold-experts"])
    ] = None,
    check: Annotated[
        bool, typer.Option("--check/--no-check", help="Compare some logits with the scalar back end's first.")
    ] = True,
    profile: Annotated[bool, typer.Option("--profile", help="Split a token's time by op.")] = False,
    kernels: Annotated[bool, typer.Option("--kernels", help="Time single matrix products, not models.")] = False,
    only: Annotated[
        Words, typer.Option("--only", metavar="FORMAT,...", help="With --kernels: such as nvfp4 or mxfp6-cpu.")
    ] = None,
    shapes: Annotated[
        Words, typer.Option("--shape", metavar="ROWSxCOLUMNS,...", help="With --kernels: other matrices.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option("--baseline", metavar="OLD.json", help="Compare with an earlier run's --json.")
    ] = None,
    fail_below: Annotated[
        float | None,
        typer.Option("--fail-below", min=0, metavar="X", help="Exit with status 3 under X times the baseline."),
    ] = None,
    style: options.Format = None,
    plot: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Draw the rates: .png, .svg or .pdf.")
    ] = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Measure prefill (pp) and decoding (tg) in tokens per second.

    The tests are those of llama-bench. Files, settings and peers take turns, and are compared run by run.

    \b
    Examples:
      mxtile bench smol-mxfp6.gguf smol-nvfp4.gguf -p 512,2048 -n 128 --format md
      mxtile bench smol.gguf --peer "llama-bench -m smol-Q6_K.gguf" -t 4,8
      mxtile bench smol.gguf --baseline old.json --fail-below 0.95
      mxtile bench smol.gguf -f prompt.txt --spec off,ngram
      mxtile bench --kernels --only mxfp6
    """
    style = options.chosen_style(style, as_json)
    for_random = {"--peer": peers, "--profile": profile, "-d": depths, "--step": steps}
    _refuse(
        kernels,
        "--kernels",
        {"MODEL.gguf": models, "-b": batches, "-f": file, "--moe-stream": moe_stream, **for_random},
        {"--only": only, "--shape": shapes},
    )
    _refuse(file is not None, "-f", {"-p": prompts, **for_random}, {"--spec": specs})
    if not kernels and not models:
        raise typer.BadParameter("name at least one MODEL.gguf, or ask for --kernels")
    if fail_below is not None and (baseline is None or math.isnan(fail_below)):
        raise typer.BadParameter("--fail-below needs a number, and --baseline")
    if profile and style is Style.CSV:
        raise typer.BadParameter("CSV has no room for --profile; choose another --format")

    from mxtile.runtime.benchmark.baseline import Baseline
    from mxtile.runtime.benchmark.kernels import SHAPES, matrix_sets
    from mxtile.runtime.benchmark.report import Benchmark

    tests = _tests(prompts, generations, depths, kernels, file is not None)
    streams = streaming.combinations(moe_stream, _words(caches), _words(lanes), overlaps or (), _words(droppings))
    settings = _settings(backend_names, threads, batches, prefetches, steps, specs, streams, activations, models or ())
    prompt = read_text(file).removesuffix("\n") if file else None
    sets = matrix_sets(_words(only), _shapes(shapes) or SHAPES) if kernels else []
    earlier = Baseline(baseline) if baseline else None
    if plot:
        _check_plot(plot, [*(models or ()), *filter(None, (baseline, file))], force)
    with output.progress_bar("Measuring") as progress:
        benchmark = Benchmark(settings, tests, repetitions, earlier, fail_below is not None, progress)
        if kernels:
            report = benchmark.of_kernels(sets)
        else:
            report = benchmark.of_models(models or (), peers or (), prompt=prompt, check=check, profile=profile)
    _show(report, style, plot, force)
    _judge(report, fail_below)
