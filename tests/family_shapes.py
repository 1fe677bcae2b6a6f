"""The tensor shapes of the families whose layers are not Llama's, under their publishers' names."""

import itertools

from tests.tiny_families import FULL, LINEAR, MAMBA


def under(module, shapes):
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def norms(config, *names):
    return {name + ".weight": (config["hidden_size"],) for name in names}


def network(inner, width, parts=("gate_proj", "up_proj", "down_proj")):
    return {part + ".weight": (inner, width) for part in parts[:-1]} | {parts[-1] + ".weight": (width, inner)}


def experts(count, inner, width, *parts):
    return {
        f"experts.{at}.{name}": shape for at in range(count) for name, shape in network(inner, width, *parts).items()
    }


def head_sizes(config):
    heads = config["num_attention_heads"]
    return config.get("head_dim") or config["hidden_size"] // heads, heads, config.get("num_key_value_heads") or heads


def attention(config, letters="qkvo", biased="", sizes=None, normed="", out="o_proj"):
    (head, heads, kv_heads), width = sizes or head_sizes(config), config["hidden_size"]
    sides = dict.fromkeys("kv", (kv_heads * head, width)) | {"q": (heads * head, width), "o": (width, heads * head)}
    names = {letter: out if letter == "o" else letter + "_proj" for letter in letters}
    shapes = {names[letter] + ".weight": sides[letter] for letter in letters}
    shapes |= {names[letter] + ".bias": sides[letter][:1] for letter in biased}
    spans = {"q": heads, "k": kv_heads} if normed == "whole" else {letter: 1 for letter in "qk" if letter in letters}
    name = "layernorm" if normed == "layernorm" else "norm"
    return shapes | {f"{letter}_{name}.weight": (count * head,) for letter, count in spans.items() if normed}


def mamba(width, heads, head, state, groups, taps, has_bias):
    inner = heads * head
    channels = inner + 2 * groups * state
    shapes = {"in_proj.weight": (inner + channels + heads, width), "out_proj.weight": (width, inner)}
    shapes |= {"conv1d.weight": (channels, 1, taps), "norm.weight": (inner,)}
    return (
        shapes | dict.fromkeys(("A_log", "D", "dt_bias"), (heads,)) | ({"conv1d.bias": (channels,)} if has_bias else {})
    )


def sigmoid_mixture(config, shared, *parts):
    count, width = config["n_routed_experts"], config["hidden_size"]
    shapes = {"gate.weight": (count, width), "gate.e_score_correction_bias": (count,)}
    if latent := config.get("moe_latent_size"):
        shapes |= {"fc1_latent_proj.weight": (latent, width), "fc2_latent_proj.weight": (width, latent)}
    shapes |= experts(count, config["moe_intermediate_size"], latent or width, *parts)
    return shapes | under("shared_experts", network(shared, width, *parts))


def kind_of(config, index):
    return config["layer_types"][index % len(config["layer_types"])]


def granite_layer(config, index):
    width, shared, inner = config["hidden_size"], config["shared_intermediate_size"], config["intermediate_size"]
    layer = norms(config, "input_layernorm", "post_attention_layernorm")
    layer |= under("shared_mlp", {"input_linear.weight": (2 * shared, width), "output_linear.weight": (width, shared)})
    if count := config["num_local_experts"]:
        fused = {"input_linear.weight": (count, 2 * inner, width), "output_linear.weight": (count, width, inner)}
        layer |= under("block_sparse_moe", fused | {"router.layer.weight": (count, width)})
    if kind_of(config, index) != MAMBA:
        return layer | under("self_attn", attention(config))
    sizes = (config["mamba_" + key] for key in ("n_heads", "d_head", "d_state", "n_groups", "d_conv"))
    return layer | under("mamba", mamba(width, *sizes, config.get("mamba_conv_bias", True)))


