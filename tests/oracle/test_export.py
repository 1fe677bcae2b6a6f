"""Stock llama.cpp runs the ggml layout as we run our own."""

import json

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.repacking import repack
from tests.oracle import llama_cpp
from tests.oracle.test_evaluation import CHUNKS, CONTEXT, GRANITE, MODELS
from tests.runtime.variants import VARIANTS
from tests.tiny_families import SETTINGS
from tests.tiny_models import CONFIGS, load_weights, save_weights, write_checkpoint
from tests.tiny_tokenizer import CORPUS, edit_json
from tests.tokenizer_families import FAMILIES

pytestmark = pytest.mark.oracle

SAMPLE_CHARACTERS = 20_000
PARTLY_WITHOUT_SIBLINGS = ("gemma4", "deepseekmoe", "lfm2", "lfm2moe", "qwen4moe")
WRONG_IN_9222 = ("qwen2", "granite", "gemma3", *SETTINGS.keys() - {"nemotron", "nemotronmoe", "gemma4", "gemma4moe"})
UNLIKE_LLAMA_CPP = ("phi3-window", "gptoss-smooth-ramp")
FURTHER = [
    name for name, own in VARIANTS.items() if own.get("architecture") in SETTINGS and name not in UNLIKE_LLAMA_CPP
]


@pytest.mark.parametrize("recipe", [pytest.param("mxfp6", marks=pytest.mark.full), "nvfp4"])
@pytest.mark.parametrize("source", MODELS)
def test_tokens_and_perplexity_agree(mxtile, prose, tmp_path, source, recipe):
    if llama_cpp.is_build_9222() and (source, recipe) == (GRANITE, "nvfp4"):
        pytest.skip("llama.cpp 9222 gets Granite's experts wrong with siblings")
    sample = prose.read_text(encoding="utf-8")[:SAMPLE_CHARACTERS].rstrip()
    (text := tmp_path / "text").write_text(sample, encoding="utf-8")
    ours = quantize(source, tmp_path / "ours.gguf", recipe=recipe, layout="cpu", threads=2, calibration="none").output
    exported = repack(ours, tmp_path / "export.gguf", "ggml", threads=2)
    # A few blocks of Granite's experts are too near to zero for Q8_0.
    assert max(change.layout_error for change in exported.changes.values()) < 1e-15
    assert ("ollama" in exported.loads_in) == (recipe == "mxfp6")
    assert llama_cpp.tokenize(exported.output, text) == Tokenizer(open_gguf(ours)).encode_prompt(sample)
    theirs = llama_cpp.perplexity(exported.output, text, context=CONTEXT, chunks=CHUNKS)
    (found,) = mxtile("eval", ours, "--text", text, "-c", CONTEXT, "--chunks", CHUNKS, "--json").json()["results"]
    for path in (ours, exported.output):
        path.unlink()
    assert found["ppl"] == pytest.approx(theirs["ppl"], rel=0.01)


