"""From a checkpoint to a GGUF: the function behind `mxtile quantize`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mxtile.formats.checkpoint import SMALL_FILES, published_name
from mxtile.formats.errors import MxtileError
from mxtile.formats.gguf_writer import gguf_size, write_gguf
from mxtile.formats.model import bits_per_weight
from mxtile.formats.output_file import check_output
from mxtile.formats.progress import Progress, silent
from mxtile.recipes.encoding import Encoder
from mxtile.recipes.parallel import Workers
from mxtile.recipes.plan import LAYOUTS, Plan, make_plan
from mxtile.recipes.recipe import DEFAULT_RECIPE, load_recipe
from mxtile.runtime.sources import open_source


@dataclass(frozen=True)
class Quantized:
    output: Path
    bytes: int
    bits_per_weight: float
    recipe: str
    plan: Plan


def _default_output(folder: Path, recipe: str) -> Path:
    """MODEL-RECIPE.gguf in the working folder."""
    model = published_name(folder) or folder.resolve().name
    return Path(re.sub(r"[^\w.+ -]", "_", f"{model}-{recipe}.gguf"))


def _input_files(folder: Path, recipe: str) -> list[Path]:
    return [Path(recipe), *(folder / name for name in SMALL_FILES), *folder.glob("*.safetensors")]


def quantize(
    source: str,
    output: Path | None = None,
    *,
    recipe: str = DEFAULT_RECIPE,
    overrides: Sequence[str] = (),
    layout: str = LAYOUTS[0],
    threads: int = 1,
    force: bool = False,
    dry_run: bool = False,
    progress: Progress = silent,
) -> Quantized:
    """Quantizes a checkpoint folder, a .safetensors file in one, or a Hugging Face model.

    `recipe` is a built-in one's name or a TOML file, and each of `overrides` is `GLOB=FORMAT`. A dry run gives the
    same result, but downloads no weights and writes nothing.
    """
    if layout not in LAYOUTS:
        raise MxtileError(f"there is no layout {layout!r} in this version. Choose {' or '.join(LAYOUTS)}")
    rules = load_recipe(recipe).with_overrides(overrides)
    folder = Path(source).parent if Path(source).is_file() else Path(source)
    output = output or _default_output(folder, rules.name)
    if not dry_run:
        check_output(output, force=force, inputs=[Path(source), *_input_files(folder, recipe)])
    model = open_source(source, download=not dry_run)
    plan = make_plan(model, rules, layout)
    if dry_run:
        size = gguf_size(plan.metadata, plan.entries)
    else:
        shards = {origin.path for tensor in model.tensors.values() for origin in tensor.origins}
        inputs = [*_input_files(model.path, recipe), *shards]
        with Workers(threads) as workers:
            data = Encoder(plan).data(workers, progress)
            size = write_gguf(output, plan.metadata, plan.entries, data, force=force, inputs=inputs)
    return Quantized(output, size, bits_per_weight(plan.entries), rules.name, plan)
