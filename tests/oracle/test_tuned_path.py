"""Speed is not bought with accuracy: on a real model, the tuned kernels against `scalar` on the same file."""

import pytest

from mxtile.native.cpu.targets import best_cpu_target
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.repacking import repack
from tests.oracle import llama_cpp
from tests.oracle.test_evaluation import SMOL

pytestmark = pytest.mark.oracle


def assert_close_to_scalar(mxtile, prose, path):
    if (tuned := best_cpu_target().name) == "scalar":
        pytest.skip("this CPU has no back end but scalar")
    exact = path.with_suffix(".kld")
    text = ("--text", prose, "--chunks", 2)
    assert mxtile("eval", *text, "--reference", path, "--save-reference", exact, "--backend", "scalar").status == 0
    divergences = []
    for batch in (512, 16):  # the prefill and the decode kernels
        report = mxtile("eval", path, *text, "--reference", exact, "--backend", tuned, "-b", batch, "--json").json()
        divergences.append(report["results"][0]["kld_mean"])
    print(path.name, *divergences)
    assert all(0 < divergence <= 0.003 for divergence in divergences)


@pytest.mark.parametrize("recipe", ["mxfp6", pytest.param("nvfp4", marks=pytest.mark.full)])
def test_the_tuned_path_stays_close_to_scalar(mxtile, prose, tmp_path, recipe):
    written = quantize(SMOL, tmp_path / f"{recipe}.gguf", recipe=recipe, layout="cpu", threads=2, calibration="none")
    assert_close_to_scalar(mxtile, prose, written.output)


@pytest.mark.parametrize("kind", ["Q4_K_M", pytest.param("IQ4_XS", marks=pytest.mark.full)])
def test_llama_cpps_own_file_does_too_and_comes_back_from_the_cpu_layout(mxtile, prose, tmp_path, kind):
    bf16 = quantize(SMOL, tmp_path / "bf16.gguf", recipe="bf16", threads=2).output
    stock = llama_cpp.quantize(bf16, tmp_path / f"{kind}.gguf", kind)
    assert_close_to_scalar(mxtile, prose, stock)
    own = repack(stock, tmp_path / "cpu.gguf", "cpu").output
    assert repack(own, tmp_path / "back.gguf", "ggml").output.read_bytes() == stock.read_bytes()
