"""Writes a GGUF of random weights in a real model's shapes, to measure speed and memory with.

python -m tests.real_shapes MODEL LAYERS OUT.gguf [QUANTIZE'S OPTIONS]

`MODELS` has the names. With fewer layers than the model has, the vocabulary shrinks alike, so the
head keeps its share of a token's time.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from mxtile.cli.main import execute
from mxtile.formats.gguf.reader import open_gguf
from tests.gguf_edits import write_gguf
from tests.tiny_families import FULL, SLIDING
from tests.tiny_models import random_tensor, write_checkpoint

# The architecture, the real layers and vocabulary, and the config of the few layers that are made and then repeated.
MODELS = {
    "qwen3.5-4b": (
        "qwen35",
        32,
        248320,
        {"num_hidden_layers": 4, "full_attention_interval": 4, "mtp_num_hidden_layers": 0}
        | {"hidden_size": 2560, "intermediate_size": 9216}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
    "qwen3-30b-a3b": (
        "qwen3moe",
        48,
        151936,
        {"num_hidden_layers": 1, "hidden_size": 2048}
        | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "granite-4.0-h-1b": (
        "granitehybrid",
        40,
        100352,
        {"num_hidden_layers": 10, "layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 4}
        | {"hidden_size": 1536, "shared_intermediate_size": 4096, "num_local_experts": 0}
        | {"num_attention_heads": 12, "num_key_value_heads": 4}
        | {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128},
    ),
    "nemotron-3-nano": (
        "nemotronmoe",
        52,
        131072,
        {"num_hidden_layers": 5, "hybrid_override_pattern": "MEM*E", "hidden_size": 2688}
        | {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128}
        | {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
        | {"n_routed_experts": 32, "num_experts_per_tok": 6}
        | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    ),
    "gpt-oss-20b": (
        "gptoss",
        24,
        201088,
        {"num_hidden_layers": 1, "hidden_size": 2880, "intermediate_size": 2880, "sliding_window": 128}
        | {"num_attention_heads": 64, "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 4},
    ),
    "gemma-2-9b": (
        "gemma2",
        42,
        256000,
        {"num_hidden_layers": 1, "hidden_size": 3584, "intermediate_size": 14336, "sliding_window": 4096}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "query_pre_attn_scalar": 256},
    ),
    "gemma-4-e4b": (
        "gemma4",
        42,
        262144,
        {"num_hidden_layers": 7, "layer_types": [SLIDING] * 3 + [FULL, SLIDING, SLIDING, FULL], "sliding_window": 512}
        | {"hidden_size": 2560, "intermediate_size": 10240, "hidden_size_per_layer_input": 256}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "global_head_dim": 512}
        | {"num_kv_shared_layers": 3, "use_double_wide_mlp": False},
    ),
    "glm-4.5-air": (
        "glm4moe",
        46,
        151552,
        {"num_hidden_layers": 1, "hidden_size": 4096, "first_k_dense_replace": 0, "use_qk_norm": False}
        | {"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128}
        | {"n_routed_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "n_shared_experts": 1},
    ),
    "glm-4.7-flash": (
        "deepseekmoe",
        47,
        154880,
        {"num_hidden_layers": 1, "hidden_size": 2048, "first_k_dense_replace": 0, "rope_scaling": None}
        | {"num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512}
        | {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "n_group": 1, "topk_group": 1}
        | {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536},
    ),
    "minimax-m2": (
        "minimaxmoe",
        62,
        200064,
        {"num_hidden_layers": 1, "hidden_size": 3072, "intermediate_size": 1536}
        | {"num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "rotary_dim": 64}
        | {"num_local_experts": 32, "num_experts_per_tok": 8},
    ),
    "ministral-3-3b": (
        "ministral3",
        26,
        131072,
        {"num_hidden_layers": 1, "hidden_size": 3072, "intermediate_size": 9216}
        | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    ),
    "phi-4-mini": (
        "phi3",
        32,
        200064,
        {"num_hidden_layers": 1, "hidden_size": 3072, "intermediate_size": 8192}
        | {"num_attention_heads": 24, "num_key_value_heads": 8, "partial_rotary_factor": 0.75},
    ),
    "olmo-3-7b": (
        "olmo3",
        32,
        100278,
        {"num_hidden_layers": 4, "hidden_size": 4096, "intermediate_size": 11008, "sliding_window": 4096}
        | {"num_attention_heads": 32, "num_key_value_heads": 32},
    ),
    "lfm2-8b-a1b": (
        "lfm2moe",
        24,
        65536,
        {"hidden_size": 2048, "intermediate_size": 7168, "num_attention_heads": 32, "num_key_value_heads": 8}
        | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792},
    ),
    # Its four layers cannot be repeated. To fit a small machine it has 32 of the 512 experts, and a small table.
    "qwen3.8-flash-next": (
        "qwen4moe",
        48,
        248320,
        {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"], "hidden_size": 2560}
        | {"num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 256, "hc_count": 4, "hc_lowrank": 320}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 48}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        | {"num_experts": 32, "num_experts_per_tok": 10}
        | {"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640}
        | {"indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048}
        | {"ple_layer_ids": [2], "heads_per_ngram": 8, "ngram_vocab_size_base": 20000},
    ),
}


def repeat_layers(source, out, layers):
    """Each layer gets a router of its own."""
    model = open_gguf(source)
    count_key = model.metadata["general.architecture"] + ".block_count"
    tensors = [tensor for name, tensor in model.tensors.items() if not name.startswith("blk.")]
    for layer in range(layers):
        made = f"blk.{layer % model.metadata[count_key]}."
        names = {name: name.replace(made, f"blk.{layer}.") for name in model.tensors if name.startswith(made)}
        tensors += [replace(model.tensors[name], name=new) for name, new in names.items()]

    def stored(tensor):
        if tensor.name.endswith("ffn_gate_inp.weight"):
            return random_tensor(tensor.name, tensor.shape, 0).astype(np.float32).ravel().view(np.uint8)
        return tensor.read()

    lists = {key: np.resize(value, layers) for key, value in model.metadata.items() if key.endswith("head_count_kv")}
    lists = {key: value for key, value in lists.items() if isinstance(model.metadata[key], np.ndarray)}
    write_gguf(out, {**model.metadata, **lists, count_key: layers}, tensors, map(stored, tensors))


def main(name, layers, out, *options):
    architecture, real_layers, vocabulary, config = MODELS[name]
    config = config | {"vocab_size": vocabulary * int(layers) // real_layers, "max_position_embeddings": 32768}
    with tempfile.TemporaryDirectory(dir=Path(out).parent) as folder:
        checkpoint, few = write_checkpoint(Path(folder, name), architecture, **config), Path(folder, "few.gguf")
        return execute(
            ["quantize", str(checkpoint), "--calibration", "none", "-o", str(few), *options]
        ) or repeat_layers(few, Path(out), int(layers))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
