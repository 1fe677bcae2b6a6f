"""`mxtile quantize`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mxtile.cli import completion
from mxtile.cli.options import Force, Json, Revision, Threads, thread_count
from mxtile.cli.output import print_json, print_text, progress_bar
from mxtile.cli.written import LayoutName, count_tensors, describe_written, layout_option, print_written
from mxtile.formats.limits import MOST_EFFORT

if TYPE_CHECKING:
    from mxtile.recipes.quantize import Quantized

NOT_SHARED = ("recipe", "size", "bpw", "threads", "json")
"""All other options go to each file's `Request`, which knows them by the same names."""


def _details(result: "Quantized", dry_run: bool) -> dict[str, Any]:
    tuned = result.tuned and {"kld_before": result.tuned.before, "kld_after": result.tuned.after}
    calibration = {"method": result.method.name, "tokens": result.method.tokens, "tuned": tuned}
    return {
        "recipe": result.recipe.name,
        "layout": result.layout,
        "dry_run": dry_run,
        "parts": list(result.files),
        "altered_by_layout": result.altered_by_layout,
        "calibration": calibration | vars(result.fallbacks),
    }


def _parsed_size(flag: str, text: str) -> int:
    from mxtile.recipes.planning.budget import parse_size

    try:
        return parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(f"{flag} {error}") from error


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A checkpoint folder or .safetensors file, a Hugging Face model name, a PEFT adapter, "
            "or a BF16, F16 or F32 GGUF.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT.gguf",
            help="The file to write, or the folder for several. Default: MODEL-RECIPE.gguf, and MODEL-mxfp6.gguf for "
            "the default recipe.",
        ),
    ] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(
            "--recipe",
            metavar="NAME|FILE.toml",
            autocompletion=completion.recipes,
            help="Which format each tensor gets: a name from `mxtile recipes`, or your own file. Repeatable. "
            "Default: mxfp6_m; mxfp6 with --calibration none; mixed with --bpw or --size; keep for a quantized source.",
        ),
    ] = None,
    revision: Revision = None,
    lora: Annotated[
        str | None,
        typer.Option(
            "--lora",
            metavar="ADAPTER",
            help="Merge this PEFT adapter, a folder or a Hugging Face name, into the source.",
        ),
    ] = None,
    layout: Annotated[LayoutName | None, layout_option("Default: ggml for llama.cpp's types, or else tile.")] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="GLOB=FORMAT", help="Give matching tensors a format. Repeatable; the last wins."),
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(
            "--calibration",
            metavar="FILE|self|none",
            autocompletion=completion.words_or_files("self", "none", files="*"),
            help="Text to run the model on, to reduce the quantization error: a file, or self for built-in text "
            "and the model's own. none is quick, but less accurate. Default: self, or none if nothing goes below Q8_0.",
        ),
    ] = None,
    calibration_tokens: Annotated[
        int | None,
        typer.Option(
            "--calibration-tokens",
            min=1,
            max=1 << 24,
            metavar="N",
            help="The number of calibration tokens. Default: 2048 to 8192, depending on the model.",
        ),
    ] = None,
    effort: Annotated[
        int,
        typer.Option(
            "--effort",
            min=1,
            max=MOST_EFFORT,
            metavar="N",
            help="From 1 to 8: calibrate on N times as many tokens, for a slightly more accurate file. Default: 1.",
        ),
    ] = 1,
    imatrix: Annotated[
        Path | None, typer.Option("--imatrix", metavar="FILE", help="An importance matrix from llama-imatrix.")
    ] = None,
    bpw: Annotated[
        list[float] | None,
        typer.Option("--bpw", metavar="X", help="The most bits per weight, averaged over the model. Repeatable."),
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(
            "--size", metavar="SIZE", help="The largest file size, in bytes or as in 800MB or 4GiB. Repeatable."
        ),
    ] = None,
    split_max_size: Annotated[
        str | None,
        typer.Option(
            "--split-max-size",
            metavar="SIZE",
            help="Split a larger GGUF into parts, NAME-00001-of-00003.gguf and so on, as llama.cpp does.",
        ),
    ] = None,
    save_recipe: Annotated[
        Path | None,
        typer.Option("--save-recipe", metavar="FILE.toml", help="Write a recipe that gives the same formats again."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and the size; download no weights and write nothing.")
    ] = False,
    cluster: Annotated[
        str | None,
        typer.Option("--cluster", metavar="ADDRESS", help="Quantize on the workers of this Dask scheduler."),
    ] = None,
    force: Force = False,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Quantize a checkpoint into a self-contained GGUF.

    If calibration is interrupted, the same command resumes it from the last finished layer.

    \b
    Examples:
      mxtile quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol.gguf
      mxtile quantize ./checkpoint --calibration none
      mxtile quantize ./checkpoint --recipe q4_k_m --recipe iq3_s --recipe stock --size 700MB -o published
      mxtile quantize ./checkpoint --recipe mixed --size 800MB --calibration wiki.txt --save-recipe mine.toml
      mxtile quantize ./checkpoint --recipe nvfp4 --set '*ffn_down*=mxfp6' --dry-run
      mxtile quantize ./checkpoint --lora ./adapter
      mxtile quantize ./nvfp4-checkpoint --layout ggml
      mxtile quantize ./checkpoint --cluster tcp://scheduler:8786
    """
    options = {name: value for name, value in locals().items() if name not in NOT_SHARED}

    from mxtile.recipes.planning.file_sets import file_set
    from mxtile.recipes.planning.job import Request
    from mxtile.recipes.quantize import quantize_all

    if bpw and size:
        raise typer.BadParameter("give --bpw or --size, not both")
    if not all(map(math.isfinite, bpw or ())):
        raise typer.BadParameter("--bpw should be a number")
    sizes = [_parsed_size("--size", text) for text in size or ()]
    if split_max_size is not None:
        options["split_max_size"] = _parsed_size("--split-max-size", split_max_size)
        if not options["split_max_size"]:
            raise typer.BadParameter("--split-max-size should be more than 0")
    options["overrides"] = overrides or ()
    requests = file_set(Request(**options), recipe or (), sizes, bpw or ())
    with progress_bar("Quantizing") as progress:
        results = quantize_all(requests, thread_count(threads), progress)
    if json:
        reports = [describe_written(result, _details(result, dry_run)) for result in results]
        print_json({"files": reports} if len(reports) > 1 else reports[0])
        return
    for result in results:
        altered = result.altered_by_layout
        verdict = f"NOT exact in this layout: {count_tensors(altered)} changed in value" if altered else ""
        print_written(result, verdict if result.inexact else "lossless", dry_run=dry_run)
        if result is not results[-1]:
            print_text("")