def nemotron_layer(config, index):
    width, parts = config["hidden_size"], ("up_proj", "down_proj")
    sizes = [config[key] for key in ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel")]
    mixers = {
        "M": lambda: mamba(width, *sizes, config.get("use_conv_bias", True)),
        "*": lambda: attention(config),
        "-": lambda: network(config["intermediate_size"], width, parts),
        "E": lambda: sigmoid_mixture(config, config["moe_shared_expert_intermediate_size"], parts),
    }
    letter = config["hybrid_override_pattern"][index % len(config["hybrid_override_pattern"])]
    return norms(config, "norm") | under("mixer", mixers[letter]())


def gpt_oss_layer(config, index):
    width, inner, count = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    mixture = {"gate_up_proj": (count, width, 2 * inner), "gate_up_proj_bias": (count, 2 * inner)}
    mixture |= {"down_proj": (count, inner, width), "down_proj_bias": (count, width)}
    layer = under("mlp.experts", mixture) | under("mlp.router", {"weight": (count, width), "bias": (count,)})
    layer |= under("self_attn", attention(config, biased="qkvo") | {"sinks": (config["num_attention_heads"],)})
    return layer | norms(config, "input_layernorm", "post_attention_layernorm")


GEMMA_NORMS = [name + "_layernorm" for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")]


def gemma2_layer(config, index):
    layer = under("self_attn", attention(config)) | norms(config, *GEMMA_NORMS)
    return layer | under("mlp", network(config["intermediate_size"], config["hidden_size"]))


def gemma4_layer(config, index):
    width, (head, heads, kv_heads), letters = config["hidden_size"], head_sizes(config), "qkvo"
    if kind_of(config, index) == FULL:
        head = config["global_head_dim"]
        if config.get("attention_k_eq_v"):
            kv_heads, letters = config["num_global_key_value_heads"], "qko"
    borrows = index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    layer = under("self_attn", attention(config, "qo" if borrows else letters, "", (head, heads, kv_heads), "head"))
    inner = config["intermediate_size"] * (1 + (borrows and config.get("use_double_wide_mlp", False)))
    layer |= under("mlp", network(inner, width)) | norms(config, *GEMMA_NORMS) | {"layer_scalar": (1,)}
    if own := config["hidden_size_per_layer_input"]:
        layer |= network(own, width, ("per_layer_input_gate", "per_layer_projection"))
        layer |= norms(config, "post_per_layer_input_norm")
    if config.get("enable_moe_block"):
        count, inner = config["num_experts"], config["moe_intermediate_size"]
        layer |= under("experts", {"gate_up_proj": (count, 2 * inner, width), "down_proj": (count, width, inner)})
        layer |= under("router", {"proj.weight": (count, width), "scale": (width,), "per_expert_scale": (count,)})
        layer |= norms(
            config, "pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"
        )
    return layer


def routed_after_dense(config, index):
    if index < config.get("first_k_dense_replace", 1):
        shapes = network(config["intermediate_size"], config["hidden_size"])
    else:
        shapes = sigmoid_mixture(config, config["n_shared_experts"] * config["moe_intermediate_size"])
    return under("mlp", shapes) | norms(config, "input_layernorm", "post_attention_layernorm")


def glm_layer(config, index):
    own = attention(config, biased="qkv" * config["attention_bias"], normed="head" * config["use_qk_norm"])
    return under("self_attn", own) | routed_after_dense(config, index)


def deepseek_layer(config, index):
    width, heads, rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    rotated, unrotated, value = (config[key + "_head_dim"] for key in ("qk_rope", "qk_nope", "v"))
    shapes = {"kv_a_proj_with_mqa": (rank + rotated, width), "kv_a_layernorm": (rank,)}
    shapes |= {"kv_b_proj": (heads * (unrotated + value), rank), "o_proj": (width, heads * value)}
    if low := config["q_lora_rank"]:
        shapes |= {"q_a_proj": (low, width), "q_a_layernorm": (low,), "q_b_proj": (heads * (rotated + unrotated), low)}
    else:
        shapes["q_proj"] = (heads * (rotated + unrotated), width)
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()} | routed_after_dense(config, index)


def minimax_layer(config, index):
    count, width = config["num_local_experts"], config["hidden_size"]
    mixture = experts(count, config["intermediate_size"], width, ("w1", "w3", "w2"))
    layer = under("block_sparse_moe", mixture | {"gate.weight": (count, width), "e_score_correction_bias": (count,)})
    layer |= under("self_attn", attention(config, normed="whole"))
    return layer | norms(config, "input_layernorm", "post_attention_layernorm")


def phi_layer(config, index):
    (head, heads, kv_heads), width, inner = head_sizes(config), config["hidden_size"], config["intermediate_size"]
    layer = under("self_attn", attention(config, "o") | {"qkv_proj.weight": ((heads + 2 * kv_heads) * head, width)})
    layer |= under("mlp", {"gate_up_proj.weight": (2 * inner, width), "down_proj.weight": (width, inner)})
    return layer | norms(config, "input_layernorm", "post_attention_layernorm")


def lfm_layer(config, index):
    width, parts = config["hidden_size"], ("w1", "w3", "w2")
    if index < config.get("num_dense_layers", index + 1):
        shapes = network(config.get("adjusted_size", config["intermediate_size"]), width, parts)
    else:
        count = config["num_experts"]
        shapes = experts(count, config["moe_intermediate_size"], width, parts) | {"gate.weight": (count, width)}
        shapes |= {"expert_bias": (count,)} if config.get("use_expert_bias", True) else {}
    layer = under("feed_forward", shapes) | norms(config, "operator_norm", "ffn_norm")
    if kind_of(config, index) == FULL:
        return layer | under("self_attn", attention(config, normed="layernorm", out="out_proj"))
    shapes = {"in_proj.weight": (3 * width, width), "out_proj.weight": (width, width)}
    return layer | under("conv", shapes | {"conv.weight": (width, 1, config["conv_L_cache"])})


def delta_net(config):
    width, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_key_head_dim"]
    channels = (2 * config["linear_num_key_heads"] + heads) * size
    rows = {"qkv": channels, "z": heads * size, "a": heads, "b": heads}
    shapes = {f"in_proj_{part}.weight": (count, width) for part, count in rows.items()}
    shapes |= {"conv1d.weight": (channels, 1, config.get("linear_conv_kernel_dim", 4)), "norm.weight": (size,)}
    return under(
        "linear_attn", shapes | {"A_log": (heads,), "dt_bias": (heads,), "out_proj.weight": (width, heads * size)}
    )


def gated_mixture(config):
    width, count, inner = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    shapes = {"gate.weight": (count, width), "shared_expert_gate.weight": (1, width)}
    shapes |= {"experts.gate_up_proj": (count, 2 * inner, width), "experts.down_proj": (count, width, inner)}
    return under("mlp", shapes | under("shared_expert", network(config["shared_expert_intermediate_size"], width)))


def hyper_connection(config, injects=True):
    wide, rank = config["hc_count"] * config["hidden_size"], config["hc_lowrank"]
    shapes = network(rank, wide, ("input_mix_weight_down", "input_mix_weight_up")) | {"hc_norm.weight": (wide,)}
    return shapes | ({"block_inject_weight.weight": (config["hc_count"], wide)} if injects else {})


def ngram_hashes(config):
    """The integer tensors of each n-gram embedding. transformers sizes its table for these primes."""
    longest = config.get("ngram_size", 3)
    primes = (
        n for n in itertools.count(config["ngram_vocab_size_base"]) if all(n % d for d in range(2, int(n**0.5) + 1))
    )
    sizes = list(itertools.islice(primes, (longest - 1) * config["heads_per_ngram"]))
    hashes = {"ngram_heads_vocab_sizes": sizes, "ngram_heads_offsets": [0, *itertools.accumulate(sizes[:-1])]}
    return hashes | {"layer_multipliers": [(2**63 // config["vocab_size"] // (at + 2)) | 1 for at in range(longest)]}


def ngram_embedding(config):
    width, sizes, parts = (
        config["hidden_size"],
        ngram_hashes(config)["ngram_heads_vocab_sizes"],
        config["split_ngram_parts"],
    )
    rows, wide = sum(sizes) + -sum(sizes) % 128, config["hc_count"] * width
    shapes = {
        f"ple_embedding.ngram_embedding.shard_{at}.weight": (len(range(at, rows, parts)), width // len(sizes))
        for at in range(parts)
    }
    shapes |= {"key_proj.weight": (wide, width), "value_proj.weight": (width, width)}
    shapes |= {"conv1d.weight": (wide, 1, config.get("ple_conv_kernel_size", 4))}
    return shapes | {f"norm_{name}.weight": (wide,) for name in ("key", "query", "conv")}


def qwen4_layer(config, index):
    layer, width = gated_mixture(config), config["hidden_size"]
    for branch in ("attn", "mlp"):
        layer |= under(branch + "_hyper_connection", hyper_connection(config))
    if index + 1 in config["ple_layer_ids"]:
        layer |= under("ple", ngram_embedding(config))
    if kind_of(config, index) == LINEAR:
        return layer | delta_net(config)
    (head, heads, _), size = head_sizes(config), config["indexer_head_dim"]
    indexer = {"index_qk_proj.weight": ((config["indexer_n_heads"] + 1) * size, width)}
    indexer |= {letter + "_layernorm.weight": (size,) for letter in "qk"}
    own = attention(config, normed="head") | {"q_proj.weight": (2 * heads * head, width)}
    return layer | under("self_attn", own | under("indexer", indexer))


LAYERS = {
    "granitemoehybrid": granite_layer,
    "nemotron_h": nemotron_layer,
    "gpt_oss": gpt_oss_layer,
    "gemma2": gemma2_layer,
    "gemma4_text": gemma4_layer,
    "glm4_moe": glm_layer,
    "deepseek_v3": deepseek_layer,
    "glm4_moe_lite": deepseek_layer,
    "minimax_m2": minimax_layer,
    "phi3": phi_layer,
    "lfm2": lfm_layer,
    "lfm2_moe": lfm_layer,
    "qwen4_exp_text": qwen4_layer,
}
"""By `model_type`."""


def family_shapes(config):
    kind, width, layers = config["model_type"], config["hidden_size"], config["num_hidden_layers"]
    table, norm = "embed_tokens", "embedding_norm" if kind.startswith("lfm2") else "norm"
    body, table, norm = ("backbone", "embeddings", "norm_f") if kind == "nemotron_h" else ("model", table, norm)
    shapes = {table + ".weight": (config["vocab_size"], width)}
    shapes |= (
        under("hyper_connection_mixer", hyper_connection(config, False))
        if "hc_count" in config
        else norms(config, norm)
    )
    if own := config.get("hidden_size_per_layer_input"):
        shapes["embed_tokens_per_layer.weight"] = (config["vocab_size"], layers * own)
        shapes |= {
            "per_layer_model_projection.weight": (layers * own, width),
            "per_layer_projection_norm.weight": (own,),
        }
    for index in range(layers):
        shapes |= under(f"layers.{index}", LAYERS[kind](config, index))
    return under(body, shapes) | (
        {} if config["tie_word_embeddings"] else {"lm_head.weight": (config["vocab_size"], width)}
    )
