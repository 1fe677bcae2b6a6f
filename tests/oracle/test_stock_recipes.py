"""The recipes for llama.cpp's types, against llama-quantize and llama-perplexity."""

import pytest

from mxtile.recipes.planning.namesakes import NAMESAKES
from mxtile.recipes.quantize import quantize
from tests.oracle import llama_cpp
from tests.tiny_models import write_checkpoint
from tests.tiny_tokenizer import CORPUS

pytestmark = pytest.mark.oracle

WIDE = {"hidden_size": 256, "intermediate_size": 256}
MODELS = {
    "dense": WIDE | {"num_hidden_layers": 17, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32},
    "sparse": WIDE | {"architecture": "granitemoe", "num_hidden_layers": 8, "tie_word_embeddings": False},
    "narrow": {"hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 8},
}


@pytest.fixture(scope="module", params=MODELS)
def bf16(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), **MODELS[request.param])
    path = quantize(str(folder), folder / "bf16.gguf", recipe="bf16", layout="ggml").output
    (text := folder / "text.txt").write_text(CORPUS * 8)
    extent = ("-c", 128, "--chunks", 2, "-t", llama_cpp.THREADS, "--process-output")
    llama_cpp.run("llama-imatrix", "-m", path, "-f", text, "-o", folder / "imatrix.gguf", *extent)
    return path


@pytest.mark.parametrize("recipe", NAMESAKES)
def test_a_named_recipe_fills_but_does_not_exceed_its_namesake(bf16, recipe):
    said = llama_cpp.run(
        "llama-quantize", "--dry-run", "--imatrix", bf16.with_name("imatrix.gguf"), bf16, recipe.upper()
    )
    theirs = 2**20 * float(said.stderr.split("quant size")[1].split()[1])
    ours = quantize(str(bf16), recipe=recipe, dry_run=True)
    stored = sum(tensor.stored_bytes for tensor in ours.tensors)
    assert 0.97 * theirs < stored < theirs


@pytest.mark.parametrize("bpw", [2.3, 2.9, 3.9, 6.0])
def test_llama_cpp_computes_the_same_perplexity(tmp_path, mxtile, bpw):
    source, text = str(write_checkpoint(tmp_path / "in", **WIDE)), tmp_path / "text.txt"
    text.write_text(CORPUS * 64)  # Few tokens would not average out each program's rounding of activations.
    path = quantize(source, tmp_path / "m.gguf", recipe="stock", bpw=bpw, calibration_tokens=256).output
    (ours,) = mxtile("eval", path, "--text", text, "-c", 128, "--chunks", 32, "--json").json()["results"]
    assert llama_cpp.perplexity(path, text, chunks=32)["ppl"] == pytest.approx(ours["ppl"], rel=0.01)


def test_llama_cpp_reads_a_split_file_as_the_whole(tmp_path):
    source = str(write_checkpoint(tmp_path / "in"))
    (text := tmp_path / "text").write_text(CORPUS * 3)
    whole, split = (
        quantize(source, tmp_path / f"{limit}.gguf", recipe="q8_0", split_max_size=limit) for limit in (None, 100_000)
    )
    assert len(split.files) > 2
    assert llama_cpp.perplexity(split.output, text) == llama_cpp.perplexity(whole.output, text)
