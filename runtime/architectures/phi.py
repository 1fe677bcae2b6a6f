"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, LongRoPE, and RoPE over a part of each head."""

import math
from dataclasses import replace

from mxtile.formats import rows
from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import add_attention
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import decoder_keys
from mxtile.runtime.architectures.layer_kinds import WINDOW, same_window_keys
from mxtile.runtime.architectures.rope import (
    ATTENTION_FACTOR,
    ORIGINAL_CONTEXT,
    original_context,
    partial_rope_keys,
    rope_frequencies,
    rope_settings,
    with_rope_settings,
)

CONTEXT, EPSILON = 4096, 1e-5
"""transformers' defaults."""
LONG_ROPE = ("longrope", "su", "yarn")
"""For this family they all mean the first."""
FACTORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}


def _keys(config: Settings) -> Keys:
    keys, rope = decoder_keys(config, CONTEXT, epsilon=EPSILON), rope_settings(config)
    keys |= same_window_keys(config, keys["context_length"], None)
    short = config.count(ORIGINAL_CONTEXT, rope.get(ORIGINAL_CONTEXT, CONTEXT), least=2)
    if rope.get("rope_type") not in LONG_ROPE:
        return keys | partial_rope_keys(config, keys["attention.key_length"], scalings=())
    plain = with_rope_settings(config, dict.fromkeys((*FACTORS, "type", "rope_type", "factor", "attention_factor")))
    keys |= partial_rope_keys(plain, keys["attention.key_length"])
    for key in FACTORS:
        rope.numbers(key, keys["rope.dimension_count"] // 2)
    stretch = max(rope.number("factor", keys["context_length"] / short), 1)
    magnitude = rope.number("attention_factor", math.sqrt(1 + math.log(stretch, short)))
    return keys | {"rope.scaling.original_context_length": short, ATTENTION_FACTOR: magnitude}


def _convert(tensors: Conversion) -> None:
    size, rope = tensors.size, rope_settings(tensors.config)
    queries, keys = size.heads * size.head_size, size.kv_heads * size.head_size
    tensors.embedding_and_head()
    for key, name in FACTORS.items() if rope.get("rope_type") in LONG_ROPE else ():
        tensors.put(name, rows.from_values(name, rope.numbers(key, tensors.keys["rope.dimension_count"] // 2)))
    for layer in range(size.layers):
        source, block = tensors.layer_prefix(layer), f"blk.{layer}."
        tensors.norm(layer, "input_layernorm", "attn_norm")
        tensors.rename(source + "self_attn.qkv_proj.weight", block + "attn_qkv.weight", queries + 2 * keys, size.width)
        tensors.rename(source + "self_attn.o_proj.weight", block + "attn_output.weight", size.width, queries)
        tensors.norm(layer, "post_attention_layernorm", "ffn_norm")
        tensors.rename(source + "mlp.gate_up_proj.weight", block + "ffn_up.weight", 2 * size.inner, size.width)
        tensors.rename(source + "mlp.down_proj.weight", block + "ffn_down.weight", size.width, size.inner)


def _build(model: ModelFile) -> Program:
    decoder = Decoder(model, interleaved=False, partial_rope=True)
    keys, size, rope = decoder.keys, decoder.size, decoder.rope
    if any(name in decoder.tensors for name in FACTORS.values()):
        factors = (decoder.tensors.values(name, rope.pairs) for name in FACTORS.values())
        short, long = (rope_frequencies(keys, 2 * rope.pairs, each) for each in factors)
        rope = replace(rope, frequencies=short, long_frequencies=long, short_context=original_context(keys))
    for layer in range(size.layers):
        block = f"blk.{layer}."
        add_attention(decoder, layer, rope=rope, window=keys.count(WINDOW, 0, least=0))
        (both,) = decoder.project(decoder.begin_stage(block + "ffn_norm"), block, {"ffn_up": 2 * size.inner})
        gate, up = decoder.parts(both, size.inner, size.inner)
        decoder.add_to_stream(block + "ffn_down", decoder.gate(up, gate, "silu"))
    return decoder.finish()


PHI3 = Architecture("phi3", ("phi3",), _keys, _convert, _build, own_class="Phi3ForCausalLM")
