"""A recipe on one model: the formats that each tensor may get, and the plan that follows from each choice."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mxtile.formats.gguf.writer import gguf_parts
from mxtile.formats.model import WEIGHT_SCALE_SUFFIX, ModelFile, Tensor, TensorInfo
from mxtile.formats.quant.codec import Codec
from mxtile.formats.quant.elements import E8M0
from mxtile.formats.quant.table import (
    MXFP4,
    MXFP6,
    NVFP4,
    Q8_0,
    BlockFormat,
    Format,
    fitting_format,
    layout_of,
    stock_format,
)
from mxtile.recipes.planning.budget import Assignment, Budget, Losses, loss_by_noise
from mxtile.recipes.planning.namesakes import NAMESAKES
from mxtile.recipes.planning.plan import (
    Method,
    Plan,
    PlannedTensor,
    make_plan,
    misfit_note,
    ruled_tensors,
    staging_layout,
)
from mxtile.recipes.planning.recipe import AUTO, MIXED_RECIPE, MOST_BITS, Recipe, Rule
from mxtile.recipes.repack.export import mock_file
from mxtile.recipes.repack.layout_conversion import loads_scale_tensors
from mxtile.recipes.repack.repacking import contents_in_layout
from mxtile.runtime.architectures.conversion import EMBEDDING, HEAD
from mxtile.system.errors import MxtileError

CHOICES = (NVFP4, MXFP6, Q8_0)
OWN_SHARE = 0.85
"""Measured on the embedding of SmolLM2-135M, whose largest weights matter most."""
HEAD_WEIGHT = 100
"""Calibration finds the output head about as sensitive as this many other matrices."""


class Surveyed(NamedTuple):
    """Times a format's `noise`, a sensitivity is in proportion to the KL divergence to be expected."""

    sensitivity: float = 0.0
    """To errors that are as large as the weights around them."""
    own_sensitivity: float = 0.0
    """To errors that are as large as the weight itself."""
    peak: float = 0.0
    """The largest magnitude of a weight."""

    def loss(self, format: Codec) -> float:
        """A search among fine scales fits a large weight that matters. Among powers of two it cannot."""
        own = OWN_SHARE if isinstance(format, BlockFormat) and format.scale is E8M0 else 0
        return format.noise * (own * self.own_sensitivity + (1 - own) * self.sensitivity)


