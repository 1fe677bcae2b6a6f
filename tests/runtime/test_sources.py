"""Checkpoints as people have them give the same model as a clean one, or a message that names the cause."""

import json
import os

import numpy as np
import pytest

from mxtile.runtime.architectures.base import hyperparameters
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.runtime.variants import LLAMA3, MISTRAL
from tests.tiny_models import edit_config, load_weights, save_weights, write_checkpoint, write_shards

EMBEDDING, HEAD, INDEX = "model.embed_tokens.weight", "lm_head.weight", "model.safetensors.index.json"
MOE = "model.layers.0.block_sparse_moe."


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "a modèle [v1]", num_hidden_layers=1)


def contents(source):
    model = open_source(str(source))
    keys = {key: np.asarray(value).tolist() for key, value in model.metadata.items()}
    return keys, {name: (tensor.shape, model.values(name).tobytes()) for name, tensor in model.tensors.items()}


def edit_weights(folder, edit):
    save_weights(folder, edit(load_weights(folder)))


def add(folder, name, values):
    edit_weights(folder, lambda weights: weights | {name: values})


def remove(folder, name):
    edit_weights(folder, lambda weights: {key: weights[key] for key in weights if key != name})


def shards_among_strays(folder):
    write_shards(folder)
    for stray in ("consolidated.safetensors", "original/model.safetensors", "onnx/config.json"):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("never read")


def linked_as_in_the_cache(folder):
    for number, path in enumerate(sorted(folder.iterdir())):
        path.symlink_to(path.rename(folder.parent / f"blob{number}"))


def saved_on_windows(folder):
    write_shards(folder)
    for name, encoding in {"config.json": "utf-16", INDEX: "utf-8-sig"}.items():
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")


def nested_with_a_vision_tower(folder, prefix="model.language_model."):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": config}))
    edit_weights(folder, lambda weights: {name.replace("model.", prefix, 1): weights[name] for name in weights})
    add(folder, "model.vision_tower.position_ids", np.arange(4))


SAME = {
    "shards among strays": shards_among_strays,
    "an index left from the shards": lambda f: index({EMBEDDING: "model-00001-of-00002.safetensors"})(f),
    "another file name": lambda f: (f / "model.safetensors").rename(f / "weights.safetensors"),
    "links": linked_as_in_the_cache,
    "windows": saved_on_windows,
    "nested": nested_with_a_vision_tower,
    "nested the older way": lambda f: nested_with_a_vision_tower(f, "language_model.model."),
    "f32": lambda f: edit_weights(f, lambda w: {name: w[name].astype(np.float32) for name in w}),
    "f16 norm": lambda f: add(f, "model.norm.weight", load_weights(f)["model.norm.weight"].astype(np.float16)),
    "tied head saved": lambda f: add(f, HEAD, load_weights(f)[EMBEDDING].astype(np.float32)),
    "only the head saved": lambda f: edit_weights(f, lambda w: {HEAD if n == EMBEDDING else n: w[n] for n in w}),
    "rope buffers": lambda f: add(f, "model.layers.0.self_attn.rotary_emb.inv_freq", np.ones(16, np.float32)),
    "nulls": lambda f: edit_config(f, head_dim=None, rope_scaling=None, quantization_config=None),
    "absent keys": lambda f: edit_config(f, "model_type", "rope_theta", "vocab_size", "tie_word_embeddings"),
}


@pytest.mark.parametrize("change", SAME)
def test_the_same_model_in_another_form(folder, change):
    clean = contents(folder)
    SAME[change](folder)
    assert contents(folder) == clean


def test_naming_a_weights_file(folder):
    clean = contents(folder)
    (folder / "model.safetensors").rename(folder / "b.safetensors")
    (folder / "a.safetensors").write_text("never read")
    assert contents(folder / "b.safetensors") == clean
    with pytest.raises(MxtileError, match="several weight files"):
        contents(folder)
    (folder / "b.safetensors").rename(folder / "model.safetensors")
    assert contents(write_shards(folder)[1]) == clean


@pytest.mark.parametrize("scaling", [{"rope_type": "linear", "factor": 2}, {"rope_type": "llama3", **LLAMA3}])
def test_rope_settings_in_either_place(folder, scaling):
    plain = contents(folder)
    edit_config(folder, rope_theta=500, rope_scaling={key.removeprefix("rope_"): scaling[key] for key in scaling})
    older = contents(folder)
    edit_config(folder, "rope_theta", "rope_scaling", rope_parameters={"rope_theta": 500.0, **scaling})
    assert contents(folder) == older != plain


