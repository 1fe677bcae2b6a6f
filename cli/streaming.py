"""The streaming options that `run`, `bench` and `eval` share, and how their figures are shown."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from typing import Annotated

import typer

from mxtile.runtime.streaming.figures import StreamFigures
from mxtile.runtime.streaming.settings import Streaming
from mxtile.system.threads import MOST_THREADS

HELP = {
    "--cache-mb": "The cache of experts, in MB. Default: auto, for what the available memory allows.",
    "--io-threads": f"Reads at a time. Default: {Streaming.io_threads}.",
    "--overlap/--no-overlap": "Compute cached experts while others are read. Default: on.",
    "--drop-cold-experts": "Lossy: in decoding, skip an uncached expert whose weight is under X / top-k. Default: 0.",
}

MoeStream = Annotated[
    bool, typer.Option("--moe-stream", help="Read a mixture's experts from disk as they are needed, into a cache.")
]
CacheSize = Annotated[str | None, typer.Option("--cache-mb", metavar="N|auto", help=HELP["--cache-mb"])]
Lanes = Annotated[str | None, typer.Option("--io-threads", metavar="N", help=HELP["--io-threads"])]
Overlap = Annotated[
    bool | None, typer.Option("--overlap/--no-overlap", help=HELP["--overlap/--no-overlap"], show_default=False)
]
Dropping = Annotated[str | None, typer.Option("--drop-cold-experts", metavar="X", help=HELP["--drop-cold-experts"])]


def _whole(word: str, flag: str, most: int, wanted: str) -> int:
    if not word.isdecimal() or len(word) > 12 or not 1 <= int(word) <= most:
        raise typer.BadParameter(f"{word!r} is not {wanted}", param_hint=flag)
    return int(word)


def _threshold(word: str) -> float:
    try:
        if math.isfinite(value := float(word)) and value >= 0:
            return value
    except ValueError:
        pass
    raise typer.BadParameter(f"{word!r} is not a number from 0 up", param_hint="--drop-cold-experts")


def settings(
    is_on: bool, cache: str | None, lanes: str | None, overlap: bool | None, dropping: str | None
) -> Streaming | None:
    if not is_on:
        for flag, given in zip(HELP, (cache, lanes, overlap, dropping), strict=True):
            if given is not None:
                raise typer.BadParameter(f"{flag} needs --moe-stream")
        return None
    return Streaming(
        None if cache in (None, "auto") else _whole(str(cache), "--cache-mb", 10**9, "auto or a whole number of MB"),
        Streaming.io_threads
        if lanes is None
        else _whole(lanes, "--io-threads", MOST_THREADS, f"from 1 to {MOST_THREADS}"),
        overlap is not False,
        0.0 if dropping is None else _threshold(dropping),
    )


def combinations(
    is_on: bool, caches: Sequence[str], lanes: Sequence[str], overlaps: Sequence[bool], droppings: Sequence[str]
) -> list[Streaming | None]:
    absent = (None,)
    values = itertools.product(caches or absent, lanes or absent, overlaps or absent, droppings or absent)
    return list(dict.fromkeys(settings(is_on, *each) for each in values))


def require_single_token_decode(streams: Iterable[Streaming | None], flag: str, is_given: bool) -> None:
    if is_given and any(each and each.drop_below for each in streams):
        raise typer.BadParameter(f"--drop-cold-experts is for lone tokens, and {flag} runs several at once; give one")


def record(figures: StreamFigures | None) -> dict[str, float | None]:
    return asdict(figures) if figures else dict.fromkeys(field.name for field in fields(StreamFigures))


def describe(figures: StreamFigures) -> str:
    return (
        f"a token computes for {figures.compute_seconds * 1e3:.1f} ms, stalls for {figures.stall_seconds * 1e3:.1f} ms "
        f"and reads {figures.bytes_read / 1e6:.1f} MB, with {figures.hit_rate:.0%} hits "
        f"and {figures.dropped_share:.0%} dropped"
    )
