"""Speed is not bought with accuracy: on a real model, the tuned kernels against `scalar` on the same file."""

import pytest

from mxtile.native.cpu.targets import best_cpu_target
from mxtile.recipes.quantize import quantize
from tests.oracle.test_evaluation import SMOL

pytestmark = pytest.mark.oracle


@pytest.mark.parametrize("recipe", ["mxfp6", "nvfp4"])
def test_the_tuned_path_stays_close_to_scalar(mxtile, prose, tmp_path, recipe):
    if (tuned := best_cpu_target().name) == "scalar":
        pytest.skip("this CPU has no back end but scalar")
    path, exact = (
        quantize(SMOL, tmp_path / "a.gguf", recipe=recipe, layout="cpu", threads=2, calibration="none").output,
        tmp_path / "a.kld",
    )
    text = ("--text", prose, "--chunks", 2)
    assert mxtile("eval", *text, "--reference", path, "--save-reference", exact, "--backend", "scalar").status == 0
    divergences = []
    for batch in (512, 16):  # the prefill and the decode kernels
        report = mxtile("eval", path, *text, "--reference", exact, "--backend", tuned, "-b", batch, "--json").json()
        divergences.append(report["results"][0]["kld_mean"])
    print(recipe, *divergences)
    assert all(0 < divergence <= 0.003 for divergence in divergences)
