"""`mxtile repack`."""

from pathlib import Path
from typing import Annotated

import typer

from mxtile.cli.options import Force, Json, Threads, thread_count
from mxtile.cli.output import print_json, progress_bar
from mxtile.cli.written import LayoutName, count_tensors, describe_written, layout_option, print_written


def command(
    source: Annotated[Path, typer.Argument(metavar="IN.gguf", help="The file to read.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.gguf", help="The file to write.")],
    layout: Annotated[LayoutName, layout_option()] = "tile",
    force: Force = False,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Convert a GGUF to another layout, without requantizing.

    \b
    Examples:
      mxtile repack smol.gguf -o smol-cpu.gguf --layout cpu
      mxtile repack smol.gguf -o smol-llamacpp.gguf --layout ggml
    """
    from mxtile.recipes.repack.repacking import repack

    with progress_bar("Repacking") as progress:
        result = repack(source, output, layout, threads=thread_count(threads), force=force, progress=progress)
    verdict = f"NOT lossless: {count_tensors(result.inexact)} changed in value" if result.inexact else "lossless"
    if json:
        print_json(describe_written(result, {"layout": layout}))
    else:
        print_written(result, verdict)
