"""Ministral 3 and Devstral 2: Llama, with queries that grow with their position beyond YaRN's original context."""

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import add_attention
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import decoder_keys
from mxtile.runtime.architectures.feed_forward import add_feed_forward
from mxtile.runtime.architectures.layer_kinds import check_full_attention
from mxtile.runtime.architectures.llama import convert
from mxtile.runtime.architectures.rope import (
    ORIGINAL_CONTEXT,
    YARN_SLOPE,
    is_yarn,
    original_context,
    rope_keys,
    rope_settings,
    with_rope_settings,
    yarn_gain,
)

BETA, TEMPERATURE = "llama_4_scaling_beta", "attention.temperature_scale"
CONTEXT, HEAD_SIZE, EPSILON, KV_HEADS = 262144, 128, 1e-5, 8
YARN = {
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    ORIGINAL_CONTEXT: 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    BETA: 0.1,
}
"""transformers' defaults."""


def _keys(config: Settings) -> Keys:
    config = config.with_defaults({} if config.get("rope_scaling") else {"rope_parameters": YARN})
    keys, rope = decoder_keys(config, CONTEXT, HEAD_SIZE, EPSILON, KV_HEADS), rope_settings(config)
    check_full_attention(config, keys["context_length"])
    keys |= rope_keys(with_rope_settings(config, {BETA: None, "max_position_embeddings": None}))
    keys["rope.scaling.original_context_length"] = rope.count(ORIGINAL_CONTEXT)
    return keys | {TEMPERATURE: 0.0 if rope.get(BETA) == 0 else rope.number(BETA)}


def _convert(tensors: Conversion) -> None:
    tensors.config = with_rope_settings(tensors.config, {BETA: None, "max_position_embeddings": None})
    convert(tensors, biased="")


def _build(model: ModelFile) -> Program:
    decoder = Decoder(model)
    keys, scale = decoder.keys, decoder.size.head_size**-0.5
    if (slope := keys.number_if_set(YARN_SLOPE, 0)) and is_yarn(keys):
        scale /= yarn_gain(keys, slope) ** 2
    temperature, period = keys.number_if_set(TEMPERATURE, 0), original_context(keys)
    for layer in range(decoder.size.layers):
        add_attention(decoder, layer, scale=scale, temperature=temperature, temperature_period=period)
        add_feed_forward(decoder, layer)
    return decoder.finish()


MINISTRAL3 = Architecture("mistral3", ("ministral3",), _keys, _convert, _build)
