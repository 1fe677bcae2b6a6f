"""Calibration of a real model: its gain, in our engine and in llama.cpp, and its input scales against transformers."""

import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.recipes.calibration.texts import Texts
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.repacking import repack
from mxtile.runtime.sources import open_source
from tests.oracle import llama_cpp, required
from tests.oracle.test_evaluation import SMOL

pytestmark = pytest.mark.oracle

TOKENS = 512
"""Few enough that the model adds no text of its own."""


def divergences(mxtile, prose, chunks, *arguments):
    line = ("--text", prose, "--chunks", chunks, "--json")
    found = [result["kld_mean"] for result in mxtile("eval", *arguments, *line).json()["results"]]
    print(*arguments, found)
    return found


def largest_inputs(ids):
    torch, transformers = required.module("torch"), required.module("transformers")
    model, found = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), {}
    modules = {"token_embd": model.lm_head}
    for number, layer in enumerate(model.model.layers):
        parts = {"attn_k": layer.self_attn.k_proj, "attn_output": layer.self_attn.o_proj}
        parts |= {"ffn_up": layer.mlp.up_proj, "ffn_down": layer.mlp.down_proj}
        modules |= {f"blk.{number}.{name}": module for name, module in parts.items()}
    for name, module in modules.items():
        module.register_forward_pre_hook(
            lambda _, inputs, name=name: found.update({name: float(inputs[0].abs().max())})
        )
    with torch.no_grad():
        model(torch.tensor(ids).long())
    return found


def test_a_brief_calibration_measures_true_scales_and_gains_in_llama_cpp_too(mxtile, prose, calibration, tmp_path):
    llama_cpp.program("llama-perplexity")
    options = {"recipe": "nvfp4", "layout": "cpu", "threads": 2}
    plain = quantize(SMOL, tmp_path / "plain.gguf", calibration="none", **options).output
    fitted = quantize(
        SMOL, tmp_path / "fitted.gguf", calibration=calibration, calibration_tokens=TOKENS, **options
    ).output
    written = open_gguf(fitted)
    for name, largest in largest_inputs(Texts.of(open_source(SMOL), calibration, TOKENS).given).items():
        (scale,) = written.scales(name + ".weight")[1]
        assert scale * (448 if name == "token_embd" else 6 * 448) == pytest.approx(largest, rel=0.2), name

    logits = tmp_path / "reference.kld"
    before, after = divergences(mxtile, prose, 2, plain, fitted, "--reference", SMOL, "--save-reference", logits)
    assert after < 0.6 * before
    exported = repack(fitted, tmp_path / "export.gguf", "ggml")
    theirs = llama_cpp.perplexity(exported.output, prose, context=512, reference=logits)
    assert not exported.inexact and theirs["kld_mean"] == pytest.approx(after, rel=0.15)


@pytest.mark.full
def test_llama_cpps_importance_matrix_lowers_the_divergence(mxtile, prose, calibration, tmp_path):
    llama_cpp.program("llama-imatrix")
    bf16, matrix = quantize(SMOL, tmp_path / "bf16.gguf", recipe="bf16").output, tmp_path / "imatrix.gguf"
    llama_cpp.run("llama-imatrix", "-m", bf16, "-f", calibration, "--chunks", 2, "-t", 2, "--no-ppl", "-o", matrix)
    plain = quantize(SMOL, tmp_path / "plain.gguf", recipe="nvfp4", threads=2, calibration="none").output
    weighted = quantize(
        SMOL, tmp_path / "weighted.gguf", recipe="nvfp4", imatrix=matrix, threads=2, calibration="none"
    ).output
    before, after = divergences(mxtile, prose, 2, plain, weighted, "--reference", bf16)
    assert after < 0.92 * before


@pytest.mark.full
def test_the_default_file_is_closer_than_q5_1_for_at_most_4_percent_more_than_mxfp6(
    mxtile, prose, calibration, tmp_path
):
    llama_cpp.program("llama-imatrix")
    ours = quantize(SMOL, tmp_path / "ours.gguf", threads=2)
    assert ours.bytes <= 1.04 * quantize(SMOL, calibration="none", dry_run=True).bytes
    bf16, matrix = quantize(SMOL, tmp_path / "bf16.gguf", recipe="bf16").output, tmp_path / "imatrix.gguf"
    llama_cpp.run("llama-imatrix", "-m", bf16, "-f", calibration, "--chunks", 4, "-t", 2, "--no-ppl", "-o", matrix)
    llama_cpp.run("llama-quantize", "--imatrix", matrix, bf16, theirs := tmp_path / "theirs.gguf", "Q5_1", 2)
    found, peer = divergences(mxtile, prose, 4, ours.output, theirs, "--reference", bf16)
    assert found < 0.85 * peer
    assert sum(change.divergence or 0 for change in ours.changes.values()) == pytest.approx(found, rel=0.3)
