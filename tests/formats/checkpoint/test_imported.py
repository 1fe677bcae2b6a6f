"""Checkpoints that are already quantized, against a twin that holds the same weights in F32."""

import logging
import shutil
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from mxtile.formats import rows
from mxtile.formats.gguf.reader import open_gguf
from mxtile.native.backends import BACKENDS
from mxtile.native.engine import Limits
from mxtile.recipes.quantize import quantize
from mxtile.runtime.model import Model
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.gguf_edits import assert_same, stock_weights, weights
from tests.quantized_checkpoints import (
    FP8,
    MOE,
    compressed,
    fp8,
    modelopt,
    mxfp4,
    mxfp6,
    quantize_checkpoint,
    separate_experts,
)
from tests.tiny_models import load_weights, save_weights, write_checkpoint

Q, Q_NAME = "model.layers.0.self_attn.q_proj.", "blk.0.attn_q.weight"
UP_EXPERTS = "blk.0.ffn_up_exps.weight"


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Returns the folder, and the twin as a model."""
    monkeypatch.setattr(rows, "SLICE_WEIGHTS", 6200)
    monkeypatch.chdir(tmp_path)

    def make(styles, architecture="llama", prepare=lambda folder: None, declared=None, **config):
        prepare(folder := write_checkpoint(tmp_path / "in", architecture, num_hidden_layers=1, **config))
        quantize_checkpoint(folder, shutil.copytree(folder, tmp_path / "twin"), styles, declared)
        return folder, open_source(str(tmp_path / "twin"))

    return make


def edit(folder, changes):
    """None removes a tensor, and a function gets the old one."""
    stored = load_weights(folder)
    stored |= {name: change(stored[name]) if callable(change) else change for name, change in changes.items()}
    save_weights(folder, {name: values for name, values in stored.items() if values is not None})


def imported(folder, **options):
    result = quantize(str(folder), threads=2, force=True, **{"calibration": "none"} | options)
    return result, open_gguf(result.output)


def logits(file):
    scalar = next(backend for backend in BACKENDS if backend.name == "scalar")
    with Model.of(file).open(scalar, Limits(8, 8, 1)) as context:
        return context.extend([5, 9, 200]).copy()


@pytest.mark.parametrize(
    ("style", "format"),
    [
        pytest.param(modelopt, "nvfp4", id="modelopt"),
        pytest.param(compressed, "nvfp4", id="compressed-tensors"),
        pytest.param(mxfp4, "mxfp4", id="mxfp4"),
        pytest.param(mxfp6, "mxfp6", id="mxfp6"),
        pytest.param(fp8(), "mxfp8", id="fp8 per tensor"),
        pytest.param(fp8((1, None), 1.3), "mxfp8", id="fp8 per channel"),
        pytest.param(fp8((128, 128), 1, "weight_scale_inv"), "mxfp8", id="fp8 in blocks"),
        pytest.param(fp8((1, 32), 1), "mxfp8", id="fp8 in groups"),
    ],
)
def test_weights_are_kept_exactly_and_the_checkpoint_runs(make, style, format):
    folder, twin = make({"_proj": style})
    result, model = imported(folder)
    assert (result.recipe.name, result.inexact) == ("keep", [])
    assert {tensor.format.name for tensor in model.tensors.values()} == {format, "bf16", "f32"}
    assert_same(weights(model), weights(twin))
    np.testing.assert_allclose(logits(open_source(str(folder))), logits(twin), atol=1e-3)


@pytest.mark.parametrize(("style", "wanted"), [(modelopt, None), (compressed, (1 / 8192, 1 / 4))])
def test_scales_reach_the_header_and_the_export(make, style, wanted):
    folder, twin = make({"_proj": style})
    wanted = wanted or tuple(load_weights(folder)[Q + side] for side in ("weight_scale_2", "input_scale"))
    for layout in ("cpu", "ggml"):
        _, model = imported(folder, layout=layout, output=folder.with_name(f"{layout}.gguf"))
        assert model.scales(Q_NAME) == wanted
    assert_same(stock_weights(model.path), weights(twin))


@pytest.mark.parametrize(
    ("style", "config", "reason"),
    [
        (fp8((1, None)), {}, "more than powers of two"),
        (fp8((128, 128), name="weight_scale_inv"), {}, "more than powers of two"),
        (fp8((64, 80), 1), {"declared": {"quant_method": "fp8", "weight_block_size": [64, 80]}}, "runs of 32"),
        (fp8(dtype=ml_dtypes.float8_e5m2), {}, "E5M2"),
        (modelopt, {"intermediate_size": 96}, "96 columns"),
    ],
)
def test_what_cannot_be_kept_is_decoded_and_rounded_with_a_warning(make, caplog, style, config, reason):
    (folder, twin), name = make({"down_proj": style}, **config), "blk.0.ffn_down.weight"
    assert_same(weights(open_source(str(folder))), weights(twin))
    result, model = imported(folder)
    assert result.inexact == [name] and f"{name} gets q8_0, decoded and rounded again" in caplog.text
    assert reason in caplog.text
    assert np.linalg.norm(model.values(name) - twin.values(name)) < 0.006 * np.linalg.norm(twin.values(name))


def test_a_recipe_is_followed_and_says_what_it_rounds_again(make, caplog):
    folder, twin = make({"_proj": modelopt, "v_proj": fp8(), "input_linear": modelopt}, "granitemoe")
    result, model = imported(folder, recipe="nvfp4", overrides=["*gate_exps*=mxfp6"])
    for name in (Q_NAME, UP_EXPERTS):
        assert np.array_equal(model.values(name), twin.values(name)) and result.changes[name].exact
    for name, format in {"blk.0.attn_v.weight": "nvfp4", "blk.0.ffn_gate_exps.weight": "mxfp6"}.items():
        assert not result.changes[name].exact and f"{name} gets {format}, decoded and rounded" in caplog.text
        assert np.linalg.norm(model.values(name) - twin.values(name)) < 0.1 * np.linalg.norm(twin.values(name))
    assert "blk.0.ffn_gate_exps.input_scale" not in model.tensors


def test_experts_keep_their_own_scales_and_may_lack_an_input_scale(make, caplog):
    caplog.set_level(logging.INFO, "mxtile")
    folder, twin = make({"experts": modelopt, "_proj": fp8()}, "granitemoe", separate_experts)
    inputs = [load_weights(folder)[f"{MOE}experts.{expert}.w3.input_scale"].item() for expert in range(5)]
    edit(folder, {MOE + "experts.2.w3.input_scale": None, Q.replace("q_", "k_") + "k_scale": np.float32([1])})
    _, model = imported(folder)
    assert_same(weights(model), weights(twin))
    assert model.scales(UP_EXPERTS)[1].tolist() == [*inputs[:2], 1, *inputs[3:]]
    assert f"{UP_EXPERTS}: some experts have no input scale" in caplog.text and "KV cache" in caplog.text


@pytest.mark.parametrize("style", [modelopt, partial(modelopt, parts=(2,)), fp8(), fp8((1, None), 1.7)])
def test_fused_experts(make, style):
    folder, twin = make({"input_linear": style}, "granitemoe")
    result, model = imported(folder)
    assert model.tensors[UP_EXPERTS].layout.name == "tile" and not result.inexact
    assert_same(weights(model), weights(twin))


def test_experts_of_several_formats_are_decoded(make, caplog):
    folder, twin = make({"w3": modelopt, "1.w3": fp8(), "2.w3": None}, "granitemoe", separate_experts)
    _, model = imported(folder, overrides=["*up_exps*=f32"])
    assert_same(weights(model), weights(twin))
    assert "from bf16 and fp8 and nvfp4" in caplog.text


def test_a_matrix_of_zeros_with_the_scale_zero(make):
    folder, _ = make({"q_proj": modelopt})
    edit(folder, {Q + "weight_scale_2": np.float32([0]), Q + "input_scale": np.float32([0])})
    _, model = imported(folder)
    assert not model.values(Q_NAME).any() and model.scales(Q_NAME) == (1, 1)


def with_first(byte):
    def change(values):
        values.view(np.uint8).flat[0] = byte
        return values

    return change


@pytest.mark.parametrize(
    ("style", "changes", "cause"),
    [
        (modelopt, {"weight_scale": None}, "no weight_scale beside"),
        (modelopt, {"weight_scale_2": None}, "no weight_scale_2 or weight_global_scale"),
        (modelopt, {"weight_scale_2": np.float32([np.nan])}, "weight scale that is negative or not finite"),
        (modelopt, {"weight_scale_2": np.float32([1, 2])}, "not one for each matrix"),
        (modelopt, {"weight_scale": with_first(0x7F)}, "weight_scale holds a scale that is negative or not finite"),
        (modelopt, {"weight_scale": with_first(0x90)}, "weight_scale holds a scale that is negative"),
        (modelopt, {"weight_scale": np.ones((128, 4), FP8)}, "not NVFP4, MXFP4 or MXFP6"),
        (modelopt, {"pre_quant_scale": np.ones(128, np.float32)}, "SmoothQuant.*pre_quant_scale"),
        (compressed, {"weight_global_scale": np.float32([0])}, "not finite"),
        (fp8(), {"weight": with_first(0xFF)}, "q_proj.weight holds NaN"),
        (fp8(), {"weight_scale": None}, "no weight_scale beside"),
        (fp8(), {"weight_scale": np.ones((3, 5), np.float32)}, "does not fit weights"),
        (fp8(), {"weight_zero_point": np.ones(1, FP8)}, "zero points"),
    ],
)
def test_damage_is_named(make, style, changes, cause):
    folder, _ = make({"q_proj": style})
    edit(folder, {Q + side: change for side, change in changes.items()})
    with pytest.raises(MxtileError, match=cause):
        imported(folder)
