"""MiniMax M2: Q and K norms across all heads, RoPE over half of each head, and experts with sigmoid routing."""

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import add_attention
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import decoder_keys
from mxtile.runtime.architectures.experts import GATING, SIGMOID, Mixture, expert_keys
from mxtile.runtime.architectures.feed_forward import add_feed_forward, convert_feed_forward
from mxtile.runtime.architectures.layer_kinds import check_full_attention
from mxtile.runtime.architectures.rope import partial_rope_keys

CONTEXT, HEAD_SIZE, KV_HEADS, ROPE_BASE = 196608, 128, 8, 5e6
"""transformers' defaults."""


def _keys(config: Settings) -> Keys:
    keys = decoder_keys(config, CONTEXT, HEAD_SIZE, kv_heads=KV_HEADS)
    check_full_attention(config, keys["context_length"])
    if config.text("scoring_func", "sigmoid") != "sigmoid":
        raise config.unsupported("scoring_func", "only sigmoid here")
    head = keys["attention.key_length"]
    defaults = {"partial_rotary_factor": config.count("rotary_dim", head) / head}
    config = config.with_defaults(defaults | {"num_local_experts": config.get("num_experts", 256)})
    keys |= expert_keys(config) | {"expert_feed_forward_length": keys["feed_forward_length"], GATING: SIGMOID}
    return keys | partial_rope_keys(config, head, ROPE_BASE)


def _convert(tensors: Conversion) -> None:
    tensors.leave_out_draft()
    tensors.embedding_and_head()
    for layer in range(tensors.size.layers):
        tensors.attention(layer, interleaved=False, biased="")
        tensors.qk_norms(layer, whole=True)
        convert_feed_forward(tensors, layer, mixture=Mixture(is_sigmoid=True))


def _build(model: ModelFile) -> Program:
    decoder = Decoder(model, interleaved=False, partial_rope=True)
    mixture = Mixture.sigmoid(decoder.keys, always_normalized=True)
    for layer in range(decoder.size.layers):
        add_attention(decoder, layer, whole_norms=True)
        add_feed_forward(decoder, layer, mixture=mixture)
    return decoder.finish()


MINIMAX_M2 = Architecture("minimax-m2", ("minimax_m2",), _keys, _convert, _build, own_class="MiniMaxM2ForCausalLM")
