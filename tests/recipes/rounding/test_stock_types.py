"""Rounding to llama.cpp's types, with the gguf package as the judge of every byte."""

import shutil

import gguf
import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.gguf.summary import summarize
from mxtile.formats.gguf.verify import Verdict, verify
from mxtile.formats.quant.stock_types import STOCK_FORMATS
from mxtile.native.cpu.targets import TOOL_TARGETS
from mxtile.native.search.patches import STRIP
from mxtile.native.search.stock_types import StockSearch
from mxtile.recipes.calibration.damping import diagonal_prior
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.repacking import repack
from mxtile.recipes.rounding.feedback import round_with_feedback
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.gguf_edits import overwrite, without_checksums
from tests.recipes.calibration.test_feedback import moments, undamped
from tests.tiny_models import load_weights, save_weights, write_checkpoint

pytestmark = pytest.mark.parametrize("codec", STOCK_FORMATS.values(), ids=lambda codec: codec.name)

SHAPES = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1}
UP, UP_NAME = "model.layers.0.mlp.up_proj.weight", "blk.0.ffn_up.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory, one_tokenizer):
    return str(write_checkpoint(tmp_path_factory.mktemp("in"), **SHAPES))


def write(source, path, codec, match="*", **options):
    options = {"calibration": "none", "layout": "ggml", "recipe": "bf16"} | options
    return quantize(source, path, overrides=[f"{match}={codec.name}"], **options)


def by_gguf_package(path, codec):
    """The weights of each tensor that is of the codec's type."""
    tensors = (t for t in gguf.GGUFReader(path).tensors if t.tensor_type.name.lower() == codec.name)
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def test_plain_rounding_writes_the_stock_type(tmp_path, source, codec):
    result = write(source, path := tmp_path / "m.gguf", codec)
    original, model, found = open_source(source), open_gguf(path), by_gguf_package(path, codec)
    matrices = {name for name, t in original.tensors.items() if len(t.shape) > 1 and "gate_inp" not in name}
    assert found.keys() == {name for name in matrices if original.tensors[name].shape[-1] % codec.block == 0}
    for name, values in found.items():
        np.testing.assert_array_equal(model.values(name), values)
        assert result.changes[name].error == pytest.approx(relative_error(values, original.values(name)), rel=1e-3)
        assert result.changes[name].error < 1.1 * codec.noise**0.5
    assert all(f"instead of {codec.name}" in result.changes[name].note for name in matrices - found.keys())
    assert codec.name.removesuffix("_s") in gguf.LlamaFileType(model.metadata["general.file_type"]).name.lower()
    assert summarize(model)["formats"][0]["format"] == codec.name and "llama.cpp" in result.loads_in
    assert model.tensors.keys() == original.tensors.keys() and verify(model) == Verdict("match", [])


def decoded(search, rounded):
    layout = search.format.layouts[0]
    return gguf.dequantize(search.pack(layout, rounded).reshape(len(rounded.codes), -1), layout.gguf_type)


@pytest.mark.parametrize("target", TOOL_TARGETS, ids=lambda target: target.name)
def test_each_side_of_feedback_lowers_the_weighted_error_and_reports_it(codec, target):
    if not target.runs_here():
        pytest.skip(f"this CPU lacks {target.name}")
    rng, search = np.random.default_rng(0), StockSearch(codec, target)
    values = rng.standard_normal((136, 512), np.float32)  # Two patches down, and two across.
    outputs, inputs = (moments(rng, size) for size in values.shape)
    along, down = undamped(inputs, nesting=codec.nesting), diagonal_prior(len(values))
    sides = (diagonal_prior(512), down), (along, down), (along, undamped(outputs, strip=STRIP))
    plain, one, two = (round_with_feedback(search, values, 1.0, *metrics) for metrics in sides)
    errors = [decoded(search, each) - values for each in (plain, one, two)]
    before, after_one, after_two = (((outputs @ e) * (e @ inputs)).sum() for e in errors)
    assert after_two < 0.6 * after_one < 0.3 * before
    assert plain.squared_error / values.size == pytest.approx(codec.noise, rel=0.1)
    assert one.loss == pytest.approx((errors[1] @ inputs * errors[1]).sum(), rel=1e-3)
    assert two.loss == pytest.approx(after_two, rel=0.1)
    assert two.squared_error == pytest.approx((errors[2] ** 2).sum(), rel=1e-3)


def test_rows_of_zeros_and_of_one_value_and_of_any_size_keep_their_values(codec):
    values, search = np.random.default_rng(1).standard_normal((6, 256), np.float32), StockSearch(codec)
    values[0], values[1], values[2], values[3, 32:] = 0, 0.5, -0.5, 0
    values[4:] *= np.float32([[0.003], [1e4]])
    found = decoded(search, round_with_feedback(search, values, 1.0, diagonal_prior(256), diagonal_prior(6)))
    assert not found[0].any()
    assert max(map(relative_error, found[1:], values[1:])) < 1.6 * codec.noise**0.5


def test_repacking_gives_the_stock_file_back(tmp_path, source, codec):
    write(source, stock := tmp_path / "stock.gguf", codec)
    repack(stock, between := tmp_path / "cpu.gguf", "cpu")
    repack(between, back := tmp_path / "back.gguf", "ggml")
    write(source, direct := tmp_path / "direct.gguf", codec, layout="cpu")
    interleaved, twin = (open_gguf(path).tensors[UP_NAME] for path in (between, direct))
    assert interleaved.layout.name == "cpu" and interleaved.read().tobytes() == twin.read().tobytes()
    np.testing.assert_array_equal(open_gguf(between).values(UP_NAME), by_gguf_package(stock, codec)[UP_NAME])
    assert back.read_bytes() == stock.read_bytes()


def test_a_damaged_scale_is_found(tmp_path, source, codec):
    write(source, path := tmp_path / "m.gguf", codec, UP_NAME)
    overwrite(without_checksums(path), UP_NAME, 0, np.float16(np.inf).tobytes() * codec.layouts[0].unit_bytes)
    assert verify(open_gguf(path)).problems == [f"tensor {UP_NAME} has a block scale that is NaN or infinite"]


@pytest.mark.parametrize(("weight", "cause"), [(np.nan, "holds NaN"), (1e9, "too large for")])
def test_weights_that_it_cannot_hold_are_refused(tmp_path, source, codec, weight, cause):
    weights = load_weights(folder := shutil.copytree(source, tmp_path / "in"))
    weights[UP][3, 5] = weight
    save_weights(folder, weights)
    with pytest.raises(MxtileError, match=cause):
        write(str(folder), tmp_path / "m.gguf", codec, UP_NAME)
