"""Tiny checkpoints with seeded random weights, laid out as transformers saves them."""

import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

from tests.family_shapes import LAYERS, delta_net, family_shapes, gated_mixture, ngram_hashes
from tests.tiny_families import SETTINGS
from tests.tiny_tokenizer import write_tokenizer

COMMON = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
}
CONFIGS = {
    "llama": COMMON | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "granitemoe": COMMON
    | {
        "model_type": "granitemoe",
        "architectures": ["GraniteMoeForCausalLM"],
        "intermediate_size": 64,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.11,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "mixtral": COMMON
    | {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "intermediate_size": 64,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "tie_word_embeddings": False,
    },
    "qwen2": COMMON
    | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "sliding_window": 5, "use_sliding_window": False},
    "qwen3": COMMON | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 64},
    "qwen3moe": COMMON
    | {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": 64,
        "moe_intermediate_size": 64,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    },
}
CONFIGS["qwen35"] = COMMON | {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "head_dim": 64,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "mtp_num_hidden_layers": 1,
}
CONFIGS["qwen35moe"] = {key: value for key, value in CONFIGS["qwen35"].items() if key != "intermediate_size"} | {
    "model_type": "qwen3_5_moe_text",
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "tie_word_embeddings": False,
}
CONFIGS["gemma3"] = {key: value for key, value in COMMON.items() if key != "hidden_act"} | {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "head_dim": 64,
    "query_pre_attn_scalar": 90,
    "sliding_window": 7,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 300.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
CONFIGS["smollm3"] = COMMON | {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"], "num_hidden_layers": 4}
CONFIGS["smollm3"] |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
CONFIGS["olmo2"] = COMMON | {"model_type": "olmo2", "architectures": ["Olmo2ForCausalLM"], "tie_word_embeddings": False}
CONFIGS["granite"] = {key: value for key, value in CONFIGS["granitemoe"].items() if "experts" not in key}
CONFIGS["granite"] |= {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
CONFIGS |= {name: COMMON | own for name, own in SETTINGS.items()}


def separate_experts(module, parts, experts, inner, width):
    sides = dict(zip(parts, ((inner, width), (inner, width), (width, inner)), strict=True))
    shapes = {f"{module}.experts.{expert}.{part}.weight": sides[part] for expert in range(experts) for part in parts}
    return shapes | {f"{module}.gate.weight": (experts, width)}


def network_shapes(module, inner, width):
    sides = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {f"{module}.{part}_proj.weight": shape for part, shape in sides.items()}


def layer_shapes(config, recurrent=False):
    width, inner, heads = config["hidden_size"], config.get("intermediate_size"), config["num_attention_heads"]
    kind = config.get("model_type") or ""
    head = config.get("head_dim") or width // heads
    queries, keys = heads * head, (config.get("num_key_value_heads") or heads) * head
    layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    with_gates = queries * (2 if kind.startswith("qwen3_5") else 1)
    for name, shape in {
        "q": (with_gates, width),
        "k": (keys, width),
        "v": (keys, width),
        "o": (width, queries),
    }.items():
        layer[f"self_attn.{name}_proj.weight"] = shape
        if config.get("attention_bias") or (kind == "qwen2" and name != "o"):
            layer[f"self_attn.{name}_proj.bias"] = shape[:1]
    if kind.startswith(("qwen3", "gemma3")):
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (head,)
    if kind.startswith("gemma3"):
        layer["pre_feedforward_layernorm.weight"] = layer["post_feedforward_layernorm.weight"] = (width,)
    if kind in ("olmo2", "olmo3"):
        layer["post_feedforward_layernorm.weight"] = layer.pop("input_layernorm.weight")
        layer |= {"self_attn.q_norm.weight": (queries,), "self_attn.k_norm.weight": (keys,)}
    if recurrent:
        layer = {name: shape for name, shape in layer.items() if "self_attn" not in name} | delta_net(config)
    if kind == "mixtral":
        layer |= separate_experts("block_sparse_moe", ("w1", "w3", "w2"), config["num_local_experts"], inner, width)
    elif kind == "qwen3_moe":
        parts = ("gate_proj", "up_proj", "down_proj")
        layer |= separate_experts("mlp", parts, config["num_experts"], config["moe_intermediate_size"], width)
    elif config.get("shared_expert_intermediate_size"):
        layer |= gated_mixture(config)
    elif experts := config.get("num_local_experts"):
        layer["block_sparse_moe.router.layer.weight"] = (experts, width)
        layer["block_sparse_moe.input_linear.weight"] = (experts, 2 * inner, width)
        layer["block_sparse_moe.output_linear.weight"] = (experts, width, inner)
    else:
        layer |= network_shapes("mlp", inner, width)
    return layer


def tensor_shapes(config):
    if config.get("model_type") in LAYERS:
        return family_shapes(config)
    width = config["hidden_size"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    for index in range(config["num_hidden_layers"]):
        layer = layer_shapes(config, recurrent=(index + 1) % config.get("full_attention_interval", 1) > 0)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if config.get("mtp_num_hidden_layers"):
        shapes |= {f"mtp.layers.0.{name}": shape for name, shape in layer_shapes(config).items()}
        shapes |= {f"mtp.{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        shapes["mtp.fc.weight"] = (width, 2 * width)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    return shapes


def random_tensor(name, shape, seed, centred=False):
    """If `centred`, the model adds 1 to its norms' weights."""
    # RandomState's stream is frozen across numpy versions, which the stored logits depend on.
    normal = np.random.RandomState([seed, zlib.crc32(name.encode())]).standard_normal(shape)
    if "norm" in name:
        return (not centred or "linear_attn" in name) + 0.3 * normal
    if name.endswith("per_expert_scale"):  # Powers of two, which BF16 weights take in exactly.
        return np.exp2(np.round(normal))
    if name.endswith(("layer_scalar", "router.scale", ".D")):
        return np.exp(0.3 * normal)
    if name.endswith(("sinks", "_proj_bias")):  # Large enough to reach gpt-oss's clamps.
        return normal * (0.3 if "down" in name else 3)
    if name.endswith(("correction_bias", "expert_bias")):
        return 0.2 * normal
    if name.endswith(("A_log", "dt_bias")):
        return normal - 1
    return 0.3 * normal if name.endswith(".bias") else normal * 1.5 / shape[-1] ** 0.5


def write_checkpoint(folder, architecture="llama", *, seed=0, tokenizer=write_tokenizer, **config_overrides):
    """Writes config.json, BF16 weights and a tokenizer into `folder`, and returns it."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIGS[architecture] | {"vocab_size": tokenizer(folder)} | config_overrides
    if config.get("hidden_size_per_layer_input"):
        config["vocab_size_per_layer_input"] = config["vocab_size"]
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    centred = str(config.get("model_type")).startswith(("qwen3_5", "qwen4", "gemma2", "gemma3"))
    weights = {name: random_tensor(name, shape, seed, centred) for name, shape in tensor_shapes(config).items()}
    if config.get("model_type") == "gemma4_text":  # Its attention has no scale but this.
        weights |= {name: values / 8 for name, values in weights.items() if "q_norm" in name}
    weights = {name: values.astype(ml_dtypes.bfloat16) for name, values in weights.items()}
    for number in config.get("ple_layer_ids", ()):
        module = f"model.layers.{number - 1}.ple.ple_embedding."
        weights |= {module + name: np.int64(values) for name, values in ngram_hashes(config).items()}
    save_weights(folder, weights)
    return folder


def load_weights(folder):
    types = {
        "BF16": ml_dtypes.bfloat16,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F16": "f2",
        "F32": "f4",
        "U8": "u1",
        "I64": "i8",
    }
    return {
        name: np.frombuffer(entry["data"], types[entry["dtype"]]).reshape(entry["shape"]).copy()
        for name, entry in deserialize((folder / "model.safetensors").read_bytes())
    }


def save_weights(folder, weights, name="model.safetensors"):
    save_file({key: np.ascontiguousarray(values) for key, values in weights.items()}, folder / name, {"format": "pt"})


def edit_config(folder, *removed, **changed):
    config = json.loads((folder / "config.json").read_text()) | changed
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in removed}))


def write_shards(folder, count=3):
    """Replaces the single weights file by shards and an index, and returns the shards' paths."""
    weights = load_weights(folder)
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{number % count}.safetensors" for number, name in enumerate(sorted(weights))}
    shards = sorted(set(places.values()))
    for shard in shards:
        save_weights(folder, {name: weights[name] for name in weights if places[name] == shard}, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}, indent=1))
    return [folder / shard for shard in shards]
