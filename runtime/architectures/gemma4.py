"""Gemma 4: Gemma 3 with wider heads in its global layers, normalized values and a factor on each layer's output.

The small models have an embedding for each layer, and later layers that borrow an earlier one's KV cache. The mixture
has experts beside each dense network.
"""

import math
from dataclasses import replace

import numpy as np

from mxtile.formats import limits, rows
from mxtile.formats.checkpoint.imported import Imported, scaled_experts
from mxtile.formats.model import ROUTER_GAIN, WEIGHT_SCALE_SUFFIX, ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.operands import Buffer
from mxtile.native.ops import Attention, Copy, Embed, Norm, Project, Rope, Scale
from mxtile.native.program import Program
from mxtile.runtime.architectures.attention import attend
from mxtile.runtime.architectures.base import Architecture, Keys, hyperparameters
from mxtile.runtime.architectures.conversion import EMBEDDING, SECOND_EMBEDDING, Conversion
from mxtile.runtime.architectures.decoder import Decoder
from mxtile.runtime.architectures.dimensions import DENSE_INNER, KV_HEADS, SECOND_WIDTH, decoder_keys
from mxtile.runtime.architectures.experts import Mixture, add_experts, take_experts
from mxtile.runtime.architectures.feed_forward import convert_network, gate_and_up
from mxtile.runtime.architectures.fused import QKV
from mxtile.runtime.architectures.gemma import DEFAULTS, GELU, PERIOD, SOFT_CAP
from mxtile.runtime.architectures.layer_kinds import FULL, PATTERN, SLIDING, WINDOW, layer_types, rope_by_kind, windows
from mxtile.runtime.architectures.rope import (
    DEFAULT_BASE,
    FACTORS,
    attention_factor,
    plain_frequencies,
    rope_keys,
    rope_settings,
    with_rope_settings,
)

BORROWING = "attention.shared_kv_layers"
LOCAL_HEAD = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
UNROTATED = 1e30
"""The factor in `FACTORS` of a pair that is not rotated."""
ROPES = {SLIDING: {}, FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}
OWN_DEFAULTS = {"num_hidden_layers": 30, "sliding_window": 512, "hidden_size_per_layer_input": 256}
"""transformers' defaults."""
NORMS = {"post_attention": "post_attention_norm", "pre_feedforward": "ffn_norm", "post_feedforward": "post_ffw_norm"}
MIXTURE_NORMS = {"pre_feedforward_layernorm_2": "pre_ffw_norm_2"}
MIXTURE_NORMS |= {f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)}


def _global_heads(config: Settings, slides: list[bool], kv_heads: int) -> tuple[int, int]:
    """The size of the global layers' heads, and how many key heads they have."""
    if config.get("per_layer_config") is None:
        own = config.count("num_global_key_value_heads", kv_heads)
        return config.count("global_head_dim", 512), own if config.flag("attention_k_eq_v", False) else kv_heads
    tables = {name.lstrip("0") or "0": table for name, table in config.table("per_layer_config").items()}
    first: object = next(iter(tables.values()), {})
    expected = {str(layer): first for layer, is_sliding in enumerate(slides) if first and not is_sliding}
    if tables != expected or not isinstance(first, dict) or first.keys() - {"head_dim", "num_key_value_heads"}:
        raise config.unsupported("per_layer_config", "the same head_dim and num_key_value_heads for all global layers")
    table = Settings(config.path, first)
    return table.count("head_dim", config.count("head_dim")), table.count("num_key_value_heads", kv_heads)


def _global_rope(config: Settings) -> tuple[Keys, float]:
    """The keys, and the share of the pairs that are rotated."""
    full = rope_by_kind(config.with_defaults({"rope_parameters": ROPES}))[0]
    if (rope := rope_settings(full)).get("rope_type") != "proportional":
        return rope_keys(full, scalings=("linear",)), 1.0
    plain = with_rope_settings(
        full, {"rope_type": "linear" if rope.get("factor") else None, "partial_rotary_factor": 1}
    )
    return rope_keys(plain, scalings=("linear",)), rope.number("partial_rotary_factor", 1)


