"""LFM2 and its mixture of experts: a gated short convolution in most layers, and attention in the rest."""

from dataclasses import replace
from functools import partial

import numpy as np

from mxtile.formats import limits, rows
from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.ops import Convolution
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import add_attention
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import KV_HEADS, decoder_keys
from mxtile.runtime.architectures.experts import (
    DENSE_LAYERS,
    GATING,
    SIGMOID,
    SOFTMAX,
    Mixture,
    check_normalized,
    check_routing,
)
from mxtile.runtime.architectures.feed_forward import add_feed_forward, convert_feed_forward
from mxtile.runtime.architectures.layer_kinds import FULL, WINDOW, check_no_window, layer_types, recurrent_layers
from mxtile.runtime.architectures.rope import rope_keys

CONTEXT, KV_HEADS_DEFAULT, EPSILON, ROPE_BASE = 128000, 8, 1e-5, 1e6
"""transformers' defaults."""
CONVOLUTION, TAPS, LAST_NORM = "conv", "shortconv.l_cache", "token_embd_norm"
SPELLING = {"input_layernorm": "operator_norm", "post_attention_layernorm": "ffn_norm", "mlp": "feed_forward"}
SPELLING |= {"o_proj": "out_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}
DENSE_SPELLING = SPELLING | {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def _common_keys(config: Settings, inner: int) -> Keys:
    if config.flag("conv_bias", False):
        raise config.unsupported("conv_bias", "convolutions without a bias")
    own = {"intermediate_size": inner, "rms_norm_eps": config.number("norm_eps", EPSILON)}
    keys = decoder_keys(replace(config, values={**config.values, **own}), CONTEXT, kv_heads=KV_HEADS_DEFAULT)
    check_no_window(config, keys["context_length"])
    layers = range(keys["block_count"])
    if not isinstance(attending := config.get("full_attn_idxs", list(layers)), list):
        raise config.unsupported("full_attn_idxs", "a list of layers")
    usual = [FULL if layer in attending else CONVOLUTION for layer in layers]
    kinds = np.array(layer_types(config.with_defaults({"layer_types": usual}), CONVOLUTION))
    keys[KV_HEADS] = np.where(kinds == FULL, keys[KV_HEADS], 0).astype(np.int32)
    keys[TAPS] = config.count("conv_L_cache", 3, least=2, limit=limits.TAPS)
    return keys | rope_keys(config, ROPE_BASE, scalings=("linear", "yarn"))


def _keys(config: Settings) -> Keys:
    inner = config.count("block_ff_dim", config.get("intermediate_size", 12288))
    if config.flag("block_auto_adjust_ff_dim", True):
        inner, unit = 2 * inner // 3, config.count("block_multiple_of", 256)
        if (factor := config.values.get("block_ffn_dim_multiplier", 1)) is not None:
            config.number("block_ffn_dim_multiplier", 1)  # This checks it, but would round it to F32.
            inner = -(-int(factor * inner) // unit) * unit
    return _common_keys(config, inner)


def _moe_keys(config: Settings) -> Keys:
    check_routing(config)
    check_normalized(config, default=True)
    if config.number("routed_scaling_factor", 1) != 1:
        raise config.unsupported("routed_scaling_factor", "routing weights that add up to 1")
    return _common_keys(config, config.count("intermediate_size", 7168)) | {
        "expert_count": config.count("num_experts", 32),
        "expert_used_count": config.count("num_experts_per_tok", 4),
        "expert_feed_forward_length": config.count("moe_intermediate_size", 1792),
        DENSE_LAYERS: config.count("num_dense_layers", 2, least=0),
        GATING: SIGMOID,
    }


def _mixture(keys: Settings) -> Mixture:
    if not keys.count("expert_count", 0, least=0):
        return SOFTMAX
    return Mixture.after_dense_layers(keys, always_normalized=True)


def _convert(tensors: Conversion) -> None:
    size, mixture = tensors.size, _mixture(tensors.settings)
    if (tied := tensors.config.get("tie_embedding")) is not None:
        tensors.config = replace(tensors.config, values={**tensors.config.values, "tie_word_embeddings": tied})
    tensors.embedding_and_head(norm="embedding_norm", stored_norm=LAST_NORM)
    for layer, is_recurrent in enumerate(recurrent_layers(tensors.settings, size.layers)):
        tensors.spelling = SPELLING if size.experts and layer >= mixture.dense_layers else DENSE_SPELLING
        source, block = tensors.layer_prefix(layer) + "conv.", f"blk.{layer}.shortconv."
        if is_recurrent:
            tensors.norm(layer, "input_layernorm", "attn_norm")
            tensors.rename(source + "in_proj.weight", block + "in_proj.weight", 3 * size.width, size.width)
            taps = tensors.take(source + "conv.weight", (size.width, 1, tensors.keys[TAPS]))
            tensors.put(block + "conv.weight", rows.as_matrix(taps))
            tensors.rename(source + "out_proj.weight", block + "out_proj.weight", size.width, size.width)
        else:
            tensors.attention(layer, interleaved=False, biased="")
            tensors.qk_norms(layer)
        convert_feed_forward(tensors, layer, mixture=mixture)


def _add_convolution(decoder: Decoder, layer: int) -> None:
    block, width = f"blk.{layer}.", decoder.size.width
    (projected,) = decoder.project(decoder.begin_layer(block + "attn_norm"), block, {"shortconv.in_proj": 3 * width})
    before, after, inputs = decoder.parts(projected, width, width, width)
    taps = decoder.tensors.values(block + "shortconv.conv.weight", width, decoder.keys.count(TAPS, limit=limits.TAPS))
    gated, convolved = decoder.gate(inputs, before, "linear"), decoder.buffer("convolved", width)
    decoder.ops.append(Convolution(convolved, gated, taps.T))
    decoder.add_to_stream(block + "shortconv.out_proj", decoder.gate(convolved, after, "linear"))


def _build(model: ModelFile, has_window: bool = False) -> Program:
    decoder = Decoder(model, interleaved=False, varying=[KV_HEADS])
    window, mixture = decoder.keys.count(WINDOW, 0, least=0) if has_window else 0, _mixture(decoder.keys)
    for layer, is_recurrent in enumerate(recurrent_layers(decoder.keys, decoder.size.layers)):
        if is_recurrent:
            _add_convolution(decoder, layer)
        else:
            add_attention(decoder, layer, head_norms=True, window=window)
        add_feed_forward(decoder, layer, mixture=mixture)
    return decoder.finish(norm=LAST_NORM)


LFM2 = Architecture("lfm2", ("lfm2",), _keys, _convert, partial(_build, has_window=True), own_class="Lfm2ForCausalLM")
LFM2_MOE = Architecture("lfm2moe", ("lfm2_moe",), _moe_keys, _convert, _build, own_class="Lfm2MoeForCausalLM")
