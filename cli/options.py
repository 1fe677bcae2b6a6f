"""Options that several subcommands share, as annotations: `threads: Threads = None`."""

from typing import Annotated, Literal

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]
Threads = Annotated[
    int | None,
    typer.Option(
        "--threads",
        "-t",
        min=1,
        max=1024,
        metavar="N",
        help="Threads to compute on. Default: the CPUs that affinity and quotas allow.",
    ),
]
BackendName = Annotated[
    Literal["auto", "scalar", "avx2", "avxvnni", "avx512", "neon", "cuda", "hip"],
    typer.Option("--backend", metavar="NAME", help="Where to compute: auto, or a name from `mxtile backends`."),
]
"""A name that this version has no back end for is a failure, as where the machine cannot run it, not wrong usage."""
Batch = Annotated[
    int, typer.Option("--batch-size", "-b", min=1, max=65536, metavar="N", help="Prompt tokens per forward pass.")
]


def thread_count(chosen: int | None) -> int:
    """What `--threads` says, or this machine's default."""
    from mxtile.native.threads import default_threads

    return chosen or default_threads()
