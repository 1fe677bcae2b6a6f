"""Granite: Llama with four constant multipliers. It may have routed experts and, from version 4, Mamba2 layers."""

from functools import partial

import numpy as np

from mxtile.formats import limits
from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import NO_ROPE, add_attention
from mxtile.runtime.architectures.base import Architecture, Keys, hyperparameters
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import KV_HEADS, SHARED_INNER, decoder_keys
from mxtile.runtime.architectures.experts import Mixture, convert_experts, expert_keys, halves
from mxtile.runtime.architectures.feed_forward import add_feed_forward
from mxtile.runtime.architectures.layer_kinds import RECURRENT, check_no_window, layer_types, recurrent_layers
from mxtile.runtime.architectures.llama import convert, full_attention_keys
from mxtile.runtime.architectures.mamba import MambaSizes, add_mamba, convert_mamba, mamba_keys
from mxtile.runtime.architectures.rope import rope_keys

ROPE_SWITCH = "rope.scaling.finetuned"
"""For Granite, llama.cpp takes this key to say whether there is RoPE at all."""
MIXTURE = Mixture()


def _multipliers(config: Settings) -> Keys:
    return {
        "embedding_scale": config.number("embedding_multiplier", 1),
        "attention.scale": config.number("attention_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
    }


def _keys(config: Settings) -> Keys:
    return full_attention_keys(config) | _multipliers(config)


def _moe_keys(config: Settings) -> Keys:
    return full_attention_keys(config) | expert_keys(config) | _multipliers(config)


def _recurrent(config: Settings) -> list[bool]:
    layers = config.count("num_hidden_layers", limit=limits.LAYERS)
    config = config.with_defaults({"layer_types": config.get("layers_block_type", [RECURRENT] * layers)})
    return [kind == RECURRENT for kind in layer_types(config, RECURRENT)]


def _has_experts(config: Settings) -> bool:
    return config.count("num_local_experts", 8, least=0) > 0


def _is_dense(config: Settings) -> bool:
    """llama.cpp stores such a Granite 4 as it does the earlier ones."""
    return not _has_experts(config) and not any(_recurrent(config))


def _keys_of_4(config: Settings) -> Keys:
    keys, shared = decoder_keys(config) | _multipliers(config), config.count("shared_intermediate_size", 1024)
    check_no_window(config, keys["context_length"])
    keys |= rope_keys(config) | {ROPE_SWITCH: config.get("position_embedding_type") == "rope"}
    if _has_experts(config):
        keys |= expert_keys(config.with_defaults({"num_local_experts": 8})) | {SHARED_INNER: shared}
    else:
        keys["feed_forward_length"] = shared
    if _is_dense(config):
        return keys
    heads, inner = config.count("mamba_n_heads", 128), config.count("mamba_expand", 2) * keys["embedding_length"]
    if config.get("mamba_d_head", "auto") != "auto" and config.count("mamba_d_head") * heads != inner:
        raise config.unsupported("mamba_d_head", "heads that add up to mamba_expand x hidden_size")
    taps, state = config.count("mamba_d_conv", 4), config.count("mamba_d_state", 256)
    keys |= mamba_keys(
        config, MambaSizes(taps, state, config.count("mamba_n_groups", 1), heads, inner), ("mamba_proj_bias",)
    )
    return keys | {KV_HEADS: np.where(_recurrent(config), 0, keys[KV_HEADS]).astype(np.int32)}


def _convert_4(tensors: Conversion) -> None:
    size = tensors.size
    tensors.embedding_and_head()
    tensors.rope_factors()
    for layer, is_recurrent in enumerate(recurrent_layers(tensors.settings, size.layers)):
        if is_recurrent:
            convert_mamba(tensors, layer, tensors.config.flag("mamba_conv_bias", True))
        else:
            tensors.attention(layer)
        tensors.norm(layer, "post_attention_layernorm", "ffn_norm")
        if size.experts:
            convert_experts(tensors, layer, "silu", MIXTURE)
        source, inner = f"layers.{layer}.shared_mlp.", size.shared or size.inner
        names = f"blk.{layer}.ffn_{{}}{'_shexp' if size.experts else ''}.weight"
        both = tensors.take(source + "input_linear.weight", (2 * inner, size.width))
        for part, half in zip(("gate", "up"), halves(both), strict=True):
            tensors.put(names.format(part), half)
        tensors.rename(source + "output_linear.weight", names.format("down"), size.width, inner)


def _build(model: ModelFile, is_hybrid: bool = False) -> Program:
    keys = hyperparameters(model)
    embedding, residual = (keys.number_if_set(key, 1) for key in ("embedding_scale", "residual_scale"))
    decoder = Decoder(model, embedding_scale=embedding, residual_scale=residual, varying=[KV_HEADS] * is_hybrid)
    scale = keys.number_if_set("attention.scale", decoder.size.head_size**-0.5)
    has_rope = keys.flag(ROPE_SWITCH, True)
    if not has_rope and keys.prefix == "granitemoe.":  # The file asks for no RoPE, and llama.cpp applies it anyway.
        raise keys.unsupported(ROPE_SWITCH, "Granite MoE with RoPE")
    for layer, is_recurrent in enumerate(recurrent_layers(keys, decoder.size.layers)):
        if is_recurrent:
            add_mamba(decoder, layer)
        else:
            add_attention(decoder, layer, scale=scale, rope=None if has_rope else NO_ROPE)
        add_feed_forward(decoder, layer, mixture=MIXTURE)
    return decoder.finish(1 / (keys.number_if_set("logit_scale", 1) if is_hybrid else keys.number("logit_scale")))


GRANITE = Architecture("granite", ("granite",), _keys, convert, _build)
GRANITE_MOE = Architecture("granitemoe", ("granitemoe",), _moe_keys, convert, _build)
GRANITE_4 = Architecture("granite", ("granitemoehybrid",), _keys_of_4, _convert_4, _build, takes=_is_dense)
GRANITE_HYBRID = Architecture(
    "granitehybrid", ("granitemoehybrid",), _keys_of_4, _convert_4, partial(_build, is_hybrid=True)
)
