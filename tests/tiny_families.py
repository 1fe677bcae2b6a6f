"""The settings of the families whose layers are not Llama's, under their publishers' names."""

MAMBA, LINEAR, SLIDING, FULL = "mamba", "linear_attention", "sliding_attention", "full_attention"
SIGMOID = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "routed_scaling_factor": 1.7}
GROUPED = SIGMOID | {"n_group": 4, "topk_group": 2, "norm_topk_prob": True}
UNTIED = {"tie_word_embeddings": False}
NO_IDS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

GRANITE = {
    "model_type": "granitemoehybrid",
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "num_hidden_layers": 3,
    "layer_types": [MAMBA, "attention", MAMBA],
    "position_embedding_type": "nope",
    "intermediate_size": 64,
    "shared_intermediate_size": 128,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "mamba_n_heads": 16,
    "mamba_d_head": 16,
    "mamba_d_state": 32,
    "mamba_n_groups": 1,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_chunk_size": 8,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
NEMOTRON = UNTIED | {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "M-*M",
    "head_dim": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "ssm_state_size": 16,
    "n_groups": 2,
    "conv_kernel": 4,
    "chunk_size": 8,
    "layer_norm_epsilon": 1e-5,
}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 128, "qk_rope_head_dim": 16, "v_head_dim": 48}
LATENT |= UNTIED | {"qk_nope_head_dim": 64, "n_shared_experts": 1, "num_hidden_layers": 3}
GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "head_dim": 64, "sliding_window": 7}
GEMMA4 = GEMMA | {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "global_head_dim": 128,
    "final_logit_softcapping": 5.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
    },
}
LFM = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "conv_L_cache": 3, "norm_eps": 1e-5}

SETTINGS = {
    "granitehybrid": GRANITE,
    "nemotron": NEMOTRON,
    "nemotronmoe": NEMOTRON | SIGMOID | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 128},
    "gptoss": UNTIED
    | {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "head_dim": 64,
        "intermediate_size": 64,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "sliding_window": 7,
        "attention_bias": True,
        "rope_scaling": YARN | {"truncate": True},
    },
    "gemma2": GEMMA
    | {
        "model_type": "gemma2",
        "architectures": ["Gemma2ForCausalLM"],
        "query_pre_attn_scalar": 64,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 5.0,
    },
    "gemma4": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 64,
    },
    "gemma4moe": GEMMA4
    | {
        "layer_types": [SLIDING, FULL],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "glm4moe": UNTIED
    | SIGMOID
    | {
        "model_type": "glm4_moe",
        "architectures": ["Glm4MoeForCausalLM"],
        "num_hidden_layers": 3,
        "head_dim": 64,
        "attention_bias": True,
        "use_qk_norm": True,
        "first_k_dense_replace": 1,
        "n_shared_experts": 2,
    },
    "deepseekmoe": LATENT
    | GROUPED
    | {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "first_k_dense_replace": 1,
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "minimaxmoe": UNTIED
    | NO_IDS
    | {
        "model_type": "minimax_m2",
        "architectures": ["MiniMaxM2ForCausalLM"],
        "head_dim": 64,
        "rotary_dim": 32,
        "intermediate_size": 64,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
    },
    "ministral3": {
        "model_type": "ministral3",
        "architectures": ["Ministral3ForCausalLM"],
        "head_dim": 64,
        "rope_parameters": YARN
        | {"original_max_position_embeddings": 8, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "phi3": NO_IDS | {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]},
    "olmo3": UNTIED
    | NO_IDS
    | {
        "model_type": "olmo3",
        "architectures": ["Olmo3ForCausalLM"],
        "num_hidden_layers": 4,
        "sliding_window": 7,
        "rope_theta": 500000.0,
        "rope_scaling": YARN,
    },
    "lfm2": LFM | {"model_type": "lfm2", "architectures": ["Lfm2ForCausalLM"], "block_auto_adjust_ff_dim": False},
    "lfm2moe": LFM
    | {
        "model_type": "lfm2_moe",
        "architectures": ["Lfm2MoeForCausalLM"],
        "num_dense_layers": 1,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
    "qwen4moe": UNTIED
    | {"model_type": "qwen4_exp_text", "architectures": ["Qwen4ExpForCausalLM"], "output_gate_type": "sigmoid"}
    | {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR], "head_dim": 64, "partial_rotary_factor": 0.25}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "num_experts": 6, "num_experts_per_tok": 3}
    | {"hc_count": 3, "hc_lowrank": 64, "ple_layer_ids": [3], "heads_per_ngram": 2, "ngram_vocab_size_base": 100}
    | {"split_ngram_parts": 3, "eos_token_id": 237, "indexer_n_heads": 12, "indexer_kv_heads": 1}
    | {"indexer_head_dim": 32, "indexer_budget": 8, "indexer_compress_ratio": 4},
}
"""What each adds to the common settings."""
