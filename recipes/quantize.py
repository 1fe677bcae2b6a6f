"""From a checkpoint to a GGUF: the function behind `mxtile quantize`."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mxtile.formats.checkpoint import SMALL_FILES, published_name
from mxtile.formats.checksums import ChecksumGuard
from mxtile.formats.errors import MxtileError
from mxtile.formats.gguf_writer import gguf_size, write_gguf
from mxtile.formats.model import ModelFile
from mxtile.formats.output_file import check_output
from mxtile.formats.progress import Progress, silent
from mxtile.formats.table import LAYOUTS
from mxtile.recipes.encoding import Encoder
from mxtile.recipes.export import foreseen, spooled
from mxtile.recipes.moves import check_exportable
from mxtile.recipes.parallel import Workers
from mxtile.recipes.plan import is_quantized, make_plan
from mxtile.recipes.recipe import DEFAULT_RECIPE, KEEP, load_recipe
from mxtile.recipes.repack import check_layout, write_in_layout
from mxtile.recipes.written import Written
from mxtile.runtime.sources import open_source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantized(Written):
    recipe: str
    altered_by_layout: Sequence[str] = ()
    """The tensors whose rounded values the ggml layout could not keep exactly."""


def _default_output(source: Path, recipe: str) -> Path:
    """MODEL-RECIPE.gguf in the working folder."""
    folder = source.parent if source.is_file() else source
    model = source.stem if source.suffix == ".gguf" else published_name(folder) or folder.resolve().name
    return Path(re.sub(r"[^\w.+ -]", "_", f"{model}-{recipe}.gguf"))


def _input_files(source: Path, recipe: str | None) -> list[Path]:
    folder = source.parent if source.is_file() else source
    files = [source, *(folder / name for name in SMALL_FILES), *folder.glob("*.safetensors")]
    return [*files, Path(recipe)] if recipe else files


def _default_recipe(model: ModelFile) -> str:
    if not any(map(is_quantized, model.tensors.values())):
        return DEFAULT_RECIPE
    log.info("%s is already quantized, so its formats are kept; --recipe or --set chooses others", model.path)
    return KEEP


def _check_gguf(model: ModelFile, dry_run: bool) -> None:
    if rounded := next(filter(is_quantized, model.tensors.values()), None):
        raise MxtileError(
            f"{model.path} is already quantized ({rounded.name} is {rounded.format.name}). Name the model's checkpoint "
            "or a BF16, F16 or F32 GGUF; `mxtile repack` changes this file's layout"
        )
    if not dry_run:
        ChecksumGuard(model).check(model.tensors.values())


@contextmanager
def _unlogged() -> Iterator[None]:
    """For work whose notices will be given again."""
    logger = logging.getLogger("mxtile")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _with_export(rounded: Quantized, exported: Written) -> Quantized:
    changes = dict(rounded.changes)
    for name in changes.keys() & exported.changes.keys():
        first, then = changes[name], exported.changes[name]
        note = "; ".join(filter(None, (first.note, then.note)))
        changes[name] = replace(first, note=note, exact=first.exact and then.exact, layout_error=then.layout_error)
    return Quantized(exported.output, exported.bytes, exported.tensors, changes, rounded.recipe, exported.inexact)


def quantize(
    source: str,
    output: Path | None = None,
    *,
    recipe: str | None = None,
    overrides: Sequence[str] = (),
    layout: str = LAYOUTS[0],
    threads: int = 1,
    force: bool = False,
    dry_run: bool = False,
    progress: Progress = silent,
) -> Quantized:
    """Quantizes a checkpoint folder, a .safetensors file in one, a Hugging Face model, or an unquantized GGUF.

    `recipe` is a built-in one's name or a TOML file; by default `mxfp6`, or `keep` for a checkpoint that is already
    quantized. Each of `overrides` is `GLOB=FORMAT`. A dry run gives the same result, but downloads no weights and
    writes nothing.
    """
    check_layout(layout)
    rules = load_recipe(recipe or DEFAULT_RECIPE).with_overrides(overrides)
    if output and not dry_run:
        check_output(output, force=force, inputs=_input_files(Path(source), recipe))
    if not dry_run and not Path(source).exists():  # Whatever a plan can find wrong is found before the download.
        with _unlogged():
            planned = quantize(source, output, recipe=recipe, overrides=overrides, layout=layout, dry_run=True)
        check_output(planned.output, force=force, inputs=[])
    model = open_source(source, download=not dry_run)
    if model.parts:
        _check_gguf(model, dry_run)
    if recipe is None:
        rules = load_recipe(_default_recipe(model)).with_overrides(overrides)
    output = output or _default_output(Path(source), rules.name)
    shards = {origin.path for tensor in model.tensors.values() for origin in tensor.origins}
    inputs = [*_input_files(model.path, recipe), *shards, *model.parts]
    if not dry_run:
        check_output(output, force=force, inputs=inputs)

    plan = make_plan(model, rules, "cpu" if layout == "ggml" else layout)
    changes = {tensor.name: tensor.change for tensor in plan.tensors}
    result = Quantized(output, gguf_size(plan.metadata, plan.entries), plan.entries, changes, rules.name)
    with Workers(threads) as workers:
        if layout != "ggml":
            if not dry_run:
                data = Encoder(plan).data(workers, progress)
                write_gguf(output, plan.metadata, plan.entries, data, force=force, inputs=inputs)
            return result
        for tensor in plan.tensors:
            check_exportable(tensor.name, tensor.format, source, "Choose another layout, or give it q8_0 with --set")
        rounded = foreseen(plan, output) if dry_run else spooled(plan, Encoder(plan).data(workers, progress), output)
        with rounded as file:
            exported = write_in_layout(
                file, output, layout, workers, progress, force=force, inputs=inputs, dry_run=dry_run
            )
    return _with_export(result, exported)
