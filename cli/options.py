"""Options that several subcommands share, as annotations: `threads: Threads = None`."""

import enum
from typing import Annotated, Literal, get_args

import typer

from mxtile.formats import limits
from mxtile.system.threads import MOST_THREADS, default_threads

GATE_MISSED = 3
"""The exit status when `--fail-below` or `--max-kld` is not met."""
LARGEST_BATCH, FARTHEST_PREFETCH = limits.BATCH.most, 1 << 20
PREFETCH_HELP = "How far ahead a CPU fetches weights; 0: off. It changes no result."

_Backends = Literal[
    "auto", "scalar", "avx2", "avxvnni", "avx512", "avx512-bw", "avx512-vnni", "avx512-vbmi", "avx512-bf16",
    "neon", "neon-dotprod", "neon-i8mm", "cuda", "hip",
]  # fmt: skip
BACKEND_NAMES: tuple[str, ...] = get_args(_Backends)


class Style(enum.StrEnum):
    TABLE = "table"
    MARKDOWN = "md"
    CSV = "csv"
    JSON = "json"


Format = Annotated[Style | None, typer.Option("--format", help="How to print the results. Default: table.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]
Revision = Annotated[
    str | None,
    typer.Option(
        "--revision", metavar="REV", help="A branch, tag or commit of a model on Hugging Face. Default: main."
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(
        "--threads",
        "-t",
        min=1,
        max=MOST_THREADS,
        metavar="N",
        help="Threads to compute on. Default: about one for each core that affinity and quotas allow.",
    ),
]
BackendName = Annotated[
    _Backends,
    typer.Option("--backend", metavar="NAME", help="Where to compute: auto, or a name from `mxtile backends`."),
]
_Activations = Literal["auto", "bf16", "int8", "fp8", "fp4"]
ACTIVATION_NAMES: tuple[str, ...] = get_args(_Activations)
ACTIVATIONS_HELP = "What a GPU rounds activations to: auto, bf16, int8, fp8 or fp4. A CPU simulates the last two."
Activations = Annotated[_Activations, typer.Option("--activations", metavar="TYPE", help=ACTIVATIONS_HELP)]
Batch = Annotated[
    int,
    typer.Option("--batch-size", "-b", min=1, max=LARGEST_BATCH, metavar="N", help="Prompt tokens per forward pass."),
]
Prefetch = Annotated[int, typer.Option("--prefetch", min=0, max=FARTHEST_PREFETCH, metavar="BYTES", help=PREFETCH_HELP)]
DEFAULT_PREFETCH, LONGEST_DRAFT = 2048, 15
"""Copies of the defaults in `Limits` and `Speculation`, so that `--help` need not import those."""


def chosen_style(style: Style | None, as_json: bool) -> Style:
    """The output style that `--format` and `--json` select together."""
    if as_json and style not in (None, Style.JSON):
        raise typer.BadParameter(f"--json and --format {style} ask for different things; give one")
    return Style.JSON if as_json else style or Style.TABLE


def activation_dtype(activations: str) -> str | None:
    """The activation type to request from a back end; None for `auto`."""
    return None if activations == "auto" else activations


def thread_count(chosen: int | None) -> int:
    """The value of `--threads`, or this machine's default."""
    return chosen or default_threads()
