"""The tables of tensors and formats that `quantize` and `inspect` share."""

from collections.abc import Mapping, Sequence
from typing import Any

from mxtile.cli.output import human_bytes, print_table, print_text

WORST_SHOWN = 5

Records = Sequence[Mapping[str, Any]]


def print_tensors(tensors: Records, extra: Mapping[str, Sequence[str]]) -> None:
    """`extra` holds further columns by their headers."""
    rows = [
        (t["name"], " x ".join(map(str, t["shape"])), t["format"], t["layout"], human_bytes(t["bytes"]), *cells)
        for t, *cells in zip(tensors, *extra.values(), strict=True)
    ]
    print_table(("tensor", "shape", "format", "layout", "size", *extra), rows, right={4})


def print_errors(tensors: Records) -> None:
    """The few tensors that quantization hurt most: by their effect on the output, where that was measured."""
    ranked = sorted((t for t in tensors if t["error"]), key=lambda t: (-(t["divergence"] or 0), -t["error"]))
    headers = ["tensor", "format", "size", "RMS error"]
    rows = [[t["name"], t["format"], human_bytes(t["bytes"]), f"{t['error']:.2%}"] for t in ranked]
    if any(t["divergence"] is not None for t in ranked):
        headers.append("estimated KLD")
        for row, tensor in zip(rows, ranked, strict=True):
            row.append("" if tensor["divergence"] is None else f"{tensor['divergence']:.6f}")
    print_table(headers, rows[:WORST_SHOWN], right={2, 3, 4})
    if len(rows) > WORST_SHOWN:
        print_text(f"These are the worst {WORST_SHOWN} of {len(rows)} tensors. --json lists all.")


def print_formats(totals: Records) -> None:
    rows = [(t["format"], t["tensors"], f"{t['weights']:,}", human_bytes(t["bytes"])) for t in totals]
    print_table(("format", "tensors", "weights", "size"), rows, right={1, 2, 3})
