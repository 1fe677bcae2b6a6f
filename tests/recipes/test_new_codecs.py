"""A codec and its entry in the table are all that a new format needs, short of kernels."""

import gguf
import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.gguf.summary import summarize
from mxtile.formats.gguf.verify import Verdict, verify
from mxtile.formats.quant.table import layout_of
from mxtile.native.search.generic import STRIP, Search
from mxtile.recipes.calibration.damping import diagonal_prior
from mxtile.recipes.calibration.feedback import round_with_feedback
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.repacking import repack
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.gguf_edits import overwrite, without_checksums
from tests.recipes.calibration.test_feedback import moments, undamped
from tests.stock_codecs import CODECS, register
from tests.tiny_models import load_weights, save_weights, write_checkpoint

pytestmark = pytest.mark.parametrize("codec", CODECS, ids=lambda codec: codec.name)

NOISE = {"q4_k": 0.08, "iq4_nl": 0.085, "iq3_s": 0.2}
"""Bounds on the relative RMS error for normal weights."""
SHAPES = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1}
UP, UP_NAME = "model.layers.0.mlp.up_proj.weight", "blk.0.ffn_up.weight"


@pytest.fixture(autouse=True)
def registered(monkeypatch, codec):
    register(monkeypatch, codec)


@pytest.fixture
def source(tmp_path):
    return str(write_checkpoint(tmp_path / "in", **SHAPES))


def write(source, path, codec, match="*", **options):
    options = {"calibration": "none", "layout": "ggml", "recipe": "bf16"} | options
    return quantize(source, path, overrides=[f"{match}={codec.name}"], **options)


def by_gguf_package(path, codec):
    """The weights of each tensor that is of the codec's type."""
    tensors = (t for t in gguf.GGUFReader(path).tensors if t.tensor_type.name.lower() == codec.name)
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
def test_plain_rounding_writes_the_stock_type(tmp_path, codec, architecture):
    source = str(write_checkpoint(tmp_path / "in", architecture, **SHAPES))
    result = write(source, path := tmp_path / "m.gguf", codec)
    original, model, found = open_source(source), open_gguf(path), by_gguf_package(path, codec)
    matrices = {name for name, t in original.tensors.items() if len(t.shape) > 1 and "gate_inp" not in name}
    assert found.keys() == {name for name in matrices if original.tensors[name].shape[-1] % codec.block == 0}
    for name, values in found.items():
        np.testing.assert_array_equal(model.values(name), values)
        assert result.changes[name].error == pytest.approx(relative_error(values, original.values(name)), rel=1e-3)
        assert result.changes[name].error < NOISE[codec.name]
    assert all(f"instead of {codec.name}" in result.changes[name].note for name in matrices - found.keys())
    assert codec.name in gguf.LlamaFileType(model.metadata["general.file_type"]).name.lower()
    assert summarize(model)["formats"][0]["format"] == codec.name and "llama.cpp" in result.loads_in
    assert model.tensors.keys() == original.tensors.keys() and verify(model) == Verdict("match", [])


def test_each_side_of_feedback_lowers_the_weighted_error_and_reports_it(codec):
    rng, search, layout = np.random.default_rng(0), Search(codec), layout_of(codec, "ggml")
    values = rng.standard_normal((136, 512), np.float32)  # Two patches down, and at least two blocks across.
    outputs, inputs = (moments(rng, size) for size in values.shape)
    along = undamped(inputs, block=codec.block, group=codec.group)
    one = round_with_feedback(search, values, 1.0, along, diagonal_prior(len(values)))
    two = round_with_feedback(search, values, 1.0, along, undamped(outputs, strip=STRIP))
    stored = (layout.pack(each.codes, each.scales) for each in (search.round(values, 1.0), one, two))
    errors = [gguf.dequantize(body.reshape(len(values), -1), layout.gguf_type) - values for body in stored]
    plain, after_one, after_two = (((outputs @ e) * (e @ inputs)).sum() for e in errors)
    assert after_two < 0.6 * after_one < 0.3 * plain
    assert one.loss == pytest.approx((errors[1] @ inputs * errors[1]).sum(), rel=1e-3 if codec.group == 1 else 0.05)
    assert two.loss == pytest.approx(after_two, rel=0.1)
    assert two.squared_error == pytest.approx((errors[2] ** 2).sum(), rel=1e-3)


def test_calibration_brings_the_logits_closer_in_a_file_that_runs(tmp_path, source, codec, mxtile):
    (text := tmp_path / "text.txt").write_text(
        " ".join(f"The quick brown fox jumps over {n} lazy dogs." for n in range(200))
    )
    plain, calibrated = tmp_path / "plain.gguf", tmp_path / "calibrated.gguf"
    write(source, plain, codec, "*.ffn_[gu]*")
    result = write(source, calibrated, codec, "*.ffn_[gu]*", calibration=str(text), calibration_tokens=1024)
    np.testing.assert_array_equal(open_gguf(calibrated).values(UP_NAME), by_gguf_package(calibrated, codec)[UP_NAME])
    assert result.changes[UP_NAME].divergence > 0 and "ollama" in result.loads_in
    report = mxtile(
        "eval", plain, calibrated, "--reference", source, "--text", text, "-c", 128, "--chunks", 4, "--json"
    )
    before, after = (each["kld_median"] for each in report.json()["results"])
    assert after < 0.7 * before
    ran = mxtile("run", calibrated, "-p", "The fox", "--raw", "-n", 2)
    assert ran.status == 0 and f"no kernels for {codec.name}" in ran.err


def test_repacking_gives_the_stock_file_back(tmp_path, source, codec):
    write(source, stock := tmp_path / "stock.gguf", codec)
    repack(stock, between := tmp_path / "cpu.gguf", "cpu")
    repack(between, back := tmp_path / "back.gguf", "ggml")
    assert open_gguf(between).tensors[UP_NAME].layout is codec.layouts[0]
    np.testing.assert_array_equal(open_gguf(between).values(UP_NAME), by_gguf_package(stock, codec)[UP_NAME])
    assert back.read_bytes() == stock.read_bytes()


def test_a_damaged_scale_is_found(tmp_path, source, codec):
    write(source, path := tmp_path / "m.gguf", codec, UP_NAME)
    overwrite(without_checksums(path), UP_NAME, 0, np.float16(np.inf).tobytes())
    assert verify(open_gguf(path)).problems == [f"tensor {UP_NAME} holds NaN or infinity"]


@pytest.mark.parametrize(("weight", "cause"), [(np.nan, "holds NaN"), (1e9, "too large for")])
def test_weights_that_it_cannot_hold_are_refused(tmp_path, source, codec, weight, cause):
    weights = load_weights(tmp_path / "in")
    weights[UP][3, 5] = weight
    save_weights(tmp_path / "in", weights)
    with pytest.raises(MxtileError, match=cause):
        write(source, tmp_path / "m.gguf", codec, UP_NAME)
