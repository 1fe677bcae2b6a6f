"""Merging PEFT adapters. tests/oracle/test_peft.py holds the comparison with PEFT itself."""

import json
import shutil

import numpy as np
import pytest

from mxtile import api
from mxtile.formats import rows
from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.progress import silent
from mxtile.formats.tokenizer import keys
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.recipes.fingerprint import model_digest
from mxtile.recipes.parallel import Workers
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.faults.mock_hub import NAME
from tests.formats.checkpoint.test_hub import hub  # noqa: F401
from tests.quantized_checkpoints import modelopt, quantize_checkpoint
from tests.tiny_models import edit_config, load_weights, random_tensor, save_weights, write_checkpoint
from tests.tiny_tokenizer import TEMPLATE, edit_json

UP, UP_IN_GGUF = "model.layers.0.mlp.up_proj", "blk.0.ffn_up.weight"
FACTORS = {f"{UP}.lora_A.weight": (4, 128), f"{UP}.lora_B.weight": (192, 4)}
TOKENS = "model.embed_tokens.token_adapter.trainable_tokens_delta"


@pytest.fixture
def base(tmp_path):
    return write_checkpoint(tmp_path / "base", num_hidden_layers=1)


def write_adapter(base, shapes=FACTORS, seed=0, **settings):
    """Returns the folder, and the tensors in the order of `shapes`."""
    (folder := base.parent / "tuned").mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "base_model_name_or_path": str(base)} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {f"base_model.model.{name}": random_tensor(name, shapes[name], seed).astype("f4") for name in shapes}
    save_weights(folder, tensors, "adapter_model.safetensors")
    return folder, list(tensors.values())


def merged(base, folder):
    return open_source(str(base), lora=str(folder))


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 1.5),
        ({"use_rslora": True}, 3),
        ({"r": 9, "rank_pattern": {"proj": 1, "up_proj": 4}, "alpha_pattern": {r"layers\.\d+\..*": 2}}, 0.5),
        ({"some_later_variant": None, "lora_dropout": 0.1}, 1.5),
    ],
)
def test_the_product_is_scaled_and_added(base, settings, scale):
    folder, (a, b) = write_adapter(base, **settings)
    before, after = open_source(str(base)), merged(base, folder)
    np.testing.assert_allclose(after.values(UP_IN_GGUF), before.values(UP_IN_GGUF) + scale * b @ a, atol=1e-6)
    assert all(rows.same_values(t, after.tensors[name]) for name, t in before.tensors.items() if name != UP_IN_GGUF)


def test_dora_gives_rows_their_lengths_however_they_are_sliced(base, monkeypatch):
    folder, (*_, lengths) = write_adapter(base, FACTORS | {f"{UP}.lora_magnitude_vector": (192,)}, use_dora=True)
    whole = merged(base, folder).values(UP_IN_GGUF)
    np.testing.assert_allclose(np.linalg.norm(whole, axis=1), abs(lengths), rtol=1e-5)
    monkeypatch.setattr(rows, "SLICE_WEIGHTS", 1)
    assert merged(base, folder).values(UP_IN_GGUF).tobytes() == whole.tobytes()


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("is_stored_transposed", [False, True])
def test_experts_run_either_way_in_the_base_and_in_the_adapter(tmp_path, monkeypatch, is_old, is_stored_transposed):
    monkeypatch.setattr(rows, "SLICE_WEIGHTS", 4000)
    base = write_checkpoint(tmp_path / "base", "granitemoe", num_hidden_layers=1)
    if is_stored_transposed:
        weights = load_weights(base)
        save_weights(base, {name: each.swapaxes(1, 2) if each.ndim == 3 else each for name, each in weights.items()})
    module, (inputs, outputs) = "model.layers.0.block_sparse_moe.experts", (128, 64) if is_old else (64, 128)
    shapes = {f"{module}.base_layer.lora_A.weight": (20, 128), f"{module}.base_layer.lora_B.weight": (128, 20)}
    shapes |= {f"{module}.lora_A.weight": (20, inputs), f"{module}.lora_B.weight": (outputs, 20)}
    folder, (a, b, *_) = write_adapter(base, shapes, target_parameters=["down_proj", "experts.gate_up_proj"])
    change = 1.5 * np.einsum("ore,eri->" + ("eio" if is_old else "eoi"), b.reshape(128, 4, 5), a.reshape(5, 4, 128))
    name = "blk.0.ffn_up_exps.weight"
    expected = open_source(str(base)).values(name) + change[:, 64:]
    np.testing.assert_allclose(merged(base, folder).values(name), expected, atol=1e-6)


