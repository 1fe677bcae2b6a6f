"""The commands, with a stand-in for each vendor's library."""

import shutil

import pytest

from mxtile.native import backends, build
from mxtile.native.gpu.targets import GFX1100, GFX1201, SM_90, SM_120A
from tests.native.gpu.double import backends_with, double_for

pytestmark = pytest.mark.oracle
TEXT = " ".join(f"the {number * 37 % 101} cats" for number in range(60))


def install(monkeypatch, double):
    monkeypatch.setattr(backends, "BACKENDS", backends_with(double))
    return backends.BACKENDS[0].name


@pytest.mark.parametrize("target", [SM_90, GFX1100], ids=lambda target: target.name)
def test_run_and_bench(mxtile, monkeypatch, tiny_gguf, target):
    name = install(monkeypatch, double_for(target))
    line = "run", tiny_gguf, "--raw", "-p", TEXT[:60], "-n", 4, "--temp", 0, "--json"
    found = mxtile(*line, "--backend", name, "--activations", "bf16").json()
    assert (found["backend"], found["tokens"]) == (name, mxtile(*line, "--backend", "scalar").json()["tokens"])
    assert mxtile(*line).json()["backend"] == name

    line = "bench", tiny_gguf, "-p", 20, "-n", 2, "-r", 1, "--backend", name, "--json"
    results = mxtile(*line, "--activations", "auto,int8").json()["results"]
    assert [(r["target"], r["activations"]) for r in results[::2]] == [(target.name, "auto"), (target.name, "int8")]
    refused = mxtile(*line, "--activations", "fp8")
    assert refused.status == 1 and f"{target.name} has no products with FP8" in refused.err


def test_eval_and_the_cpus_simulation_agree_on_what_fp8_and_fp4_cost(mxtile, monkeypatch, tiny_gguf, tmp_path):
    install(monkeypatch, double_for(SM_120A))
    path, text = tmp_path / "a.gguf", tmp_path / "text.txt"
    text.write_text(TEXT)
    assert (
        mxtile(
            "quantize", tiny_gguf.with_name("llama"), "--calibration", "none", "--recipe", "nvfp4", "-o", path
        ).status
        == 0
    )

    def divergence(backend, activations):
        line = "eval", path, "-f", text, "--reference", path, "-c", 64, "--chunks", 2, "--json"
        return mxtile(*line, "--backend", backend, "--activations", activations).json()["results"][0]["kld_mean"]

    found, simulated = ([divergence(backend, kind) for kind in ("fp8", "fp4")] for backend in ("cuda", "scalar"))
    assert found == pytest.approx(simulated, rel=0.3) and found[1] > 3 * found[0]


@pytest.mark.parametrize(
    ("target", "activations"), [(SM_120A, "fp8,fp4"), (GFX1201, "fp8")], ids=["sm_120a", "gfx1201"]
)
def test_a_kernel_that_rounds_coarsely_is_not_called_wrong(mxtile, monkeypatch, target, activations):
    name = install(monkeypatch, double_for(target))
    monkeypatch.setattr("mxtile.runtime.benchmark.kernels.MOST_COPIES", 1)
    line = "bench", "--kernels", "--only", "mxfp6-tile,nvfp4-tile", "--shape", "64x256", "-r", 1, "--json"
    results = mxtile(*line, "--backend", name, "--activations", activations).json()["results"]
    assert max(result["error"] for result in results) > 0.03


@pytest.mark.full
def test_what_was_built_ahead_serves_a_machine_without_zig(mxtile, monkeypatch, tiny_gguf, tmp_path):
    line = "run", tiny_gguf, "--raw", "-p", TEXT[:60], "-n", 2, "--temp", 0, "--backend", "hip", "--json"
    install(monkeypatch, double_for(GFX1100))
    wanted = mxtile(*line).json()["tokens"]  # This also builds the emulator's side.
    assert mxtile("backends", "--build", "gfx1100").status == 0
    bundle = backends.BACKENDS[0].bundles()[0]
    for artifact in (*bundle.kernels, *bundle.companions):
        shutil.copytree(artifact.cached(), tmp_path / artifact.cached().name)
    monkeypatch.setenv("MXTILE_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "zig_version", lambda: None)
    install(monkeypatch, double_for(GFX1100))
    assert mxtile(*line).json()["tokens"] == wanted
