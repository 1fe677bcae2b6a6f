"""A setting is implemented, or refused by name. One that changes nothing is no obstacle."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxtile.formats.rows import from_values
from mxtile.runtime.architectures import build_program
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.foreign_files import Type, write_foreign
from tests.native.reference import reference_logits
from tests.runtime.test_sources import contents, nested_with_a_vision_tower
from tests.runtime.variants import MISTRAL, TOKENS, YARN, write_variant
from tests.tiny_models import edit_config, write_checkpoint


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path, num_hidden_layers=1)


OWN_CODE = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}


@pytest.mark.parametrize(
    ("architecture", "changed", "cause"),
    [
        *((name, {"is_causal": False}, "is_causal = False") for name in ("llama", "qwen3", "qwen35", "gemma3")),
        ("llama", {"is_causal": None}, "is_causal = None"),
        *((name, {"use_bidirectional_attention": True}, "use_bidirectional") for name in ("qwen3", "gemma3")),
        ("llama", {"auto_map": OWN_CODE}, "auto_map.*modeling_own.OwnForCausalLM"),
        ("qwen2", {"auto_map": {"AutoModel": "someone/else--modeling_qwen.Qwen2Model"}}, "auto_map"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("llama", {"kv_sharing_modes": ["own", "reuse"]}, "kv_sharing_modes"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        *((name, {"sliding_window": 8}, "sliding_window = 8") for name in ("llama", "granite", "granitemoe")),
        *((name, {"attention_chunk_size": 8}, "attention_chunk_size") for name in ("llama", "mixtral", "qwen3moe")),
        ("granite", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        *((name, {"n_group": 2}, "n_group = 2") for name in ("mixtral", "qwen3moe")),
        ("llama", {"rope_scaling": YARN | {"truncate": False}}, "truncate = False"),
        ("llama", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("llama", {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 500.0}}, "both rope_scaling and rope_param"),
    ],
)
def test_a_config_is_refused_by_name_before_its_weights_are_needed(tmp_path, architecture, changed, cause):
    (write_checkpoint(tmp_path, architecture, **changed) / "model.safetensors").unlink()
    with pytest.raises(MxtileError, match=rf"config\.json.*{cause}"):
        open_source(str(tmp_path))


@pytest.mark.parametrize(("key", "inner", "outer"), [("is_causal", True, False), ("auto_map", {}, OWN_CODE)])
def test_a_text_config_hides_no_setting_at_the_top(folder, key, inner, outer):
    edit_config(folder, **{key: inner})
    nested_with_a_vision_tower(folder)
    edit_config(folder, **{key: outer})
    with pytest.raises(MxtileError, match=key):
        open_source(str(folder))


def test_a_checkpoint_with_rotated_weights(folder):
    (folder / "hadamard_packing.json").write_text(json.dumps({"kind": "hadamard-weight-fold"}))
    with pytest.raises(MxtileError, match=r"hadamard_packing\.json.*Hadamard rotation"):
        open_source(str(folder))


def test_the_harmless_keys_of_published_configs_change_nothing(folder):
    clean = contents(folder)
    harmless = {"is_causal": True, "pretraining_tp": 2, "is_llama_config": True, "rope_interleaved": False}
    harmless |= {"sliding_window": 4096, "attention_chunk_size": None, "layer_types": ["full_attention"]}
    harmless |= {"transformers.js_config": {"kv_cache_dtype": "float16"}, "unsloth_fixed": True, "use_cache": False}
    harmless |= {"original_max_position_embeddings": 16, "per_layer_config": {}, "is_encoder_decoder": False}
    harmless |= {"auto_map": {"AutoConfig": "own.Config", "AutoTokenizer": ["own.Tokenizer", None]}}
    edit_config(folder, **harmless, architectures=MISTRAL["architectures"], transformers_weights="model.safetensors")
    assert contents(folder) == clean


def test_yarn_options_that_transformers_passes_over_are_mentioned(folder, caplog):
    caplog.set_level(logging.INFO, "mxtile")
    edit_config(folder, rope_scaling=YARN)
    clean = contents(folder)
    edit_config(folder, rope_scaling=YARN | {"attn_factor": 0.878, "truncate": True, "mscale": 2.0})
    assert contents(folder) == clean
    assert "attn_factor is not applied" in caplog.text


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    names = ("llama", "granite", "granitemoe", "qwen3-yarn-biased", "qwen3moe", "qwen35", "gemma3")
    return {
        name.partition("-")[0]: open_source(str(write_variant(tmp_path_factory.mktemp("s"), name))) for name in names
    }


def with_keys(model, keys):
    prefix = model.metadata["general.architecture"]
    return replace(model, metadata={**model.metadata, **{f"{prefix}.{key}": value for key, value in keys.items()}})


def logits(model, keys=None):
    return reference_logits(build_program(with_keys(model, keys or {})), TOKENS[:5])


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *((name, "attention.causal", False) for name in ("llama", "granite", "qwen3", "qwen35", "gemma3")),
        ("llama", "attention.head_count_kv", np.int32([2, 4])),
        ("llama", "feed_forward_length", np.int32([192, 64])),
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "attention.scale", 0.5),
        ("llama", "attention.sliding_window_pattern", 2),
        ("llama", "attention.rope_pattern", np.array([True, False])),
        ("llama", "hidden_activation", "gelu"),
        ("llama", "classifier_free_guidance", True),
        ("qwen3", "rope.scaling.yarn_truncate", False),
        ("qwen3", "rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen3moe", "expert_group_count", 2),
        ("qwen3moe", "expert_used_count", np.uint32([3, 2])),
        ("qwen3moe", "expert_weights_norm", False),
        ("granitemoe", "rope.scaling.finetuned", False),
        ("qwen35", "rope.section_order", "zyxt"),
        ("qwen35", "rope.dimension_sections", np.int32([2, 2, 2, 2])),
        ("gemma3", "rope.dimension_count_swa", 32),
    ],
)
def test_a_gguf_key_is_refused_by_name(models, name, key, value):
    with pytest.raises(MxtileError, match=rf"{name}\.{key} = .* is not supported"):
        build_program(with_keys(models[name], {key: value}))


@given(st.from_regex(r"(attention\.|rope\.|expert_)?new_[a-z]{1,8}", fullmatch=True), st.integers(1, 9) | st.just(True))
def test_a_key_that_nobody_has_listed_is_refused_unless_it_is_off(models, key, value):
    with pytest.raises(MxtileError, match=key):
        build_program(with_keys(models["llama"], {key: value}))
    assert build_program(with_keys(models["llama"], {key: type(value)(0)})).ops


GRANITE_4 = {"ssm.conv_kernel": 4, "ssm.state_size": 256, "expert_count": 0, "expert_used_count": 0}
GRANITE_4 |= {"expert_shared_feed_forward_length": 192, "rope.scaling.finetuned": True}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {"attention.causal": True, "pooling_type": 0, "rope.scaling.attn_factor": 1.0, "remark": "mine"}),
        ("llama", {"rope.scaling.finetuned": False, "rope.scaling.factor": 0.0, "attention.key_length_swa": 32}),
        ("llama", {"attention.head_count": np.uint32([4, 4]), "feed_forward_length": np.int32([192, 192])}),
        ("granite", GRANITE_4 | {"attention.head_count_kv": np.int32([2, 2])}),
        ("qwen3", {"rope.scaling.yarn_attn_factor": 0.8782488, "rope.scaling.yarn_truncate": True}),
        ("qwen3moe", {"expert_used_count": np.int32([3, 3]), "expert_feed_forward_length": np.int32([64, 64])}),
        ("qwen3moe", {"expert_group_count": 1, "expert_gating_func": 1, "expert_weights_scale": 1.0}),
    ],
)
def test_gguf_keys_that_change_nothing(models, name, keys):
    np.testing.assert_array_equal(logits(models[name], keys), logits(models[name]))


def test_a_key_that_llama_cpp_passes_over_is_mentioned_once(models, caplog, tmp_path):
    caplog.set_level(logging.INFO, "mxtile")
    for _ in range(2):
        logits(replace(models["qwen3"], path=tmp_path), {"rope.scaling.yarn_attn_factor": 0.88})
    assert caplog.text.count("yarn_attn_factor is not applied") == 1


def test_granite_without_rope_is_granite_with_a_rope_that_stands_still(models):
    model = models["granite"]
    still = replace(model, tensors={**model.tensors, "rope_freqs.weight": from_values("", np.full(16, 1e30, "f4"))})
    without = logits(model, {"rope.scaling.finetuned": False, "rope.scaling.attn_factor": 2.0})
    np.testing.assert_allclose(without, logits(still), atol=1e-5)
    assert np.abs(without - logits(model)).max() > 0.01


def test_a_file_that_mxtile_once_made_from_an_embedding_model_still_opens(tiny_gguf):
    model = open_source(str(tiny_gguf))
    np.testing.assert_array_equal(logits(model, {"pooling_type": 3}), logits(model))


def test_a_gguf_with_rotated_weights(models):
    model = replace(models["qwen3"], metadata={**models["qwen3"].metadata, "prism.hadamard.version": 1})
    with pytest.raises(MxtileError, match=r"prism\.hadamard\.version.*Hadamard rotation"):
        build_program(model)


@pytest.mark.parametrize(
    ("kind", "keys", "tensor"),
    [
        ("a LoRA adapter", {"general.type": "adapter", "adapter.type": "lora"}, "blk.0.attn_q.weight.lora_a"),
        ("a LoRA adapter", {"general.architecture": "phi3"}, "blk.0.attn_qkv.weight.lora_b"),
        ("an importance matrix", {"general.type": "imatrix"}, "blk.0.attn_q.weight.counts"),
        ("a vision or audio projector", {"general.architecture": "clip"}, "v.patch_embd.weight"),
        ("a control vector", {"general.architecture": "controlvector"}, "direction.1"),
        ("a vocabulary without weights", {"tokenizer.ggml.tokens": ["a"]}, None),
        ("an embedding model", {"llama.pooling_type": 3}, "token_embd.weight"),
        ("a reranker", {"llama.classifier.output_labels": ["yes", "no"]}, "cls.output.weight"),
    ],
)
def test_a_gguf_that_is_no_language_model_is_named(tmp_path, mxtile, kind, keys, tensor):
    (path,) = write_foreign(tmp_path / "a.gguf", {tensor: (Type.F32, np.ones((2, 32), "f4"))} if tensor else {}, keys)
    for command in (("run", path, "-p", "Hi"), ("bench", path), ("quantize", path, "-o", tmp_path / "b.gguf")):
        done = mxtile(*command)
        assert done.status == 1 and f"is {kind}" in " ".join(done.err.split()), command
    assert mxtile("inspect", path).status == 0
