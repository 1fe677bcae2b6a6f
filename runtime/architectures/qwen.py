"""Qwen2 and 2.5, whose attention has biases; Qwen3, which normalizes each head instead; and Qwen3 MoE."""

from functools import partial

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import add_attention
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import decoder_keys
from mxtile.runtime.architectures.experts import check_normalized, check_routing
from mxtile.runtime.architectures.feed_forward import add_feed_forward
from mxtile.runtime.architectures.layer_kinds import CHUNK, check_full_attention
from mxtile.runtime.architectures.llama import convert
from mxtile.runtime.architectures.rope import rope_keys

CONTEXT, QWEN3_HEAD_SIZE, FULL_LAYERS, KV_HEADS, MOE_KV_HEADS = 32768, 128, 28, 32, 4
"""transformers' defaults."""


def _keys(
    config: Settings, head_size: int | None = None, full_layers: int | None = None, kv_heads: int = KV_HEADS
) -> Keys:
    keys = decoder_keys(config, CONTEXT, head_size, kv_heads=kv_heads) | rope_keys(config)
    has_window = config.get("sliding_window") is not None or "sliding_window" not in config.values
    if has_window and config.flag("use_sliding_window", False):
        full = config.count("max_window_layers", FULL_LAYERS, least=0) if full_layers is None else full_layers
        if full < keys["block_count"]:
            raise config.unsupported("use_sliding_window", "full attention in every layer")
    check_full_attention(config, keys["context_length"], spans=(CHUNK,))
    return keys


def routing_keys(config: Settings) -> Keys:
    check_routing(config)
    check_normalized(config, default=False)
    if config.count("decoder_sparse_step", 1) != 1:
        raise config.unsupported("decoder_sparse_step", "experts in every layer")
    if config.get("mlp_only_layers"):
        raise config.unsupported("mlp_only_layers", "experts in every layer")
    return {
        "expert_count": config.count("num_experts", config.get("num_local_experts")),
        "expert_used_count": config.count("num_experts_per_tok"),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
    }


def _moe_keys(config: Settings) -> Keys:
    return _keys(config, full_layers=0, kv_heads=MOE_KV_HEADS) | routing_keys(config)


_convert_qwen2 = partial(convert, interleaved=False, biased="qkv")
_convert_qwen3 = partial(convert, interleaved=False, head_norms=True)


def _build(model: ModelFile, head_norms: bool = True) -> Program:
    decoder = Decoder(model, interleaved=False)
    for layer in range(decoder.size.layers):
        add_attention(decoder, layer, head_norms=head_norms)
        add_feed_forward(decoder, layer)
    return decoder.finish()


QWEN2 = Architecture("qwen2", ("qwen2",), _keys, _convert_qwen2, partial(_build, head_norms=False))
QWEN3 = Architecture("qwen3", ("qwen3",), partial(_keys, head_size=QWEN3_HEAD_SIZE), _convert_qwen3, _build)
QWEN3_MOE = Architecture("qwen3moe", ("qwen3_moe",), _moe_keys, _convert_qwen3, _build)
