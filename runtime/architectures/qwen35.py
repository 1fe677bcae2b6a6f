"""Qwen3.5 and 3.6, dense or MoE: Gated DeltaNet in most layers, gated attention in the rest, and a draft head."""

import logging

from mxtile.formats.gguf.spec import DRAFT_LAYERS
from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.ops import Copy, Project
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import add_attention
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.conversion import DRAFT, Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.delta_net import add_delta_net, convert_delta_net, delta_net_keys
from mxtile.runtime.architectures.dimensions import decoder_keys
from mxtile.runtime.architectures.feed_forward import add_feed_forward, convert_feed_forward
from mxtile.runtime.architectures.layer_kinds import RECURRENT, full_attention_period, is_sliding_or_linear
from mxtile.runtime.architectures.qwen import routing_keys
from mxtile.runtime.architectures.rope import check_sections, multimodal_rope_keys

PERIOD, FFN_NORM = 4, "post_attention_norm"
DEFAULTS = {
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
MOE_DEFAULTS = {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}
"""transformers' defaults."""

log = logging.getLogger(__name__)


def _keys(config: Settings) -> Keys:
    config = config.with_defaults(DEFAULTS)
    if not config.flag("attn_output_gate", True):
        raise config.unsupported("attn_output_gate", "attention with a gate")
    if config.text("output_gate_type", "silu") not in ("silu", "swish"):
        raise config.unsupported("output_gate_type", "the activation silu")
    period = full_attention_period(config, RECURRENT, "full_attention_interval", PERIOD)
    rope = multimodal_rope_keys(config, config.count("head_dim"))
    return decoder_keys(config) | rope | delta_net_keys(config) | {"full_attention_interval": period}


def moe_keys(config: Settings) -> Keys:
    config = config.with_defaults(MOE_DEFAULTS)
    shared = config.count("shared_expert_intermediate_size")
    dense = _keys(config.with_defaults({"intermediate_size": shared}))
    return dense | routing_keys(config) | {"expert_shared_feed_forward_length": shared}


def is_recurrent(keys: Settings, layer: int) -> bool:
    return is_sliding_or_linear(keys, layer, "attention.recurrent_layers", "full_attention_interval", PERIOD)


def _convert_layer(tensors: Conversion, layer: int, recurrent: bool) -> None:
    if recurrent:
        convert_delta_net(tensors, layer)
    else:
        tensors.attention(layer, interleaved=False, gated=True)
        tensors.qk_norms(layer)
    convert_feed_forward(tensors, layer, norm=FFN_NORM)


def _convert_draft(tensors: Conversion) -> None:
    """Converts the draft head if its tensors exist. Fine-tuning often drops them and leaves the config unchanged."""
    config, layer, width = tensors.config, tensors.size.layers, tensors.size.width
    declared = config.count("mtp_num_hidden_layers", 0, least=0)
    if not tensors.has_draft:
        if declared:
            log.info("The config declares a draft head, but there are no mtp tensors, so the model gets none")
        return
    if declared > 1:
        raise config.unsupported("mtp_num_hidden_layers", "a draft head of one layer")
    if config.flag("mtp_use_dedicated_embeddings", False):
        raise config.unsupported("mtp_use_dedicated_embeddings", "a draft head that shares the model's embedding")
    tensors.keys |= {"block_count": layer + 1, DRAFT_LAYERS: 1}
    _convert_layer(tensors, layer, recurrent=False)
    tensors.rename(DRAFT + "fc.weight", f"blk.{layer}.nextn.eh_proj.weight", width, 2 * width)
    norms = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
    for source, name in norms.items():
        tensors.gain(f"{DRAFT}{source}.weight", f"blk.{layer}.nextn.{name}.weight", width)


def _convert(tensors: Conversion) -> None:
    tensors.gain_offset = 1
    tensors.embedding_and_head()
    for layer in range(tensors.size.layers):
        _convert_layer(tensors, layer, is_recurrent(tensors.settings, layer))
    _convert_draft(tensors)


def _build(model: ModelFile) -> Program:
    decoder = Decoder(model, interleaved=False, partial_rope=True)
    check_sections(decoder.keys)
    for layer in range(decoder.size.layers):
        if is_recurrent(decoder.keys, layer):
            add_delta_net(decoder, layer)
        else:
            add_attention(decoder, layer, head_norms=True, gated=True)
        add_feed_forward(decoder, layer, norm=FFN_NORM)
    return decoder.finish()


def _build_draft(model: ModelFile) -> Program:
    decoder = Decoder(model, interleaved=False, partial_rope=True, draft=True)
    if decoder.keys.count(DRAFT_LAYERS) > 1:
        raise decoder.keys.unsupported(DRAFT_LAYERS, "a draft head of one layer")
    layer, width = decoder.size.layers, decoder.size.width
    prefix = f"blk.{layer}.nextn."
    previous, joined = decoder.buffer("given", width), decoder.buffer("joined", 2 * width)
    embedded, hidden = decoder.normalize(prefix + "enorm"), decoder.normalize(prefix + "hnorm", previous)
    decoder.ops += [Copy(joined, embedded, 0), Copy(joined, hidden, width)]
    decoder.ops.append(Project(joined, (decoder.target(prefix + "eh_proj", decoder.stream, joined),)))
    add_attention(decoder, layer, head_norms=True, gated=True)
    add_feed_forward(decoder, layer, norm=FFN_NORM)
    return decoder.finish(norm=prefix + "shared_head_norm", inputs=(previous,))


QWEN35 = Architecture("qwen35", ("qwen3_5", "qwen3_5_text"), _keys, _convert, _build, _build_draft)
QWEN35_MOE = Architecture("qwen35moe", ("qwen3_5_moe", "qwen3_5_moe_text"), moe_keys, _convert, _build, _build_draft)
