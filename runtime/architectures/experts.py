"""Routed experts: their keys, their tensors and their ops."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from mxtile.formats import limits, rows
from mxtile.formats.checkpoint.imported import rearranged, transposed
from mxtile.formats.model import Tensor
from mxtile.formats.settings import Settings
from mxtile.native.operands import Buffer
from mxtile.native.ops import Activation, Experts, Route
from mxtile.runtime.architectures.base import Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.fused import GATE_UP
from mxtile.system.errors import MxtileError

GATING, SIGMOID = "expert_gating_func", 2
GROUPS, USED_GROUPS = "expert_group_count", "expert_group_used_count"
DENSE_LAYERS, NORMALIZED, ROUTED_SCALE = "leading_dense_block_count", "expert_weights_norm", "expert_weights_scale"
SELECTION_BIAS = "exp_probs_b.bias"

_MODULES = ("block_sparse_moe.", "mlp.")
_ROUTERS = ("router.layer.weight", "router.weight", "gate.weight")
_SELECTION_BIASES = ("gate.e_score_correction_bias", "e_score_correction_bias", "expert_bias")
_NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}


@dataclass(frozen=True)
class Mixture:
    """What sets a family's experts apart."""

    gates_shared: bool = False
    """Whether a shared expert has a gate of its own."""
    has_biases: bool = False
    dense_layers: int = 0
    """The first layers, which have no experts."""
    latent: int = 0
    """If not 0, the experts work in a space of this width."""
    is_sigmoid: bool = False
    """Whether `Route` chooses the experts. Otherwise they are weighted by a softmax."""
    scale: float = 1.0
    groups: int = 1
    used_groups: int = 1

    @classmethod
    def sigmoid(cls, keys: Settings, *, always_normalized: bool = False, **more: Any) -> Self:
        """A mixture with sigmoid routing, from its GGUF keys. If `always_normalized`, llama.cpp reads no scale."""
        if keys.count(GATING, 0, least=0) not in (0, SIGMOID):
            raise keys.unsupported(GATING, "sigmoid routing for this architecture")
        if not always_normalized:
            if not keys.flag(NORMALIZED, False):
                raise keys.unsupported(NORMALIZED, "routing weights that add up to 1")
            more["scale"] = keys.number_if_set(ROUTED_SCALE, 1)
        groups = keys.count(GROUPS, 1, least=0) or 1
        return cls(is_sigmoid=True, groups=groups, used_groups=keys.count(USED_GROUPS) if groups > 1 else 1, **more)

    @classmethod
    def after_dense_layers(cls, keys: Settings, always_normalized: bool = False) -> Self:
        return cls.sigmoid(keys, always_normalized=always_normalized, dense_layers=keys.count(DENSE_LAYERS, 0, least=0))


SOFTMAX = Mixture(gates_shared=True)


def matrices_of(activation: Activation) -> tuple[str, ...]:
    """The matrices of a network or an expert. One with a squared ReLU has no gate."""
    return ("up", "down") if activation == "relu2" else ("gate", "up", "down")


def check_routing(config: Settings) -> None:
    """Refuses grouped expert routing, which llama.cpp's converter applies to any model with experts."""
    if config.count("n_group", 1, least=0) > 1:
        raise config.unsupported("n_group", "experts that are chosen without groups")


def check_normalized(config: Settings, default: bool) -> None:
    """`default` is transformers' for the family."""
    if not config.flag("norm_topk_prob", default):
        raise config.unsupported("norm_topk_prob", "routing weights that add up to 1")


def expert_keys(config: Settings) -> Keys:
    check_routing(config)
    return {"expert_count": config.count("num_local_experts"), "expert_used_count": config.count("num_experts_per_tok")}


