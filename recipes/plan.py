"""Decides each tensor's format, and with that everything about the file but its tensor data."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mxtile.formats.errors import MxtileError
from mxtile.formats.gguf_spec import RECIPE_KEY, RECIPE_NAME_KEY
from mxtile.formats.layouts import Layout
from mxtile.formats.model import WEIGHT_SCALE_SUFFIX, ModelFile, Tensor, TensorInfo, sibling_name
from mxtile.formats.table import BF16, F16, F32, MXFP4, MXFP6, MXFP8, NVFP4, Q8_0, Format
from mxtile.recipes.recipe import Recipe, suggestion

LAYOUTS = ("tile",)
ROUTER_SUFFIX = "ffn_gate_inp.weight"
FILE_TYPES = {F32: 0, F16: 1, Q8_0: 7, BF16: 32, MXFP6: 50, NVFP4: 1000, MXFP4: 1001, MXFP8: 1002}
"""`general.file_type`, by the format that holds the most weights."""
QUANTIZATION_VERSION = 2
"""llama.cpp's, which Q8_0 is subject to."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedTensor(TensorInfo):
    source: Tensor
    note: str = ""
    """Why the format is not the one that the recipe asks for."""

    @property
    def sibling(self) -> TensorInfo | None:
        """The tensor that follows this one with a weight scale for each expert."""
        if len(self.shape) < 3 or not self.layout.header_bytes:
            return None
        return TensorInfo(sibling_name(self.name, WEIGHT_SCALE_SUFFIX), self.shape[:1], F32, F32.layouts[0])


@dataclass(frozen=True)
class Plan:
    metadata: Mapping[str, Any]
    tensors: tuple[PlannedTensor, ...]

    @property
    def entries(self) -> list[TensorInfo]:
        """Every tensor of the file in order, siblings included."""
        return [entry for tensor in self.tensors for entry in (tensor, tensor.sibling) if entry]


def _stays_f32(tensor: Tensor) -> bool:
    return len(tensor.shape) == 1 or tensor.name.endswith(ROUTER_SUFFIX)


def _check_rules(model: ModelFile, recipe: Recipe) -> None:
    for rule in recipe.rules:
        if rule.optional:
            continue
        matched = [tensor for name, tensor in model.tensors.items() if rule.matches(name)]
        if not matched:
            tied = " (the head is tied to token_embd.weight)" if rule.matches("output.weight") else ""
            raise MxtileError(
                f"{rule.origin}: {rule.match!r} matches no tensor{tied or suggestion(rule.match, model.tensors)}. "
                "--dry-run lists the names"
            )
        if rule.format is not F32 and all(map(_stays_f32, matched)):
            raise MxtileError(
                f"{rule.origin}: {rule.match!r} matches only norms, biases or routers, such as {matched[0].name}, "
                "and those stay F32. Remove the rule"
            )


def _layout(format: Format, name: str) -> Layout:
    """The layout of that name, or the only one that the format has."""
    return next((layout for layout in format.layouts if layout.name == name), format.layouts[0])


def _plan_tensor(tensor: Tensor, recipe: Recipe, layout: str) -> PlannedTensor:
    def planned(format: Format, note: str = "") -> PlannedTensor:
        return PlannedTensor(tensor.name, tensor.shape, format, _layout(format, layout), tensor, note)

    if _stays_f32(tensor):
        return planned(F32)
    wanted = next((rule.format for rule in reversed(recipe.rules) if rule.matches(tensor.name)), None)
    if wanted is None:
        raise MxtileError(f'recipe {recipe.name} has no rule for {tensor.name}. Start it with a rule that matches "*"')
    if (problem := _layout(wanted, layout).misfit(tensor.shape)) is None:
        return planned(wanted)
    half = F16 if tensor.format is F16 else BF16
    fallback = half if _layout(Q8_0, layout).misfit(tensor.shape) else Q8_0
    return planned(fallback, f"{fallback.name} instead of {wanted.name}, as {problem}")


def make_plan(model: ModelFile, recipe: Recipe, layout: str = LAYOUTS[0]) -> Plan:
    """Reads no weights. Tensors that cannot have the recipe's format are logged."""
    _check_rules(model, recipe)
    tensors = tuple(_plan_tensor(tensor, recipe, layout) for tensor in model.tensors.values())
    changed: dict[str, list[str]] = defaultdict(list)
    weights: Counter[Format] = Counter()
    for tensor in tensors:
        weights[tensor.format] += tensor.weights
        if tensor.note:
            changed[tensor.note].append(tensor.name)
    for note, (first, *others) in changed.items():
        log.warning("%s gets %s%s", first, note, f"; so do {len(others)} more (--dry-run lists them)" if others else "")
    own = {
        "general.file_type": FILE_TYPES[weights.most_common(1)[0][0]],
        "general.quantization_version": QUANTIZATION_VERSION,
        RECIPE_NAME_KEY: recipe.name,
        RECIPE_KEY: recipe.toml(),
    }
    return Plan({**model.metadata, **own}, tensors)
