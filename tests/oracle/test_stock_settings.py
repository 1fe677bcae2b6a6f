"""llama.cpp computes from an export what we compute from its source, and it needs each changed key and refusal."""

import subprocess

import pytest

from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.repacking import repack
from tests.export_cases import REFUSED, RESTATED, WINDOW
from tests.oracle import llama_cpp
from tests.runtime.variants import VARIANTS
from tests.tiny_models import write_checkpoint
from tests.tiny_tokenizer import CORPUS

pytestmark = pytest.mark.oracle

SAME, DIFFERENT = 1e-5, 1e-3
LEFT_ALONE = ("llama-untied-biased", "llama-wide-heads", "granitemoe-untied-biased", "gemma3-rope-tables")
SCALED = [name for name in VARIANTS if any(part in name for part in ("yarn", "llama3", "linear"))]


def unquantized(folder, **settings):
    llama_cpp.program("llama-perplexity")
    (write_checkpoint(folder, **settings) / "text").write_text(CORPUS * 8)
    return quantize(str(folder), folder / "ours.gguf", recipe="bf16", overrides=["*=f32"]).output


def divergence(mxtile, ours, theirs, context=WINDOW):
    text, logits = ours.with_name("text"), theirs.with_suffix(".kld")
    llama_cpp.perplexity(theirs, text, context=context, chunks=2, save=logits)
    return mxtile("eval", ours, "--text", text, "--reference", logits, "--json").json()["results"][0]["kld_mean"]


@pytest.mark.parametrize("name", RESTATED)
def test_a_restated_setting_is_computed_alike_and_would_not_be_otherwise(mxtile, tmp_path, name):
    ours = unquantized(tmp_path, **RESTATED[name])
    assert divergence(mxtile, ours, repack(ours, tmp_path / "export.gguf", "ggml").output) < SAME
    assert divergence(mxtile, ours, ours, 2 * WINDOW) > DIFFERENT


@pytest.mark.parametrize("name", [*LEFT_ALONE, *(name for name in SCALED if name != "qwen3-yarn-biased")])
def test_other_settings_are_computed_alike(mxtile, tmp_path, name):
    llama_cpp.require_architecture(name)
    ours = unquantized(tmp_path, **VARIANTS[name])
    assert divergence(mxtile, ours, repack(ours, tmp_path / "export.gguf", "ggml").output) < SAME


@pytest.mark.parametrize("name", [name for name in REFUSED if "tokenizer" not in name])
def test_what_we_refuse_to_export_fails_there_or_differs(mxtile, tmp_path, name):
    if name == "qwen35-epsilon" and llama_cpp.is_build_9222():
        pytest.skip("llama.cpp 9222 bounds the lengths by epsilon, where later builds add it to their squares")
    ours = unquantized(tmp_path, **REFUSED[name][0])
    if name in ("qwen3-betas", "qwen35-epsilon"):
        assert divergence(mxtile, ours, ours) > 3 * SAME
    else:
        command = [llama_cpp.program("llama-perplexity"), "-m", ours, "-f", tmp_path / "text", "-c", "64"]
        assert subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode
