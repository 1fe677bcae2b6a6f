import numpy as np
import pytest

from mxtile.formats import rows
from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.quant.layouts import HEADER
from mxtile.recipes.quantize import quantize
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.gguf_edits import overwrite
from tests.tiny_models import load_weights, save_weights, write_checkpoint

UP, UP_NAME = "model.layers.1.mlp.up_proj.weight", "blk.1.ffn_up.weight"
NOISE = {"mxfp6": 0.03, "nvfp4": 0.09, "mxfp4": 0.125, "mxfp8": 0.028, "q8_0": 0.006, "bf16": 0, "f16": 1e-6, "f32": 0}
"""Bounds on the relative RMS error for normal weights."""
TILED = ["mxfp6", "nvfp4", "mxfp4", "mxfp8"]


@pytest.fixture
def dense(tmp_path):
    return write_checkpoint(tmp_path / "dense")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"


def change(folder, name, edit):
    weights = load_weights(folder)
    weights[name] = np.asarray(edit(weights[name].astype(np.float32)), np.float32)
    save_weights(folder, weights)
    return weights[name]


def with_last(value):
    def edit(values):
        values.flat[-1] = value
        return values

    return edit


def relative_error(found, wanted):
    wanted = wanted.astype(np.float64)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
@pytest.mark.parametrize("format", NOISE)
def test_every_tensor_decodes_close_to_its_source(tmp_path, out, monkeypatch, architecture, format):
    monkeypatch.setattr(rows, "SLICE_WEIGHTS", 6200)  # Slices that end inside heads and leave a remainder.
    folder = str(write_checkpoint(tmp_path / "in", architecture, num_hidden_layers=1))
    result = quantize(folder, out, overrides=[f"*={format}"], threads=2, calibration="none")
    source, model = open_source(folder), open_gguf(out)
    assert model.tensors["blk.0.attn_q.weight"].format.name == format
    for name in source.tensors:
        assert relative_error(model.values(name), source.values(name)) <= NOISE[model.tensors[name].format.name], name
    assert result.bytes == out.stat().st_size
    stored, weights = (
        sum(t.read().size for t in model.tensors.values()),
        sum(map(np.size, load_weights(source.path).values())),
    )
    assert result.bits_per_weight == pytest.approx(8 * stored / weights)


def test_bytes_depend_on_neither_threads_nor_paths_and_the_stored_recipe_repeats_them(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "SLICE_WEIGHTS", 4096)
    first, second = (str(write_checkpoint(tmp_path / name, "granitemoe")) for name in ("a", "b ü"))
    quantize(first, tmp_path / "1.gguf", recipe="nvfp4", overrides=["*down*=mxfp6"], threads=1, calibration="none")
    (tmp_path / "saved.toml").write_text(open_gguf(tmp_path / "1.gguf").metadata["mxtile.recipe"])
    quantize(second, tmp_path / "2.gguf", recipe=str(tmp_path / "saved.toml"), threads=5, calibration="none")
    assert (tmp_path / "1.gguf").read_bytes() == (tmp_path / "2.gguf").read_bytes()


def test_experts_have_scales_of_their_own_in_a_sibling(tmp_path, out):
    folder, sizes = write_checkpoint(tmp_path / "in", "granitemoe"), np.array([1, 1e-8, 1e3, 1e-3, 1e8])
    name = "model.layers.0.block_sparse_moe.output_linear.weight"
    wanted = change(folder, name, lambda values: values * sizes[:, None, None])
    quantize(str(folder), out, recipe="nvfp4", calibration="none")
    model = open_gguf(out)
    assert model.tensors["blk.0.ffn_down_exps.weight"].read()[:32].tobytes() == HEADER.pack(1, 1)
    assert model.tensors["blk.0.ffn_down_exps.scale"].shape == (5,)
    assert max(map(relative_error, model.values("blk.0.ffn_down_exps.weight"), wanted)) < NOISE["nvfp4"]
    weight_scale, input_scale = HEADER.unpack_from(model.tensors["blk.0.attn_v.weight"].read())
    assert 0 < weight_scale < 1 == input_scale


@pytest.mark.parametrize("format", TILED)
@pytest.mark.parametrize("size", [0, 1e-38, 1e-20, 1e30])
def test_zero_tiny_and_huge_tensors(dense, out, format, size):
    wanted = change(dense, UP, lambda values: values / values.std() * size)
    quantize(str(dense), out, recipe=format, calibration="none")
    model = open_gguf(out)
    assert model.scales(UP_NAME)[0] >= np.finfo(np.float32).tiny
    if size:
        assert relative_error(model.values(UP_NAME), wanted) < NOISE[format]
    else:
        assert not model.values(UP_NAME).any()


