"""The whole command line for Arm Linux, Python and numpy included, under qemu."""

import os

import pytest

from tests.arm import emulated_python
from tests.commands_elsewhere import Elsewhere
from tests.oracle.texts import EVALUATION, write_text
from tests.tiny_models import write_checkpoint

pytestmark = pytest.mark.other_system
GREEDY = "-p", "Once upon a time", "--raw", "-n", 12, "--temp", 0, "--json"


@pytest.fixture(scope="module")
def arm():
    emulated_python.set_up()
    return Elsewhere([emulated_python.PYTHON], {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")})


def test_the_best_target_is_found(arm):
    assert [each["target"] for each in arm("backends", "--json").json()["backends"] if each["default"]] == ["neon-i8mm"]


@pytest.mark.parametrize("recipe", ["nvfp4", "q4_k_m"])
def test_the_same_files_without_calibration(arm, mxtile, tmp_path, recipe):
    folder = write_checkpoint(tmp_path / "llama", hidden_size=256)
    for name, run in (("arm", arm), ("here", mxtile)):
        run("quantize", folder, "--recipe", recipe, "--calibration", "none", "-o", tmp_path / name, "--json").json()
        run("repack", tmp_path / name, "--layout", "cpu", "-o", tmp_path / f"{name} cpu", "--json").json()
    for ending in ("", " cpu"):
        assert (tmp_path / f"arm{ending}").read_bytes() == (tmp_path / f"here{ending}").read_bytes()


def test_calibration_helps_as_much(arm, mxtile, tmp_path):
    folder, text = write_checkpoint(tmp_path / "llama"), write_text(tmp_path / "text", EVALUATION)
    files = [tmp_path / f"{name}.gguf" for name in ("arm", "here")]
    for run, file in zip((arm, mxtile), files, strict=True):
        run("quantize", folder, "--recipe", "nvfp4", "--calibration-tokens", 512, "-o", file, "--json").json()
    scoring = "eval", *files, "--text", text, "--reference", folder, "-c", 128, "--chunks", 8, "--json"
    divergences = [result["kld_mean"] for run in (arm, mxtile) for result in run(*scoring).json()["results"]]
    assert divergences == pytest.approx([divergences[-1]] * 4, rel=0.15)


def test_run_serve_and_bench(arm, mxtile, tiny_gguf):
    exact = "run", tiny_gguf, *GREEDY, "--backend", "scalar"
    assert arm(*exact).json()["tokens"] == mxtile(*exact).json()["tokens"]
    with arm.serving(tiny_gguf) as complete:
        assert complete("Once upon a time", 12) == arm("run", tiny_gguf, *GREEDY).json()["text"]
    results = arm("bench", tiny_gguf, "-p", 32, "-n", 4, "-r", 1, "--json").json()["results"]
    assert [(result["target"], result["fault"]) for result in results] == [("neon-i8mm", None)] * 2


def test_streaming_gives_the_same_tokens(arm, tiny_mixture):
    streamed = arm("run", tiny_mixture, *GREEDY, "--moe-stream", "--cache-mb", 1).json()
    assert streamed["hit_rate"] < 1 and streamed["tokens"] == arm("run", tiny_mixture, *GREEDY).json()["tokens"]
