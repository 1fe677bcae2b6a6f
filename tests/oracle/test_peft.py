"""Adapters that PEFT saves, merged by mxtile and by PEFT."""

import numpy as np
import pytest

from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.tiny_models import write_checkpoint

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore::UserWarning")]

ATTENTION, TABLES = ["q_proj", "k_proj", "v_proj", "o_proj"], ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
UNTIED = {"tie_word_embeddings": False}


def case(architecture="llama", config=None, added=0, **lora):
    return architecture, config or {}, added, {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION} | lora


CASES = {
    "plain": case(target_modules="all-linear", fan_in_fan_out=True),
    "rslora": case("qwen3", use_rslora=True, layers_to_transform=[1]),
    "dora": case("gemma3", use_dora=True, target_modules="all-linear"),
    "patterns": case(
        rank_pattern={"layers.1.self_attn.q_proj": 7, "q_proj": 2, r"0\.\w+\.[kv]_proj": 3},
        alpha_pattern={"^model.layers.0.self_attn.o_proj": 1.5, "k_proj": 20},
    ),
    "biases": case("qwen2", bias="all", lora_bias=True, target_modules=ATTENTION[:3]),
    "tables": case(config=UNTIED, target_modules=TABLES),
    "tables with dora": case(config=UNTIED, target_modules=TABLES, use_dora=True),
    "saved modules": case("gemma3", modules_to_save=["norm", "layers.1.mlp"]),
    "saved tied head": case(modules_to_save=["lm_head"]),
    "saved tied embedding": case(modules_to_save=["embed_tokens"], added=3),
    "saved and resized": case(modules_to_save=TABLES, added=3),
    "saved and kept tied": case(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "resized": case(config=UNTIED, added=3),
    "resized under lora": case(config=UNTIED, target_modules=TABLES, added=3),
    "tied tokens": case(trainable_token_indices=[7, 300, 299], added=3),
    "old tied tokens": case(trainable_token_indices=[7, 3]),
    "untied tokens": case(config=UNTIED, trainable_token_indices={"embed_tokens": [5, 1], "lm_head": [2]}),
    "hybrid": case("qwen35", {"mtp_num_hidden_layers": 0}, target_modules="all-linear"),
    "mamba": case("nemotron", target_modules=["in_proj", "up_proj", "q_proj"]),
    "latent attention": case("deepseekmoe", target_modules=["q_b_proj", "kv_b_proj"]),
    "transposed experts": case("gptoss", target_parameters=EXPERTS),
    "experts one by one": case("qwen3moe", target_parameters=EXPERTS, rank_pattern={"experts.down_proj": 2}),
    "mixtral": case("mixtral", target_modules=["q_proj", "gate", "w1", "w2", "w3"]),
    "granite": case("granitemoe", target_parameters=EXPERTS, modules_to_save=["router"]),
    "square experts alone": case("granitemoe", target_parameters=EXPERTS[:1]),
    "fused experts": case("qwen35moe", {"mtp_num_hidden_layers": 0}, target_parameters=[*EXPERTS, "mlp.gate.weight"]),
}


def trained(folder, architecture, config, added, lora):
    """Saves a base and an adapter whose trainable numbers are random, and returns PEFT's model."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    base = write_checkpoint(folder / "base", architecture, **config)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if added:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens([f"<new{number}>" for number in range(added)])
        tokenizer.save_pretrained(folder / "adapter")
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return model.eval()


def saved(model, folder):
    """PEFT's merged model as a checkpoint, with the tokenizer that belongs to it."""
    from transformers import AutoTokenizer

    model.save_pretrained(folder / "merged")
    source = folder / ("adapter" if (folder / "adapter" / "tokenizer.json").exists() else "base")
    AutoTokenizer.from_pretrained(source).save_pretrained(folder / "merged")
    return open_source(str(folder / "merged"))


def assert_same_weights(ours, theirs):
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name in ours.tensors:
        np.testing.assert_allclose(ours.values(name), theirs.values(name), rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_weights_equal_those_of_pefts_merge(tmp_path, name):
    theirs = saved(trained(tmp_path, *CASES[name]).merge_and_unload(), tmp_path)
    ours = open_source(str(tmp_path / "adapter"))
    assert_same_weights(ours, theirs)
    assert ours.metadata["tokenizer.ggml.tokens"] == theirs.metadata["tokenizer.ggml.tokens"]


@pytest.mark.parametrize(
    ("lora", "has_head"),
    [
        ({"target_modules": ["lm_head"]}, True),
        ({"target_modules": ["embed_tokens"]}, True),
        ({"target_modules": TABLES}, True),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, False),
    ],
)
def test_tied_tables_compute_what_was_trained(tmp_path, lora, has_head):
    """PEFT's merge would add both changes to the one matrix, so the oracle is its model before merging."""
    import torch

    model = trained(tmp_path, *case(**lora))
    with torch.no_grad():
        table, head = model.get_input_embeddings()(torch.arange(299)), model.get_output_embeddings()(torch.eye(128)).T
    ours = open_source(str(tmp_path / "base"), lora=str(tmp_path / "adapter"))
    assert ("output.weight" in ours.tensors) == has_head
    np.testing.assert_allclose(ours.values("token_embd.weight"), table, atol=1e-5)
    np.testing.assert_allclose(ours.values("output.weight" if has_head else "token_embd.weight"), head, atol=1e-5)


@pytest.mark.parametrize(
    ("lora", "cause"),
    [
        ({"init_lora_weights": "pissa"}, "init_lora_weights is pissa"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"lora_bias": True}, "lora_bias cannot be merged"),
    ],
)
def test_what_peft_writes_for_other_variants_is_refused(tmp_path, lora, cause):
    trained(tmp_path, *case(**lora))
    with pytest.raises(MxtileError, match=cause):
        open_source(str(tmp_path / "adapter"))
