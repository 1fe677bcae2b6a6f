"""The recipes for llama.cpp's types, their survey, and several files from one calibration."""

from itertools import count

import gguf
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.recipes.calibration.saved import SavedWork
from mxtile.recipes.calibration.sweeps import Sweeps
from mxtile.recipes.planning.namesakes import NAMESAKES
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.repacking import repack
from mxtile.system.errors import MxtileError
from tests.tiny_models import load_weights, save_weights, write_checkpoint
from tests.tiny_tokenizer import CORPUS

SHAPES = {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 64}
TOKENS = 512


@pytest.fixture(scope="module")
def source(tmp_path_factory, one_tokenizer):
    return str(write_checkpoint(tmp_path_factory.mktemp("in"), **SHAPES))


def formats(result):
    return {tensor.name: tensor.format.name for tensor in result.tensors if len(tensor.shape) > 1}


@pytest.mark.parametrize("recipe", [*NAMESAKES, "q8_0"])
def test_a_named_recipe_gives_an_ordinary_file_of_that_type(source, tmp_path, recipe):
    result = quantize(source, tmp_path / "m.gguf", recipe=recipe, calibration="none")
    assert result.loads_in == ["mxtile", "llama.cpp", "ollama"] and result.bytes == result.output.stat().st_size
    assert all(tensor.name.endswith(".weight") for tensor in gguf.GGUFReader(result.output).tensors)
    for path in (result.output, repack(result.output, tmp_path / "cpu.gguf", "cpu").output):
        assert gguf.LlamaFileType(open_gguf(path).metadata["general.file_type"]).name == f"MOSTLY_{recipe.upper()}"


@pytest.mark.parametrize("bpw", [2.2, 3.3, 5.0, 8.0])
def test_stock_reaches_a_size(source, bpw):
    assert 0.99 * bpw <= quantize(source, recipe="stock", bpw=bpw, dry_run=True).bits_per_weight <= bpw


def test_rows_that_hold_no_super_block_get_the_nearest_type_and_a_note(tmp_path, one_tokenizer):
    source = str(write_checkpoint(tmp_path / "in", **SHAPES | {"intermediate_size": 96}))
    result = quantize(source, recipe="iq3_s", dry_run=True)
    noted = {name: change.note for name, change in result.changes.items() if change.note}
    assert noted.keys() == {"blk.0.ffn_down.weight", "blk.1.ffn_down.weight"}
    assert all(note.endswith("as rows of 96 are no multiple of 256") for note in noted.values())
    for asked, given in {"q2_k": "iq4_nl", "q4_k": "iq4_nl", "q5_k": "q5_0", "q6_k": "q8_0"}.items():
        result = quantize(source, recipe="bf16", overrides=[f"*={asked}"], dry_run=True)
        assert [formats(result)[f"blk.0.ffn_{kind}.weight"] for kind in ("up", "down")] == [asked, given]


def test_the_survey_takes_bits_from_what_has_no_effect_and_calibration_pays(tmp_path, one_tokenizer, mxtile):
    weights = load_weights(folder := write_checkpoint(tmp_path / "in", **SHAPES))
    weights["model.layers.0.mlp.down_proj.weight"] /= 1000
    save_weights(folder, weights)
    plain = quantize(str(folder), tmp_path / "plain.gguf", recipe="stock", bpw=3.5, calibration="none")
    tuned = quantize(str(folder), tmp_path / "tuned.gguf", recipe="stock", bpw=3.5, calibration_tokens=TOKENS)
    narrowest = {name for name, format in formats(tuned).items() if format == "iq2_xxs"}
    assert narrowest == {f"blk.0.ffn_{kind}.weight" for kind in ("gate", "up", "down")}
    assert all(tuned.changes[name].divergence > 0 for name in formats(tuned))
    (text := tmp_path / "text.txt").write_text(CORPUS * 8)
    line = ("--reference", folder, "--text", text, "-c", 64, "--chunks", 8, "--json")
    before, after = (r["kld_mean"] for r in mxtile("eval", plain.output, tuned.output, *line).json()["results"])
    assert after < 0.7 * before


