"""Llama 2 and 3, SmolLM2 and Mistral."""

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import decoder_keys
from mxtile.runtime.architectures.rope import rope_keys

MISTRAL_CONTEXT, MISTRAL_WINDOW = 131072, 4096
"""transformers' defaults."""


def _keys(config: Settings) -> Keys:
    if config.flag("mlp_bias", False):
        raise config.unsupported("mlp_bias", "biases in attention only")
    if config.get("model_type") != "mistral" and config.get("architectures") != ["MistralForCausalLM"]:
        return decoder_keys(config) | rope_keys(config)
    keys = decoder_keys(config, MISTRAL_CONTEXT) | rope_keys(config)
    # An absent window is the default one, and a null window is none.
    windowed = config.values.get("sliding_window", MISTRAL_WINDOW) is not None
    if windowed:
        keys["attention.sliding_window"] = config.count("sliding_window", MISTRAL_WINDOW)
    kinds = config.get("layer_types", [])
    allowed = ("sliding_attention",) if windowed else ("sliding_attention", "full_attention")
    if not isinstance(kinds, list) or any(kind not in allowed for kind in kinds):
        raise config.unsupported("layer_types", "the same kind of attention in every layer")
    return keys


def _convert(tensors: Conversion) -> None:
    tensors.ends()
    for layer in range(tensors.size.layers):
        tensors.attention(layer)
        tensors.feed_forward(layer)


def _build(model: ModelFile) -> Program:
    decoder = Decoder(model)
    if decoder.size.experts:
        raise decoder.keys.unsupported("expert_count", "dense llama models")
    window = decoder.keys.count("attention.sliding_window", 0, least=0)
    for layer in range(decoder.size.layers):
        decoder.attention(layer, window=window)
        decoder.feed_forward(layer)
    return decoder.finish()


LLAMA = Architecture("llama", ("llama", "mistral"), _keys, _convert, _build)
