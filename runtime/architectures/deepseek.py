"""DeepSeek V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and experts with sigmoid routing."""

from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.program import Program
from mxtile.runtime.architectures.base import Architecture, Keys, model_type
from mxtile.runtime.architectures.conversion import EMBEDDING, Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import SHARED_COUNT, VALUE_SIZE, decoder_keys
from mxtile.runtime.architectures.experts import DENSE_LAYERS, GATING, Mixture, sigmoid_keys
from mxtile.runtime.architectures.feed_forward import add_feed_forward, convert_feed_forward
from mxtile.runtime.architectures.latent_attention import (
    add_latent_attention,
    convert_latent_attention,
    latent_attention_keys,
)
from mxtile.runtime.architectures.layer_kinds import check_full_attention
from mxtile.runtime.architectures.rope import ATTENTION_FACTOR, YARN_SLOPE, is_yarn, rope_keys, rope_settings, yarn_gain

GLM, GLM_VOCABULARY = "glm4_moe_lite", 154880
DEFAULTS = {"max_position_embeddings": 4096, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}
GLM_DEFAULTS = {"max_position_embeddings": 202752, "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5}
"""transformers' defaults."""
SLOPE_UNIT = 0.1
"""For this architecture a GGUF holds `mscale_all_dim` times this."""


def _dense_layers(config: Settings, layers: int) -> int:
    if model_type(config) != GLM:
        return config.count("first_k_dense_replace", 3, least=0)
    kinds = config.get("mlp_layer_types", ["dense"] + ["sparse"] * (layers - 1))
    count = kinds.count("dense") if isinstance(kinds, list) else 0
    if kinds != ["dense"] * count + ["sparse"] * (layers - count):
        raise config.unsupported("mlp_layer_types", "one for each layer, with the dense ones first")
    return count


def _rope_keys(config: Settings) -> Keys:
    keys, rope = rope_keys(config, scalings=("yarn",)), rope_settings(config)
    if not is_yarn(Settings(config.path, keys)):
        return keys
    if rope.get("attention_factor") is not None:
        raise rope.unsupported("attention_factor", "YaRN without it in latent attention")
    if not rope.get("mscale") or rope.get("mscale") != rope.get("mscale_all_dim"):
        raise rope.unsupported("mscale_all_dim", "YaRN with an equal mscale in latent attention")
    keys.pop(ATTENTION_FACTOR, None)
    return keys | {YARN_SLOPE: SLOPE_UNIT * rope.number("mscale_all_dim")}


def _keys(config: Settings) -> Keys:
    config = config.with_defaults(GLM_DEFAULTS if model_type(config) == GLM else DEFAULTS)
    if "q_lora_rank" not in config.values:
        config = config.with_defaults({"q_lora_rank": 768 if model_type(config) == GLM else 1536})
    if config.count("moe_layer_freq", 1) != 1:
        raise config.unsupported("moe_layer_freq", "experts in every layer after the dense ones")
    keys = decoder_keys(config) | latent_attention_keys(config) | _rope_keys(config) | sigmoid_keys(config)
    check_full_attention(config, keys["context_length"])
    keys[DENSE_LAYERS] = _dense_layers(config, keys["block_count"])
    return keys | {SHARED_COUNT: config.count("n_shared_experts", 1)}


def _convert(tensors: Conversion) -> None:
    tensors.leave_out_draft()
    tensors.embedding_and_head()
    for layer in range(tensors.size.layers):
        convert_latent_attention(tensors, layer)
        convert_feed_forward(tensors, layer, mixture=Mixture.after_dense_layers(tensors.settings))


def _build(model: ModelFile) -> Program:
    decoder = Decoder(model, partial_rope=True, varying=[VALUE_SIZE])
    keys = decoder.keys
    # Without the key a file is DeepSeek V2, or else one of the first conversions of GLM.
    if not keys.count(GATING, 0, least=0) and decoder.tensors.shape(EMBEDDING)[0] != GLM_VOCABULARY:
        raise keys.unsupported(GATING, "sigmoid routing for this architecture, and DeepSeek V2 has a softmax")
    if keys.number(ATTENTION_FACTOR, 1) != 1:
        raise keys.unsupported(ATTENTION_FACTOR, "latent attention without it")
    gain = yarn_gain(keys, keys.number(YARN_SLOPE) / SLOPE_UNIT) if is_yarn(keys) else 1
    for layer in range(decoder.size.layers):
        add_latent_attention(decoder, layer, gain)
        add_feed_forward(decoder, layer, mixture=Mixture.after_dense_layers(keys))
    return decoder.finish()


DEEPSEEK = Architecture(
    "deepseek2", ("deepseek_v3", "kimi_k2", GLM), _keys, _convert, _build, own_class="DeepseekV3ForCausalLM"
)
