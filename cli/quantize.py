"""`mxtile quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from mxtile.cli.options import Force, Json, Threads, thread_count
from mxtile.cli.output import progress_bar
from mxtile.cli.written import Layout, count_tensors, print_written


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A checkpoint folder or .safetensors file, a Hugging Face model name, or a BF16, F16 or F32 GGUF.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.gguf", help="The file to write. Default: MODEL-RECIPE.gguf."),
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            "--recipe",
            metavar="NAME|FILE.toml",
            help="A name from `mxtile recipes`, or your own file. Default: mxfp6, or keep for a quantized checkpoint.",
        ),
    ] = None,
    layout: Layout = "tile",
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="GLOB=FORMAT", help="Give matching tensors a format. Repeatable; the last wins."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and the size; download no weights and write nothing.")
    ] = False,
    force: Force = False,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Quantize a checkpoint into a self-contained GGUF.

    \b
    Examples:
      mxtile quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol.gguf
      mxtile quantize ./checkpoint --recipe nvfp4 --set '*ffn_down*=mxfp6' --dry-run
      mxtile quantize ./nvfp4-checkpoint --layout ggml
    """
    from mxtile.recipes.quantize import quantize

    with progress_bar("Quantizing") as progress:
        result = quantize(
            source,
            output,
            recipe=recipe,
            overrides=overrides or (),
            layout=layout,
            threads=thread_count(threads),
            force=force,
            dry_run=dry_run,
            progress=progress,
        )
    altered = result.altered_by_layout
    verdict = f"NOT exact in this layout: {count_tensors(altered)} changed in value" if altered else ""
    details = {"recipe": result.recipe, "layout": layout, "dry_run": dry_run, "altered_by_layout": altered}
    print_written(result, details, json=json, verdict=verdict if result.inexact else "lossless", dry_run=dry_run)
