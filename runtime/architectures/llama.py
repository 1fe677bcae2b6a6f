"""Llama 2 and 3, SmolLM2, Mistral and Mixtral."""

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import add_attention
from mxtile.runtime.architectures.base import Architecture, Keys, model_type
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import DEFAULT_EPSILON, decoder_keys
from mxtile.runtime.architectures.experts import expert_keys
from mxtile.runtime.architectures.feed_forward import add_feed_forward, convert_feed_forward
from mxtile.runtime.architectures.layer_kinds import WINDOW, check_full_attention, same_window_keys
from mxtile.runtime.architectures.rope import rope_keys

MISTRAL_CONTEXT, MISTRAL_WINDOW, MISTRAL_KV_HEADS, MIXTRAL_BASE, MIXTRAL_EPSILON = 131072, 4096, 8, 1e6, 1e-5
SIZES = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
MISTRAL_SIZES = SIZES | {"intermediate_size": 14336}
"""transformers' defaults, which it leaves out of the `text_config` of a model such as LLaVA."""


def full_attention_keys(config: Settings, epsilon: float = DEFAULT_EPSILON) -> Keys:
    """The keys of a model like Llama, with RoPE and full attention in every layer."""
    keys = decoder_keys(config, epsilon=epsilon)
    check_full_attention(config, keys["context_length"])
    return keys | rope_keys(config)


def _keys(config: Settings) -> Keys:
    if model_type(config) == "mixtral":
        keys = decoder_keys(config, MISTRAL_CONTEXT, epsilon=MIXTRAL_EPSILON, kv_heads=MISTRAL_KV_HEADS)
        return (
            keys
            | rope_keys(config, MIXTRAL_BASE)
            | expert_keys(config)
            | same_window_keys(config, keys["context_length"], None)
        )
    if model_type(config) == "mistral":
        keys = decoder_keys(config.with_defaults(MISTRAL_SIZES), MISTRAL_CONTEXT, kv_heads=MISTRAL_KV_HEADS)
        return keys | rope_keys(config) | same_window_keys(config, keys["context_length"], MISTRAL_WINDOW)
    return full_attention_keys(config.with_defaults(SIZES))


def convert(tensors: Conversion, interleaved: bool = True, biased: str | None = None, head_norms: bool = False) -> None:
    """Converts a model with Llama's layers. `Conversion.attention` describes `interleaved` and `biased`."""
    tensors.embedding_and_head()
    tensors.rope_factors()
    for layer in range(tensors.size.layers):
        tensors.attention(layer, interleaved=interleaved, biased=biased)
        if head_norms:
            tensors.qk_norms(layer)
        convert_feed_forward(tensors, layer)


def _build(model: ModelFile) -> Program:
    decoder = Decoder(model)
    window = decoder.keys.count(WINDOW, 0, least=0)
    for layer in range(decoder.size.layers):
        add_attention(decoder, layer, window=window)
        add_feed_forward(decoder, layer)
    return decoder.finish()


LLAMA = Architecture("llama", ("llama", "mistral", "mixtral"), _keys, convert, _build)
