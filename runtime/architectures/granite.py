"""Granite, dense or with routed experts: Llama with four constant multipliers."""

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.base import Architecture, Keys, hyperparameters
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import expert_keys
from mxtile.runtime.architectures.llama import convert, full_attention_keys

ROPE_SWITCH = "rope.scaling.finetuned"
"""For Granite, llama.cpp takes this key to say whether there is RoPE at all."""


def _keys(config: Settings, experts: Keys | None = None) -> Keys:
    return {
        **full_attention_keys(config),
        **(experts or {}),
        "embedding_scale": config.number("embedding_multiplier", 1),
        "attention.scale": config.number("attention_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
    }


def _moe_keys(config: Settings) -> Keys:
    return _keys(config, expert_keys(config))


def _build(model: ModelFile) -> Program:
    keys = hyperparameters(model)
    embedding, residual = (keys.number_if_set(key, 1) for key in ("embedding_scale", "residual_scale"))
    decoder = Decoder(model, embedding_scale=embedding, residual_scale=residual)
    if decoder.size.experts and decoder.size.shared:
        raise keys.unsupported("expert_shared_feed_forward_length", "Granite without a shared expert")
    scale = keys.number_if_set("attention.scale", decoder.size.head_size**-0.5)
    has_rope = keys.flag(ROPE_SWITCH, True)
    if not has_rope and keys.prefix != "granite.":  # The file asks for no RoPE, and llama.cpp applies it all the same.
        raise keys.unsupported(ROPE_SWITCH, "Granite MoE with RoPE")
    for layer in range(decoder.size.layers):
        decoder.attention(layer, scale=scale, has_rope=has_rope)
        decoder.feed_forward(layer)
    return decoder.finish(1 / keys.number("logit_scale"))


GRANITE = Architecture("granite", ("granite",), _keys, convert, _build)
GRANITE_MOE = Architecture("granitemoe", ("granitemoe",), _moe_keys, convert, _build)
