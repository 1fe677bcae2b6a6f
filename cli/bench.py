"""`mxtile bench`."""

import enum
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mxtile.cli import options, output

if TYPE_CHECKING:
    from mxtile.runtime.benchmark import Result


class Style(enum.StrEnum):
    TABLE = "table"
    MARKDOWN = "md"
    CSV = "csv"
    JSON = "json"


def _counts(given: Sequence[str] | None, default: int, flag: str) -> list[int]:
    words = [word.strip() for part in given or [str(default)] for word in part.split(",")]
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise typer.BadParameter(f"{','.join(words)!r} is not a list of counts such as 512,4096", param_hint=flag)
    return [int(word) for word in words]


def _render(results: Sequence["Result"], style: Style, backend: str, threads: int, batch: int) -> None:
    records = [
        {
            "model": str(result.model),
            "test": result.workload.name,
            "depth": result.workload.depth,
            "backend": backend,
            "threads": threads,
            "batch_size": batch,
            "tokens_per_second": result.median,
            "stdev": result.stdev,
            "samples": result.samples,
            "converted_from": list(result.converted_from),
        }
        for result in results
    ]
    if style is Style.JSON:
        output.print_json({"results": records})
    elif style is Style.CSV:
        for record, result in zip(records, results, strict=True):
            record["samples"] = " ".join(map(str, result.samples))
            record["converted_from"] = " ".join(result.converted_from)
        output.print_csv(list(records[0]), [list(record.values()) for record in records])
    else:
        headers = ["model", "backend", "threads", "test", "tokens/s", "stdev", "min", "max"]
        rows = []
        for result in results:
            figures = (result.median, result.stdev, min(result.samples), max(result.samples))
            note = f" ({', '.join(result.converted_from)} run as q8_0)" if result.converted_from else ""
            rows.append(
                [f"{result.model}{note}", backend, threads, result.workload.label, *(f"{x:.2f}" for x in figures)]
            )
        (output.print_markdown if style is Style.MARKDOWN else output.print_table)(headers, rows, {2, 4, 5, 6, 7})


def command(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL.gguf...", help="The files to measure.")],
    prompts: Annotated[
        list[str] | None,
        typer.Option("--n-prompt", "-p", metavar="N,...", help="Prompt lengths to test; 0 for none. Default: 512."),
    ] = None,
    generations: Annotated[
        list[str] | None,
        typer.Option("--n-gen", "-n", metavar="N,...", help="Tokens to decode; 0 for none. Default: 128."),
    ] = None,
    depths: Annotated[
        list[str] | None,
        typer.Option("--n-depth", "-d", metavar="N,...", help="Tokens already in the context. Default: 0."),
    ] = None,
    repetitions: Annotated[
        int, typer.Option("--repetitions", "-r", min=1, metavar="N", help="Timed runs of each test, after a warm-up.")
    ] = 5,
    style: Annotated[Style | None, typer.Option("--format", help="How to print the results. Default: table.")] = None,
    backend_name: options.BackendName = "auto",
    threads: options.Threads = None,
    batch: options.Batch = 512,
    as_json: options.Json = False,
) -> None:
    """Measure prefill (pp) and decoding (tg) in tokens per second.

    The tests are those of llama-bench. Each figure is the median of the repetitions, and several models take turns.

    \b
    Example:
      mxtile bench smol-mxfp6.gguf smol-nvfp4.gguf -p 512,2048 -n 128 --format md
    """
    from mxtile.native.backends import select_backend
    from mxtile.runtime.benchmark import benchmark, workloads

    if as_json and style not in (None, Style.JSON):
        raise typer.BadParameter(f"--json and --format {style} ask for different things; give one")
    tests = workloads(_counts(prompts, 512, "-p"), _counts(generations, 128, "-n"), _counts(depths, 0, "-d"))
    if not tests:
        raise typer.BadParameter("with -p 0 and -n 0 there is nothing to measure")
    backend, threads = select_backend(backend_name), options.thread_count(threads)
    with output.progress_bar("Measuring") as progress:
        results = benchmark(
            models, tests, backend, repetitions=repetitions, batch=batch, threads=threads, progress=progress
        )
    _render(results, Style.JSON if as_json else style or Style.TABLE, backend.name, threads, batch)
