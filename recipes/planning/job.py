"""The options of `quantize`, and every check that can be made before the slow work starts."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from mxtile.formats.arrays import Floats
from mxtile.formats.checkpoint.adapters import is_local
from mxtile.formats.checkpoint.files import SMALL_FILES, published_name
from mxtile.formats.gguf.checksums import ChecksumGuard
from mxtile.formats.gguf.imatrix import read_importance
from mxtile.formats.model import ModelFile
from mxtile.formats.quant.table import LAYOUTS
from mxtile.formats.tokenizer.file_names import OTHER_VOCABULARIES
from mxtile.recipes.calibration.texts import SELF, Texts
from mxtile.recipes.destination import existing_parts
from mxtile.recipes.planning.budget import Assignment, Budget
from mxtile.recipes.planning.plan import PLAIN, Method, PlannedTensor, is_quantized
from mxtile.recipes.planning.planner import Planner, Surveyed
from mxtile.recipes.planning.recipe import DEFAULT_RECIPE, KEEP, MIXED_RECIPE, PLAIN_RECIPE, Recipe, load_recipe
from mxtile.recipes.repack.export import exportable
from mxtile.recipes.repack.export_keys import without_export_keys
from mxtile.recipes.repack.repacking import check_layout
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from mxtile.system.output_file import check_output

SAVE_FLAG = "--save-recipe"
NONE = PLAIN.name
"""The value of `--calibration` that turns it off."""
COARSE_BITS = 3.6

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    source: str
    """A checkpoint folder, a .safetensors file in one, a Hugging Face model, an adapter, or an unquantized GGUF."""
    output: Path | None = None
    revision: str | None = None
    """A branch, tag or commit of a model on Hugging Face."""
    lora: str | None = None
    """A PEFT adapter to merge into the source: a folder, or a name on Hugging Face."""
    recipe: str | None = None
    """A preset's name or a TOML file. By default `mxfp6_m`; `mixed` with a target; `keep` for a quantized source."""
    overrides: Sequence[str] = ()
    """Each is `GLOB=FORMAT`."""
    layout: str | None = None
    """By default the recipe's, or else `tile`."""
    calibration: str | None = None
    """A file of text, `self` or `none`. By default `self`, unless the recipe has next to nothing to gain from it."""
    calibration_tokens: int | None = None
    effort: int = 1
    """Multiplies the default number of tokens, and the length of the runs in which errors are fed back."""
    imatrix: Path | None = None
    bpw: float | None = None
    size: int | None = None
    split_max_size: int | None = None
    save_recipe: Path | None = None
    force: bool = False
    dry_run: bool = False
    """Downloads no weights and writes nothing."""
    cluster: str | None = None
    """The address of a Dask scheduler, whose workers then quantize."""
    folder: Path = Path()
    """Where the file goes if there is no `output`. It is created if need be."""
    suffix: str = ""
    """What follows the recipe in the name of such a file."""

    def input_files(self, source: Path) -> list[Path]:
        files = [source]
        for path in dict.fromkeys((source, Path(self.source), Path(self.lora or source))):
            folder = path.parent if path.is_file() else path
            files += [*(folder / name for name in (*SMALL_FILES, *OTHER_VOCABULARIES)), *folder.glob("*.safetensors")]
        return [*files, *(Path(name) for name in (self.recipe, self.calibration, self.imatrix) if name)]

    def check_outputs(self, output: Path | None, inputs: Sequence[Path]) -> None:
        parts = existing_parts(output) if output and self.split_max_size else []
        for flag, path in (("-o", output), *(("-o", part) for part in parts), (SAVE_FLAG, self.save_recipe)):
            if path and not self.dry_run:
                check_output(path, force=self.force, inputs=inputs, flag=flag)
        if output and self.save_recipe and output.resolve() == self.save_recipe.resolve():
            raise MxtileError(f"-o and {SAVE_FLAG} both name {output}. Give the recipe a file of its own")


@dataclass(frozen=True)
class Job:
    """A request that has been checked, with its model open."""

    planner: Planner
    budget: Budget | None
    texts: Texts | None
    importance: Mapping[str, Floats]
    output: Path
    inputs: Sequence[Path]
    is_remote: bool
    """Whether the weights may still have to be downloaded."""

    @property
    def is_surveyed(self) -> bool:
        """Whether calibration chooses some of its formats."""
        return bool(self.texts and self.budget and self.planner.choosable())

    @property
    def is_coarse(self) -> bool:
        """Whether it has so few bits that its norms will probably be tuned. Only estimates of time rely on this."""
        tensors = self.to_calibrate()
        size = sum(tensor.stored_bytes for tensor in tensors) + self.growth
        return any(tensor.is_rounded for tensor in tensors) and 8 * size < COARSE_BITS * sum(t.weights for t in tensors)

    @property
    def smallest(self) -> Assignment:
        """Each open format at its smallest."""
        return self.budget.smallest if self.budget else {}

    @property
    def growth(self) -> int:
        """By how much the file may exceed its smallest possible size."""
        return self.budget.limit - self.budget.measure(self.smallest) if self.budget else 0

    def assignment(self, survey: Mapping[str, Surveyed]) -> Assignment:
        """The formats that the recipe leaves open. Without a survey's results they are guessed."""
        losses = self.planner.predicted_loss(survey) if self.is_surveyed and survey else self.planner.guessed_loss
        return self.budget.choose(losses) if self.budget else {}

    def to_calibrate(self) -> list[PlannedTensor]:
        """What calibration rounds or gives input scales. Open formats count as the smallest."""
        return [tensor for tensor in self.planner.plan(self.smallest).tensors if tensor.calibrated]


def without_repeats(tensors: Iterable[PlannedTensor]) -> list[PlannedTensor]:
    return list({tensor.key: tensor for tensor in tensors}.values())


