"""Tiny checkpoints of every variant of the architectures, and the logits that transformers gives for them.

`python -m tests.oracle.test_logits` writes the stored logits again.
"""

from pathlib import Path

import pytest

from tests.tiny_families import SETTINGS
from tests.tiny_models import write_checkpoint

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "tie_word_embeddings": False}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FACTORS = {"short_factor": [1 + pair / 20 for pair in range(12)], "long_factor": [1.0 + pair for pair in range(12)]}
LONG_ROPE = {
    "max_position_embeddings": 1024,
    "partial_rotary_factor": 0.75,
    "rope_scaling": {"type": "longrope", **FACTORS},
}
VARIANTS = {
    "llama": {},
    "llama-untied-biased": {"tie_word_embeddings": False, "attention_bias": True, "num_key_value_heads": 4},
    "llama-wide-heads": {"head_dim": 48, "num_key_value_heads": 1, "rms_norm_eps": 0.01, "rope_theta": 500.0},
    "llama-linear-rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama-llama3-rope": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "llama-yarn": {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    "llama-yarn-betas": {"rope_scaling": {"type": "yarn", "factor": 8.0, "beta_fast": 8.0, "beta_slow": 3.0}},
    "llama-yarn-mscale": {"rope_scaling": YARN | {"factor": None, "mscale": 3.0, "mscale_all_dim": 0.7}},
    "llama-yarn-context-at-top": {"rope_scaling": YARN, "original_max_position_embeddings": 16},
    "llama-llama3-context-at-top": {
        "rope_scaling": {"rope_type": "llama3", **LLAMA3},
        "original_max_position_embeddings": 128,
    },
    "mistral": MISTRAL | {"sliding_window": None},
    "mistral-window": MISTRAL | {"sliding_window": 7},
    "granitemoe": {"architecture": "granitemoe"},
    "granitemoe-untied-biased": {
        "architecture": "granitemoe",
        "tie_word_embeddings": False,
        "attention_bias": True,
        "intermediate_size": 128,
    },
    "granite": {"architecture": "granite"},
    "mixtral": {"architecture": "mixtral"},
    "mixtral-window": {"architecture": "mixtral", "sliding_window": 9},
    "qwen2": {"architecture": "qwen2"},
    "qwen3": {"architecture": "qwen3"},
    "qwen3-yarn-biased": {
        "architecture": "qwen3",
        "attention_bias": True,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    },
    "qwen3-yarn-attn-factor": {"architecture": "qwen3", "rope_scaling": YARN | {"attn_factor": 0.8782488562869419}},
    "qwen3-yarn-attention-factor": {"architecture": "qwen3", "rope_scaling": YARN | {"attention_factor": 0.9}},
    "qwen3moe": {"architecture": "qwen3moe"},
    "qwen35": {"architecture": "qwen35"},
    "qwen35-yarn-recurrent-last": {
        "architecture": "qwen35",
        "num_hidden_layers": 3,
        "mtp_num_hidden_layers": 0,
        "linear_num_value_heads": 2,
        "linear_conv_kernel_dim": 3,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 64,
            "partial_rotary_factor": 0.5,
            "mrope_section": [6, 5, 5],
            "mrope_interleaved": True,
        },
    },
    "qwen35moe": {"architecture": "qwen35moe"},
    "gemma3": {"architecture": "gemma3"},
    "gemma3-soft-cap": {"architecture": "gemma3", "final_logit_softcapping": 2.0},
    "smollm3": {"architecture": "smollm3"},
    "smollm3-yarn": {"architecture": "smollm3", "rope_scaling": YARN},
    "olmo2": {"architecture": "olmo2"},
    "gemma3-rope-tables": {
        "architecture": "gemma3",
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "rope_scaling": None,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
        },
    },
    **{name: {"architecture": name} for name in SETTINGS if name != "glm4moe"},
    "glm4moe": {"architecture": "glm4moe", "seed": 1},  # With seed 0, the F16 cache flips a near tie in the routing.
    "granite4-dense": {
        "architecture": "granitehybrid",
        "layer_types": ["attention"] * 3,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
    },
    "granitehybrid-dense-groups": {
        "architecture": "granitehybrid",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_n_groups": 2,
        "mamba_conv_bias": False,
        "position_embedding_type": "rope",
    },
    "nemotronmoe-latent": {"architecture": "nemotronmoe", "moe_latent_size": 64, "n_group": 2, "topk_group": 1},
    "gptoss-smooth-ramp": {"architecture": "gptoss", "rope_scaling": YARN | {"truncate": False}},
    "glm4moe-partial-yarn": {"architecture": "glm4moe", "use_qk_norm": False, "rope_scaling": YARN, "seed": 1},
    "glm4moe-lite": {
        "architecture": "deepseekmoe",
        "model_type": "glm4_moe_lite",
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "q_lora_rank": None,
        "n_group": 1,
        "topk_group": 1,
        "rope_scaling": None,
    },
    "phi3-window": {"architecture": "phi3", "sliding_window": 7, "tie_word_embeddings": False},
    "phi3-short-rope": {"architecture": "phi3", "original_max_position_embeddings": 256, **LONG_ROPE},
    "phi3-long-rope": {"architecture": "phi3", "original_max_position_embeddings": 16, **LONG_ROPE},
    "lfm2-adjusted": {
        "architecture": "lfm2",
        "block_auto_adjust_ff_dim": True,
        "block_ff_dim": 260,
        "block_multiple_of": 64,
        "adjusted_size": 192,
    },
    "qwen4moe-yarn-sparse-last": {
        "architecture": "qwen4moe",
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "indexed_attention"],
        "rope_scaling": YARN,
        "indexer_compress_ratio": 2,
        "ple_layer_ids": [1],
        "ngram_size": 5,
        "heads_per_ngram": 1,
        "ple_conv_kernel_size": 2,
        "eos_token_id": [93, 237],
    },
}
PARTLY_ON_CPU = [name for name, own in VARIANTS.items() if own.get("architecture") == "qwen4moe"]
UNLIKE = (
    "llama-wide-heads",
    "llama-untied-biased",
    "mixtral-window",
    "qwen3moe",
    "qwen35moe",
    "gemma3-soft-cap",
    "olmo3",
    "phi3",
    "nemotronmoe-latent",
    "gptoss",
    "gemma4moe",
    "deepseekmoe",
)
WHOLLY_ON_GPU = [
    pytest.param(name, marks=[] if name in UNLIKE else [pytest.mark.full])
    for name in VARIANTS
    if name not in PARTLY_ON_CPU
]
"""The others have the ops of those that are `UNLIKE`, with other numbers, so CI leaves them to `make test-full`."""
VOCABULARY = 307
TOKENS = [(7 + 41 * position + position**2) % VOCABULARY for position in range(24)]
STORED = (slice(2, None, 7), slice(0, None, 26))
"""The positions and token ids whose logits are kept."""
STORED_LOGITS = Path(__file__).with_name("transformers_logits.json")


def write_variant(folder, name):
    return write_checkpoint(folder, vocab_size=VOCABULARY, **VARIANTS[name])
