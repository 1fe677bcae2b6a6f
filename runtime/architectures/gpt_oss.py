"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from functools import partial

from mxtile.formats import rows
from mxtile.formats.checkpoint.imported import rearranged, transposed
from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import add_attention
from mxtile.runtime.architectures.base import Architecture, Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import decoder_keys
from mxtile.runtime.architectures.experts import Mixture, expert_keys
from mxtile.runtime.architectures.feed_forward import add_feed_forward
from mxtile.runtime.architectures.layer_kinds import window_keys, windows
from mxtile.runtime.architectures.rope import DEFAULT_BASE, rope_keys

PERIOD, ROPE_BASE, FFN_NORM = 2, 150000.0, "post_attention_norm"
DEFAULTS = {"head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "sliding_window": 128}
DEFAULTS |= {"num_experts_per_tok": 4}
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
"""transformers' defaults."""
SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
"""A GGUF has no keys for these."""


def _keys(config: Settings) -> Keys:
    defaults = DEFAULTS | {"num_local_experts": config.get("num_experts", 128)}
    config = config.with_defaults(defaults | ({} if config.get("rope_scaling") else {"rope_parameters": YARN}))
    for key, usual in SWIGLU.items():
        if config.get(key, usual) != usual:
            raise config.unsupported(key, f"only {usual:g}")
    keys = decoder_keys(config, kv_heads=8) | expert_keys(config) | window_keys(config, PERIOD)
    rope = rope_keys(config, ROPE_BASE, scalings=("linear", "yarn"), any_ramp=True)
    return keys | rope | {"expert_feed_forward_length": keys["feed_forward_length"]}


def _convert_experts(tensors: Conversion, layer: int) -> None:
    """The rows of gate and up alternate. Unless they are quantized, the matrices are stored transposed."""
    source, block = f"layers.{layer}.mlp.", f"blk.{layer}.ffn_"
    count, inner, width = tensors.size.experts, tensors.size.inner, tensors.size.width
    tensors.rename(source + "router.weight", block + "gate_inp.weight", count, width)
    tensors.rename(source + "router.bias", block + "gate_inp.bias", count)
    for name, parts, outputs, inputs in (
        ("gate_up", ("gate", "up"), 2 * inner, width),
        ("down", ("down",), width, inner),
    ):
        name = f"{source}experts.{name}_proj"
        if tensors.is_quantized(name):
            matrix = tensors.take(name, (count, outputs, inputs))
        else:
            matrix = transposed(tensors.take(name, (count, inputs, outputs)))
        bias = tensors.take(name + "_bias", (count, outputs))
        for first, part in enumerate(parts):
            own = partial(rows.spaced_rows, first=first, step=len(parts))
            tensors.put(f"{block}{part}_exps.weight", rearranged(own, matrix, part=first))
            tensors.put(f"{block}{part}_exps.bias", rows.spaced_columns(bias, first, len(parts)))


def _convert(tensors: Conversion) -> None:
    tensors.embedding_and_head()
    for layer in range(tensors.size.layers):
        tensors.attention(layer, interleaved=False, biased="qkvo" * tensors.config.flag("attention_bias", True))
        tensors.rename(f"layers.{layer}.self_attn.sinks", f"blk.{layer}.attn_sinks.weight", tensors.size.heads)
        tensors.norm(layer, "post_attention_layernorm", FFN_NORM)
        _convert_experts(tensors, layer)


def _build(model: ModelFile) -> Program:
    decoder = Decoder(model, interleaved=False, whole_ramp=False)
    keys, size = decoder.keys, decoder.size
    if keys.number("rope.freq_base_swa", base := keys.number("rope.freq_base", DEFAULT_BASE)) != base:
        raise keys.unsupported("rope.freq_base_swa", "one RoPE base for all of this architecture's layers")
    for layer, window in enumerate(windows(keys, size.layers, PERIOD)):
        sinks = decoder.tensors.values(f"blk.{layer}.attn_sinks.weight", size.heads)
        add_attention(decoder, layer, window=window, sinks=sinks)
        add_feed_forward(decoder, layer, norm=FFN_NORM, activation="clamped", mixture=Mixture(has_biases=True))
    return decoder.finish()


GPT_OSS = Architecture("gpt-oss", ("gpt_oss",), _keys, _convert, _build)
