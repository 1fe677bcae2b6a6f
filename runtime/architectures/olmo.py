"""OLMo 2: a norm after each branch instead of before it, and Q and K norms across all heads."""

from functools import partial

from mxtile.formats.model import ModelFile
from mxtile.native.program import Program
from mxtile.runtime.architectures.base import Architecture
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.llama import full_attention_keys

EPSILON = 1e-5
"""transformers' default."""


def _convert(tensors: Conversion) -> None:
    tensors.embedding_and_head()
    tensors.rope_factors()
    for layer in range(tensors.size.layers):
        tensors.attention(layer, interleaved=False, normed=False)
        tensors.qk_norms(layer, whole=True)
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


OLMO2 = Architecture("olmo2", ("olmo2",), partial(full_attention_keys, epsilon=EPSILON), _convert, _build)