def to_calibrate(jobs: Sequence[Job]) -> list[PlannedTensor]:
    """About what the jobs need of calibration, before their formats are chosen."""
    return without_repeats(tensor for job in jobs for tensor in job.to_calibrate())


def _model_name(source: Path) -> str:
    folder = source.parent if source.is_file() else source
    return source.stem if source.suffix == ".gguf" else published_name(folder) or folder.resolve().name


def _default_output(request: Request, recipe: str) -> Path:
    """MODEL-RECIPE.gguf, or MODEL-ADAPTER-RECIPE.gguf."""
    model = "-".join(_model_name(Path(name)) for name in (request.source, request.lora) if name)
    name = f"{model}-{recipe}.gguf".encode(encoding := sys.getfilesystemencoding(), "replace").decode(encoding)
    return Path(re.sub(r"[^\w.+ -]", "_", name))


def _recipe(request: Request, model: ModelFile | None) -> Recipe:
    name = request.recipe
    if name is None and (request.bpw, request.size) != (None, None):
        name = MIXED_RECIPE
    if name is None and model and any(map(is_quantized, model.tensors.values())):
        log.info("%s is already quantized, so its formats are kept; --recipe or --set chooses others", model.path)
        name = KEEP
    if name is None:
        name = PLAIN_RECIPE if request.calibration == NONE else DEFAULT_RECIPE
    return load_recipe(name).with_overrides(request.overrides)


def _open(request: Request, layout: str, *, download: bool) -> ModelFile:
    model = open_source(request.source, revision=request.revision, lora=request.lora, download=download)
    if model.parts and (rounded := next(filter(is_quantized, model.tensors.values()), None)):
        raise MxtileError(
            f"{model.path} is already quantized ({rounded.name} is {rounded.format.name}). Name the model's checkpoint "
            "or a BF16, F16 or F32 GGUF; `mxtile repack` changes this file's layout"
        )
    return exportable(model) if layout == "ggml" else model


def _gains_from_calibration(planner: Planner) -> bool:
    """Whether calibration helps. Q8_0 is accurate enough without it, and codes that are kept do not change."""
    tensors = (tensor for tensor in planner.candidates if tensor.name not in planner.model.draft_tensors)
    return bool(planner.choosable()) or any(tensor.needs_calibration for tensor in tensors)


def _texts(request: Request, uncalibrated: Planner) -> Texts | None:
    source, tokens = request.calibration, request.calibration_tokens
    if source is None:
        source = SELF if tokens is not None or _gains_from_calibration(uncalibrated) else NONE
    if source == NONE and tokens is not None:
        log.warning("--calibration-tokens has no effect beside --calibration %s", NONE)
    if source == NONE and request.effort > 1:
        log.warning("--effort has no effect without calibration")
    return None if source == NONE else Texts.of(uncalibrated.model, source, tokens, request.effort)


def _checked_budget(request: Request, planner: Planner) -> Budget | None:
    budget = planner.budget()
    planner.plan(budget.smallest if budget else {})
    return budget


@contextmanager
def _unlogged() -> Iterator[None]:
    """Suppresses log messages below errors, for work that will be repeated and log them then."""
    logger = logging.getLogger("mxtile")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def prepare(request: Request) -> Job:
    """Builds the job, with every check that needs no weights. `with_weights` continues from there."""
    preferred = _recipe(request, None).layout or LAYOUTS[0]
    check_layout(layout := preferred if request.layout is None else request.layout)
    if request.bpw is not None and request.size is not None:
        raise MxtileError("--bpw and --size are two ways to give one target. Use one")
    request.check_outputs(request.output, request.input_files(Path(request.source)))
    is_remote = not request.dry_run and not is_local(request.source, request.lora)
    with _unlogged() if is_remote else nullcontext():
        model = _open(request, layout, download=not request.dry_run and not is_remote)
    recipe = _recipe(request, model)
    is_default = request.recipe is None and recipe.name == DEFAULT_RECIPE
    label = (PLAIN_RECIPE if is_default else recipe.name) + request.suffix
    output = request.output or request.folder / _default_output(request, label)
    shards = {origin.path for tensor in model.tensors.values() for origin in tensor.origins}
    inputs = [*request.input_files(model.path), *shards, *model.parts]
    request.check_outputs(output if request.folder.exists() else None, inputs)

    importance = read_importance(request.imatrix, model) if request.imatrix else {}
    method = Method("imatrix") if importance else PLAIN
    planner = Planner(model, recipe, layout, method, request.bpw, request.size, request.split_max_size)
    if texts := _texts(request, planner):
        planner = replace(planner, method=Method(SELF if request.calibration in (None, SELF) else "text", texts.tokens))
    return Job(planner, _checked_budget(request, planner), texts, importance, output, inputs, is_remote)


def with_weights(request: Request, job: Job) -> Job:
    """Completes the job: downloads the weights, or verifies a GGUF's checksums."""
    if job.is_remote:  # The weights can change the plan: a saved head may differ, and scales may not be importable.
        planner = replace(job.planner, model=_open(request, job.planner.layout, download=True))
        job = replace(job, planner=planner, budget=_checked_budget(request, planner))
    planner = job.planner
    if planner.method != PLAIN and not planner.candidates:
        log.warning(
            "Recipe %s rounds no tensor to a block format, so there is nothing to calibrate", planner.recipe.name
        )
        job = replace(job, texts=None, planner=replace(planner, method=PLAIN))
    if planner.model.parts and not request.dry_run:
        ChecksumGuard(planner.model).check(planner.model.tensors.values())
    return replace(job, planner=replace(job.planner, model=without_export_keys(planner.model, keep_text=True)))
