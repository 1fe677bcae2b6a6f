"""Finds the settings that stock llama.cpp would misread, and the keys that an export needs instead.

No weights are read.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from mxtile.formats.arrays import Floats
from mxtile.formats.gguf.spec import ARCHITECTURE_KEY
from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.recipes.repack import stock_rope
from mxtile.runtime.architectures.base import hyperparameters
from mxtile.runtime.architectures.conversion import HEAD
from mxtile.runtime.architectures.dimensions import Dimensions, read_dimensions
from mxtile.runtime.architectures.rope import FACTORS
from mxtile.system.errors import MxtileError

WINDOW = "attention.sliding_window"
CHANGED_KEYS = ("context_length", stock_rope.ORIGINAL_CONTEXT, stock_rope.SECTIONS, *stock_rope.RAMP_KEYS)
MOST_LAYERS = 512
LARGEST_DELTA_EPSILON = 1.1e-5
"""llama.cpp uses the RMS norms' epsilon for Gated DeltaNet's L2 norms too. Up to this value, that is harmless."""

LIKE_LLAMA = ("llama", "granite", "granitemoe")
HYBRIDS = ("qwen35", "qwen35moe")
_RESTRICTED_TENSORS = (
    (re.escape(FACTORS), LIKE_LLAMA, "llama3 RoPE scaling"),
    (r"blk\.\d+\.attn_output\.bias", LIKE_LLAMA, "bias on attention's output (attention_bias)"),
    (r"blk\.\d+\.ffn_gate_inp\.weight", (*LIKE_LLAMA, "qwen3moe", "qwen35moe"), "experts"),
    (r"blk\.\d+\.ffn_gate_inp_shexp\.weight", ("qwen35moe",), "gated shared expert"),
    (r"blk\.\d+\.ffn_gate_up_exps\.weight", ("qwen35moe",), "experts with gate and up in one tensor"),
    (r"blk\.\d+\.(attn_qkv_gate|ssm_beta_alpha)\.weight", ("qwen35",), "stacked inputs of Gated DeltaNet"),
    (r"blk\.\d+\.(attn_gate|ssm_(alpha|beta|out)|ffn_gate_inp(_shexp)?|nextn\.eh_proj)\.bias", (), "such bias"),
)
"""Tensors that llama.cpp accepts only in some architectures: a name pattern, those architectures, a description."""


@dataclass(frozen=True)
class ExportChanges:
    """What a file needs for llama.cpp to compute as mxtile does."""

    keys: Mapping[str, Any] = field(default_factory=dict)
    """The keys to set, without the architecture prefix. A value of None removes the key."""
    factors: Floats | None = None
    """The values of a `rope_freqs.weight` tensor to add."""
    cause: str = ""
    """What llama.cpp would otherwise get wrong. Empty if nothing needs to change."""


class UnexportableError(MxtileError):
    def __init__(self, where: object, cause: str) -> None:
        super().__init__(f"{where} cannot be exported: {cause}. Choose the tile or cpu layout, and run it with mxtile")
        self.cause = cause


def _obstacle(architecture: str, keys: Settings, size: Dimensions, names: Collection[str]) -> str | None:
    for pattern, architectures, what in _RESTRICTED_TENSORS:
        if architecture not in architectures and (name := next(filter(re.compile(pattern).fullmatch, names), None)):
            return f"llama.cpp's {architecture} has no {what}, and would refuse the tensor {name}"
    if architecture == "olmo2" and HEAD not in names:
        return "llama.cpp's olmo2 needs a head of its own, and this one is tied to the embedding"
    if architecture in ("qwen2", "olmo2") and size.heads * size.head_size != size.width:
        return (
            f"llama.cpp's {architecture} needs head_dim to be {size.width} / {size.heads}, and it is {size.head_size}"
        )
    if (layers := keys.count("block_count")) > MOST_LAYERS:
        return f"llama.cpp takes at most {MOST_LAYERS} layers, and there are {layers}"
    epsilon = keys.number("attention.layer_norm_rms_epsilon")
    if architecture in HYBRIDS and epsilon > LARGEST_DELTA_EPSILON:
        return f"llama.cpp would use rms_norm_eps = {epsilon:g} in Gated DeltaNet too, where the model uses 1e-06"
    return None


def _yarn(model: ModelFile, architecture: str, keys: Settings, rotated: int) -> ExportChanges:
    if (factors := stock_rope.yarn_factors(keys, rotated)) is None:
        return ExportChanges()
    cause, removed = "llama.cpp passes over YaRN's beta_fast and beta_slow", dict.fromkeys(stock_rope.RAMP_KEYS)
    if context := stock_rope.equivalent_context(keys, rotated):
        return ExportChanges(removed | {stock_rope.ORIGINAL_CONTEXT: context}, None, cause)
    if architecture in LIKE_LLAMA and FACTORS not in model.tensors:
        return ExportChanges(removed, factors, cause)
    raise UnexportableError(model.path, f"{cause}, and its {architecture} has no other way to slow the same pairs")


def context_cap(model: ModelFile) -> int | None:
    """The context limit to export, if any: llama.cpp's `llama` has no sliding window, so the context must fit it."""
    keys = hyperparameters(model)
    window = keys.count(WINDOW, 0, least=0) if model.metadata[ARCHITECTURE_KEY] == "llama" else 0
    return window if 0 < window < keys.count("context_length") else None


def export_changes(model: ModelFile) -> ExportChanges:
    """The changes that llama.cpp needs for a model that mxtile runs. Refuses one that llama.cpp cannot compute."""
    architecture, keys = model.metadata[ARCHITECTURE_KEY], hyperparameters(model)
    size = read_dimensions(keys)
    if cause := _obstacle(architecture, keys, size, model.tensors):
        raise UnexportableError(model.path, cause)
    rotated = keys.count("rope.dimension_count", size.head_size)
    yarn = _yarn(model, architecture, keys, rotated)
    changes, cause = dict(yarn.keys), yarn.cause
    if architecture in HYBRIDS and (sections := stock_rope.section_keys(keys, rotated)):
        changes, cause = changes | sections, "llama.cpp cannot follow its mrope_section"
    if cap := context_cap(model):
        changes["context_length"], cause = cap, "llama.cpp has no sliding window for this architecture"
        if stock_rope.is_yarn(keys) and not keys.count(stock_rope.ORIGINAL_CONTEXT, 0, least=0):
            changes.setdefault(stock_rope.ORIGINAL_CONTEXT, stock_rope.original_context(keys))
    return ExportChanges(changes, yarn.factors, cause)
