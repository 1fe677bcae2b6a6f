"""Gemma 2 and 3: a sliding window in most layers, GELU, and a norm on each side of every branch.

Gemma 2 caps the scores of attention. Gemma 3 normalizes each head instead, and its sliding layers have their own RoPE.
"""

import math
from functools import partial

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.ops import Rope
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import add_attention
from mxtile.runtime.architectures.base import Architecture, Keys, hyperparameters
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import Dimensions, decoder_keys, read_dimensions
from mxtile.runtime.architectures.feed_forward import add_feed_forward, convert_feed_forward
from mxtile.runtime.architectures.layer_kinds import rope_by_kind, window_keys, windows
from mxtile.runtime.architectures.rope import (
    DEFAULT_BASE,
    attention_factor,
    plain_frequencies,
    rope_keys,
    scaling_factor,
)

SOFT_CAP, ATTENTION_CAP = "final_logit_softcapping", "attn_logit_softcapping"
GELU = ("hidden_activation", "gelu_pytorch_tanh")
PERIOD_OF_2, CAPS_OF_2 = 2, {ATTENTION_CAP: 50.0, SOFT_CAP: 30.0}
PERIOD, GLOBAL_BASE, QUERY_SCALAR = 6, 1e6, 256
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
"""transformers' defaults, which the published configs leave out."""
LAYERS_OF_27B, LAYERS_OF_2_27B = 62, 46


def _rope_keys(config: Settings) -> Keys:
    full, sliding = rope_by_kind(config)
    local = rope_keys(sliding.with_defaults({"rope_theta": config.get("rope_local_base_freq")}), scalings=())
    return rope_keys(full, GLOBAL_BASE, scalings=("linear",)) | {"rope.freq_base_swa": local["rope.freq_base"]}


def _keys(config: Settings) -> Keys:
    config = config.with_defaults(DEFAULTS)
    if config.get(ATTENTION_CAP) is not None:
        raise config.unsupported(ATTENTION_CAP, "soft-capping of the last logits only")
    keys = decoder_keys(config, activation=GELU) | _rope_keys(config) | window_keys(config, PERIOD)
    return keys | ({} if config.get(SOFT_CAP) is None else {SOFT_CAP: config.number(SOFT_CAP)})


def _implied_query_scalar(size: Dimensions, layers_of_27b: int = LAYERS_OF_27B) -> int:
    """The `query_pre_attn_scalar` that llama.cpp assumes: the published models', since a GGUF has no key for it."""
    return size.width // size.heads if size.layers == layers_of_27b else size.head_size


def _keys_of_2(config: Settings) -> Keys:
    config = config.with_defaults(DEFAULTS | {"max_position_embeddings": 8192})
    keys = decoder_keys(config, activation=GELU) | rope_keys(config, scalings=()) | window_keys(config, PERIOD_OF_2)
    implied = _implied_query_scalar(read_dimensions(Settings(config.path, keys)), LAYERS_OF_2_27B)
    if config.number("query_pre_attn_scalar", QUERY_SCALAR) != implied:
        raise config.unsupported("query_pre_attn_scalar", f"only {implied} for these shapes")
    for key, usual in CAPS_OF_2.items():  # A null turns a cap off, and a GGUF cannot say that.
        keys[key] = config.number(key, None if key in config.values else usual)
    return keys


def _convert_norms_and_network(tensors: Conversion, layer: int) -> None:
    tensors.norm(layer, "post_attention_layernorm", "post_attention_norm")
    convert_feed_forward(tensors, layer, source_norm="pre_feedforward_layernorm")
    tensors.norm(layer, "post_feedforward_layernorm", "post_ffw_norm")


def _convert_2(tensors: Conversion) -> None:
    tensors.gain_offset = 1
    tensors.embedding_and_head()
    for layer in range(tensors.size.layers):
        tensors.attention(layer, interleaved=False)
        _convert_norms_and_network(tensors, layer)


def _convert(tensors: Conversion) -> None:
    """Converts the tensors. A `query_pre_attn_scalar` other than the implied one is folded into the Q norms' gains."""
    ratio = _implied_query_scalar(tensors.size) / tensors.config.number("query_pre_attn_scalar", QUERY_SCALAR)
    tensors.gain_offset = 1
    tensors.embedding_and_head()
    for layer in range(tensors.size.layers):
        tensors.attention(layer, interleaved=False)
        tensors.qk_norms(layer, query_factor=math.sqrt(ratio))
        _convert_norms_and_network(tensors, layer)


def _build(model: ModelFile, is_second: bool = False) -> Program:
    keys = hyperparameters(model)
    decoder = Decoder(model, embedding_scale=math.sqrt(keys.count("embedding_length")), interleaved=False)
    size, caps = decoder.size, CAPS_OF_2 if is_second else {SOFT_CAP: 0}
    if is_second and scaling_factor(keys) != 1:
        raise keys.unsupported("rope.scaling.factor", "Gemma 2 without RoPE scaling")
    base = keys.number("rope.freq_base_swa", keys.number("rope.freq_base", DEFAULT_BASE) if is_second else DEFAULT_BASE)
    local = Rope(plain_frequencies(base, size.head_size), False, attention_factor(keys))
    caps = {key: keys.number_if_set(key, usual) for key, usual in caps.items()}
    usual = (PERIOD_OF_2, DEFAULTS["sliding_window"]) if is_second else (PERIOD, 0)
    for layer, window in enumerate(windows(keys, size.layers, *usual)):
        add_attention(
            decoder,
            layer,
            scale=_implied_query_scalar(size, LAYERS_OF_2_27B if is_second else LAYERS_OF_27B) ** -0.5,
            window=window,
            head_norms=not is_second,
            rope=local if window else None,
            post_norm="post_attention_norm",
            soft_cap=caps.get(ATTENTION_CAP, 0.0),
        )
        add_feed_forward(decoder, layer, activation="gelu", post_norm="post_ffw_norm")
    return decoder.finish(soft_cap=caps[SOFT_CAP])


GEMMA2 = Architecture("gemma2", ("gemma2",), _keys_of_2, _convert_2, partial(_build, is_second=True))
GEMMA3 = Architecture("gemma3", ("gemma3", "gemma3_text"), _keys, _convert, _build)
