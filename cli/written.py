"""What `quantize` and `repack` share: the layout option, and the report on the file."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Literal

import typer

from mxtile.cli.output import human_bytes, one_line, print_text
from mxtile.cli.tensor_tables import print_errors, print_formats, print_tensors

if TYPE_CHECKING:
    from mxtile.recipes.written import Change, Written

LayoutName = Literal["tile", "cpu", "ggml"]


def layout_option(default: str = "") -> Any:
    meaning = "How the weights are stored: tile for GPUs, cpu for CPUs, ggml for llama.cpp and ollama."
    return typer.Option("--layout", metavar="tile|cpu|ggml", help=f"{meaning} {default}".strip())


def count_tensors(names: Sized) -> str:
    return "1 tensor" if len(names) == 1 else f"{len(names)} tensors"


def _change_keys(change: "Change | None") -> dict[str, Any]:
    if change is None:
        unknown = dict.fromkeys(("note", "source_format", "source_bytes", "error", "divergence"))
        return unknown | {"exact": True, "layout_error": 0.0}
    return vars(change) | {"note": change.note or None}


def _listed(names: Sequence[str], last: str) -> str:
    return f" {last} ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _loading(result: "Written", dry_run: bool) -> str:
    """Which programs load the file, and why the others do not."""
    loading = f"{'Would load' if dry_run else 'Loads'} in {_listed(result.loads_in or ['no program'], 'and')}"
    if "llama.cpp" in result.loads_in and not all(tensor.weights for tensor in result.tensors):
        loading += " (a recent build, for the scales beside its matrices)"
    causes: dict[str, list[str]] = defaultdict(list)
    for program, obstacle in result.obstacles.items():
        if obstacle:
            causes[obstacle].append(program)
    return "; ".join([loading, *(f"not in {_listed(names, 'or')}, as {cause}" for cause, names in causes.items())])


def describe_written(result: "Written", details: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON report on a written GGUF. `details` are the command's own keys."""
    from mxtile.formats.gguf.summary import describe_tensor, format_totals

    tensors = [describe_tensor(tensor) | _change_keys(result.changes.get(tensor.name)) for tensor in result.tensors]
    figures = {"output": result.output, "bytes": result.bytes, "bits_per_weight": result.bits_per_weight}
    verdicts = {"lossless": not result.inexact, "loads_in": result.loads_in}
    return {**figures, **details, **verdicts, "formats": format_totals(result.tensors), "tensors": tensors}


def print_written(result: "Written", verdict: str, *, dry_run: bool = False) -> None:
    """Prints the report on a written GGUF. `verdict` ends the line about the size."""
    report = describe_written(result, {})
    tensors, formats = report["tensors"], report["formats"]
    if dry_run:
        print_tensors(tensors, {"note": [tensor["note"] or "" for tensor in tensors]})
        print_text("")
    elif any(tensor["error"] for tensor in tensors):
        print_errors(tensors)
        print_text("")
    print_formats(formats)
    facts = filter(None, (human_bytes(result.bytes), f"{result.bits_per_weight:.2f} bits per weight", verdict))
    more = f" and {len(result.files) - 1} more" if len(result.files) > 1 else ""
    print_text(f"\n{'Would write' if dry_run else 'Wrote'} {one_line(result.output)}{more}: {', '.join(facts)}")
    print_text(one_line(_loading(result, dry_run)))