def sigmoid_keys(config: Settings) -> Keys:
    """The keys of experts that are routed as DeepSeek V3's are."""
    check_normalized(config, default=True)
    for key, usual in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")):
        if config.text(key, usual) != usual:
            raise config.unsupported(key, f"only {usual} here")
    experts = config.count("n_routed_experts", config.get("num_local_experts"), limit=limits.EXPERTS)
    top_k, groups, used = config.count("num_experts_per_tok"), config.count("n_group", 1), config.count("topk_group", 1)
    if used < groups and (experts % groups or experts < 2 * groups or top_k > experts // groups * used):
        raise MxtileError(
            f"{config.path}: cannot choose {top_k} of {experts} experts from {used} of {groups} groups. "
            "Get an intact copy"
        )
    return {
        "expert_count": experts,
        "expert_used_count": top_k,
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        GATING: SIGMOID,
        NORMALIZED: True,
        ROUTED_SCALE: config.number("routed_scaling_factor", 1),
        **({GROUPS: groups, USED_GROUPS: used} if used < groups else {}),
    }


def halves(both: Tensor) -> list[Tensor]:
    """The gate and the up matrix of a tensor that holds one after the other."""
    count = both.shape[-2] // 2
    return [rearranged(partial(rows.some_rows, first=part * count, count=count), both, part=part) for part in (0, 1)]


def _fused(tensors: Conversion, gate_up: str, down: str, width: int) -> list[Tensor]:
    experts, inner = tensors.size.experts, tensors.size.inner
    # Either tensor may be square, but never both, so the two together tell which way the axes run.
    swapped = (experts, width, 2 * inner), (experts, inner, width)
    if (tensors.shape(gate_up), tensors.shape(down)) == swapped:
        both, last = map(transposed, map(tensors.take, (gate_up, down), swapped))
    else:
        both, last = tensors.take(gate_up, (experts, 2 * inner, width)), tensors.take(down, (experts, width, inner))
    return [*halves(both), last]


def take_experts(tensors: Conversion, source: str, activation: Activation, width: int) -> dict[str, Tensor]:
    """The experts' stacked matrices, whether they are stored fused or one by one."""
    count, inner = tensors.size.experts, tensors.size.inner
    shapes = {part: (width, inner) if part == "down" else (inner, width) for part in matrices_of(activation)}

    def stacked(name: str, shape: tuple[int, int]) -> Tensor:
        each = (tensors.take(f"{source}experts.{expert}.{name}.weight", shape) for expert in range(count))
        return rearranged(rows.stack_experts, *each)

    if tensors.has(source + "experts.0.w3.weight"):
        return {part: stacked(_NUMBERED[part], shape) for part, shape in shapes.items()}
    if tensors.has(source + "experts.0.up_proj.weight"):
        return {part: stacked(part + "_proj", shape) for part, shape in shapes.items()}
    if "gate" not in shapes:
        return {part: tensors.take(f"{source}experts.{part}_proj", (count, *shape)) for part, shape in shapes.items()}
    is_granite = tensors.has(source + "input_linear.weight") or not tensors.has(source + "experts.down_proj")
    names = (
        ("input_linear.weight", "output_linear.weight") if is_granite else ("experts.gate_up_proj", "experts.down_proj")
    )
    return dict(zip(shapes, _fused(tensors, source + names[0], source + names[1], width), strict=True))


def convert_experts(tensors: Conversion, layer: int, activation: Activation, mixture: Mixture) -> None:
    """Converts the router and the routed experts."""
    prefix, block, size = tensors.layer_prefix(layer), f"blk.{layer}.", tensors.size
    routers = [(prefix + module, name) for module in _MODULES for name in _ROUTERS]
    source, router = next((pair for pair in routers if tensors.has("".join(pair))), routers[0])
    tensors.rename(source + router, block + "ffn_gate_inp.weight", size.experts, size.width)
    if mixture.is_sigmoid and not tensors.config.flag("use_expert_bias", True):
        tensors.put(block + SELECTION_BIAS, rows.from_values(SELECTION_BIAS, np.zeros(size.experts, np.float32)))
    elif mixture.is_sigmoid:
        bias = next((name for name in _SELECTION_BIASES if tensors.has(source + name)), _SELECTION_BIASES[0])
        tensors.rename(source + bias, block + SELECTION_BIAS, size.experts)
    if mixture.latent:
        tensors.rename(source + "fc1_latent_proj.weight", block + "ffn_latent_down.weight", mixture.latent, size.width)
        tensors.rename(source + "fc2_latent_proj.weight", block + "ffn_latent_up.weight", size.width, mixture.latent)
    for part, tensor in take_experts(tensors, source, activation, mixture.latent or size.width).items():
        tensors.put(f"{block}ffn_{part}_exps.weight", tensor)


def add_experts(
    decoder: Decoder,
    layer: int,
    out: Buffer | None,
    source: Buffer,
    router: Buffer,
    activation: Activation,
    mixture: Mixture,
) -> None:
    """Writes the experts' result to `out`, or without one, adds it to the residual stream."""
    block, size, tensors = f"blk.{layer}.", decoder.size, decoder.tensors
    scale = mixture.scale * (1 if out else decoder.residual_scale)
    out, accumulate = (out, False) if out else decoder.next_result()
    if mixture.is_sigmoid:
        bias, chosen = tensors.values(block + SELECTION_BIAS, size.experts), decoder.buffer("chosen", size.experts)
        decoder.ops.append(Route(chosen, router, bias, size.top_k, mixture.groups, mixture.used_groups))
        router = chosen
    names = {part: f"{block}ffn_{part}_exps.weight" for part in matrices_of(activation)[:-1]}
    shape = size.experts, size.inner, source.width
    if (fused := f"{block}{GATE_UP}.weight") in tensors and "gate" in names:
        found = dict(zip(names, tensors.halves(fused, names.values(), *shape), strict=True))
    else:
        found = {part: tensors.weight(name, *shape) for part, name in names.items()}
    found["down"] = tensors.weight(block + "ffn_down_exps.weight", size.experts, out.width, size.inner)
    more: dict[str, Any] = {"activation": activation, "accumulate": accumulate}
    for part, weight in found.items() if mixture.has_biases else ():
        more[part + "_bias"] = tensors.values(f"{block}ffn_{part}_exps.bias", size.experts, weight.rows)
    weights = found.get("gate"), found["up"], found["down"]
    decoder.ops.append(Experts(out, source, router, *weights, size.top_k, scale, **more))
