"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import NO_ROPE, add_attention
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import decoder_keys
from mxtile.runtime.architectures.feed_forward import add_feed_forward
from mxtile.runtime.architectures.layer_kinds import check_full_attention
from mxtile.runtime.architectures.llama import convert
from mxtile.runtime.architectures.rope import rope_keys

CONTEXT, KV_HEADS, ROPE_BASE = 32768, 4, 2e6
"""transformers' defaults."""
PERIOD = 4
"""The interval of layers without RoPE. A GGUF has no key for it, and llama.cpp hard-codes this value."""


def _has_rope(layer: int, period: int = PERIOD) -> bool:
    return bool((layer + 1) % period)


def _keys(config: Settings) -> Keys:
    keys = decoder_keys(config, CONTEXT, kv_heads=KV_HEADS)
    check_full_attention(config, keys["context_length"])
    if config.flag("use_sliding_window", False) and config.get("sliding_window") is not None:
        raise config.unsupported("use_sliding_window", "full attention in every layer")
    layers, period = range(keys["block_count"]), config.count("no_rope_layer_interval", PERIOD)
    flags = config.get("no_rope_layers", [_has_rope(layer, period) for layer in layers])
    if not isinstance(flags, list) or flags[: len(layers)] != list(map(_has_rope, layers)):
        key = "no_rope_layers" if config.get("no_rope_layers") is not None else "no_rope_layer_interval"
        raise config.unsupported(key, "RoPE in all but every fourth layer")
    return keys | rope_keys(config, ROPE_BASE)


def _build(model: ModelFile) -> Program:
    decoder = Decoder(model)
    for layer in range(decoder.size.layers):
        add_attention(decoder, layer, rope=None if _has_rope(layer) else NO_ROPE)
        add_feed_forward(decoder, layer)
    return decoder.finish()


SMOLLM3 = Architecture("smollm3", ("smollm3",), _keys, convert, _build)