def _keys(config: Settings) -> Keys:
    config = config.with_defaults(DEFAULTS | OWN_DEFAULTS)
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.unsupported("use_bidirectional_attention", "causal attention")
    if config.flag("attention_bias", False):
        raise config.unsupported("attention_bias", "Gemma 4 without biases")
    keys = decoder_keys(config, activation=GELU)
    layers = keys["block_count"]
    usual = [SLIDING if (layer + 1) % PERIOD else FULL for layer in range(layers)]
    slides = [kind == SLIDING for kind in layer_types(config.with_defaults({"layer_types": usual}), SLIDING)[:-1]]
    slides.append(False)  # transformers makes the last layer global, whatever the config says.
    head, kv_heads = _global_heads(config, slides, keys[KV_HEADS])
    local = rope_by_kind(config.with_defaults({"rope_parameters": ROPES}))[1]
    keys |= _global_rope(config)[0] | {"rope.freq_base_swa": rope_keys(local, scalings=())["rope.freq_base"]}
    keys |= dict.fromkeys(LOCAL_HEAD, keys["attention.key_length"])
    keys |= {key.removesuffix("_swa"): head for key in LOCAL_HEAD}
    keys |= {WINDOW: config.count("sliding_window"), PATTERN: np.array(slides)}
    keys[KV_HEADS] = np.where(slides, keys[KV_HEADS], kv_heads).astype(np.int32)
    keys[BORROWING] = config.count("num_kv_shared_layers", 0, least=0)
    keys[SECOND_WIDTH] = config.count("hidden_size_per_layer_input", least=0)
    _lenders(Settings(config.path, keys), layers)
    if config.flag("use_double_wide_mlp", False):
        keys[DENSE_INNER] = (keys[DENSE_INNER] * (1 + (np.arange(layers) >= layers - keys[BORROWING]))).astype(np.int32)
    if config.flag("enable_moe_block", False):
        keys |= {"expert_count": config.count("num_experts"), "expert_used_count": config.count("top_k_experts")}
        keys["expert_feed_forward_length"] = config.count(
            "moe_intermediate_size", config.get("expert_intermediate_size")
        )
    return keys | ({} if config.get(SOFT_CAP) is None else {SOFT_CAP: config.number(SOFT_CAP)})


def _lenders(keys: Settings, layers: int) -> dict[int, int]:
    """For each layer that borrows a KV cache, whose it is: the last of its kind that has one."""
    first, spans = layers - keys.count(BORROWING, 0, least=0), windows(keys, layers, PERIOD)
    if first < layers and (first < 2 or not spans[first - 2] or spans[first - 1]):
        raise keys.unsupported(BORROWING, "borrowing that begins after a sliding and a global layer")
    return {layer: first - (2 if spans[layer] else 1) for layer in range(first, layers)}


def _convert_experts(tensors: Conversion, layer: int) -> None:
    source, block, size = tensors.layer_prefix(layer), f"blk.{layer}.", tensors.size
    for name, stored in MIXTURE_NORMS.items():
        tensors.norm(layer, name, stored)
    tensors.rename(source + "router.proj.weight", block + "ffn_gate_inp.weight", size.experts, size.width)
    tensors.rename(source + "router.scale", block + ROUTER_GAIN, size.width)
    experts = take_experts(tensors, source, "gelu", size.width)
    factors = tensors.take(source + "router.per_expert_scale", (size.experts,))
    if isinstance(down := experts["down"], Imported):
        experts["down"] = scaled_experts(down, factors)
    else:
        tensors.put(block + "ffn_down_exps" + WEIGHT_SCALE_SUFFIX, rows.mapped(factors, np.asarray))
    for part, tensor in experts.items():
        tensors.put(f"{block}ffn_{part}_exps.weight", tensor)


