"""`mxtile inspect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mxtile.cli.options import Json
from mxtile.cli.output import human_bytes, print_json, print_table, print_text
from mxtile.cli.tensor_tables import print_formats, print_tensors

MAX_CELL = 60


def _scale(scale: float | list[float]) -> str:
    low, high = (min(scale), max(scale)) if isinstance(scale, list) else (scale, scale)
    return f"{low:.5g}" if low == high else f"{low:.5g} to {high:.5g}"


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return f"(length {value['length']:,})"
    text = f"{value:.7g}" if isinstance(value, float) else str(value)
    if isinstance(value, list):
        text = f"[{', '.join(map(_value, value))}]"
    return text if len(text) <= MAX_CELL else text[: MAX_CELL - 3] + "..."


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL.gguf", help="The file to describe.")],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor with its format and scales.")] = False,
    json: Json = False,
) -> None:
    """Show a GGUF's architecture, size, formats and metadata.

    \b
    Example:
      mxtile inspect smol.gguf --tensors
    """
    from mxtile.formats.summary import summarize

    summary = summarize(model)
    if json:
        print_json(summary)
        return
    facts = [(key, _value(summary[key])) for key in ("name", "architecture", "recipe") if summary[key] is not None]
    facts += [("weights", f"{summary['weights']:,}"), ("size", human_bytes(summary["bytes"]))]
    print_table((), [*facts, ("bits per weight", f"{summary['bits_per_weight']:.2f}")])
    print_text("")
    print_formats(summary["formats"])
    print_text("")
    print_table(("key", "value"), [(key, _value(value)) for key, value in summary["metadata"].items()])
    if tensors:
        print_text("")
        listed = summary["tensors"]
        scales = {f"{kind} scale": [_scale(t[f"{kind}_scale"]) for t in listed] for kind in ("weight", "input")}
        print_tensors(listed, scales)
