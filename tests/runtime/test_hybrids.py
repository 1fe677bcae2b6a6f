"""Qwen3.5 and Gemma 3, whose layers are of two kinds: their configs, and their ways through the commands."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.rows import from_values
from mxtile.formats.settings import Settings
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.native.ops import Attention
from mxtile.native.sequences import Sequences
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.repacking import repack
from mxtile.runtime.architectures import architecture_for, build_draft, build_program
from mxtile.runtime.model import Model
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.native.reference import reference_logits
from tests.quantized_checkpoints import fp8, modelopt, mxfp4, quantize_checkpoint
from tests.runtime.variants import TOKENS, write_variant
from tests.tiny_models import edit_config, load_weights, save_weights, write_checkpoint
from tests.tiny_tokenizer import CORPUS


def logits(model):
    return reference_logits(build_program(model), TOKENS)


@pytest.mark.parametrize(
    ("name", "model_type", "prefix", "tower"),
    [
        ("qwen35moe", "qwen3_5_moe", "model.language_model.", "model.visual.pos_embed.weight"),
        ("gemma3", "gemma3", "language_model.model.", "multi_modal_projector.mm_input_projection_weight"),
    ],
)
def test_a_language_model_beside_a_vision_tower(tmp_path, name, model_type, prefix, tower):
    clean = logits(open_source(str(write_variant(tmp_path, name))))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": config}))
    weights = {name.replace("model.", prefix, 1): values for name, values in load_weights(tmp_path).items()}
    save_weights(tmp_path, weights | {tower: np.ones((4, 4), np.float32)})
    np.testing.assert_array_equal(logits(open_source(str(tmp_path))), clean)


def test_gemmas_published_configs_lean_on_the_defaults(tmp_path):
    config = Settings(tmp_path, {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}})
    wanted = {"attention.head_count": 8, "attention.head_count_kv": 4, "attention.key_length": 256}
    wanted |= {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, "rope.scaling.factor": 8, "context_length": 131072}
    assert architecture_for(config).keys(config).items() >= (wanted | {"attention.sliding_window_pattern": 6}).items()


@pytest.mark.parametrize(
    ("architecture", "changed", "cause"),
    [
        ("qwen35", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen35", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen35", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("qwen35", {"layer_types": ["linear_attention"]}, "layer_types"),
        ("qwen35", {"linear_value_head_dim": 64}, "linear_value_head_dim"),
        ("qwen35", {"linear_num_key_heads": 4}, "6 value heads cannot share 4"),
        ("qwen35", {"partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ("qwen35", {"rope_parameters": {"mrope_section": [1, "2", 3]}}, "mrope_section"),
        ("qwen35", {"rope_scaling": {"rope_type": "llama3"}}, "'llama3' is not supported"),
        ("qwen35", {"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers"),
        ("qwen35", {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings"),
        ("qwen35moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}}, "'linear' is not"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(checkpoints, tmp_path, architecture, changed, cause):
    edit_config(folder := shutil.copytree(checkpoints[architecture], tmp_path / "in"), **changed)
    with pytest.raises(MxtileError, match=cause):
        open_source(str(folder))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {name: write_variant(tmp_path_factory.mktemp(name), name) for name in ("qwen35", "qwen35moe", "gemma3")}


def test_a_qwen_file_as_llama_cpps_converter_writes_it(checkpoints):
    """It stacks two pairs of matrices, and lists the kinds of layers."""
    model = open_source(str(checkpoints["qwen35"]))
    tensors = dict(model.tensors)
    for name, pair in {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}.items():
        values = np.concatenate([model.values(tensors.pop(f"blk.0.{part}.weight").name) for part in pair])
        tensors[f"blk.0.{name}.weight"] = from_values(f"blk.0.{name}.weight", values)
    keys = {"qwen35.attention.recurrent_layers": np.array([True, False, False]), "qwen35.full_attention_interval": 4}
    theirs = replace(model, tensors=tensors, metadata={**model.metadata, **keys})
    np.testing.assert_allclose(logits(theirs), logits(model), atol=1e-9)


def test_a_gemma_file_may_list_its_windows_and_may_not_cap_its_logits(checkpoints):
    model = open_source(str(checkpoints["gemma3"]))

    def windows(key, value):
        program = build_program(replace(model, metadata={**model.metadata, "gemma3." + key: value}))
        return [op.window for op in program.ops if isinstance(op, Attention)]

    assert windows("attention.sliding_window_pattern", np.array([False, True])) == [0, 7]
    assert windows("attention.sliding_window", None) == [0, 0]
    with pytest.raises(MxtileError, match="no entry for layer 1"):
        windows("attention.sliding_window_pattern", np.array([True]))
    with pytest.raises(MxtileError, match="attn_logit_softcapping"):
        windows("attn_logit_softcapping", 30.0)


@pytest.mark.parametrize(
    ("style", "head", "kept"), [(modelopt, 32, "nvfp4"), (fp8((64, 32), 1), 32, "mxfp8"), (mxfp4, 16, "q8_0")]
)
def test_quantized_heads_are_reordered_with_their_scales(tmp_path, style, head, kept):
    """Heads of 16 would tear MXFP4's blocks apart, so those columns are rounded again."""
    sizes = {"linear_num_value_heads": 4, "linear_key_head_dim": head, "linear_value_head_dim": head}
    folder = write_checkpoint(tmp_path / "in", "qwen35", num_hidden_layers=1, mtp_num_hidden_layers=0, **sizes)
    quantize_checkpoint(folder, shutil.copytree(folder, tmp_path / "twin"), {"in_proj": style, "out_proj": style})
    found, twin = (
        open_gguf(quantize(str(folder), tmp_path / "out.gguf", calibration="none").output),
        open_source(str(tmp_path / "twin")),
    )
    assert found.tensors["blk.0.ssm_out.weight"].format.name == kept
    for name in twin.tensors:
        margin = 0.01 * np.abs(twin.values(name)).max() * (found.tensors[name].format.name == "q8_0")
        np.testing.assert_allclose(found.values(name), twin.values(name), rtol=1e-6, atol=margin, err_msg=name)