def test_a_tied_head_is_parted_from_the_embedding(base):
    folder, (a, b) = write_adapter(base, {"lm_head.lora_A.weight": (4, 128), "lm_head.lora_B.weight": (299, 4)})
    table, model = open_source(str(base)).values("token_embd.weight"), merged(base, folder)
    assert np.array_equal(model.values("token_embd.weight"), table)
    np.testing.assert_allclose(model.values("output.weight"), table + 1.5 * b @ a, atol=1e-6)


def test_new_tokens_come_with_the_adapters_tokenizer_and_template(base):
    folder, (trained,) = write_adapter(base, {TOKENS: (2, 128)}, trainable_token_indices=[299, 4])
    shutil.copy(base / "tokenizer.json", folder)
    edit_json(folder / "tokenizer_config.json", eos_token="<done>")
    edit_json(base / "generation_config.json", top_k=7)
    model = merged(base, folder)
    assert np.array_equal(model.values("token_embd.weight")[[299, 4]], trained) and "output.weight" not in model.tensors
    assert Tokenizer(model).encode("<done>") == [299] == [model.metadata[keys.ROLE_IDS["eos_token"]]]
    assert (model.metadata[keys.CHAT_TEMPLATE], model.metadata[keys.SAMPLING["top_k"]]) == (TEMPLATE, 7)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<done>")
    assert merged(base, folder).metadata[keys.CHAT_TEMPLATE].endswith("<done>")


def test_names_match_across_wrappers_and_vision_is_left_out(base, caplog):
    caplog.set_level("INFO")
    shapes = {name.replace("model.", "model.language_model."): shape for name, shape in FACTORS.items()}
    folder, (a, b, _) = write_adapter(base, shapes | {"model.vision_tower.fc.lora_A.weight": (4, 8)})
    change = merged(base, folder).values(UP_IN_GGUF) - open_source(str(base)).values(UP_IN_GGUF)
    np.testing.assert_allclose(change, 1.5 * b @ a, atol=1e-6)
    assert "1 vision or audio tensors of the adapter" in caplog.text


def test_a_quantized_base_keeps_the_codes_that_are_not_changed(base, tmp_path):
    quantize_checkpoint(base, twin := shutil.copytree(base, tmp_path / "twin"), {"mlp": modelopt})
    folder, _ = write_adapter(base)
    np.testing.assert_allclose(*(merged(each, folder).values(UP_IN_GGUF) for each in (base, twin)), atol=1e-6)
    formats = api.quantize(folder, tmp_path / "a.gguf", dry_run=True).tensor_formats
    assert (formats[UP_IN_GGUF], formats["blk.0.ffn_gate.weight"]) == ("q8_0", "nvfp4")


def test_the_command_writes_one_file_from_either_source(base, mxtile, monkeypatch):
    monkeypatch.chdir(base.parent)
    folder, _ = write_adapter(base)
    for source in (["base", "--lora", "tuned", "--threads", 1], ["tuned", "--threads", 2]):
        assert mxtile("quantize", *source, "--recipe", "bf16").status == 0
    first, second = base.parent / "base-tuned-bf16.gguf", base.parent / "tuned-bf16.gguf"
    assert first.read_bytes() == second.read_bytes()
    np.testing.assert_allclose(open_gguf(first).values(UP_IN_GGUF), merged(base, folder).values(UP_IN_GGUF), rtol=2**-8)
    assert "is a GGUF" in mxtile("quantize", first, "--lora", folder).err
    assert "cannot be stacked" in mxtile("quantize", folder, "--lora", folder).err
    weights = (path := folder / "adapter_model.safetensors").read_bytes()
    assert mxtile("quantize", base, "--lora", folder, "-o", path, "--force").status and path.read_bytes() == weights


def test_saved_work_belongs_to_one_adapter(base):
    with Workers(1) as workers:
        found = [model_digest(merged(base, write_adapter(base, seed=seed)[0]), workers, silent) for seed in (0, 1, 0)]
    assert found[0] == found[2] != found[1]


