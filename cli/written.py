"""What `quantize` and `repack` share: the layout option, and the report on the file."""

from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from mxtile.cli.output import human_bytes, one_line, print_json, print_text
from mxtile.cli.tensor_tables import print_errors, print_formats, print_tensors

if TYPE_CHECKING:
    from mxtile.recipes.written import Change, Written

Layout = Annotated[
    Literal["tile", "cpu", "ggml"],
    typer.Option(
        "--layout", metavar="tile|cpu|ggml", help="The order of bytes: for GPUs, for CPUs, or for stock llama.cpp."
    ),
]


def count_tensors(names: Sized) -> str:
    return "1 tensor" if len(names) == 1 else f"{len(names)} tensors"


def _described(change: "Change | None") -> dict[str, Any]:
    if change is None:
        unknown = dict.fromkeys(("note", "source_format", "source_bytes", "error", "divergence"))
        return unknown | {"exact": True, "layout_error": 0.0}
    return vars(change) | {"note": change.note or None}


def print_written(
    result: "Written", details: Mapping[str, Any], *, json: bool, verdict: str = "", dry_run: bool = False
) -> None:
    """`details` are further JSON keys, and `verdict` ends the text."""
    from mxtile.formats.summary import describe_tensor, format_totals

    tensors = [describe_tensor(tensor) | _described(result.changes.get(tensor.name)) for tensor in result.tensors]
    formats = format_totals(result.tensors)
    if json:
        figures = {"output": result.output, "bytes": result.bytes, "bits_per_weight": result.bits_per_weight}
        print_json({**figures, **details, "lossless": not result.inexact, "formats": formats, "tensors": tensors})
        return
    if dry_run:
        print_tensors(tensors, {"note": [tensor["note"] or "" for tensor in tensors]})
        print_text("")
    elif any(tensor["error"] for tensor in tensors):
        print_errors(tensors)
        print_text("")
    print_formats(formats)
    facts = filter(None, (human_bytes(result.bytes), f"{result.bits_per_weight:.2f} bits per weight", verdict))
    print_text(f"\n{'Would write' if dry_run else 'Wrote'} {one_line(result.output)}: {', '.join(facts)}")