@pytest.mark.parametrize("steps", [8, 12, 14], ids=["in the survey", "after it", "while rounding"])
def test_a_stopped_run_goes_on_to_the_same_bytes(source, tmp_path, monkeypatch, caplog, steps):
    options, finish, counter = {"recipe": "q4_k_m", "calibration_tokens": 128}, SavedWork.finish_step, count(1)
    whole = quantize(source, tmp_path / "whole.gguf", **options)

    def finish_and_stop(*arguments):
        finish(*arguments)
        if next(counter) == steps:
            raise MxtileError("stopped")

    monkeypatch.setattr(SavedWork, "finish_step", finish_and_stop)
    with pytest.raises(MxtileError, match="stopped"):
        quantize(source, tmp_path / "m.gguf", **options)
    with caplog.at_level("INFO", "mxtile"):
        assert quantize(source, tmp_path / "m.gguf", **options).output.read_bytes() == whole.output.read_bytes()
    assert f"{steps} of 19 steps are finished" in caplog.text


def test_a_saved_recipe_gives_the_same_weights_and_type(source, tmp_path):
    options, saved = {"calibration_tokens": 128}, tmp_path / "saved.toml"
    first = quantize(source, tmp_path / "a.gguf", recipe="q4_k_s", save_recipe=saved, **options)
    assert (
        quantize(source, tmp_path / "b.gguf", recipe=str(saved), **options).output.read_bytes()
        == first.output.read_bytes()
    )


def test_a_set_is_calibrated_once_and_each_file_is_as_if_made_alone(source, tmp_path, monkeypatch, mxtile):
    forward, stages = Sweeps.forward, []

    def counted(self, number):
        stages.extend([number] if isinstance(self._store, SavedWork) else [])  # Tuning has sweeps of its own.
        return forward(self, number)

    monkeypatch.setattr(Sweeps, "forward", counted)
    line, folder = ("quantize", source, "--calibration-tokens", 128), tmp_path / "set"
    choices = ("--recipe", "q3_k_m", "--recipe", "stock", "--recipe", "mxfp6_m", "--bpw", 3, "--bpw", 5.5)
    reports = mxtile(*line, *choices, "-o", folder, "--json").json()["files"]
    assert stages == list(range(5)) and [report["layout"] for report in reports] == ["ggml"] * 3 + ["tile"]
    alone = {"q3_k_m": (), "stock-3bpw": ("--bpw", 3), "stock-5.5bpw": ("--bpw", 5.5), "mxfp6_m": ()}
    assert sorted(map(str, folder.iterdir())) == sorted(report["output"] for report in reports)
    for report, (label, flags) in zip(reports, alone.items(), strict=True):
        assert mxtile(*line, "--recipe", label.split("-")[0], *flags, "-o", tmp_path / label).status == 0
        assert report["output"].endswith(f"-{label}.gguf")
        assert (folder / report["output"]).read_bytes() == (tmp_path / label).read_bytes()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("-o", "m.gguf"), "should be a folder"),
        (("--size", "1MB"), "has a size of its own"),
        (("--save-recipe", "r.toml"), "is for a single file"),
        (("--recipe", "Q4_0"), "2 of the files would be named"),
        (("--recipe", "stock", "--bpw", 1, "-o", "new"), "cannot be reached"),
    ],
)
def test_a_set_that_cannot_be_made_leaves_nothing(source, tmp_path, monkeypatch, mxtile, flags, cause):
    monkeypatch.chdir(tmp_path)
    outcome = mxtile("quantize", source, "--recipe", "q4_0", "--recipe", "q6_k", *flags)
    assert outcome.status == 1 and cause in outcome.err and not list(tmp_path.iterdir())
