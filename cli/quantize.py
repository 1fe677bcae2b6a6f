"""`mxtile quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from mxtile.cli.options import Force, Json, Threads, thread_count
from mxtile.cli.output import human_bytes, print_json, print_text, progress_bar
from mxtile.cli.tensor_tables import print_formats, print_tensors


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A checkpoint folder, a .safetensors file in one, or a Hugging Face model name."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.gguf", help="The file to write. Default: MODEL-RECIPE.gguf."),
    ] = None,
    recipe: Annotated[
        str, typer.Option("--recipe", metavar="NAME|FILE.toml", help="A name from `mxtile recipes`, or your own file.")
    ] = "mxfp6",
    layout: Annotated[str, typer.Option("--layout", metavar="tile", help="The order of bytes in a tensor.")] = "tile",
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
    """
    from mxtile.formats.summary import describe_tensor, format_totals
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
    entries, notes = result.plan.entries, {tensor.name: tensor.note for tensor in result.plan.tensors}
    tensors = [describe_tensor(entry) | {"note": notes.get(entry.name) or None} for entry in entries]
    if json:
        figures = {"output": result.output, "bytes": result.bytes, "bits_per_weight": result.bits_per_weight}
        details = {"recipe": result.recipe, "dry_run": dry_run, "formats": format_totals(entries), "tensors": tensors}
        print_json(figures | details)
        return
    if dry_run:
        print_tensors(tensors, {"note": [tensor["note"] or "" for tensor in tensors]})
        print_text("")
    print_formats(format_totals(entries))
    size = f"{human_bytes(result.bytes)}, {result.bits_per_weight:.2f} bits per weight"
    print_text(f"\n{'Would write' if dry_run else 'Wrote'} {result.output}: {size}")
