"""Granite, dense or with routed experts: Llama with four constant multipliers."""

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.base import Architecture, Keys, hyperparameters
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import decoder_keys, expert_keys
from mxtile.runtime.architectures.llama import convert
from mxtile.runtime.architectures.rope import rope_keys


def _keys(config: Settings, experts: Keys | None = None) -> Keys:
    return {
        **decoder_keys(config),
        **rope_keys(config),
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
    decoder = Decoder(
        model, embedding_scale=keys.number("embedding_scale", 1), residual_scale=keys.number("residual_scale", 1)
    )
    scale = keys.number("attention.scale", decoder.size.head_size**-0.5)
    for layer in range(decoder.size.layers):
        decoder.attention(layer, scale=scale)
        decoder.feed_forward(layer)
    return decoder.finish(1 / keys.number("logit_scale"))


GRANITE = Architecture("granite", ("granite",), _keys, convert, _build)
GRANITE_MOE = Architecture("granitemoe", ("granitemoe",), _moe_keys, convert, _build)
