"""A first run compiles only the part of the engine that its model needs."""

import itertools

import pytest

from mxtile.native.build import Artifact
from mxtile.native.cpu import binding
from mxtile.native.cpu.selection import Selection
from mxtile.native.cpu.targets import SCALAR
from mxtile.native.library import load
from tests.tiny_models import CONFIGS, write_checkpoint

FORMATS = [("nvfp4", "tile"), ("mxfp4", "ggml"), ("iq3_s", "cpu"), ("q8_0", "ggml"), ("bf16", "tile")]


@pytest.mark.parametrize(
    ("architecture", "recipe", "layout"),
    [
        pytest.param("granitemoe", "q4_k_m", "ggml", marks=pytest.mark.oracle),
        *(pytest.param(architecture, "mxfp6", "cpu", marks=pytest.mark.full) for architecture in CONFIGS),
        *(pytest.param("llama", *each, marks=pytest.mark.full) for each in FORMATS),
    ],
)
def test_a_part_computes_what_the_whole_does(mxtile, monkeypatch, tmp_path, architecture, recipe, layout):
    sizes = {"hidden_size": 256} if recipe != "mxfp6" else {}
    folder, model = write_checkpoint(tmp_path / "model", architecture, **sizes), tmp_path / "model.gguf"
    mxtile(
        "quantize", folder, "--recipe", recipe, "--layout", layout, "--calibration", "none", "-o", model, "--json"
    ).json()
    run = "run", model, "-p", "A prompt that is long enough for the kernels of prefill.", "-n", 40, "-s", 1, "--json"
    wanted, parts = mxtile(*run).json()["tokens"], []

    def only_parts(target, selection):
        parts.append(selection)
        return load(target.part(selection))

    monkeypatch.setattr(binding, "_library", only_parts)
    assert mxtile(*run).json()["tokens"] == wanted and parts


def test_a_process_that_needs_many_parts_gets_the_whole(monkeypatch):
    monkeypatch.setattr(binding, "MOST_PARTS", 2)
    monkeypatch.setattr(binding, "_parts_built", itertools.count())
    monkeypatch.setattr(Artifact, "cached", lambda self: None)
    monkeypatch.setattr(binding, "load", lambda artifact: "part")
    monkeypatch.setattr(binding, "whole_library", lambda target: "whole")
    selections = [Selection(frozenset({name}), frozenset()) for name in ("f32_ggml", "f16_ggml", "bf16_ggml")]
    assert [binding._library.__wrapped__(SCALAR, each) for each in selections] == ["part", "part", "whole"]
