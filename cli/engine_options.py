"""The engine's options, stated once. `run` and `eval` take one value of each, and `bench` takes lists."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import typer

from mxtile.cli import completion
from mxtile.cli.options import THREADS_HELP, split_words, whole_number
from mxtile.formats import limits
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.streaming.settings import Streaming
from mxtile.system.threads import MOST_THREADS

BACKEND_NAMES = (
    "auto", "scalar", "avx2", "avxvnni", "avx512", "avx512-bw", "avx512-vnni", "avx512-vbmi", "avx512-bf16",
    "neon", "neon-dotprod", "neon-i8mm", "cuda", "hip",
)  # fmt: skip
ACTIVATION_NAMES = ("auto", "bf16", "int8", "fp8", "fp4")

Parse = Callable[[Any], object]


def _or_auto(parse: Parse) -> Parse:
    return lambda word: None if word == "auto" else parse(word)


def _threshold(word: str) -> float:
    with suppress(ValueError):
        if 0 <= float(word) < math.inf:
            return float(word)
    raise typer.BadParameter(f"{word!r} is not a number from 0 up")


class Option(NamedTuple):
    flags: str
    metavar: str | None
    """None for a switch."""
    parse: Parse
    help: str
    choices: tuple[str, ...] = ()

    def annotation(self, is_list: bool) -> object:
        kind: Any = str if self.metavar else bool
        declared = typer.Option(
            *self.flags.split(),
            metavar=self.metavar and self.metavar + ",..." * is_list,
            help=self.help,
            show_default=False,
            autocompletion=(completion.comma_list(*self.choices) if is_list else lambda: self.choices)
            if self.choices
            else None,
        )
        return Annotated[(list[kind] if is_list else kind) | None, declared]

    def values(self, given: Any) -> list[object]:
        words = (split_words(given) if self.metavar else given) if isinstance(given, list) else [given]
        try:
            if unknown := [word for word in words if self.choices and word not in self.choices]:
                raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(self.choices)}")
            return list(dict.fromkeys(map(self.parse, words)))
        except typer.BadParameter as error:
            error.param_hint = " / ".join(self.flags.split())
            raise


ENGINE = {
    "backend_name": Option(
        "--backend", "NAME", str, "Where to compute: auto, or a name from `mxtile backends`.", BACKEND_NAMES
    ),
    "activation_dtype": Option(
        "--activations",
        "TYPE",
        _or_auto(str),
        "What a GPU rounds activations to: auto, bf16, int8, fp8 or fp4. A CPU simulates the last two.",
        ACTIVATION_NAMES,
    ),
    "threads": Option("--threads -t", "N", whole_number(1, MOST_THREADS), THREADS_HELP),
    "batch": Option(
        "--batch-size -b",
        "N",
        whole_number(1, limits.BATCH.most),
        f"Prompt tokens per forward pass. Default: {limits.DEFAULT_BATCH}.",
    ),
    "prefetch": Option(
        "--prefetch",
        "BYTES|auto",
        _or_auto(whole_number(0, 1 << 20)),
        "The CPU's prefetch distance for weights; 0: off. It changes no result. Default: auto, for this kind of CPU.",
    ),
    "cache_type": Option(
        "--cache-type",
        "TYPE",
        str,
        "How the KV cache is stored: f16, or q8_0 or q4_0, which are smaller and lossy. Default: f16.",
        tuple(limits.CACHE_BITS),
    ),
    "gpu_layers": Option(
        "--gpu-layers",
        "N|auto",
        _or_auto(whole_number(0, 10**6)),
        "How many of the last layers go on GPUs. Default: auto, for as many as fit.",
    ),
    "cpu_moe": Option("--cpu-moe", None, bool, "Leave MoE experts to the CPU, whatever room a GPU has."),
}
"""By their fields in `EngineOptions`."""
STREAMING = {
    "cache_mb": Option(
        "--cache-mb",
        "N|auto",
        _or_auto(whole_number(1, 10**9)),
        "The cache of experts, in MB. Default: auto, for what the available memory allows.",
    ),
    "io_threads": Option(
        "--io-threads", "N", whole_number(1, MOST_THREADS), f"Concurrent disk reads. Default: {Streaming.io_threads}."
    ),
    "overlap": Option(
        "--overlap/--no-overlap", None, bool, "Compute cached experts while others are read. Default: on."
    ),
    "drop_below": Option(
        "--drop-cold-experts",
        "X",
        _threshold,
        "Lossy: in decoding, skip an uncached expert whose routing weight is under X / top-k. Default: 0.",
    ),
}
"""By their fields in `Streaming`."""
MoeStream = Annotated[bool, typer.Option("--moe-stream", help="Stream MoE experts from disk into a cache.")]


def _combinations(table: Mapping[str, Option], arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Takes a table's options out of `arguments`. Yields each combination of the values of those that were given."""
    given = {name: table[name].values(value) for name in table if (value := arguments.pop(name)) not in (None, [])}
    return (dict(zip(given, values, strict=True)) for values in itertools.product(*given.values()))


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the options in place of a command's parameter `engine`, or as lists in place of `engines`."""
    own = dict(inspect.signature(command).parameters)
    is_list = own.pop("engine", None) is None and own.pop("engines") is not None

    @functools.wraps(command)
    def wrapped(moe_stream: bool, **arguments: Any) -> None:
        streams = list(_combinations(STREAMING, arguments))
        if streams[0] and not moe_stream:
            raise typer.BadParameter(f"{STREAMING[next(iter(streams[0]))].flags} needs --moe-stream")
        found = [
            EngineOptions(**values, streaming=Streaming(**stream) if moe_stream else None)
            for values, stream in itertools.product(_combinations(ENGINE, arguments), streams)
        ]
        command(**arguments, **{"engines": found} if is_list else {"engine": found[0]})

    def parameter(name: str, kind: object, default: object = None) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=default)

    parameters = [parameter(name, option.annotation(is_list)) for name, option in (ENGINE | STREAMING).items()]
    parameters.insert(len(ENGINE), parameter("moe_stream", MoeStream, False))
    wrapped.__signature__ = inspect.Signature([*own.values(), *parameters])  # type: ignore[attr-defined]
    return wrapped


def require_single_token_decode(engines: Iterable[EngineOptions], flag: str, is_given: bool) -> None:
    if is_given and any(engine.streaming and engine.streaming.drop_below for engine in engines):
        raise typer.BadParameter(f"--drop-cold-experts is for lone tokens, and {flag} runs several at once; give one")