def test_the_eos_of_both_levels_of_a_nested_config_stops(folder):
    edit_config(folder, eos_token_id=7)
    nested_with_a_vision_tower(folder)
    edit_config(folder, eos_token_id=[8, 9])
    assert set(open_source(str(folder)).metadata["mxtile.stop_token_ids"]) == {2, 7, 8, 9}


def test_an_adapter_beside_whole_weights_is_mentioned(folder, caplog):
    clean = contents(folder)
    (folder / "adapter_model.safetensors").write_text("never read")
    assert contents(folder) == clean
    assert "PEFT adapter, which is not applied" in caplog.text


def test_absent_key_heads_are_as_many_as_the_heads(tmp_path):
    clean = contents(write_checkpoint(tmp_path, num_key_value_heads=4))
    edit_config(tmp_path, "num_key_value_heads")
    assert contents(tmp_path) == clean


def test_a_tied_head_that_differs_is_kept(folder, caplog):
    head = load_weights(folder)[EMBEDDING].astype(np.float32)
    head[-1, -1] += 1
    add(folder, HEAD, head)
    np.testing.assert_array_equal(open_source(str(folder)).values("output.weight"), head)
    assert "lm_head.weight differs" in caplog.text


def one_by_one(parts):
    def store(gate_up, down):
        matrices = dict(zip(parts, (*np.split(gate_up, 2, axis=1), down), strict=True))
        stored = {f"experts.{e}.{part}.weight": matrices[part][e] for part in parts for e in range(len(down))}
        return stored | {f"experts.3.{parts[0]}.weight": matrices[parts[0]][3].astype(np.float32)}

    return store


EXPERT_FORMS = {
    "w1 w3 w2": one_by_one(("w1", "w3", "w2")),
    "gate up down": one_by_one(("gate_proj", "up_proj", "down_proj")),
    "fused": lambda gate_up, down: {"experts.gate_up_proj": gate_up, "experts.down_proj": down},
    "transposed": lambda gate_up, down: {"experts.gate_up_proj": gate_up.mT, "experts.down_proj": down.mT},
}


@pytest.mark.parametrize("inner", [64, 128], ids=["square gate and up", "square down"])
@pytest.mark.parametrize("form", EXPERT_FORMS)
def test_experts_in_every_form(tmp_path, form, inner):
    clean = contents(write_checkpoint(tmp_path, "granitemoe", num_hidden_layers=1, intermediate_size=inner))
    weights = load_weights(tmp_path)
    stored = EXPERT_FORMS[form](weights.pop(MOE + "input_linear.weight"), weights.pop(MOE + "output_linear.weight"))
    save_weights(tmp_path, weights | {MOE + name: values for name, values in stored.items()})
    assert contents(tmp_path) == clean


def overwrite(data):
    return lambda folder: (folder / "model.safetensors").write_bytes(data)


def header(**entries):
    text = json.dumps(entries).encode()
    return overwrite(len(text).to_bytes(8, "little") + text + bytes(64))


def index(weight_map):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def config(*removed, **changed):
    return lambda folder: edit_config(folder, *removed, **changed)


def shards_without_an_index(folder):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")


def broken_link(name):
    def link(folder):
        (folder / name).unlink()
        (folder / name).symlink_to("../../blobs/0")

    return link


