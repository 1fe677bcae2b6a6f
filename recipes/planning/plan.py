"""Decides each tensor's format, and with that everything about the file but its tensor data."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mxtile.formats.arrays import Floats, Shape
from mxtile.formats.checkpoint.imported import Imported
from mxtile.formats.gguf.spec import CALIBRATION_KEY, CALIBRATION_TOKENS_KEY, RECIPE_KEY, RECIPE_NAME_KEY
from mxtile.formats.gguf.summary import file_type_key
from mxtile.formats.model import INPUT_SCALE_SUFFIX, WEIGHT_SCALE_SUFFIX, ModelFile, Tensor, TensorInfo, sibling_name
from mxtile.formats.quant.codec import Codec
from mxtile.formats.quant.layouts import Layout, as_matrices
from mxtile.formats.quant.scales import UNCALIBRATED
from mxtile.formats.quant.stock_types import SUPER_BLOCK, StockFormat
from mxtile.formats.quant.table import (
    BF16,
    F16,
    F32,
    LAYOUTS,
    Q8_0,
    Format,
    PlainFormat,
    fitting_format,
    layout_of,
    stock_format,
)
from mxtile.recipes.planning.namesakes import NAMESAKES
from mxtile.recipes.planning.recipe import AUTO, Recipe, Rule, suggestion
from mxtile.recipes.planning.unrounded import unrounded_format
from mxtile.recipes.written import Change, name_some
from mxtile.runtime.architectures.conversion import DRAFT
from mxtile.system.errors import MxtileError

QUANTIZATION_VERSION = 2
"""llama.cpp's GGML_QNT_VERSION, which applies to Q8_0."""

log = logging.getLogger(__name__)


def is_quantized(tensor: Tensor) -> bool:
    return isinstance(tensor, Imported) or not isinstance(tensor.format, PlainFormat)


def _stored_as(tensor: Tensor) -> str:
    return tensor.stored_as if isinstance(tensor, Imported) else tensor.format.name


@dataclass(frozen=True, eq=False)
class PlannedTensor(TensorInfo):
    source: Tensor
    source_scales: Floats
    """The weight scale that the source's values still need, for each expert."""
    note: str = ""
    """Why the format is not the one that the recipe asks for, or that the source has."""
    calibrated: bool = False
    """Whether calibration rounds it, or gives it the input scales that the source lacks."""

    @property
    def key(self) -> tuple[str, int]:
        """What tells it from the same tensor in another format or layout."""
        return self.name, self.layout.gguf_type

    @property
    def kept(self) -> bool:
        """Whether the source's codes and block scales are copied, without requantizing."""
        return self.format is self.source.format and isinstance(self.format, Codec)

    @property
    def is_copy(self) -> bool:
        """Whether its weight and input scales are copied too."""
        return self.kept and not self.calibrated

    @property
    def is_rounded(self) -> bool:
        """Whether it has to be quantized."""
        return isinstance(self.format, Codec) and not self.kept

    @property
    def needs_calibration(self) -> bool:
        return isinstance(self.format, Codec) and self.format.needs_calibration and not self.kept

    @property
    def change(self) -> Change:
        copied = self.format is self.source.format and (self.kept or bool((self.source_scales == 1).all()))
        return Change(_stored_as(self.source), None, self.note, copied or self.format is F32)

    @property
    def siblings(self) -> tuple[TensorInfo, ...]:
        """The per-expert scale tensors that follow this one. A copied tensor keeps the source's instead."""
        if self.is_copy or len(self.shape) < 3 or not self.layout.header_bytes:
            return ()
        suffixes = (WEIGHT_SCALE_SUFFIX, INPUT_SCALE_SUFFIX) if self.calibrated else (WEIGHT_SCALE_SUFFIX,)
        return tuple(map(self.scale_sibling, suffixes))

    def scale_sibling(self, suffix: str) -> TensorInfo:
        return TensorInfo(sibling_name(self.name, suffix), as_matrices(self.shape)[:1], F32, F32.layouts[0])


@dataclass(frozen=True)
class Method:
    """The calibration method, as the file's metadata records it."""

    name: str
    """`none`, `imatrix`, `self` or `text`."""
    tokens: int = 0
    """The number of calibration tokens."""


PLAIN = Method("none")


@dataclass(frozen=True)
class Plan:
    metadata: Mapping[str, Any]
    tensors: tuple[PlannedTensor, ...]

    @property
    def entries(self) -> list[TensorInfo]:
        """Every tensor of the file in order, siblings included."""
        return [entry for tensor in self.tensors for entry in (tensor, *tensor.siblings)]


def staging_layout(format: Format, layout: str, shape: Shape) -> Layout:
    """The layout that weights are first rounded into, before any export to ggml."""
    if isinstance(format, StockFormat):
        return format.layouts[0] if (own := layout_of(format, layout)).shape_error(shape) else own
    return layout_of(format, "cpu" if layout == "ggml" else layout)


def misfit_note(wanted: Format, given: Format, columns: int) -> str:
    return f"{given.name} instead of {wanted.name}, as rows of {columns} are no multiple of {SUPER_BLOCK}"


def _names(model: ModelFile, name: str) -> tuple[str, ...]:
    """The names that rules can match. A draft head's block number varies by model, so it also matches as `mtp`."""
    return (name, DRAFT + name.split(".", 2)[2]) if name in model.draft_tensors else (name,)


