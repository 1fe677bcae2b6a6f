"""OLMo 2 and 3: a norm after each branch instead of before it, and Q and K norms across all heads.

OLMo 3 has a sliding window, and RoPE without scaling, in three layers of four.
"""

from functools import partial

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.ops import Rope
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import add_attention
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import decoder_keys
from mxtile.runtime.architectures.feed_forward import add_feed_forward, convert_feed_forward
from mxtile.runtime.architectures.layer_kinds import rope_by_kind, window_keys, windows
from mxtile.runtime.architectures.llama import full_attention_keys
from mxtile.runtime.architectures.rope import DEFAULT_BASE, plain_frequencies, rope_keys

EPSILON, PERIOD, WINDOW_OF_3, BASE_OF_3 = 1e-5, 4, 4096, 5e5
"""transformers' defaults."""


def _keys_of_3(config: Settings) -> Keys:
    full, sliding = rope_by_kind(config)
    keys = decoder_keys(config, epsilon=EPSILON) | rope_keys(full, BASE_OF_3, scalings=("linear", "yarn"))
    if rope_keys(sliding, BASE_OF_3, scalings=())["rope.freq_base"] != keys["rope.freq_base"]:
        key = "rope_parameters" if config.get("rope_parameters") else "rope_theta"
        raise config.unsupported(key, f"one RoPE base for all layers, which is {BASE_OF_3:g} unless each table says so")
    return keys | window_keys(config.with_defaults({"sliding_window": WINDOW_OF_3}), PERIOD)


def _convert(tensors: Conversion, has_factors: bool = False) -> None:
    tensors.embedding_and_head()
    if has_factors:
        tensors.rope_factors()
    for layer in range(tensors.size.layers):
        tensors.attention(layer, interleaved=False, normed=False)
        tensors.qk_norms(layer, whole=True)
        tensors.norm(layer, "post_attention_layernorm", "post_attention_norm")
        convert_feed_forward(tensors, layer, source_norm="post_feedforward_layernorm", norm="post_ffw_norm")


def _build(model: ModelFile) -> Program:
    decoder = Decoder(model, interleaved=False)
    base = decoder.keys.number("rope.freq_base", DEFAULT_BASE)
    local = Rope(plain_frequencies(base, decoder.size.head_size), interleaved=False)
    for layer, window in enumerate(windows(decoder.keys, decoder.size.layers, PERIOD)):
        rope = local if window else None
        add_attention(
            decoder, layer, norm=None, whole_norms=True, rope=rope, window=window, post_norm="post_attention_norm"
        )
        add_feed_forward(decoder, layer, norm=None, post_norm="post_ffw_norm")
    return decoder.finish()


_keys_of_2 = partial(full_attention_keys, epsilon=EPSILON)
OLMO2 = Architecture("olmo2", ("olmo2",), _keys_of_2, partial(_convert, has_factors=True), _build)
OLMO3 = Architecture("olmo2", ("olmo3",), _keys_of_3, _convert, _build)