@pytest.mark.parametrize("remote", ["adapter", "adapter as the source", "base"])
def test_a_dry_run_downloads_no_weights(hub, base, remote):  # noqa: F811
    folder, _ = write_adapter(base, **({"base_model_name_or_path": NAME} if remote == "base" else {}))
    hub.folder = base if remote == "base" else folder
    source, lora = {"adapter": (base, NAME), "adapter as the source": (NAME, None), "base": (folder, None)}[remote]
    planned = api.quantize(source, lora=lora, recipe="bf16", dry_run=True)
    origins = open_source(str(source), lora=lora, download=False).tensors[UP_IN_GGUF].origins
    assert hub.downloaded() == [] and not origins[0].path.exists()
    written = api.quantize(source, lora=lora, recipe="bf16")
    assert written.bytes == planned.bytes and len(hub.downloaded()) == 1
    expected = merged(base, folder).values(UP_IN_GGUF)
    np.testing.assert_allclose(open_gguf(written.output).values(UP_IN_GGUF), expected, rtol=2**-8)


REFUSED = {
    "peft_type is IA3": (FACTORS, {"peft_type": "IA3"}),
    "task_type is SEQ_CLS": (FACTORS, {"task_type": "SEQ_CLS"}),
    "init_lora_weights is olora": (FACTORS, {"init_lora_weights": "olora"}),
    "sets use_qalora": (FACTORS, {"use_qalora": True}),
    "sets some_later_variant": (FACTORS, {"some_later_variant": {"on": 1}}),
    "gives it the rank 8": (FACTORS, {"r": 8}),
    "rank_pattern has a pattern": (FACTORS, {"rank_pattern": {"(": 1}}),
    "calls for A, B, magnitudes": (FACTORS, {"use_dora": True}),
    "holds A for": ({f"{UP}.lora_A.weight": (4, 128)}, {}),
    "is a convolution": (FACTORS | {f"{UP}.lora_A.weight": (4, 1, 4)}, {}),
    r"shape \[192, 64\], but the base": (FACTORS | {f"{UP}.lora_A.weight": (4, 64)}, {}),
    "layers.7.*the base model lacks": ({name.replace("0", "7"): shape for name, shape in FACTORS.items()}, {}),
    "what tensor .*lora_E is for": (FACTORS | {f"{UP}.lora_E": (4,)}, {}),
    "has no score.weight": (FACTORS | {"score.weight": (2, 128)}, {}),
    "lora_bias cannot be merged": (FACTORS | {f"{UP}.lora_B.bias": (192,)}, {"lora_bias": True}),
    "both change": (FACTORS | {name.removeprefix("model."): shape for name, shape in FACTORS.items()}, {}),
    "no tensors": ({}, {}),
    "lacks their rows": (FACTORS, {"trainable_token_indices": [1]}),
    "trains token 301": ({TOKENS: (1, 128)}, {"trainable_token_indices": [301]}),
    "299 rows and the head has 300": ({"lm_head.weight": (300, 128)}, {"modules_to_save": ["lm_head"]}),
    "does not name the adapter's base": (FACTORS, {"base_model_name_or_path": None}),
    "names the base model ./gone.*--lora": (FACTORS, {"base_model_name_or_path": "./gone/model"}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_the_cause(base, cause):
    folder, _ = write_adapter(base, REFUSED[cause][0], **REFUSED[cause][1])
    with pytest.raises(MxtileError, match=cause) as refusal:
        open_source(str(folder))
    assert str(folder) in str(refusal.value)


def test_faults_of_the_files_are_named(base):
    folder, (a, b) = write_adapter(base)
    save_weights(folder, dict(zip(FACTORS, (a, b * np.nan), strict=True)), "adapter_model.safetensors")
    with pytest.raises(MxtileError, match=r"lora_B\.weight holds NaN"):
        merged(base, folder).values(UP_IN_GGUF)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(MxtileError, match="a pickle"):
        merged(base, folder)
    edit_config(base, quantization_config={"load_in_4bit": True, "quant_method": "bitsandbytes"})
    with pytest.raises(MxtileError, match=r"bitsandbytes.*BASE --lora"):
        open_source(str(folder))
