"""Options that several subcommands share, as annotations: `threads: Threads = None`."""

import enum
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from mxtile.cli import completion
from mxtile.formats.limits import MOST_PARALLEL
from mxtile.system.threads import MOST_THREADS, default_threads

GATE_MISSED = 3
"""The exit status when `--fail-below` or `--max-kld` is not met."""
LONGEST_DRAFT = 15
"""A copy of the default in `Speculation`, so that `--help` need not import that."""
THREADS_HELP = "Threads to compute on. Default: about one for each core that affinity and quotas allow."

Words = list[str] | None
"""The values of a repeatable option, each of which may be a comma-separated list."""


class Style(enum.StrEnum):
    TABLE = "table"
    MARKDOWN = "md"
    CSV = "csv"
    JSON = "json"


Format = Annotated[Style | None, typer.Option("--format", help="How to print the results. Default: table.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print which parts of the model would go on which GPU or the CPU, and stop.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def model_argument(word: str | Path) -> Path:
    from mxtile.formats.gguf.hub_names import model_path

    return model_path(str(word))


Models = Annotated[
    list[Path] | None,
    typer.Argument(metavar="MODEL.gguf...", parser=model_argument, help="The files to measure.", show_default=False),
]
Plot = Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Draw the results: .png, .svg or .pdf.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]
Revision = Annotated[
    str | None,
    typer.Option(
        "--revision", metavar="REV", help="A branch, tag or commit of a model on Hugging Face. Default: main."
    ),
]
Threads = Annotated[
    int | None, typer.Option("--threads", "-t", min=1, max=MOST_THREADS, metavar="N", help=THREADS_HELP)
]
Parallel = Annotated[
    int, typer.Option("--parallel", min=1, max=MOST_PARALLEL, metavar="N", help="The most replies to generate at once.")
]
Spec = Annotated[
    str,
    typer.Option(
        "--spec",
        show_default=False,
        metavar="ngram|mtp|DRAFT.gguf",
        autocompletion=completion.words_or_files("ngram", "mtp", files="*.gguf"),
        help="Speculative decoding with n-grams, the model's MTP head or a draft model. Default: off.",
    ),
]
LongestDraft = Annotated[
    int | None,
    typer.Option("--draft-max", min=1, max=LONGEST_DRAFT, metavar="N", help="The most draft tokens in a pass."),
]


def chosen_style(style: Style | None, as_json: bool) -> Style:
    """The output style that `--format` and `--json` select together."""
    if as_json and style not in (None, Style.JSON):
        raise typer.BadParameter(f"--json and --format {style} ask for different things; give one")
    return Style.JSON if as_json else style or Style.TABLE


def draft_limit(spec: str, given: int | None) -> int:
    """The value of `--draft-max`, or its default."""
    if given and spec == "off":
        raise typer.BadParameter("--draft-max needs --spec")
    return given or LONGEST_DRAFT


def split_words(given: Words) -> list[str]:
    return list(dict.fromkeys(word.strip() for part in given or () for word in part.split(",")))


def whole_number(least: int, most: int, flag: str | None = None) -> Callable[[str], int]:
    def parse(word: str) -> int:
        with suppress(ValueError):
            if least <= int(word) <= most:
                return int(word)
        raise typer.BadParameter(f"{word!r} is not a whole number from {least} to {most}", param_hint=flag)

    return parse


def thread_count(chosen: int | None) -> int:
    """The value of `--threads`, or this machine's default."""
    return chosen or default_threads()
