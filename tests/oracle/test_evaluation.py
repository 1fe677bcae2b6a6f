"""`eval`, and the tokenizer built from llama.cpp's keys, against llama.cpp on files that it quantized itself."""

import shutil
from dataclasses import replace

import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.logits_file import LogitsFile
from mxtile.formats.tokenizer import keys
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.recipes.quantize import quantize
from tests.oracle import llama_cpp
from tests.oracle.test_text import AWKWARD
from tests.tiny_models import write_checkpoint
from tests.tiny_tokenizer import CORPUS, write_sentencepiece_tokenizer

pytestmark = pytest.mark.oracle

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = [SMOL, pytest.param(GRANITE, marks=pytest.mark.full)]
CONTEXT, CHUNKS = 512, 4
"""With fewer tokens, the different rounding of activations alone moves perplexity by about 1%."""


@pytest.fixture(scope="module")
def bf16(request, tmp_path_factory):
    llama_cpp.program("llama-perplexity")
    folder = tmp_path_factory.mktemp("bf16")
    yield quantize(request.param, folder / "bf16.gguf", recipe="bf16", threads=2).output
    shutil.rmtree(folder)


@pytest.fixture
def text(prose):
    return prose


@pytest.mark.parametrize("bf16", MODELS, indirect=True)
def test_figures_agree_on_llama_cpps_own_files(mxtile, text, bf16):
    paths = [llama_cpp.quantize(bf16, bf16.with_name(f"{kind}.gguf"), kind) for kind in ("Q8_0", "Q4_K_M")]
    stored, extent = bf16.with_name("theirs.kld"), {"context": CONTEXT, "chunks": CHUNKS}
    unquantized = llama_cpp.perplexity(bf16, text, save=stored, **extent)
    theirs = [llama_cpp.perplexity(path, text, reference=stored, **extent) for path in paths]
    line = ("--text", text, "-c", CONTEXT, "--chunks", CHUNKS, "--json")
    ours = mxtile("eval", *paths, "--reference", bf16, *line).json()["results"]
    (from_their_file,) = mxtile("eval", paths[1], "--reference", stored, *line).json()["results"]
    print(*ours, from_their_file, *theirs, unquantized, sep="\n")
    assert ours[0]["reference_ppl"] == pytest.approx(unquantized["ppl"], rel=0.01)
    for one, other in zip(ours, theirs, strict=True):
        assert one["ppl"] == pytest.approx(other["ppl"], rel=0.01)
        assert one["ppl_error"] == pytest.approx(other["ppl_error"], rel=0.02)
    for key in ("kld_mean", "kld_median", "delta_p_rms"):
        assert ours[1][key] == pytest.approx(theirs[1][key], rel=0.15)
    assert ours[1]["same_top"] == pytest.approx(theirs[1]["same_top"], abs=0.03)
    assert from_their_file["kld_mean"] == pytest.approx(ours[1]["kld_mean"], rel=0.03)


@pytest.mark.parametrize("write", [None, write_sentencepiece_tokenizer], ids=["byte-level", "sentencepiece"])
def test_every_figure_agrees_where_activations_are_not_rounded(mxtile, tmp_path, write):
    """Tiny F32 models that want BOS, with an odd vocabulary and context, and logits files going both ways."""
    paths = []
    for seed in (0, 1):
        folder = write_checkpoint(tmp_path / str(seed), seed=seed, vocab_size=401)
        if write:
            write(folder)
        paths.append(quantize(str(folder), folder / "model.gguf", recipe="bf16", overrides=["*=f32"]).output)
    (text := tmp_path / "text").write_text(f" {CORPUS}</s><|im_end|>\\n 12\n" * 6)
    model, reference, ours, theirs = *paths, tmp_path / "ours.kld", tmp_path / "theirs.kld"
    extent, line = {"context": 65, "chunks": 8}, ("eval", model, "--text", text, "-c", 65, "--chunks", 8, "--json")

    (live,) = mxtile(*line, "--reference", reference, "--save-reference", ours).json()["results"]
    llama_cpp.perplexity(reference, text, save=theirs, **extent)
    assert LogitsFile.open(ours).tokens.tolist() == LogitsFile.open(theirs).tokens.tolist()
    (from_their_file,) = mxtile(*line, "--reference", theirs).json()["results"]
    for key in ("model", "hit_rate", "dropped_share"):
        assert from_their_file.pop(key) == live.pop(key)
    assert from_their_file == pytest.approx(live, rel=0.005)
    for stored in (ours, theirs):
        found = llama_cpp.perplexity(model, text, reference=stored, **extent)
        assert len(found) == 11
        assert found == pytest.approx({key: live[key] for key in found}, rel=0.005, abs=1e-5)


@pytest.mark.parametrize("bf16", MODELS, indirect=True)
def test_a_whole_text_is_tokenized_alike(text, bf16):
    sample = bf16.with_name("sample.txt")
    sample.write_bytes(text.read_bytes() + "".join(AWKWARD).encode())
    content, model = sample.read_bytes().decode(), open_gguf(bf16)
    assert Tokenizer(model, like_llama_cpp=True).encode_prompt(content) == llama_cpp.tokenize(bf16, sample)
    bare = replace(model, metadata={key: value for key, value in model.metadata.items() if key != keys.HUGGING_FACE})
    assert Tokenizer(bare).encode_prompt(content) == llama_cpp.tokenize(bf16, sample, parse_special=True)