@pytest.mark.parametrize("format", ["mxfp6", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
def test_siblings_of_every_kind_are_applied(mxtile, tmp_path, architecture, format):
    """The head is untied. The gate and up weights are so tiny that Q8_0 needs siblings too. MXFP4 needs none."""
    if llama_cpp.is_build_9222() and architecture == "granitemoe" and format != "mxfp4":
        pytest.skip("llama.cpp 9222 gets Granite's experts wrong with siblings")
    folder = write_checkpoint(tmp_path / "in", architecture, tie_word_embeddings=False)
    factors = {"post_attention_layernorm": 2.0**16}
    factors |= dict.fromkeys(("gate_proj", "up_proj", "input_linear", "layer"), 2.0**-16)
    weights = {name: values.astype(np.float32) for name, values in load_weights(folder).items()}
    save_weights(folder, {name: weights[name] * factors.get(name.split(".")[-2], 1) for name in weights})
    overrides = [f"*={format}", "token_embd=mxfp6"]
    result = quantize(str(folder), tmp_path / "export.gguf", overrides=overrides, layout="ggml", calibration="none")
    assert not result.altered_by_layout
    assert any(t.name.startswith("blk.0.ffn_up") and not t.weights for t in result.tensors) == (format != "mxfp4")
    (text := tmp_path / "text").write_text(CORPUS * 8)
    extent, logits = ("-c", 64, "-b", 64, "--chunks", 4, "-t", 1), tmp_path / "theirs.kld"
    llama_cpp.run("llama-perplexity", "-m", result.output, "-f", text, *extent, "--kl-divergence-base", logits)
    ours = quantize(str(folder), tmp_path / "ours.gguf", overrides=overrides, calibration="none").output
    (found,) = mxtile("eval", ours, "--text", text, "--reference", logits, "--json").json()["results"]
    assert found["kld_median" if architecture == "granitemoe" else "kld_mean"] < 0.01


@pytest.mark.parametrize("variant", dict.fromkeys([*CONFIGS, *FURTHER]))
def test_llama_cpp_reads_every_architecture_as_we_do(mxtile, tmp_path, variant):
    """Unquantized, so that rounding sends no token to another expert."""
    llama_cpp.require_architecture(variant)
    folder, text = write_checkpoint(tmp_path / "in", **VARIANTS[variant]), tmp_path / "text"
    text.write_text(CORPUS * 8)
    exported = quantize(str(folder), tmp_path / "export.gguf", recipe="bf16", overrides=["*=f32"], layout="ggml").output
    llama_cpp.perplexity(exported, text, context=64, chunks=4, save=(logits := tmp_path / "theirs.kld"))
    (found,) = mxtile("eval", exported, "--text", text, "--reference", logits, "--json").json()["results"]
    assert found["kld_mean"] < 0.001


def test_llama_cpp_splits_text_as_gemmas_tokenizer_does(tmp_path):
    rows = len(FAMILIES["gemma3"].write(tmp_path).metadata["tokenizer.ggml.tokens"])
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    # As in any tokenizer.json made from a SentencePiece model, every way to cut a token in two is a merge.
    cuts = ([token[:at], token[at:]] for token in map("".join, model["merges"]) for at in range(1, len(token)))
    edit_json(
        tmp_path / "tokenizer.json", model=model | {"merges": [c for c in cuts if set(c) <= model["vocab"].keys()]}
    )
    write_checkpoint(tmp_path, "gemma3", tokenizer=lambda folder: rows)
    sample = f"<start_of_turn>user\n{CORPUS}\n\n\n   the  naïve 日本語<end_of_turn>Hello, world!"
    (text := tmp_path / "text").write_text(sample, "utf-8")
    path = quantize(str(tmp_path), tmp_path / "export.gguf", layout="ggml", calibration="none").output
    assert llama_cpp.tokenize(path, text, parse_special=True) == Tokenizer(open_gguf(path)).encode_prompt(sample)


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        ("llama", "mxfp6"),
        ("llama", "nvfp4"),
        ("llama", "mxfp4"),
        ("granitemoe", "mxfp6"),
        ("granitemoe", "mxfp4"),
        ("qwen2", None),
        ("qwen2", "nvfp4"),
        ("qwen3", "nvfp4"),
        ("granite", "nvfp4"),
        ("mixtral", "nvfp4"),
        ("qwen3moe", "nvfp4"),
        ("qwen35", "mxfp6"),
        ("qwen35", "nvfp4"),
        ("qwen35moe", "nvfp4"),
        ("gemma3", "mxfp6"),
        ("smollm3", None),
        ("olmo2", None),
        ("gemma3", "nvfp4"),
        *((name, recipe) for name in SETTINGS if name != "gemma2" for recipe in ("nvfp4", None)),
    ],
)
def test_a_calibrated_export_with_an_untied_head_loads(mxtile, tmp_path, architecture, recipe):
    llama_cpp.require_architecture(architecture)
    if llama_cpp.is_build_9222() and architecture in WRONG_IN_9222 and recipe == "nvfp4":
        pytest.skip("llama.cpp 9222 gets this architecture wrong with siblings")
    folder, text = write_checkpoint(tmp_path / "in", architecture, tie_word_embeddings=False), tmp_path / "text"
    text.write_text(CORPUS * 8)
    ours = quantize(
        str(folder), tmp_path / "ours.gguf", recipe=recipe, calibration="self", calibration_tokens=256
    ).output
    exported = repack(ours, tmp_path / "export.gguf", "ggml").output
    is_same = repack(exported, tmp_path / "back.gguf", "tile").output.read_bytes() == ours.read_bytes()
    assert is_same != (recipe == "nvfp4" and architecture in PARTLY_WITHOUT_SIBLINGS)
    llama_cpp.perplexity(exported, text, context=64, chunks=4, save=(logits := tmp_path / "theirs.kld"))
    (found,) = mxtile("eval", ours, "--text", text, "--reference", logits, "--json").json()["results"]
    # The two engines round activations differently, which sends a few tokens to other experts.
    is_mixture = any(name.endswith("_exps.weight") for name in open_gguf(ours).tensors)
    assert found["kld_median" if is_mixture else "kld_mean"] < 0.01


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe", "gemma3", "smollm3", "olmo2"])
def test_an_unquantized_export_gives_the_same_logits(mxtile, tmp_path, architecture):
    folder, text = write_checkpoint(tmp_path / "in", architecture), tmp_path / "text"
    text.write_text(CORPUS * 8)
    path = quantize(str(folder), tmp_path / "export.gguf", recipe="bf16", overrides=["*=f32"], layout="ggml").output
    llama_cpp.perplexity(path, text, context=64, chunks=4, save=(logits := tmp_path / "theirs.kld"))
    (found,) = mxtile("eval", path, "--text", text, "--reference", logits, "--json").json()["results"]
    assert found["kld_mean"] < 1e-7
