"""OLMo 2: a norm after each branch instead of before it, and Q and K norms across all heads."""

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import decoder_keys
from mxtile.runtime.architectures.layer_kinds import check_full_attention
from mxtile.runtime.architectures.rope import rope_keys

EPSILON = 1e-5
"""transformers' default."""


def _keys(config: Settings) -> Keys:
    keys = decoder_keys(config, epsilon=EPSILON)
    check_full_attention(config, keys["context_length"])
    return keys | rope_keys(config)


def _convert(tensors: Conversion) -> None:
    size = tensors.size
    tensors.ends()
    tensors.rope_factors()
    for layer in range(size.layers):
        tensors.attention(layer, interleaved=False, normed=False)
        for letter, heads in (("q", size.heads), ("k", size.kv_heads)):
            source = f"{tensors.source(layer)}self_attn.{letter}_norm.weight"
            tensors.gain(source, f"blk.{layer}.attn_{letter}_norm.weight", heads * size.head_size)
        tensors.norm(layer, "post_attention_layernorm", "post_attention_norm")
        tensors.feed_forward(layer, source_norm="post_feedforward_layernorm", norm="post_ffw_norm")


def _build(model: ModelFile) -> Program:
    decoder = Decoder(model, interleaved=False)
    if decoder.keys.count("attention.sliding_window", 0, least=0):  # llama.cpp stores OLMo 3 under this name too.
        raise decoder.keys.unsupported("attention.sliding_window", "OLMo 2, which has full attention in every layer")
    for layer in range(decoder.size.layers):
        decoder.attention(layer, norm=None, whole_norms=True, post_norm="post_attention_norm")
        decoder.feed_forward(layer, norm=None, post_norm="post_ffw_norm")
    return decoder.finish()


OLMO2 = Architecture("olmo2", ("olmo2",), _keys, _convert, _build)
