"""`mxtile bench`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mxtile.cli import options, output
from mxtile.cli.bench_lists import chosen_settings, chosen_tests, parse_shapes
from mxtile.cli.bench_serving import served_tests, server_command
from mxtile.cli.engine_options import with_engine_options
from mxtile.cli.options import Style, Words, split_words
from mxtile.formats.limits import DEFAULT_BATCH
from mxtile.formats.text import read_blocks, without_last_line_feed
from mxtile.runtime.engine_options import EngineOptions
from mxtile.system.errors import MxtileError

if TYPE_CHECKING:
    from mxtile.runtime.benchmark.report import Report


def _refuse(is_given: bool, flag: str, excluded: dict[str, object], dependent: dict[str, object]) -> None:
    for other, value in (excluded if is_given else dependent).items():
        if value:
            raise typer.BadParameter(f"{flag} takes no {other}" if is_given else f"{other} needs {flag}")


def _check_plot(path: Path, inputs: Sequence[Path], force: bool) -> None:
    from mxtile.cli.plots import check_plot
    from mxtile.system.output_file import check_output

    check_plot(path)
    check_output(path, force=force, flag="--plot", inputs=inputs)


def _show(report: "Report", style: Style, plot: Path | None, force: bool) -> None:
    from mxtile.cli import bench_report
    from mxtile.cli.plots import Bar, plot_rates
    from mxtile.system.cpu_info import cpu_name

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


def _check_results(report: "Report", fail_below: float | None) -> None:
    from mxtile.cli.bench_report import namer

    name = namer(report.results)
    if faults := dict.fromkeys(f"{name(r.setup)}: {r.fault}" for r in report.results if r.fault):
        raise MxtileError("these figures are void, because the results are wrong:\n" + "\n".join(faults))
    for c in report.comparisons:
        found = f"{name(c.result.setup)}: {c.result.workload.label} is {c.ratio.value:.3f} of the baseline"
        found += " (95% interval {:.3f} to {:.3f})".format(*c.ratio.interval) if c.ratio.interval else ""
        if c.gate == "failed":
            output.notice(f"{found}, which is below --fail-below {fail_below:g}")
        elif c.gate == "undecided":
            output.notice(
                f"{found}. After {len(c.result.samples)} runs that is not shown to be under {fail_below:g}, so it "
                "passes. A baseline with more repetitions (-r) narrows the interval"
            )
    if any(c.gate == "failed" for c in report.comparisons):
        raise typer.Exit(options.GATE_MISSED)


@with_engine_options
def command(
    engines: list[EngineOptions],
    models: options.Models = None,
    prompts: Annotated[
        Words,
        typer.Option(
            "--n-prompt",
            "-p",
            metavar="N,...",
            help="Prompt lengths; 0 for none. Default: 512; 128 for kernels; 512,4096 for servers.",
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
        typer.Option("--peer", metavar="COMMAND", help='Compare with "llama-bench -m FILE". Repeatable.'),
    ] = None,
    steps: Annotated[
        Words, typer.Option("--step", metavar="N,...", help="Tokens in each pass of tg, as in speculation. Default: 1.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", metavar="FILE", help="Time a greedy reply to this prompt, in place of pp and tg."),
    ] = None,
    specs: Annotated[
        Words,
        typer.Option(
            "--spec", metavar="METHOD,...", help="With -f or --serve: off, ngram, mtp or a draft model's GGUF."
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check/--no-check", help="Compare some logits with the scalar back end's first.")
    ] = True,
    profile: Annotated[bool, typer.Option("--profile", help="Split a token's time by op.")] = False,
    kernels: Annotated[bool, typer.Option("--kernels", help="Time single matrix products, not models.")] = False,
    only: Annotated[
        Words,
        typer.Option("--only", metavar="FORMAT,...", help="With --kernels: the formats, such as nvfp4 or mxfp6-cpu."),
    ] = None,
    shapes: Annotated[
        Words, typer.Option("--shape", metavar="ROWSxCOLUMNS,...", help="With --kernels: the matrix shapes.")
    ] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Time servers, with several clients at once.")] = False,
    urls: Annotated[
        list[str] | None,
        typer.Option("--url", metavar="URL", help="With --serve: a running server with OpenAI's API. Repeatable."),
    ] = None,
    clients: Annotated[
        Words, typer.Option("--clients", metavar="N,...", help="With --serve: requests at once. Default: 1,4,16.")
    ] = None,
    key: Annotated[
        str | None, typer.Option("--api-key", metavar="KEY", help="With --serve: the key to send to each --url.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option("--baseline", metavar="OLD.json", help="Compare with an earlier run's --json.")
    ] = None,
    fail_below: Annotated[
        float | None,
        typer.Option(
            "--fail-below", min=0, metavar="X", help="Exit with status 3 if significantly below X times the baseline."
        ),
    ] = None,
    style: options.Format = None,
    plot: options.Plot = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Measure prefill (pp) and decoding (tg) in tokens per second.

    The tests are those of llama-bench. Runs of the files, settings and peers alternate, and are compared in pairs.

    \b
    Examples:
      mxtile bench smol-mxfp6.gguf smol-nvfp4.gguf -p 512,2048 -n 128 --format md
      mxtile bench smol.gguf --peer "llama-bench -m smol-Q6_K.gguf" -t 4,8
      mxtile bench smol.gguf --baseline old.json --fail-below 0.95
      mxtile bench smol.gguf -f prompt.txt --spec off,ngram
      mxtile bench smol.gguf --serve --url http://127.0.0.1:8081 --clients 1,4
      mxtile bench --kernels --only mxfp6
    """
    style = options.chosen_style(style, as_json)
    is_batched = any(engine.batch != DEFAULT_BATCH for engine in engines)
    is_cached = any(engine.cache_type != "f16" for engine in engines)
    for_random = {"--peer": peers, "--profile": profile, "-d": depths, "--step": steps}
    _refuse(
        kernels,
        "--kernels",
        {
            "MODEL.gguf": models,
            "-b": is_batched,
            "-f": file,
            "--moe-stream": engines[0].streaming,
            "--cache-type": is_cached,
            **for_random,
        },
        {"--only": only, "--shape": shapes},
    )
    _refuse(file is not None, "-f", {"-p": prompts, **for_random}, {"--spec": specs and not serve})
    for_servers: dict[str, object] = {"--url": urls, "--clients": clients, "--api-key": key}
    _refuse(serve, "--serve", {"--kernels": kernels, "-f": file, **for_random}, for_servers)
    if not (kernels or models or urls):
        raise typer.BadParameter("name at least one MODEL.gguf, or ask for --kernels")
    if fail_below is not None and (baseline is None or math.isnan(fail_below)):
        raise typer.BadParameter("--fail-below needs a number, and --baseline")
    if profile and style is Style.CSV:
        raise typer.BadParameter("CSV has no room for --profile; choose another --format")

    from mxtile.runtime.benchmark.baseline import Baseline
    from mxtile.runtime.benchmark.kernels import SHAPES, matrix_sets
    from mxtile.runtime.benchmark.report import Benchmark

    if serve:
        tests = served_tests(prompts, generations, clients)
    else:
        tests = chosen_tests(prompts, generations, depths, kernels, file is not None)
    settings = chosen_settings(engines, steps, specs, models or (), profile)
    prompt = without_last_line_feed(read_blocks(file)) if file else None
    sets = matrix_sets(split_words(only), parse_shapes(shapes) or SHAPES) if kernels else []
    earlier = Baseline(baseline) if baseline else None
    if plot:
        _check_plot(plot, [*(models or ()), *filter(None, (baseline, file))], force)
    with output.progress_bar("Measuring") as progress:
        benchmark = Benchmark(settings, tests, repetitions, earlier, fail_below, progress)
        if kernels:
            report = benchmark.of_kernels(sets)
        elif serve:
            report = benchmark.of_servers(models or (), list(dict.fromkeys(urls or ())), key, server_command)
        else:
            report = benchmark.of_models(models or (), peers or (), prompt=prompt, check=check, profile=profile)
    _show(report, style, plot, force)
    _check_results(report, fail_below)