@pytest.mark.parametrize(("name", "recipe"), [("qwen35moe", "nvfp4"), ("gemma3", "mxfp6")])
def test_from_calibration_to_every_command(mxtile, checkpoints, tmp_path, name, recipe):
    edit_config(folder := shutil.copytree(checkpoints[name], tmp_path / "in"), max_position_embeddings=64)
    result = quantize(str(folder), tmp_path / "a.gguf", recipe=recipe, calibration="self", calibration_tokens=128)
    model = open_gguf(path := result.output)
    exported = repack(path, tmp_path / "b.gguf", "ggml").output
    assert repack(exported, tmp_path / "c.gguf", "tile").output.read_bytes() == path.read_bytes()
    for tensor in (tensor for tensor in model.tensors.values() if tensor.layout.header_bytes and "blk" in tensor.name):
        assert (model.scales(tensor.name)[1] == 1).all() == (tensor.name in model.draft_tensors), tensor.name
    if name == "qwen35moe":
        kinds = {
            "0.ssm_alpha": "q8_0",
            "0.ssm_conv1d": "f32",
            "0.ffn_gate_inp_shexp": "f32",
            "2.ffn_up_exps": "mxfp6",
        }
        assert {kind: model.tensors[f"blk.{kind}.weight"].format.name for kind in kinds} == kinds
        assert not any(map(open_gguf(exported).siblings, model.draft_tensors))
        assert build_draft(open_gguf(exported)).inputs[0].width == 128
    assert len(mxtile("run", path, "-p", "hello", "-n", 3, "--temp", 0, "--json").json()["tokens"]) == 3
    (text := tmp_path / "text").write_text(CORPUS)
    (scores,) = mxtile("eval", path, "--text", text, "-c", 32, "--reference", folder, "--json").json()["results"]
    assert 0 < scores["kld_median"] < 0.2


def test_bench_does_not_fill_a_depth_again_for_each_sample(mxtile, checkpoints, tmp_path, monkeypatch):
    path, batches, forward = (
        quantize(str(checkpoints["qwen35"]), tmp_path / "a.gguf", calibration="none").output,
        [],
        Sequences.forward,
    )
    monkeypatch.setattr(
        Sequences, "forward", lambda e, tokens, *rest: batches.append(len(tokens)) or forward(e, tokens, *rest)
    )
    results = mxtile("bench", path, "-p", 20, "-n", 20, "-d", "77,38", "-r", 3, "-t", 1, "--json").json()["results"]
    assert [(result["fault"], len(set(result["token_hashes"]))) for result in results] == [(None, 1)] * 4
    assert batches.count(77) <= 2 >= batches.count(38)  # to warm up, and to measure


def test_speculation_gives_a_recurrent_models_own_reply(mxtile, checkpoints, tmp_path):
    target, draft = (
        quantize(str(checkpoints["qwen35"]), tmp_path / name, recipe=name, calibration="none").output
        for name in ("bf16", "nvfp4")
    )
    plain, guessed = (
        mxtile("run", target, "-p", "hello", "-n", 60, "--temp", 0, "-t", 1, "--spec", spec, "--json").json()["tokens"]
        for spec in ("off", draft)
    )
    assert guessed == plain
    assert len(plain) > 20


def test_sliding_layers_keep_a_ring_and_a_later_turn_resumes_from_it(tmp_path):
    model, backend = Model.of(open_source(str(write_variant(tmp_path, "gemma3")))), select_backend("scalar")
    prompt, reply = [3 + at * at % 200 for at in range(150)], [5 + at % 90 for at in range(100)]
    with model.open(backend, Limits(256, 20)) as ring, model.open(backend, Limits(256, 256)) as paged:
        caches = [[op.state for op in c.sequences.program.ops if isinstance(op, Attention)] for c in (ring, paged)]
        assert {(bool(cache.window), cache.ring_pages) for cache in caches[0]} == {(True, 2), (False, 0)}
        assert all(cache.is_paged for cache in caches[1])
        for tokens, computed in [(prompt, 150), (prompt[:140] + reply[:30], 30), (prompt[:30] + reply, 130)]:
            rest = ring.rewind_for(tokens)
            assert len(rest) == computed
            np.testing.assert_allclose(ring.extend(rest), paged.extend(paged.rewind_for(tokens)), atol=2e-3)
            for token in reply[::-1][: 250 - len(tokens)]:
                ring.extend_each([token])