def template(text):
    return lambda folder: (folder / "chat_template.jinja").write_text(text)


ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
REFUSED = {
    "part-1.safetensors is missing": lambda f: write_shards(f)[1].unlink(),
    "lacks model-00002-of-00002.safetensors": shards_without_an_index,
    "outside its folder": index({EMBEDDING: "../model.safetensors"}),
    "has no weight_map": index({EMBEDDING: 3}),
    "lacks tensor extra": index({"extra": "model.safetensors"}),
    "cut short, with 9000 of": lambda f: os.truncate(f / "model.safetensors", 9000),
    "cut short inside its header": lambda f: os.truncate(f / "model.safetensors", 90),
    "is empty": overwrite(b""),
    "Git LFS pointer": overwrite(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"),
    "does not start as a safetensors": overwrite(b"<!DOCTYPE html>"),
    "entry for tensor a is malformed": header(a=ENTRY | {"shape": [-2]}),
    "tensors a and b overlap": header(a=ENTRY, b=ENTRY),
    "does not match its shape": header(**{EMBEDDING: ENTRY | {"shape": [299, 128]}}),
    "pytorch_model.bin, a pickle.*save_pretrained": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    "peft_type is missing": lambda f: (f / "config.json").rename(f / "adapter_config.json"),
    "not a whole PEFT adapter": lambda f: (f / "model.safetensors").rename(f / "adapter_model.safetensors"),
    "model.safetensors is a link to .*blobs": broken_link("model.safetensors"),
    "tokenizer_config.json is a link to .*blobs": broken_link("tokenizer_config.json"),
    "chat_template.jinja is a Git LFS pointer": template("version https://git-lfs.github.com/spec/v1\n"),
    "chat_template.jinja is empty": template(""),
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "stored as I8": lambda f: add(f, "model.norm.weight", np.ones(128, np.int8)),
    "gpt2 .*not supported.*llama, mistral, .*granitemoe.*qwen3_moe": config(model_type="gpt2"),
    "hidden_size is missing": config("hidden_size", model_type="qwen2"),
    r"has shape \[299, 128\], but config.json calls for \[299, 4096\]": config("hidden_size", head_dim=32),
    "num_hidden_layers is True": config(num_hidden_layers=True),
    "'gelu' is not supported": config(hidden_act="gelu"),
    "'dynamic' is not supported": config(rope_scaling={"type": "dynamic", "factor": 2}),
    "'longrope' is not supported": config(rope_parameters={"rope_type": "longrope", "factor": 2}),
    "a factor but no rope_type": config(rope_scaling={"factor": 2}),
    "mscale = 2 is not supported": config(rope_parameters={"mscale": 2}),
    "partial_rotary_factor": config(partial_rotary_factor=0.5),
    "rope_interleaved": config(rope_interleaved=True),
    "mlp_bias": config(mlp_bias=True),
    "layer_types": config(model_type="mistral", sliding_window=8, layer_types=["full_attention"]),
    r"k_proj.weight has shape \[64, 128\].*\[32, 128\]": config(num_key_value_heads=1),
    "lacks the tensor lm_head.weight": config(tie_word_embeddings=False),
    "lacks the tensor layers.0.mlp.up_proj": lambda f: remove(f, "model.layers.0.mlp.up_proj.weight"),
    "no place for tensor score.weight": lambda f: add(f, "score.weight", np.ones((2, 128), np.float32)),
    "holds both": lambda f: add(f, "norm.weight", np.ones(128, np.float32)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_the_cause(folder, cause):
    REFUSED[cause](folder)
    with pytest.raises(MxtileError, match=cause) as refusal:
        open_source(str(folder))
    assert str(folder) in str(refusal.value)


@pytest.mark.parametrize(
    ("architecture", "changed", "cause"),
    [
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3", {"head_dim": None}, r"q_proj.weight has shape \[256, 128\].*\[512, 128\]"),
        ("qwen3moe", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("granite", {"mlp_bias": True}, "mlp_bias"),
    ],
)
def test_variants_that_are_not_implemented_are_refused(tmp_path, architecture, changed, cause):
    edit_config(write_checkpoint(tmp_path, architecture), **changed)
    with pytest.raises(MxtileError, match=cause):
        open_source(str(tmp_path))


def test_a_window_that_no_layer_reaches_is_no_obstacle(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen2", use_sliding_window=True, max_window_layers=2)
    assert open_source(str(folder)).metadata["general.architecture"] == "qwen2"


def test_sources_that_are_no_checkpoint(folder):
    (folder / "a.gguf").touch()
    for name, cause in {"a.gguf": "GGUF", "config.json": "not a .safetensors", "absent": "no such file"}.items():
        with pytest.raises(MxtileError, match=cause):
            open_source(str(folder / name))


def test_a_file_that_shrinks_after_it_was_opened(folder):
    model = open_source(str(folder))
    os.truncate(folder / "model.safetensors", 9000)
    with pytest.raises(MxtileError, match="cut short inside tensor"):
        model.values("token_embd.weight")


@pytest.mark.parametrize(
    ("architecture", "changed", "default"),
    [("llama", {}, 32), ("llama", MISTRAL, 8), ("mixtral", {}, 8), ("qwen2", {}, 32), ("qwen3moe", {}, 4)],
)
def test_key_heads_default_to_those_of_transformers(tmp_path, architecture, changed, default):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 32, "head_dim": 2, **changed}
    edit_config(write_checkpoint(tmp_path, architecture, num_key_value_heads=default, **sizes), "num_key_value_heads")
    assert hyperparameters(open_source(str(tmp_path))).count("attention.head_count_kv") == default
    write_checkpoint(tmp_path, architecture, num_key_value_heads=None, **sizes)
    assert hyperparameters(open_source(str(tmp_path))).count("attention.head_count_kv") == 32


@pytest.mark.parametrize(
    "classes", [["MistralForCausalLM"], ["MistralForCausalLM", "Other"], ["MistralForSequenceClassification"]]
)
def test_a_class_name_brings_its_models_defaults_as_a_model_type_does(tmp_path, classes):
    edit_config(write_checkpoint(tmp_path), "model_type", architectures=classes)
    assert open_source(str(tmp_path)).metadata["llama.attention.sliding_window"] == 4096
