"""What sets the families apart: their publishers' checkpoints, their refusals, and their state."""

import json
from dataclasses import replace
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.quant.table import MXFP4, NVFP4
from mxtile.formats.rows import concatenate
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits, Span
from mxtile.native.ops import Attention
from mxtile.recipes.quantize import quantize
from mxtile.runtime.architectures import build_program
from mxtile.runtime.architectures.conversion import EMBEDDING, SECOND_EMBEDDING
from mxtile.runtime.model import Model
from mxtile.runtime.sources import open_source
from mxtile.runtime.streaming.eligibility import resident_tensors
from mxtile.runtime.streaming.settings import LEAST, Streaming
from mxtile.runtime.substitution import loaded_bytes
from mxtile.system.errors import MxtileError
from tests.gguf_edits import write_tensors
from tests.native.programs import relative_error
from tests.native.reference import reference_logits
from tests.runtime.variants import TOKENS, VARIANTS, write_variant
from tests.tiny_families import SETTINGS, YARN
from tests.tiny_models import CONFIGS, edit_config, load_weights, save_weights, write_checkpoint

E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def logits_of(folder):
    return reference_logits(build_program(open_source(str(folder))), TOKENS)


def packed(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def test_gpt_oss_keeps_its_mxfp4_codes(tmp_path):
    coded, plain = (write_variant(tmp_path / name, "gptoss") for name in ("coded", "plain"))
    rng, weights, stored = np.random.default_rng(0), load_weights(plain), load_weights(coded)
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = rng.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
        scales = rng.integers(120, 123, size=codes.shape[:-1], dtype=np.uint8)
        stored |= {name + "_blocks": packed(codes), name + "_scales": scales}
        values = E2M1[codes] * np.exp2(scales - np.float32(127))[..., None]
        weights[name] = values.reshape(experts, outputs, inputs).swapaxes(1, 2)
    save_weights(plain, weights)
    save_weights(coded, stored)
    edit_config(coded, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    for recipe in ("mxfp4", "q4_k_m"):
        result = quantize(str(coded), tmp_path / f"{recipe}.gguf", recipe=recipe, calibration="none")
        assert {t.format for t in result.tensors if t.name.endswith("_exps.weight")} == {MXFP4}
    for layout in ("tile", "ggml"):
        model = open_gguf(quantize(str(coded), tmp_path / f"{layout}.gguf", recipe="keep", layout=layout).output)
        assert {t.format for name, t in model.tensors.items() if name.endswith("_exps.weight")} == {MXFP4}
        np.testing.assert_allclose(reference_logits(build_program(model), TOKENS), logits_of(plain), atol=1e-6)


@pytest.mark.parametrize(
    ("variant", "modules"),
    [("nemotronmoe-latent", (".in_proj", ".up_proj", ".down_proj")), ("gemma4moe", ("experts.down_proj",))],
)
def test_an_nvfp4_release_keeps_its_codes(tmp_path, variant, modules):
    coded, plain = (write_variant(tmp_path / name, variant) for name in ("coded", "plain"))
    rng, weights, stored = np.random.default_rng(0), load_weights(plain), load_weights(coded)
    chosen = [name for name in weights if name.removesuffix(".weight").endswith(modules)]
    for name in chosen:
        *outputs, inputs = weights[name].shape
        codes = rng.integers(16, size=(*outputs, inputs), dtype=np.uint8)
        scales, whole = rng.uniform(1, 4, (*outputs, inputs // 16)).astype(ml_dtypes.float8_e4m3fn), np.float32(2**-6)
        module = name.removesuffix(".weight")
        stored |= {name: packed(codes), module + ".weight_scale": scales, module + ".weight_scale_2": np.array(whole)}
        weights[name] = E2M1[codes] * scales.astype(np.float32).repeat(16, axis=-1) * whole
    save_weights(plain, weights)
    save_weights(coded, stored)
    model = open_gguf(quantize(str(coded), tmp_path / "model.gguf", recipe="keep").output)
    assert model.tensors["blk.1.ffn_down_exps.weight"].format is NVFP4
    assert relative_error(reference_logits(build_program(model), TOKENS), logits_of(plain)) < 1e-3


def test_the_shards_of_an_fp8_table_share_a_scale(tmp_path):
    coded, plain = (write_variant(tmp_path / name, "qwen4moe") for name in ("coded", "plain"))
    weights, stored, scale = load_weights(plain), load_weights(coded), np.float32(0.003)
    for name in [name for name in weights if ".shard_" in name]:
        stored[name] = (np.float32(weights[name]) / scale).astype(ml_dtypes.float8_e4m3fn)
        stored[name.partition("shard_")[0] + "weight_scale"] = np.array([scale])
        weights[name] = np.float32(stored[name]) * scale
    save_weights(plain, weights)
    save_weights(coded, stored)
    np.testing.assert_allclose(logits_of(coded), logits_of(plain), atol=1e-6)


def test_the_table_of_ngrams_stays_on_disk_and_the_indexer_unquantized(tmp_path, monkeypatch):
    folder, paged_in = write_variant(tmp_path, "qwen4moe"), []
    model = Model.load(quantize(str(folder), tmp_path / "model.gguf", recipe="nvfp4", calibration_tokens=256).output)
    assert {t.format.name for name, t in model.file.tensors.items() if "indexer" in name} == {"bf16", "f32"}
    monkeypatch.setattr("mxtile.native.cpu.engine.map_in", lambda pool, weight: paged_in.append(weight.name))
    with model.open(select_backend(cpu=True), Limits(8)):
        for held in (paged_in, resident_tensors(model.file, model.program)):
            assert EMBEDDING in held and SECOND_EMBEDDING in model.file.tensors.keys() - held
    others = (tensor for name, tensor in model.file.tensors.items() if name != SECOND_EMBEDDING)
    assert loaded_bytes(model.file, exact=False) == sum(tensor.stored_bytes for tensor in others)


def test_gates_that_llama_cpps_converter_stacked_run_with_streamed_experts(tmp_path):
    model = open_source(str(folder := write_variant(tmp_path, "qwen4moe")))
    tensors = dict(model.tensors)
    for start in [name.removesuffix("inject.weight") for name in tensors if name.endswith("_inject.weight")]:
        both = concatenate(tensors.pop(start + "down.weight"), tensors.pop(start + "inject.weight"))
        tensors[start] = replace(both, name=start + "down_inject.weight")
    stacked = Model.load(write_tensors(tmp_path / "stacked.gguf", *tensors.values(), metadata=model.metadata))
    with stacked.open(select_backend(cpu=True), Limits(24), streaming=Streaming(cache_mb=LEAST)) as context:
        np.testing.assert_allclose(context.sequences.forward(TOKENS, 0, len(TOKENS)), logits_of(folder), atol=0.02)


@pytest.mark.parametrize(
    ("architecture", "extra"),
    [
        ("glm4moe", "model.layers.3.eh_proj.weight"),
        ("deepseekmoe", "model.layers.3.eh_proj.weight"),
        ("nemotronmoe", "mtp.layers.0.eh_proj.weight"),
        ("qwen4moe", "mtp.fc_hidden.weight"),
        ("gemma4", "model.layers.3.self_attn.k_proj.weight"),
        ("gemma4", "model.embed_audio.embedding_projection.weight"),
    ],
)
def test_what_a_published_checkpoint_has_besides_changes_nothing(tmp_path, architecture, extra):
    wanted = logits_of(folder := write_variant(tmp_path, architecture))
    save_weights(folder, load_weights(folder) | {extra: np.ones((4, 4), np.float32)})
    edit_config(folder, num_nextn_predict_layers=1)
    np.testing.assert_array_equal(logits_of(folder), wanted)


@pytest.mark.parametrize("architecture", ["nemotron", "deepseekmoe", "minimaxmoe", "phi3"])
def test_the_publishers_own_class_is_accepted_and_no_other(tmp_path, architecture):
    (name,) = SETTINGS[architecture]["architectures"]
    folder = write_checkpoint(tmp_path, architecture, auto_map={"AutoModelForCausalLM": f"modeling.{name}"})
    assert open_source(str(folder)).tensors
    edit_config(folder, auto_map={"AutoModelForCausalLM": "modeling.PrunedForCausalLM"})
    with pytest.raises(MxtileError, match="auto_map"):
        open_source(str(folder))


@pytest.mark.parametrize(
    ("architecture", "changed", "cause"),
    [
        ("granitehybrid", {"mamba_proj_bias": True}, "mamba_proj_bias"),
        ("granitehybrid", {"time_step_limit": [0.01, 10]}, "time_step_limit"),
        ("granitehybrid", {"layer_types": ["mamba"]}, "layer_types"),
        ("granitehybrid", {"mamba_n_groups": 3}, "16 Mamba heads in 3 groups"),
        ("nemotron", {"hybrid_override_pattern": "M?"}, "hybrid_override_pattern"),
        ("nemotron", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotronmoe", {"hybrid_override_pattern": "M-E*"}, "dense networks or experts"),
        ("gptoss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("gemma2", {"query_pre_attn_scalar": 90}, "query_pre_attn_scalar"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 1}, "shared_kv_layers"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 128}}}, "per_layer_config"),
        ("glm4moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("deepseekmoe", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseekmoe", {"n_group": 3}, "2 of 3 groups"),
        ("deepseekmoe", {"rope_scaling": YARN}, "mscale"),
        ("deepseekmoe", {"rope_interleave": False}, "rope_interleave"),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "short_factor"),
        ("olmo3", {"rope_theta": 1e4}, "rope_theta"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor"),
        ("qwen4moe", {"output_gate_type": None}, "output_gate_type"),
        ("qwen4moe", {"ple_layer_ids": [1, 3]}, "ple_layer_ids"),
        ("qwen4moe", {"ple_layer_ids": [2]}, "ple_layer_ids"),
        ("qwen4moe", {"ple_embed_dim": 256}, "ple_embed_dim"),
        ("qwen4moe", {"indexer_compress_ratio": 3, "indexer_budget": 9}, "indexer_compress_ratio"),
        ("qwen4moe", {"hc_count": 1}, "hc_count"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_before_any_weights_are_read(
    tmp_path, architecture, changed, cause
):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[architecture] | changed))
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(MxtileError, match=cause):
        open_source(str(tmp_path))


@pytest.mark.parametrize(
    ("architecture", "key", "value", "cause"),
    [
        ("deepseekmoe", "attention.key_length_mla", None, "split attn_kv_b"),
        ("deepseekmoe", "expert_gating_func", None, "DeepSeek V2"),
        ("glm4moe", "expert_weights_norm", False, "add up to 1"),
        ("nemotron", "attention.head_count_kv", np.int32([0, 0]), "a list for 4 layers"),
        ("nemotron", "feed_forward_length", np.int32([0, -1, 0, 0]), "feed_forward_length is -1"),
        ("qwen4moe", "ple.head_offsets", np.uint64([0, 0, 0, 2**40]), "hashes of n-grams do not fit"),
        ("qwen4moe", "ple.head_vocab_sizes", np.uint64([9, 9, 9, 0]), "hashes of n-grams do not fit"),
        ("qwen4moe", "ple.layer_multipliers", np.uint64([3]), "a list of 3 whole numbers"),
        ("qwen4moe", "ple.layers", np.int32([0, 2]), "in one layer"),
        ("qwen4moe", "attention.indexer.top_k", 1 << 22, "the limit is 65536"),
    ],
)
def test_a_gguf_of_another_variant_is_refused(tmp_path, architecture, key, value, cause):
    model = open_source(str(write_checkpoint(tmp_path, architecture)))
    changed = {f"{model.metadata['general.architecture']}.{key}": value}
    with pytest.raises(MxtileError, match=cause):
        build_program(replace(model, metadata={**model.metadata, **changed}))


@pytest.mark.parametrize("architecture", SETTINGS)
def test_a_recipe_of_llama_cpp_applies(tmp_path, architecture):
    folder = write_checkpoint(tmp_path, architecture)
    assert "llama.cpp" in quantize(str(folder), tmp_path / "m.gguf", recipe="q4_k_m", calibration="none").loads_in


def test_kimi_is_exported_with_the_flags_that_llama_cpp_needs(tmp_path, caplog):
    rope = YARN | {"original_max_position_embeddings": 4096, "beta_fast": 1, "mscale": 1, "mscale_all_dim": 1}
    folder = write_checkpoint(tmp_path, "deepseekmoe", rope_scaling=rope, rope_theta=50000, qk_rope_head_dim=64)
    edit_config(folder, model_type="kimi_k2")
    assert "llama.cpp" in quantize(str(folder), tmp_path / "m.gguf", recipe="q8_0", calibration="none").loads_in
    assert "--yarn-beta-fast 1 --yarn-beta-slow 1" in caplog.text


def test_nemotron_opens_with_the_keys_that_llama_cpps_converter_writes(tmp_path):
    model = open_source(str(folder := write_variant(tmp_path, "nemotronmoe")))
    theirs = {
        "expert_shared_count": 1,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_gating_func": None,
    }
    theirs |= {"attention.layer_norm_rms_epsilon": None, "rope.dimension_count": 42, "rope.scaling.finetuned": False}
    keys = {**model.metadata, **{f"nemotron_h_moe.{key}": value for key, value in theirs.items()}}
    program = build_program(replace(model, metadata={key: value for key, value in keys.items() if value is not None}))
    np.testing.assert_array_equal(reference_logits(program, TOKENS), logits_of(folder))


@pytest.mark.parametrize("variant", [*SETTINGS, "nemotronmoe-latent"])
def test_a_text_past_windows_pages_and_rings_is_the_same_in_batches_token_by_token_and_streamed(tmp_path, variant):
    """One token in a hundred may go to another expert."""
    folder = write_checkpoint(tmp_path, **VARIANTS[variant], max_position_embeddings=512)
    model = Model.load(quantize(str(folder), tmp_path / "model.gguf", recipe="bf16").output)
    tokens, limits = [(7 + 41 * at + at**2) % 300 for at in range(390)], Limits(390, 40, threads=1)
    starts = [0, *range(40, 70), *range(70, 350, 40), *range(350, 391)]

    def read(**options):
        with model.open(select_backend(cpu=True), limits, **options) as context:
            pairs = pairwise(starts)
            return np.concatenate([context.sequences.forward(tokens[a:b], a, b - a).copy() for a, b in pairs])

    found, wanted = read(), reference_logits(model.program, tokens)
    assert np.quantile(np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1), 0.99) < 0.01
    if any(name.endswith("_exps.weight") for name in model.file.tensors):
        np.testing.assert_array_equal(read(streaming=Streaming(cache_mb=LEAST)), found)


def test_layers_that_borrow_a_cache_skip_the_tokens_whose_logits_nobody_wants(tmp_path):
    folder = write_checkpoint(tmp_path, "gemma4", max_position_embeddings=512)
    model = Model.load(quantize(str(folder), tmp_path / "model.gguf", recipe="bf16").output)
    program, tokens = model.program, [(7 + 41 * at + at**2) % 300 for at in range(200)]
    assert sum(isinstance(op, Attention) for op in program.ops[program.cut :]) == 2
    wanted = reference_logits(program, tokens)
    with model.open(select_backend(cpu=True), Limits(200, 100, threads=1, sequences=2)) as context:
        for start, stop, outputs in ((0, 50, 0), (50, 90, 1), (90, 93, 2), (93, 143, 20), (143, 190, 1)):
            spans = [Span(tokens[start:stop], start, outputs, 0), Span(tokens[start:stop], start, 3, 1)]
            found = context.sequences.run(spans)[program.logits]
            assert relative_error(found, wanted[np.r_[stop - outputs : stop, stop - 3 : stop]]) < 0.01