@dataclass(frozen=True)
class Planner:
    model: ModelFile
    recipe: Recipe
    layout: str
    method: Method
    bpw: float | None = None
    size: int | None = None
    split_max_size: int | None = None

    @property
    def _head(self) -> str:
        return HEAD if HEAD in self.model.tensors else EMBEDDING

    def _stored_format(self, format: Format) -> Format:
        return (stock_format(format) or Q8_0) if self.layout == "ggml" else format

    def _sizes(self, tensor: Tensor, *formats: Format) -> dict[Format, int]:
        """The tensor's size in each of `formats` that can hold it. In the ggml layout MXFP6 is as large as Q8_0."""
        return {
            format: layout_of(self._stored_format(format), self.layout).stored_bytes(tensor.shape)
            for format in formats
            if not staging_layout(format, self.layout, tensor.shape).shape_error(tensor.shape)
        }

    def _auto_sizes(self, tensor: Tensor) -> dict[Format, int]:
        """An `auto` tensor's size by format, smallest first. No format is offered that would be stored as Q8_0."""
        own, lacks_scale = tensor.format, self.layout == "ggml" and not loads_scale_tensors(self.model, tensor.name)
        fitting = (fitting_format(format, tensor.shape[-1]) for format in self.recipe.choices or CHOICES)
        choices = [f for f in fitting if self._stored_format(f) is f and not (f is NVFP4 and lacks_scale)]
        may_stay = own in choices or not self.recipe.choices or own is MXFP4  # llama.cpp and ollama both read that.
        if isinstance(own, Codec) and may_stay:  # A wider one would only add error.
            choices = [f for f in choices if isinstance(f, Codec) and f.bits < own.bits]
            choices.append(own if self.layout != "ggml" or stock_format(own) else Q8_0)
        sizes = self._sizes(tensor, *choices) or {Q8_0: Q8_0.layouts[0].stored_bytes(tensor.shape)}
        return dict(sorted(sizes.items(), key=lambda pair: pair[1]))

    @cached_property
    def _lifts(self) -> dict[str, dict[Format, int]]:
        """Each rounded tensor's sizes in its rule's format and in the wider `lift` format, if it can have both."""
        found = {
            tensor.name: self._sizes(tensor, rule.format, rule.lift)
            for tensor, rule in self._ruled
            if rule.lift and isinstance(rule.format, Codec) and tensor.format is not rule.format
        }
        return {name: sizes for name, sizes in found.items() if len(sizes) == 2}

    @cached_property
    def _may_lower(self) -> bool:
        """Whether `lower` formats are allowed: only if lifting the head alone exceeds the recipe's `lift_share`."""
        own, lifted = self._lifts[self._head].values() if self._head in self._lifts else (0, 0)
        return lifted - own > (self.recipe.lift_share or 0) * sum(min(sizes.values()) for sizes in self._lifts.values())

    def _lift_sizes(self, tensor: Tensor, rule: Rule) -> dict[Format, int]:
        """A liftable tensor's size by format. A free lift, as MXFP6 to Q8_0 in ggml, is made without measuring."""
        if not rule.lift or not (sizes := self._lifts.get(tensor.name)):
            return {}
        if sizes[rule.lift] == min(sizes.values()):
            return {rule.lift: sizes[rule.lift]}
        if not self.method.tokens or tensor.name in self.model.draft_tensors:
            return {}
        return (self._sizes(tensor, rule.lower) if rule.lower and self._may_lower else {}) | sizes

    @cached_property
    def _ruled(self) -> list[tuple[Tensor, Rule]]:
        return ruled_tensors(self.model, self.recipe)

    @cached_property
    def _options(self) -> dict[str, dict[Format, int]]:
        sizes = {t.name: self._auto_sizes(t) if r.format is AUTO else self._lift_sizes(t, r) for t, r in self._ruled}
        return {name: each for name, each in sizes.items() if each}

    @property
    def has_auto(self) -> bool:
        return any(rule.format is AUTO for _, rule in self._ruled)

    def resolved(self, assignment: Assignment) -> Recipe:
        ruled = {tensor.name: rule.format for tensor, rule in self._ruled}
        chosen = {name: format for name, format in assignment.items() if format is not ruled[name]}
        return self.recipe.resolved(chosen) if self._options else self.recipe

    def plan(self, assignment: Assignment) -> Plan:
        plan = make_plan(self.model, self.resolved(assignment), self.layout, self.method)
        return replace(plan, tensors=tuple(self._explained(t) if t.name in assignment else t for t in plan.tensors))

    def _explained(self, tensor: PlannedTensor) -> PlannedTensor:
        """Adds a note if the tensor's format is none of the recipe's choices, but stands in for one."""
        columns, choices = tensor.shape[-1], self.recipe.choices
        replaced = [format for format in choices if fitting_format(format, columns) is tensor.format]
        if tensor.note or not replaced or tensor.format in choices:
            return tensor
        return replace(tensor, note=misfit_note(replaced[-1], tensor.format, columns))

    @cached_property
    def candidates(self) -> list[PlannedTensor]:
        """Each tensor that is to be rounded or given input scales, in each format that it may get."""
        found: dict[tuple[str, str], PlannedTensor] = {}
        for rank in range(max(map(len, self._options.values()), default=1)):
            assignment = {name: list(sizes)[min(rank, len(sizes) - 1)] for name, sizes in self._options.items()}
            found |= {(t.name, t.format.name): t for t in self.plan(assignment).tensors if t.is_rounded or t.calibrated}
        return list(found.values())

    def calibrated(self) -> list[PlannedTensor]:
        """The candidates that go through calibration. A tensor may be listed several times, in different formats."""
        return [tensor for tensor in self.candidates if tensor.calibrated]

    def choosable(self) -> set[str]:
        """The names of the tensors that have more than one candidate format."""
        return {name for name, sizes in self._options.items() if len(sizes) > 1}

    def guessed_loss(self, name: str, format: Format) -> float:
        """Estimates a loss without calibration. The head's errors reach the logits directly, so they count most."""
        return loss_by_noise(name, format) * (HEAD_WEIGHT if name == self._head else 1)

    def predicted_loss(self, survey: Mapping[str, Surveyed]) -> Losses:
        """Estimates losses from a survey. What that leaves out, such as a draft head, counts as typical."""
        typical = Surveyed(*map(statistics.median, zip(*survey.values(), strict=True)))
        too_large = self.out_of_range(survey)

        def loss(name: str, format: Format) -> float:
            assert isinstance(format, Codec)
            if (name, format.name) in too_large:
                return math.inf
            return 0.0 if format is self.model.tensors[name].format else survey.get(name, typical).loss(format)

        return loss

    def out_of_range(self, survey: Mapping[str, Surveyed]) -> set[tuple[str, str]]:
        """The names of tensors and of their choices that cannot hold them. One with a weight scale holds any."""
        return {
            (name, format.name)
            for name in self.choosable() & survey.keys()
            for format in self._options[name]
            if isinstance(format, Codec) and not format.layouts[0].header_bytes and survey[name].peak > format.largest
        }

    def _contents(self, assignment: Assignment) -> tuple[Mapping[str, Any], list[TensorInfo]]:
        plan = self.plan(assignment)
        if self.layout != "ggml":
            return plan.metadata, plan.entries
        metadata, entries = contents_in_layout(mock_file(plan, Path()), self.layout)
        # Whether these need a scale tensor shows only once they are rounded, so room is left for one.
        scaled = (t for t in plan.tensors if t.format in (MXFP6, MXFP4) and loads_scale_tensors(self.model, t.name))
        return metadata, entries + [t.scale_sibling(WEIGHT_SCALE_SUFFIX) for t in scaled]

    def file_bytes(self, assignment: Assignment) -> int:
        return sum(part.size for part in gguf_parts(*self._contents(assignment), self.split_max_size))

    def _measure(self, assignment: Assignment) -> int:
        """The bytes of the file if the target is a size, and otherwise those of its tensors."""
        if self.size is not None:
            return self.file_bytes(assignment)
        return sum(entry.stored_bytes for entry in self._contents(assignment)[1])

    def _lift_budget(self) -> Budget:
        """The budget for lifts: `lift_share` of the tensors' bytes, which must cover the header's longer recipe too."""
        assert self.recipe.lift_share
        limit = self.file_bytes({}) + int(self.recipe.lift_share * self._measure({}))
        return Budget(self._options, limit, self.file_bytes, window=1)

    def _namesake_budget(self, namesake: str) -> Budget:
        """The budget is the size of llama-quantize's file. It gives way where the model or --set rules that out."""
        limit = NAMESAKES[namesake].file_bytes(self.model, [tensor.name for tensor, _ in self._ruled])
        budget = Budget(self._options, limit, self.file_bytes, window=1)
        return replace(budget, limit=max(limit, self.file_bytes(budget.smallest)))

    def budget(self) -> Budget | None:
        """The size budget, or None if nothing is left to choose. Raises if the user's target cannot be reached."""
        is_given = (self.bpw, self.size) != (None, None)
        if not is_given and not self.has_auto:
            return self._lift_budget() if self._options else None
        if not is_given and self.recipe.bpw is None and self.recipe.namesake:
            return self._namesake_budget(self.recipe.namesake)
        weights = sum(tensor.weights for tensor in self.model.tensors.values())

        def as_bits(size: int) -> str:
            return f"{math.ceil(8000 * size / weights) / 1000:g}"

        if self.size is not None:
            limit, spell, asked = self.size, _as_size, f"--size {_as_size(self.size)}"
        elif (bpw := self.recipe.bpw if self.bpw is None else self.bpw) is not None:
            limit, spell, asked = int(min(max(bpw, 0), 2 * MOST_BITS) * weights / 8), as_bits, f"--bpw {bpw:g}"
        else:
            raise MxtileError(
                f"recipe {self.recipe.name} leaves formats to auto. Give it a target with --bpw or --size"
            )
        budget = Budget(self._options, limit, self._measure)
        if not is_given:  # The recipe's own target gives way where the layout, the source or --set rules it out.
            return replace(budget, limit=max(limit, self._measure(budget.smallest)))
        if self.has_auto:
            budget.check(asked, spell)
            return budget
        if (least := self._measure(budget.smallest)) > limit:
            raise MxtileError(
                f"{asked} cannot be reached, as recipe {self.recipe.name} takes {spell(least)}. "
                f"Use --recipe {MIXED_RECIPE}, or leave some formats to it with --set GLOB=auto"
            )
        return replace(budget, window=1) if self._options else None


def _as_size(size: int) -> str:
    """Formats a size in MB, rounded up to four digits so that it can be given back to --size."""
    step = 10 ** max(len(str(size)) - 4, 0)
    return f"{-(-size // step) * step / 1e6:.10g}MB"