@pytest.mark.parametrize("format", TILED)
def test_an_outlier_and_a_zero_row_leave_the_rest_intact(dense, out, format):
    wanted = change(dense, UP, lambda values: with_last(-1000)(values * (np.arange(192) != 7)[:, None]))
    quantize(str(dense), out, recipe=format, calibration="none")
    found = open_gguf(out).values(UP_NAME)
    assert found[-1, -1] == pytest.approx(-1000, rel=0.04)
    assert not found[7].any()
    assert relative_error(found[:-1], wanted[:-1]) < 1.1 * NOISE[format]


@pytest.mark.parametrize(
    ("format", "edit"), [("nvfp4", with_last(1e9)), ("q8_0", lambda v: v * 1e-12), ("f16", lambda v: v * 1e-12)]
)
def test_a_tensor_that_rounds_to_nothing_is_reported(dense, out, caplog, format, edit):
    change(dense, UP, edit)
    quantize(str(dense), out, overrides=[f"*={format}"], calibration="none")
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert f"{UP_NAME} rounds to zero" in warning


@pytest.mark.parametrize(
    ("format", "name", "value", "cause"),
    [
        ("mxfp6", UP, np.nan, f"model.safetensors: tensor {UP} .{UP_NAME}. holds NaN"),
        ("nvfp4", UP, -np.inf, f"{UP} .*infinity"),
        ("q8_0", UP, np.nan, f"{UP} .*NaN"),
        ("bf16", UP, np.inf, f"{UP} .*infinity"),
        ("mxfp6", "model.norm.weight", np.nan, "model.norm.weight .*NaN"),
        ("f16", UP, 1e6, f"{UP_NAME} holds weights too large for f16"),
        ("q8_0", UP, 1e8, f"{UP_NAME} holds weights too large for q8_0"),
    ],
)
def test_weights_that_cannot_be_stored_are_named_and_the_old_file_stays(dense, out, format, name, value, cause):
    change(dense, name, with_last(value))
    out.write_bytes(b"old")
    with pytest.raises(MxtileError, match=cause):
        quantize(str(dense), out, overrides=[f"*={format}"], threads=2, force=True, calibration="none")
    assert [(path, path.read_bytes()) for path in out.parent.iterdir()] == [(out, b"old")]


def test_an_interrupt_leaves_nothing(dense, out):
    def interrupt(done, total, step):
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize(str(dense), out, threads=2, progress=interrupt, calibration="none")
    assert not any(out.parent.iterdir())


def test_a_dry_run_predicts_the_size_and_progress_reaches_the_end(dense, out):
    planned, reports = quantize(str(dense), out, dry_run=True, calibration="none"), []
    assert not out.exists()
    quantize(str(dense), out, progress=lambda done, total, step: reports.append(done / total), calibration="none")
    assert planned.bytes == out.stat().st_size
    assert reports == sorted(reports) and reports[-1] == 1


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_the_output_is_never_an_input(dense, name):
    before = (dense / name).read_bytes()
    with pytest.raises(MxtileError, match="one of the input files"):
        quantize(str(dense), dense / name, force=True, calibration="none")
    assert (dense / name).read_bytes() == before


@pytest.mark.parametrize("format", ["bf16", "f32"])
def test_an_unquantized_gguf_gives_the_file_that_its_checkpoint_does(tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    folder = str(write_checkpoint(tmp_path / "in", "granitemoe", num_hidden_layers=1))
    plain = quantize(folder, tmp_path / "plain.gguf", overrides=[f"*={format}"], calibration="none").output
    output = quantize(str(plain), recipe="nvfp4", calibration="none").output
    assert output.name == "plain-nvfp4.gguf"
    assert output.read_bytes() == quantize(folder, recipe="nvfp4", calibration="none").output.read_bytes()
    with pytest.raises(MxtileError, match="one of the input files"):
        quantize(str(plain), plain, force=True, calibration="none")
    overwrite(plain, "blk.0.attn_q.weight", 0, b"\x55")
    with pytest.raises(MxtileError, match="does not match its checksum"):
        quantize(str(plain), calibration="none")
