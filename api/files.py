"""`quantize`, `repack` and `evaluate`, and what they return."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self, overload

from mxtile.api.arguments import AnyPath, explained, require_range, thread_count
from mxtile.formats.limits import MOST_EFFORT
from mxtile.formats.progress import silent
from mxtile.recipes import written as _written
from mxtile.recipes.planning.budget import parse_size
from mxtile.recipes.planning.file_sets import file_set
from mxtile.recipes.planning.job import Request
from mxtile.recipes.quantize import quantize_all
from mxtile.recipes.repack import repacking as _repacking
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.evaluation.evaluator import Evaluation
from mxtile.system.errors import MxtileError
from mxtile.system.mapping import closing_mappings

Size = int | str


@dataclass(frozen=True, kw_only=True)
class Written:
    """A GGUF that was written, or that a dry run would write."""

    output: Path
    parts: Sequence[Path]
    """All the files of a split GGUF, of which `output` is the first."""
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
            parts=list(result.files),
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


def _size(name: str, size: Size) -> int:
    try:
        size = parse_size(size) if isinstance(size, str) else size
    except ValueError as error:
        raise MxtileError(str(error)) from error
    require_range(1, **{name: size})
    return size


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


@overload
def quantize(
    source: AnyPath,
    output: AnyPath | None = None,
    *,
    recipe: AnyPath | None = None,
    bpw: float | None = None,
    size: Size | None = None,
    **options: Any,
) -> Written: ...
@overload
def quantize(source: AnyPath, output: AnyPath | None = None, **options: Any) -> Any: ...
@explained()  # type: ignore[misc]
def quantize(
    source: AnyPath,
    output: AnyPath | None = None,
    *,
    revision: str | None = None,
    lora: AnyPath | None = None,
    recipe: AnyPath | Sequence[AnyPath] | None = None,
    overrides: Mapping[str, str] | None = None,
    layout: str | None = None,
    calibration: AnyPath | None = None,
    calibration_tokens: int | None = None,
    effort: int = 1,
    imatrix: AnyPath | None = None,
    bpw: float | Sequence[float] | None = None,
    size: Size | Sequence[Size] | None = None,
    split_max_size: Size | None = None,
    save_recipe: AnyPath | None = None,
    cluster: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
) -> Written | list[Written]:
    """Does what `mxtile quantize` does. If `recipe`, `bpw` or `size` is a list, so is the result."""
    sizes = [_size("size", each) for each in _listed(size)]
    for each in _listed(bpw):
        require_range(1, bpw=each)
    if sizes and _listed(bpw):
        raise MxtileError("bpw and size are two ways to give one target. Use one")
    require_range(1, calibration_tokens=calibration_tokens)
    require_range(1, MOST_EFFORT, effort=effort)
    common = Request(
        str(_text(source)),
        None if output is None else Path(output),
        revision=revision,
        lora=_text(lora),
        overrides=[f"{glob}={format}" for glob, format in (overrides or {}).items()],
        layout=layout,
        calibration=_text(calibration),
        calibration_tokens=calibration_tokens,
        effort=effort,
        imatrix=None if imatrix is None else Path(imatrix),
        split_max_size=None if split_max_size is None else _size("split_max_size", split_max_size),
        save_recipe=None if save_recipe is None else Path(save_recipe),
        cluster=cluster,
        dry_run=dry_run,
        force=force,
    )
    requests = file_set(common, [str(_text(each)) for each in _listed(recipe)], sizes, _listed(bpw))
    written = list(map(Written._of, quantize_all(requests, thread_count(threads), silent)))
    return written if any(isinstance(each, list | tuple) for each in (recipe, bpw, size)) else written[0]


@explained()
def repack(
    source: AnyPath, output: AnyPath, *, layout: str, force: bool = False, threads: int | None = None
) -> Written:
    """Does what `mxtile repack` does."""
    result = _repacking.repack(Path(source), Path(output), layout, force=force, threads=thread_count(threads))
    return Written._of(result)


@explained()
@closing_mappings()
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
    require_range(1, chunks=chunks)
    require_range(3, context=context)
    options = EngineOptions(backend_name=backend, threads=thread_count(threads))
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
