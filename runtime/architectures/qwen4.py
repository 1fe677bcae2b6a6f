"""Qwen3.8-Flash-Next: Qwen3.5 MoE with several residual streams, sparse attention and an n-gram embedding."""

from dataclasses import replace

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import add_attention
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.delta_net import add_delta_net, convert_delta_net
from mxtile.runtime.architectures.feed_forward import add_feed_forward, convert_feed_forward
from mxtile.runtime.architectures.hyper_connections import HEAD_MIXER, HyperDecoder, convert_connection, hyper_keys
from mxtile.runtime.architectures.indexer import convert_indexer, indexer_keys
from mxtile.runtime.architectures.layer_kinds import FULL
from mxtile.runtime.architectures.ngram_embedding import (
    add_ngram_lookup,
    add_ngrams,
    convert_ngrams,
    ngram_keys,
    ngram_layer,
)
from mxtile.runtime.architectures.qwen35 import is_recurrent, moe_keys
from mxtile.runtime.architectures.rope import check_sections

DEFAULTS = {"num_experts": 512, "num_experts_per_tok": 10, "partial_rotary_factor": 1.0}
"""transformers' defaults, where they are not Qwen3.5's."""
SPARSE = ("indexed_attention", "qwen_sparse_attention")
"""What transformers has called the layers that the published config calls `FULL`."""


def _keys(config: Settings) -> Keys:
    config = config.with_defaults(DEFAULTS)
    if config.get("output_gate_type") != "sigmoid":
        raise config.unsupported("output_gate_type", "the activation sigmoid")
    if isinstance(kinds := config.get("layer_types"), list):
        kinds = [FULL if kind in SPARSE else kind for kind in kinds]
    keys = moe_keys(replace(config, values={**config.values, "layer_types": kinds, "output_gate_type": None}))
    recurs = [is_recurrent(Settings(config.path, keys), layer) for layer in range(keys["block_count"])]
    return keys | hyper_keys(config) | indexer_keys(config, [not each for each in recurs]) | ngram_keys(config, recurs)


def _convert(tensors: Conversion) -> None:
    tensors.gain_offset = 1
    tensors.leave_out_draft()
    tensors.embedding_and_head(norm=None)
    convert_connection(tensors, "hyper_connection_mixer", HEAD_MIXER)
    if (layer := ngram_layer(tensors.settings, tensors.size.layers)) is not None:
        convert_ngrams(tensors, layer)
    for layer in range(tensors.size.layers):
        for source, name in (("attn", "attn"), ("mlp", "ffn")):
            convert_connection(tensors, f"layers.{layer}.{source}_hyper_connection", f"blk.{layer}.hc_{name}")
        if is_recurrent(tensors.settings, layer):
            convert_delta_net(tensors, layer, normed=False)
        else:
            tensors.attention(layer, interleaved=False, gated=True, normed=False)
            tensors.qk_norms(layer)
            convert_indexer(tensors, layer)
        convert_feed_forward(tensors, layer, norm=None)


def _build(model: ModelFile) -> Program:
    decoder = HyperDecoder(model, interleaved=False, partial_rope=True)
    check_sections(decoder.keys)
    with_ngrams = ngram_layer(decoder.keys, decoder.size.layers)
    ngrams = None if with_ngrams is None else add_ngram_lookup(decoder)
    for layer in range(decoder.size.layers):
        if ngrams and layer == with_ngrams:
            add_ngrams(decoder, layer, ngrams)
        if is_recurrent(decoder.keys, layer):
            add_delta_net(decoder, layer, norm="hc_attn", activation="sigmoid")
        else:
            add_attention(decoder, layer, norm="hc_attn", head_norms=True, gated=True, indexed=True)
        decoder.inject()
        add_feed_forward(decoder, layer, norm="hc_ffn")
        decoder.inject()
    return decoder.finish(norm=HEAD_MIXER)


QWEN4 = Architecture("qwen4exp", ("qwen4_exp", "qwen4_exp_text"), _keys, _convert, _build)
