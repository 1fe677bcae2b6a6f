"""Gemma 3: a sliding window and a RoPE of its own in most layers, GELU, and a norm on each side of every branch."""

import math
from dataclasses import replace

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.ops import Rope
from mxtile.native.program import Program
from mxtile.runtime.architectures.base import Architecture, Keys, hyperparameters
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import Dimensions, decoder_keys
from mxtile.runtime.architectures.layer_kinds import FULL, full_attention_period, is_sliding_or_linear
from mxtile.runtime.architectures.rope import DEFAULT_BASE, plain_frequencies, rope_keys, rope_table

SLIDING, PATTERN = "sliding_attention", "attention.sliding_window_pattern"
SOFT_CAP = "final_logit_softcapping"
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
LAYERS_OF_27B = 62


def _rope_keys(config: Settings) -> Keys:
    tables = Settings(config.path, config.table("rope_parameters"))
    if tables.values.keys() - {FULL, SLIDING}:
        raise config.unsupported("rope_parameters", f"a table each for {FULL} and {SLIDING}")
    merged = {**rope_table(tables, FULL), **rope_table(config, "rope_scaling")}
    full = replace(config, values={**config.values, "rope_parameters": merged, "rope_scaling": None})
    local = {"rope_theta": config.get("rope_local_base_freq"), "rope_parameters": tables.table(SLIDING)}
    local_base = rope_keys(Settings(config.path, local), scalings=())["rope.freq_base"]
    return rope_keys(full, GLOBAL_BASE, scalings=("linear",)) | {"rope.freq_base_swa": local_base}


def _keys(config: Settings) -> Keys:
    config = config.with_defaults(DEFAULTS)
    if config.get("attn_logit_softcapping") is not None:
        raise config.unsupported("attn_logit_softcapping", "soft-capping of the last logits only")
    return {
        **decoder_keys(config, activation=("hidden_activation", "gelu_pytorch_tanh")),
        **_rope_keys(config),
        "attention.sliding_window": config.count("sliding_window"),
        PATTERN: full_attention_period(config, SLIDING, "sliding_window_pattern", PERIOD),
        **({} if config.get(SOFT_CAP) is None else {SOFT_CAP: config.number(SOFT_CAP)}),
    }


def _implied_query_scalar(size: Dimensions) -> int:
    """The `query_pre_attn_scalar` that llama.cpp assumes: the published models', since a GGUF has no key for it."""
    return size.width // size.heads if size.layers == LAYERS_OF_27B else size.head_size


def _convert(tensors: Conversion) -> None:
    """Converts the tensors. A `query_pre_attn_scalar` other than the implied one is folded into the Q norms' gains."""
    ratio = _implied_query_scalar(tensors.size) / tensors.config.number("query_pre_attn_scalar", QUERY_SCALAR)
    tensors.gain_offset = 1
    tensors.embedding_and_head()
    for layer in range(tensors.size.layers):
        tensors.attention(layer, interleaved=False)
        tensors.qk_norms(layer, query_factor=math.sqrt(ratio))
        tensors.norm(layer, "post_attention_layernorm", "post_attention_norm")
        tensors.feed_forward(layer, source_norm="pre_feedforward_layernorm")
        tensors.norm(layer, "post_feedforward_layernorm", "post_ffw_norm")


def _build(model: ModelFile) -> Program:
    keys = hyperparameters(model)
    decoder = Decoder(model, embedding_scale=math.sqrt(keys.count("embedding_length")), interleaved=False)
    size, window = decoder.size, keys.count("attention.sliding_window", 0, least=0)
    local = Rope(plain_frequencies(keys.number("rope.freq_base_swa", DEFAULT_BASE), size.head_size), interleaved=False)
    for layer in range(size.layers):
        slides = is_sliding_or_linear(keys, layer, PATTERN, PATTERN, PERIOD) and window > 0
        decoder.attention(
            layer,
            scale=_implied_query_scalar(size) ** -0.5,
            window=window if slides else 0,
            head_norms=True,
            rope=local if slides else None,
            post_norm="post_attention_norm",
        )
        decoder.feed_forward(layer, activation="gelu", post_norm="post_ffw_norm")
    return decoder.finish(soft_cap=keys.number_if_set(SOFT_CAP, 0))


GEMMA3 = Architecture("gemma3", ("gemma3", "gemma3_text"), _keys, _convert, _build)
