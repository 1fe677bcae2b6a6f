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
from mxtile.runtime.architectures.layer_kinds import WINDOW
from mxtile.runtime.architectures.mamba import INNER
from mxtile.runtime.architectures.rope import FACTORS, WHOLE_RAMP, YARN_BETAS, is_yarn, original_context
from mxtile.system.errors import MxtileError

CHANGED_KEYS = ("context_length", stock_rope.ORIGINAL_CONTEXT, stock_rope.SECTIONS, *stock_rope.RAMP_KEYS)
MOST_LAYERS = 512
LARGEST_DELTA_EPSILON = 1.1e-5
"""llama.cpp uses the RMS norms' epsilon for Gated DeltaNet's L2 norms too. Up to this value, that is harmless."""

LIKE_LLAMA = ("llama", "granite", "granitemoe", "granitehybrid", "mistral3")
NEMOTRONS, LFM2 = ("nemotron_h", "nemotron_h_moe"), ("lfm2", "lfm2moe")
WITH_EXPERTS = (
    *LIKE_LLAMA,
    *NEMOTRONS,
    "qwen3moe",
    "qwen35moe",
    "gpt-oss",
    "gemma4",
    "glm4moe",
    "deepseek2",
    "minimax-m2",
    "lfm2moe",
    "qwen4exp",
)
WITHOUT_WINDOW = ("llama", "phi3")
OWN_HEAD, EVEN_HEADS = ("olmo2", "gpt-oss", "minimax-m2"), ("qwen2", "olmo2", "phi3", *LFM2)
"""The architectures that llama.cpp takes to have an untied head, and heads that add up to the model's width."""
HYBRIDS = ("qwen35", "qwen35moe", "qwen4exp")
_RESTRICTED_TENSORS = (
    (re.escape(FACTORS), (*LIKE_LLAMA, "gemma4"), "llama3 RoPE scaling"),
    (
        r"blk\.\d+\.attn_output\.bias",
        (*LIKE_LLAMA, *NEMOTRONS, "gpt-oss"),
        "bias on attention's output (attention_bias)",
    ),
    (r"blk\.\d+\.ffn_gate_inp\.weight", WITH_EXPERTS, "experts"),
    (r"blk\.\d+\.ffn_gate_inp_shexp\.weight", ("qwen35moe", "qwen4exp"), "gated shared expert"),
    (
        r"blk\.\d+\.ffn_gate_up_exps\.weight",
        ("qwen35moe", "qwen4exp", "deepseek2", "gemma4"),
        "experts with gate and up in one tensor",
    ),
    (r"blk\.\d+\.(attn_qkv_gate|ssm_beta_alpha)\.weight", ("qwen35", "qwen4exp"), "stacked inputs of Gated DeltaNet"),
    (r"blk\.\d+\.(attn_gate|ssm_(alpha|beta|out)|ffn_gate_inp_shexp|nextn\.eh_proj)\.bias", (), "such bias"),
    (r"blk\.\d+\.ffn_gate_inp\.bias", ("gpt-oss",), "such bias"),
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
    if architecture in OWN_HEAD and HEAD not in names:
        return f"llama.cpp's {architecture} needs a head of its own, and this one is tied to the embedding"
    if architecture == "gemma2" and HEAD in names:
        return "llama.cpp's gemma2 ties the head to the embedding, and this one differs"
    if architecture == "gpt-oss" and "blk.0.attn_output.bias" not in names:
        return "llama.cpp's gpt-oss needs a bias on attention's output (attention_bias)"
    if architecture == "granitehybrid" and keys.count(INNER, 2 * size.width) != 2 * size.width:
        return "llama.cpp's granitehybrid needs mamba_expand to be 2"
    if architecture in EVEN_HEADS and size.heads * size.head_size != size.width:
        return (
            f"llama.cpp's {architecture} needs head_dim to be {size.width} / {size.heads}, and it is {size.head_size}"
        )
    if (layers := keys.count("block_count")) > MOST_LAYERS:
        return f"llama.cpp takes at most {MOST_LAYERS} layers, and there are {layers}"
    if architecture in HYBRIDS and (epsilon := keys.number("attention.layer_norm_rms_epsilon")) > LARGEST_DELTA_EPSILON:
        return f"llama.cpp would use rms_norm_eps = {epsilon:g} in Gated DeltaNet too, where the model uses 1e-06"
    return None


def _yarn(model: ModelFile, architecture: str, keys: Settings, rotated: int) -> ExportChanges:
    # llama.cpp reads the betas for mistral3 alone.
    if architecture == "mistral3" or (factors := stock_rope.yarn_factors(keys, rotated)) is None:
        return ExportChanges()
    cause, removed = "llama.cpp passes over YaRN's beta_fast and beta_slow", dict.fromkeys(stock_rope.RAMP_KEYS)
    if context := stock_rope.equivalent_context(keys, rotated):
        return ExportChanges(removed | {stock_rope.ORIGINAL_CONTEXT: context}, None, cause)
    if architecture in LIKE_LLAMA and FACTORS not in model.tensors:
        return ExportChanges(removed, factors, cause)
    if architecture == "deepseek2":  # Kimi K2 as it is published. `ramp_warning` says how to run it.
        return ExportChanges()
    raise UnexportableError(model.path, f"{cause}, and its {architecture} has no other way to slow the same pairs")


def ramp_warning(model: ModelFile) -> str | None:
    """What llama.cpp gets wrong about the model's YaRN ramp in any file, its own included, if anything."""
    architecture, keys = model.metadata[ARCHITECTURE_KEY], hyperparameters(model)
    if architecture == "gpt-oss" and is_yarn(keys) and not keys.flag(WHOLE_RAMP, False):
        return "llama.cpp rounds the ends of YaRN's ramp, in this file as in its own, so its logits differ a little"
    if (
        architecture != "deepseek2"
        or stock_rope.yarn_factors(keys, rotated := keys.count("rope.dimension_count")) is None
    ):
        return None
    if stock_rope.equivalent_context(keys, rotated):
        return None
    fast, slow = (keys.number(key, usual) for key, usual in zip(stock_rope.RAMP_KEYS, YARN_BETAS.values(), strict=True))
    return (
        f"llama.cpp passes over YaRN's betas in any file. Give it --yarn-beta-fast {fast:g} --yarn-beta-slow {slow:g}"
    )


def context_cap(model: ModelFile) -> int | None:
    """The context limit to export, if any: where llama.cpp has no sliding window, the context must fit it."""
    keys = hyperparameters(model)
    window = keys.count(WINDOW, 0, least=0) if model.metadata[ARCHITECTURE_KEY] in WITHOUT_WINDOW else 0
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
        if is_yarn(keys) and not keys.count(stock_rope.ORIGINAL_CONTEXT, 0, least=0):
            changes.setdefault(stock_rope.ORIGINAL_CONTEXT, original_context(keys))
    return ExportChanges(changes, yarn.factors, cause)
