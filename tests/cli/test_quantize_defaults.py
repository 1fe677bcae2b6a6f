"""What `quantize` does unless it is told otherwise, and that its options work together."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.recipes.calibration import duration
from mxtile.recipes.planning.recipe import preset_names
from mxtile.runtime.sources import open_source
from tests.importance_files import importance_for, write_importance
from tests.quantized_checkpoints import modelopt, quantize_checkpoint
from tests.tiny_models import load_weights, save_weights, write_checkpoint
from tests.tiny_tokenizer import CORPUS

SHORT = {"max_position_embeddings": 32}
BRIEF = ("--calibration-tokens", 64)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edited(folder, name, change, **config):
    weights = load_weights(write_checkpoint(folder, **SHORT | config))
    save_weights(folder, weights | {key: change(weights[key].astype(np.float32)) for key in weights if name in key})
    return folder


def formats(report):
    return {t["name"].removesuffix(".weight"): t["format"] for t in report["tensors"] if t["format"] != "f32"}


def test_the_default_calibrates_and_lifts_what_is_hurt_most_within_4_percent(mxtile, tmp_path):
    folder = write_checkpoint(tmp_path / "in", num_hidden_layers=3, **SHORT)
    outcome = mxtile("quantize", folder, "--json", "--save-recipe", "again.toml")
    report, plain = outcome.json(), mxtile("quantize", folder, "--calibration", "none", "-o", "a", "--json").json()
    assert re.match(r"Calibrating on 2048 tokens takes about \d+ \w+ with \d+ thread", outcome.err)
    assert (report["output"], report["recipe"], report["calibration"]["method"]) == ("in-mxfp6.gguf", "mxfp6_m", "self")
    assert (plain["recipe"], plain["calibration"]["method"], set(formats(plain).values())) == (
        "mxfp6",
        "none",
        {"mxfp6"},
    )
    pure = mxtile("quantize", folder, "--recipe", "mxfp6", "-o", "c", "--json").json()["tensors"]
    worst = sorted((t for t in pure if t["divergence"]), key=lambda t: -t["divergence"] / t["bytes"])
    chosen = [formats(report)[t["name"].removesuffix(".weight")] for t in worst]
    assert chosen[:2] == ["q8_0"] * 2 and set(chosen[8:]) == {"mxfp6"}
    assert plain["bytes"] < report["bytes"] <= 1.04 * plain["bytes"]
    assert open_gguf(tmp_path / "in-mxfp6.gguf").scales("blk.0.ffn_down.weight")[1] != 1
    assert mxtile("quantize", folder, "--recipe", "again.toml", "-o", "b").status == 0
    assert (tmp_path / "b").read_bytes() == (tmp_path / "in-mxfp6.gguf").read_bytes()


def test_only_a_head_too_large_for_the_share_is_paid_for_with_nvfp4(mxtile, tmp_path):
    for rows, wanted in ((320, {"mxfp6", "q8_0"}), (1536, {"nvfp4", "mxfp6", "q8_0"})):
        folder = edited(
            tmp_path / str(rows), "down_proj", lambda weights: weights / 256, vocab_size=rows, num_hidden_layers=4
        )
        report = mxtile("quantize", folder, *BRIEF, "--set", "blk.0.ffn_up=mxfp6", "--json").json()
        assert set(formats(report).values()) == wanted and formats(report)["blk.0.ffn_up"] == "mxfp6"
        assert (
            report["bytes"]
            <= 1.04 * mxtile("quantize", folder, "--recipe", "mxfp6", "--dry-run", "--json").json()["bytes"]
        )
    assert formats(report)["token_embd"] == "q8_0"


def test_what_calibration_cannot_improve_needs_none(mxtile, tmp_path):
    plain, imported = write_checkpoint(tmp_path / "plain"), write_checkpoint(tmp_path / "imported")
    quantize_checkpoint(imported, shutil.copytree(imported, tmp_path / "twin"), {"proj": modelopt})
    for line in ([imported], [plain, "--recipe", "bf16"], [plain, "--recipe", "q8_0"], [plain, "--layout", "ggml"]):
        outcome = mxtile("quantize", *line, "--json", "--force")
        assert outcome.json()["calibration"]["method"] == "none" and "--calibration" not in outcome.err
    assert set(formats(outcome.json()).values()) == {"q8_0"} and "ollama" in outcome.json()["loads_in"]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("layers.0.mlp.up_proj", np.zeros_like),
        ("layers.0.mlp.up_proj", lambda weights: weights * 1e-37),
        ("proj", lambda weights: weights * 1e-20),
        ("layers.0.mlp.down_proj", lambda weights: np.where(weights == weights.max(), np.float32(1e9), weights)),
        ("layers.0.self_attn.k_proj", lambda weights: weights * 1e6),
    ],
    ids=["zeros", "subnormal", "all tiny", "outlier", "overflow"],
)
def test_extreme_weights_get_a_file_or_a_way_to_one(mxtile, tmp_path, name, change, request):
    outcome = mxtile("quantize", edited(tmp_path / "in", name, change), *BRIEF, "-o", "a")
    if "overflow" in request.node.name:
        assert outcome.status == 1 and "--calibration none" in outcome.err.splitlines()[-1]
    else:
        assert outcome.status == mxtile("inspect", "a", "--verify").status == 0, outcome.err


def test_a_nan_is_named_with_its_tensor(mxtile, tmp_path):
    outcome = mxtile("quantize", edited(tmp_path / "in", "layers.1.mlp.up_proj", lambda w: w * np.nan), *BRIEF)
    assert outcome.status == 1 and "model.layers.1.mlp.up_proj.weight (blk.1.ffn_up.weight) holds NaN" in outcome.err


def test_the_time_follows_the_work_and_the_machine(mxtile, tmp_path, monkeypatch):
    folder, found = write_checkpoint(tmp_path / "in", **SHORT), []
    for rate, tokens in ((1e8, 1 << 17), (1e8, 1 << 18), (0.5e8, 1 << 17)):
        monkeypatch.setattr(duration, "_blas_rate", lambda threads, rate=rate: rate)
        said = mxtile("quantize", folder, "--calibration-tokens", tokens // 4, "--dry-run").err
        found.append(int(re.search(r"about (\d+) minutes", said)[1]))
    assert found[1:] == pytest.approx([2 * found[0]] * 2, rel=0.1)


@pytest.fixture(scope="module")
def option_groups(tmp_path_factory):
    """A source, and for each option some values that are valid alone."""
    folder = tmp_path_factory.mktemp("options")
    source = write_checkpoint(folder / "in", num_hidden_layers=1, vocab_size=1024, **SHORT)
    (folder / "text").write_text(CORPUS * 3)
    return source, {
        "--recipe": preset_names(),
        "--layout": ["cpu", "ggml"],
        "--calibration": ["none", folder / "text"],
        "--calibration-tokens": [64],
        "--imatrix": [write_importance(folder / "imatrix", importance_for(open_source(str(source))))],
        "--set": ["*ffn_*.weight=f32", "*attn_q=mxfp8"],
        "--save-recipe": ["saved.toml"],
    }


@pytest.mark.parametrize("flags", [["--recipe", "nvfp4", "--set", "*=auto", "--bpw", 7], ["--recipe", "mxfp8"]])
def test_a_recipe_gives_way_to_what_the_ggml_layout_can_hold(mxtile, option_groups, flags):
    report = mxtile("quantize", option_groups[0], "--layout", "ggml", *flags, "--calibration", "none", "--json").json()
    assert "llama.cpp" in report["loads_in"] and formats(report)["token_embd"] == "q8_0"


@pytest.mark.oracle
@pytest.mark.parametrize("run", [["--dry-run"], pytest.param(["--force"], marks=pytest.mark.full)], ids=["dry", "real"])
def test_options_that_are_valid_alone_work_in_pairs(mxtile, option_groups, run):
    source, groups = option_groups
    for first, second in itertools.combinations(groups, 2):
        for one, other in itertools.product(groups[first], groups[second]):
            outcome = mxtile("quantize", source, first, one, second, other, *run)
            assert outcome.status == 0, (first, one, second, other, outcome.err)


@pytest.mark.parametrize("flags", [["--calibration", "none"], ["--recipe", "nvfp4"], ["--recipe", "mxfp6_m", *BRIEF]])
def test_a_target_is_kept_to_by_any_recipe_that_can(mxtile, option_groups, flags):
    assert mxtile("quantize", option_groups[0], "--bpw", 7.5, *flags, "--json").json()["bits_per_weight"] <= 7.5


def test_a_printed_recipe_is_valid_toml_in_an_ascii_locale(tmp_path):
    words = "Zoë \U0001f600 \x7f"
    (tmp_path / "a.toml").write_text(
        'description = "Zoë \U0001f600 \\u007f"\nrules = [{match="*", format="q8_0"}]', "utf-8"
    )
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output([sys.executable, "-m", "mxtile.cli", "recipes", "a.toml"], env=env)
    assert tomllib.loads(printed.decode())["description"] == words


@pytest.mark.posix
def test_a_recipe_file_with_an_accented_name_serves_in_an_ascii_locale(tmp_path):
    (tmp_path / "Zoë.toml").write_text('rules = [{match="*", format="bf16"}]')
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = ["quantize", write_checkpoint(tmp_path / "tiny"), "--recipe", tmp_path / "Zoë.toml"]
    subprocess.run([sys.executable, "-m", "mxtile.cli", *command], env=env, check=True)
    assert open_gguf(tmp_path / "tiny-Zo_.gguf").metadata["mxtile.recipe_name"] == "Zoë"