def _convert(tensors: Conversion) -> None:
    keys, size, config = tensors.settings, tensors.size, tensors.config
    per_layer, lenders = keys.count(SECOND_WIDTH, least=0), _lenders(keys, size.layers)
    tensors.embedding_and_head()
    is_rotated = np.arange(size.head_size // 2) < _global_rope(config)[1] * size.head_size // 2
    tensors.put(FACTORS, rows.from_values(FACTORS, np.where(is_rotated, 1, UNROTATED).astype(np.float32)))
    if per_layer:
        vocabulary = config.count("vocab_size_per_layer_input", 262144)
        tensors.rename("embed_tokens_per_layer.weight", SECOND_EMBEDDING, vocabulary, size.layers * per_layer)
        shape = size.layers * per_layer, size.width
        tensors.rename("per_layer_model_projection.weight", "per_layer_model_proj.weight", *shape)
        tensors.gain("per_layer_projection_norm.weight", "per_layer_proj_norm.weight", per_layer)
    for layer, window in enumerate(windows(keys, size.layers, PERIOD)):
        source, block = tensors.layer_prefix(layer), f"blk.{layer}."
        head, kv_heads = (
            keys.count(LOCAL_HEAD[0]) if window else size.head_size,
            keys.counts(KV_HEADS, size.layers)[layer],
        )
        letters = (
            "qo" if layer in lenders else "qko" if config.flag("attention_k_eq_v", False) and not window else "qkvo"
        )
        tensors.attention(
            layer, interleaved=False, letters=letters, size=replace(size, head_size=head, kv_heads=kv_heads)
        )
        for letter in "q" if layer in lenders else "qk":
            tensors.gain(f"{source}self_attn.{letter}_norm.weight", f"{block}attn_{letter}_norm.weight", head)
        if layer in lenders:  # The published checkpoints have these, and nothing reads them.
            tensors.leave_out(source + "self_attn.k_", source + "self_attn.v_")
        for name, stored in NORMS.items():
            tensors.norm(layer, name + "_layernorm", stored)
        convert_network(tensors, source + "mlp.", block + "ffn_{}", keys.counts(DENSE_INNER, size.layers)[layer])
        if size.experts:
            _convert_experts(tensors, layer)
        if per_layer:
            tensors.rename(source + "per_layer_input_gate.weight", block + "inp_gate.weight", per_layer, size.width)
            tensors.rename(source + "per_layer_projection.weight", block + "proj.weight", size.width, per_layer)
            tensors.norm(layer, "post_per_layer_input_norm", "post_norm")
        tensors.rename(source + "layer_scalar", block + "layer_output_scale.weight", 1)


def _add_layer_inputs(decoder: Decoder, per_layer: int) -> list[Buffer]:
    """Adds each layer's own embedding: the mean, by root, of a row of its table and a projection of the stream."""
    size, stream = decoder.size, decoder.begin_stage(None)
    whole, projected = (decoder.buffer(name, size.layers * per_layer) for name in ("layer inputs", "projected inputs"))
    table = decoder.tensors.weight(SECOND_EMBEDDING, decoder.tensors.shape(EMBEDDING)[0], whole.width)
    gain = decoder.tensors.values("per_layer_proj_norm.weight", per_layer, factors=0.5**0.5)
    decoder.ops += [
        Embed(whole, table, math.sqrt(per_layer / 2)),
        Project(stream, (decoder.target("per_layer_model_proj", projected, stream),), size.width**-0.5),
        Norm(whole, projected, gain, decoder.epsilon, accumulate=True, name="per_layer_proj_norm.weight"),
    ]
    inputs = [Buffer(f"input of layer {layer}", per_layer) for layer in range(size.layers)]
    if size.layers == 1:
        return [whole]
    decoder.ops += [Copy(own, whole, layer * per_layer) for layer, own in enumerate(inputs)]
    return inputs


def _add_attention(decoder: Decoder, layer: int, rope: Rope, window: int, lent: dict[int, Attention]) -> None:
    """`lent` gets, for each layer that lends its cache, the op that a borrower repeats with its own queries."""
    block, size, head = f"blk.{layer}.", decoder.size, 2 * rope.pairs
    lenders, keys = _lenders(decoder.keys, size.layers), decoder.keys.counts(KV_HEADS, size.layers)[layer] * head
    widths = {"attn_q": size.heads * head}
    if f"{block}{QKV}.weight" in decoder.tensors or layer not in lenders:
        has_values = f"{block}attn_v.weight" in decoder.tensors or f"{block}attn_k.weight" not in decoder.tensors
        widths |= {"attn_k": keys} | ({"attn_v": keys} if has_values else {})
    query, *others = decoder.project_stacked(decoder.begin_layer(block + "attn_norm"), block, {QKV: widths})
    query = decoder.normalize(block + "attn_q_norm", query, head)
    if layer in lenders:
        decoder.tensors.leave_out(block + "attn_k", block + "attn_v")
        op = lent[lenders[layer]]
        out = attend(decoder, query, op.key, op.value, 1.0, rope, window=window, cache_of=op.cache_of)
    else:
        key, key_norm = decoder.normalize(block + "attn_k_norm", others[0], head), decoder.ops[-1]
        value = Buffer("lent values", keys) if layer in lenders.values() else decoder.buffer("normed values", keys)
        decoder.ops.append(Norm(value, others[-1], np.ones(head, np.float32), decoder.epsilon))
        out, own = attend(decoder, query, key, value, 1.0, rope, window=window), decoder.ops[-1]
        if layer in lenders.values():  # Attention may overwrite its keys, so the borrowers get a copy.
            assert isinstance(key_norm, Norm) and isinstance(own, Attention)
            lent[layer] = replace(own, key=Buffer("lent keys", keys), cache_of=own)
            decoder.ops.append(replace(key_norm, out=lent[layer].key))
    decoder.add_to_stream(block + "attn_output", out, block + "post_attention_norm")


def _add_feed_forward(decoder: Decoder, layer: int) -> None:
    block, size = f"blk.{layer}.", decoder.size
    width = decoder.keys.counts(DENSE_INNER, size.layers)[layer]
    inner = gate_and_up(decoder, block + "ffn_{}", decoder.begin_stage(block + "ffn_norm"), width, "gelu")
    if block + "ffn_gate_inp.weight" not in decoder.tensors:
        decoder.add_to_stream(block + "ffn_down", inner, block + "post_ffw_norm")
        return
    both = decoder.normalize(block + "post_ffw_norm_1", decoder.project(inner, block, {"ffn_down": size.width})[0])
    source, mixed, routed = (decoder.buffer(name, size.width) for name in ("experts' input", "mixed", "router's input"))
    decoder.normalize(block + "pre_ffw_norm_2", out=source)
    gain = decoder.tensors.values(block + ROUTER_GAIN, size.width, factors=size.width**-0.5)
    decoder.ops.append(Norm(routed, decoder.stream, gain, decoder.epsilon))
    (router,) = decoder.project(routed, block, {"ffn_gate_inp": size.experts})
    add_experts(decoder, layer, mixed, source, router, "gelu", Mixture())
    decoder.normalize(block + "post_ffw_norm_2", mixed, out=both, accumulate=True)
    decoder.normalize(block + "post_ffw_norm", both, out=decoder.stream, accumulate=True)


def _build(model: ModelFile) -> Program:
    keys = hyperparameters(model)
    scale = math.sqrt(keys.count("embedding_length"))
    decoder = Decoder(model, embedding_scale=scale, interleaved=False, varying=(KV_HEADS, DENSE_INNER))
    head, per_layer = keys.count(LOCAL_HEAD[0], limit=limits.HEAD_SIZE), keys.count(SECOND_WIDTH, 0, least=0)
    for key in LOCAL_HEAD:
        if keys.count(key, head) != head or head % 2:
            raise keys.unsupported(key, "one even size for a sliding layer's keys, values and RoPE")
    frequencies = plain_frequencies(keys.number("rope.freq_base_swa", DEFAULT_BASE), head)
    local, lent = Rope(frequencies, False, attention_factor(keys)), dict[int, Attention]()
    inputs = _add_layer_inputs(decoder, per_layer) if per_layer else []
    for layer, window in enumerate(windows(keys, decoder.size.layers, PERIOD)):
        block = f"blk.{layer}."
        _add_attention(decoder, layer, local if window else decoder.rope, window, lent)
        _add_feed_forward(decoder, layer)
        if per_layer:
            (gate,) = decoder.project(decoder.begin_stage(None), block, {"inp_gate": per_layer})
            gated = decoder.gate(inputs[layer], gate, "gelu", "gated layer input")
            decoder.add_to_stream(block + "proj", gated, block + "post_norm")
        if (factor := decoder.tensors.optional_values(block + "layer_output_scale.weight", 1)) is not None:
            decoder.ops.append(Scale(decoder.stream, float(factor[0])))
    return decoder.finish(soft_cap=keys.number_if_set(SOFT_CAP, 0))


OWN_SETTINGS = ("use_bidirectional_attention", "per_layer_config", "num_kv_shared_layers")
GEMMA4 = Architecture("gemma4", ("gemma4", "gemma4_text"), _keys, _convert, _build, own_settings=OWN_SETTINGS)
