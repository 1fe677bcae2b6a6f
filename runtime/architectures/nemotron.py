"""Nemotron-H and Nemotron 3: each layer is Mamba2, or attention without RoPE, or a network with a squared ReLU."""

from dataclasses import replace
from functools import partial

import numpy as np

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import NO_ROPE, add_attention
from mxtile.runtime.architectures.base import Architecture, Keys, hyperparameters
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import DENSE_INNER, KV_HEADS, SHARED_INNER, decoder_keys
from mxtile.runtime.architectures.experts import SOFTMAX, Mixture, sigmoid_keys
from mxtile.runtime.architectures.feed_forward import add_network, convert_feed_forward
from mxtile.runtime.architectures.layer_kinds import FULL, RECURRENT, check_no_window, layer_types
from mxtile.runtime.architectures.mamba import MambaSizes, add_mamba, convert_mamba, mamba_keys

EPSILON, OTHER_EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
"""llama.cpp needs the second key, and takes it for the first if that is missing."""
DENSE, ROUTED, LATENT = "mlp", "moe", "moe_latent_size"
LETTERS = {"M": RECURRENT, "*": FULL, "-": DENSE, "E": ROUTED}
DEFAULTS = {"head_dim": 128, "intermediate_size": 21504, "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5}
"""transformers' defaults."""
SPELLING = {"embed_tokens": "embeddings", "input_layernorm": "norm", "self_attn": "mixer", "mamba": "mixer"}
SPELLING |= {"mlp": "mixer"}


def _layer_types(config: Settings) -> list[str]:
    if (kinds := config.get("layers_block_type", config.get("layer_types"))) is None:
        if not isinstance(letters := config.get("hybrid_override_pattern"), str) or set(letters) - LETTERS.keys():
            raise config.unsupported("hybrid_override_pattern", f"one of {', '.join(LETTERS)} for each layer")
        kinds = [LETTERS[letter] for letter in letters]
    listed = {"layer_types": kinds, "num_hidden_layers": len(kinds) if isinstance(kinds, list) else 1}
    return layer_types(replace(config, values=listed), RECURRENT, DENSE, ROUTED)


def _has_experts(config: Settings) -> bool:
    return ROUTED in _layer_types(config)


def _keys(config: Settings) -> Keys:
    kinds, config = np.array(_layer_types(config)), config.with_defaults(DEFAULTS)
    if DENSE in kinds and ROUTED in kinds:
        raise config.unsupported("layers_block_type", "dense networks or experts, but not both")
    if config.text("mamba_hidden_act", "silu") not in ("silu", "swish"):
        raise config.unsupported("mamba_hidden_act", "the activation silu")
    own = {"num_hidden_layers": len(kinds), "rms_norm_eps": config.number("layer_norm_epsilon")}
    keys = decoder_keys(
        replace(config, values={**config.values, **own}), kv_heads=8, activation=("mlp_hidden_act", "relu2")
    )
    check_no_window(config, keys["context_length"])
    heads = config.count("mamba_num_heads", 128)
    taps = config.count("mamba_d_conv", config.count("conv_kernel", 4))
    state, groups = config.count("ssm_state_size", 128), config.count("mamba_n_groups", config.count("n_groups", 8))
    size = MambaSizes(taps, state, groups, heads, heads * config.count("mamba_head_dim", 64))
    keys |= mamba_keys(config, size, ("use_bias",))
    if ROUTED in kinds:
        keys |= sigmoid_keys(config) | {SHARED_INNER: config.count("moe_shared_expert_intermediate_size")}
        keys |= {LATENT: config.count(LATENT)} if config.get(LATENT) is not None else {}
    inner = keys.get("expert_feed_forward_length", keys[DENSE_INNER])
    return keys | {
        OTHER_EPSILON: keys[EPSILON],
        KV_HEADS: np.where(kinds == FULL, keys[KV_HEADS], 0).astype(np.int32),
        DENSE_INNER: np.where(np.isin(kinds, (DENSE, ROUTED)), inner, 0).astype(np.int32),
    }


def _kinds(keys: Settings, layers: int) -> list[str]:
    """A GGUF tells them by the sizes that are not 0. `DENSE` stands for experts too."""
    pairs = zip(keys.counts(KV_HEADS, layers), keys.counts(DENSE_INNER, layers), strict=True)
    return [DENSE if inner else FULL if heads else RECURRENT for heads, inner in pairs]


def _mixture(keys: Settings) -> Mixture:
    has_experts = keys.count("expert_count", 0, least=0)
    return Mixture.sigmoid(keys, latent=keys.count(LATENT, 0, least=0)) if has_experts else SOFTMAX


def _convert(tensors: Conversion) -> None:
    config, mixture = tensors.config, _mixture(tensors.settings)
    tensors.spelling = SPELLING
    tensors.leave_out_draft()
    tensors.embedding_and_head(norm="norm_f")
    for layer, kind in enumerate(_kinds(tensors.settings, tensors.size.layers)):
        if kind == RECURRENT:
            convert_mamba(tensors, layer, config.flag("mamba_conv_bias", config.flag("use_conv_bias", True)))
        elif kind == FULL:
            tensors.attention(layer, interleaved=False, biased="")
        else:
            convert_feed_forward(
                tensors, layer, source_norm="norm", norm="attn_norm", activation="relu2", mixture=mixture
            )


def _build(model: ModelFile) -> Program:
    keys = hyperparameters(model)
    epsilon = keys.number(OTHER_EPSILON if keys.get(EPSILON) is None else EPSILON)
    decoder = Decoder(model, epsilon=epsilon, partial_rope=True, varying=(KV_HEADS, DENSE_INNER))
    mixture = _mixture(decoder.keys)
    for layer, kind in enumerate(_kinds(decoder.keys, decoder.size.layers)):
        if kind == RECURRENT:
            add_mamba(decoder, layer)
        elif kind == FULL:
            add_attention(decoder, layer, rope=NO_ROPE)
        else:
            add_network(decoder, layer, decoder.begin_layer(f"blk.{layer}.attn_norm"), "relu2", mixture)
    return decoder.finish()


_family = partial(Architecture, model_types=("nemotron_h",), keys=_keys, convert=_convert, build=_build)
NEMOTRON_MOE = _family("nemotron_h_moe", takes=_has_experts, own_class="NemotronHForCausalLM")
NEMOTRON = _family("nemotron_h", own_class="NemotronHForCausalLM")
