"""`quantize`, `repack` and `eval` as Python functions. Only these names stay valid in every release."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from mxtile.recipes import quantize as _quantizing
from mxtile.recipes import written as _written
from mxtile.recipes.planning.budget import parse_size
from mxtile.recipes.repack import repacking as _repacking
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.evaluation.evaluator import Evaluation
from mxtile.system.errors import MxtileError, describe_os_error
from mxtile.system.threads import MOST_THREADS, default_threads

__all__ = ["MxtileError", "Score", "Written", "evaluate", "quantize", "repack"]

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Written:
    """A GGUF that was written, or that a dry run would write."""

    output: Path
    bytes: int
    bits_per_weight: float
    lossless: bool
    """Whether every weight has the value that it had in the source."""
    tensor_formats: Mapping[str, str]
    """Each tensor's format, by its name."""
    loads_in: Sequence[str]
    """The programs, out of `mxtile`, `llama.cpp` and `ollama`, that load the file and compute the same results."""

    @classmethod
    def _of(cls, result: _written.Written) -> Self:
        return cls(
            output=result.output,
            bytes=result.bytes,
            bits_per_weight=result.bits_per_weight,
            lossless=not result.inexact,
            tensor_formats={tensor.name: tensor.format.name for tensor in result.tensors},
            loads_in=result.loads_in,
        )


@dataclass(frozen=True, kw_only=True)
class Score:
    """How well a model predicts a text. Without a reference, every field after `ppl` is None."""

    model: Path
    ppl: float
    kld_mean: float | None
    kld_mean_error: float | None
    kld_p99: float | None
    same_top: float | None


def _text(path: AnyPath | None) -> str | None:
    """Makes a path object absolute, so that it means a file even if it is named like a preset, `self` or `none`."""
    if path is None or isinstance(path, str):
        return path
    return str(Path(path).absolute())


def _require_range(least: int, most: int = sys.maxsize, **numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not least <= number <= most:
            bound = f"at most {most}" if number > most else f"at least {least}"
            raise MxtileError(f"{name} should be {bound}, not {number}")


def _thread_count(threads: int | None) -> int:
    _require_range(1, MOST_THREADS, threads=threads)
    return threads or default_threads()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MxtileError(describe_os_error(error)) from error


@_explained()
def quantize(
    source: AnyPath,
    output: AnyPath,
    *,
    revision: str | None = None,
    recipe: AnyPath | None = None,
    overrides: Mapping[str, str] | None = None,
    layout: str | None = None,
    calibration: AnyPath | None = None,
    calibration_tokens: int | None = None,
    bpw: float | None = None,
    size: int | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
) -> Written:
    """Does what `mxtile quantize` does. `overrides` maps globs to formats, like `--set`."""
    try:
        size = parse_size(size) if isinstance(size, str) else size
    except ValueError as error:
        raise MxtileError(str(error)) from error
    _require_range(1, calibration_tokens=calibration_tokens, bpw=bpw, size=size)
    result = _quantizing.quantize(
        str(_text(source)),
        Path(output),
        revision=revision,
        recipe=_text(recipe),
        overrides=[f"{glob}={format}" for glob, format in (overrides or {}).items()],
        layout=layout,
        calibration=_text(calibration),
        calibration_tokens=calibration_tokens,
        bpw=bpw,
        size=size,
        dry_run=dry_run,
        force=force,
        threads=_thread_count(threads),
    )
    return Written._of(result)


@_explained()
def repack(
    source: AnyPath, output: AnyPath, *, layout: str, force: bool = False, threads: int | None = None
) -> Written:
    """Does what `mxtile repack` does."""
    result = _repacking.repack(Path(source), Path(output), layout, force=force, threads=_thread_count(threads))
    return Written._of(result)


@_explained()
def evaluate(
    models: Sequence[AnyPath],
    text: AnyPath,
    *,
    reference: AnyPath | None = None,
    revision: str | None = None,
    chunks: int | None = None,
    context: int | None = None,
    parse_special: bool = False,
    backend: str = "auto",
    threads: int | None = None,
) -> list[Score]:
    """Does what `mxtile eval` does, and returns a score for each of `models`, in order."""
    if isinstance(models, str | os.PathLike) or not models:
        raise MxtileError("models should be a list of one or more GGUF files")
    _require_range(1, chunks=chunks)
    _require_range(3, context=context)
    options = EngineOptions(backend_name=backend, threads=_thread_count(threads))
    evaluation = Evaluation(
        list(map(Path, models)),
        Path(text),
        _text(reference),
        options,
        revision=revision,
        context=context,
        chunks=chunks,
        parse_special=parse_special,
    )
    results = evaluation.run(options.select_backend(evaluation.programs))
    figures = [field.name for field in fields(Score) if field.name != "model"]
    return [Score(model=each.model, **{name: getattr(each.figures, name) for name in figures}) for each in results]