def _check_rules(model: ModelFile, recipe: Recipe) -> None:
    for rule in recipe.rules:
        if rule.optional:
            continue
        named = [rule.match] if rule.match in model.tensors else model.tensors  # A resolved recipe has hundreds.
        matched = [model.tensors[name] for name in named if rule.matches(*_names(model, name))]
        if not matched:
            tied = " (the head is tied to token_embd.weight)" if rule.matches("output.weight") else ""
            raise MxtileError(
                f"{rule.origin}: {rule.match!r} matches no tensor{tied or suggestion(rule.match, model.tensors)}. "
                "--dry-run lists the names"
            )
        if rule.format not in (F32, None) and all(map(unrounded_format, matched)):
            raise MxtileError(
                f"{rule.origin}: {rule.match!r} matches only norms, biases, routers, indexers or convolutions, such "
                f"as {matched[0].name}, and those are never quantized. Remove the rule"
            )


def ruled_tensors(model: ModelFile, recipe: Recipe) -> list[tuple[Tensor, Rule]]:
    """The matrices that the recipe has a rule for, each with the rule that decides."""
    _check_rules(model, recipe)
    ruled = ((t, recipe.rule_for(*_names(model, t.name))) for t in model.tensors.values() if not unrounded_format(t))
    return [(tensor, rule) for tensor, rule in ruled if rule]


def _choose(model: ModelFile, tensor: Tensor, recipe: Recipe, layout: str) -> tuple[Format, str]:
    """The format, and a note if it is not the recipe's."""
    if unrounded := unrounded_format(tensor):
        return unrounded, ""
    if (rule := recipe.rule_for(*_names(model, tensor.name))) is None:
        raise MxtileError(f'recipe {recipe.name} has no rule for {tensor.name}. Start it with a rule that matches "*"')
    assert rule.format is not AUTO
    # Among formats near FP8's size, Q8_0 adds the least error to weights that cannot be kept.
    wanted = rule.format or (Q8_0 if isinstance(tensor, Imported) else tensor.format)
    columns = tensor.shape[-1]
    if (fitting := fitting_format(wanted, columns)) is not wanted and not columns % Q8_0.block:
        return fitting, misfit_note(wanted, fitting, columns)
    problem = staging_layout(wanted, layout, tensor.shape).shape_error(tensor.shape)
    if layout == "ggml" and not stock_format(wanted):
        problem = "llama.cpp has no such type"
    if problem is None:
        return wanted, ""
    half = F16 if tensor.format is F16 else BF16
    fallback = half if Q8_0.layouts[0].shape_error(tensor.shape) else Q8_0
    return fallback, f"{fallback.name} instead of {wanted.name}, as {problem}"


def _plan_tensor(model: ModelFile, tensor: Tensor, recipe: Recipe, layout: str, calibrated: bool) -> PlannedTensor:
    format, note = _choose(model, tensor, recipe, layout)
    if isinstance(tensor, Imported) or (is_quantized(tensor) and format is not tensor.format):
        step = "decoded" if format is F32 else "decoded and rounded again"
        obstacle = f" (it cannot be kept, as {tensor.coded})" if isinstance(tensor, Imported) else ""
        note = f"{note or format.name}, {step} from {_stored_as(tensor)}{obstacle}"
    stored = tensor.name, tensor.shape, format, staging_layout(format, layout, tensor.shape)
    weight_scales, input_scales = model.scales(tensor.name)
    planned = PlannedTensor(*stored, tensor, weight_scales, note)
    lacks_scales = bool(planned.layout.header_bytes and (input_scales == UNCALIBRATED).all())
    return replace(planned, calibrated=calibrated and (planned.is_rounded or lacks_scales))


def report_plan(model: ModelFile, plan: Plan) -> None:
    """Logs what is not stored as the recipe or the source has it."""
    tensors = plan.tensors
    changed: dict[str, list[str]] = defaultdict(list)
    for tensor in tensors:
        changed[tensor.note].append(tensor.name)
    for note, (first, *others) in changed.items():
        if note:
            more = f"; so do {len(others)} more (--dry-run lists them)" if others else ""
            log.warning("%s gets %s%s", first, note, more)
    kept = [tensor for tensor in tensors if tensor.kept]
    for format, count in Counter(tensor.format.name for tensor in kept).items():
        log.info("Keeping %d quantized tensors exactly, as %s", count, format)
    calibrated = {tensor.name: model.scales(tensor.name)[1] != UNCALIBRATED for tensor in kept}
    if partly := [name for name, experts in calibrated.items() if experts.any() and not experts.all()]:
        log.warning("%s: some experts have no input scale, and get 1 (not calibrated)", name_some(partly))


def make_plan(model: ModelFile, recipe: Recipe, layout: str = LAYOUTS[0], method: Method = PLAIN) -> Plan:
    """Reads no weights. The tensors are in the staging layout, and the recipe leaves nothing to `auto`."""
    _check_rules(model, recipe)
    measured = model.tensors.keys() - model.draft_tensors if method.tokens else set()
    planned = [_plan_tensor(model, tensor, recipe, layout, name in measured) for name, tensor in model.tensors.items()]
    applied = {sibling.name for tensor in planned if not tensor.is_copy for sibling in model.siblings(tensor.name)}
    tensors = tuple(tensor for tensor in planned if tensor.name not in applied)
    own = {
        "general.quantization_version": QUANTIZATION_VERSION,
        RECIPE_NAME_KEY: recipe.name,
        RECIPE_KEY: recipe.toml(),
    }
    if any(tensor.is_rounded or tensor.calibrated for tensor in tensors):
        own |= {CALIBRATION_KEY: method.name, CALIBRATION_TOKENS_KEY: method.tokens}
    file_type = file_type_key(tensors, NAMESAKES[recipe.namesake].file_type if recipe.namesake else None)
    return Plan({**model.metadata, **file_type, **own}, tensors)
