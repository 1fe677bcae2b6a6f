"""GLM-4.5 and its successors: RoPE over half of each head, and experts with sigmoid routing after a dense layer."""

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import add_attention
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import SHARED_COUNT, decoder_keys
from mxtile.runtime.architectures.experts import DENSE_LAYERS, Mixture, sigmoid_keys
from mxtile.runtime.architectures.feed_forward import add_feed_forward, convert_feed_forward
from mxtile.runtime.architectures.layer_kinds import check_full_attention
from mxtile.runtime.architectures.rope import check_no_sections, partial_rope_keys

FFN_NORM = "post_attention_norm"
DEFAULTS = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
"""transformers' defaults."""


def _keys(config: Settings) -> Keys:
    config = config.with_defaults(DEFAULTS)
    keys = decoder_keys(config, kv_heads=8) | sigmoid_keys(config)
    check_full_attention(config, keys["context_length"])
    keys[DENSE_LAYERS] = config.count("first_k_dense_replace", 1, least=0)
    keys[SHARED_COUNT] = config.count("n_shared_experts", 1)
    return keys | partial_rope_keys(config, keys["attention.key_length"])


def _convert(tensors: Conversion) -> None:
    tensors.leave_out_draft()
    tensors.embedding_and_head()
    for layer in range(tensors.size.layers):
        tensors.attention(layer, interleaved=False, biased="qkv" * tensors.config.flag("attention_bias", False))
        if tensors.config.flag("use_qk_norm", False):
            tensors.qk_norms(layer)
        convert_feed_forward(tensors, layer, norm=FFN_NORM, mixture=Mixture.after_dense_layers(tensors.settings))


def _build(model: ModelFile) -> Program:
    decoder = Decoder(model, interleaved=False, partial_rope=True)
    check_no_sections(decoder.keys)
    for layer in range(decoder.size.layers):
        add_attention(decoder, layer, head_norms=f"blk.{layer}.attn_q_norm.weight" in decoder.tensors)
        add_feed_forward(decoder, layer, norm=FFN_NORM, mixture=Mixture.after_dense_layers(decoder.keys))
    return decoder.finish()


GLM4_MOE = Architecture("glm4moe", ("glm4_moe",), _keys, _convert, _build)
