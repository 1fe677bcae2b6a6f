"""`quantize` with calibration, an importance matrix or a target size, from the command line."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.native.ops import KeepOutputs, Project
from mxtile.recipes import quantize as quantizing
from mxtile.recipes.calibration.texts import Texts
from mxtile.runtime.architectures import build_program
from mxtile.runtime.sources import open_source
from tests.importance_files import importance_for, write_importance
from tests.native.reference import reference_logits
from tests.quantized_checkpoints import modelopt, mxfp4, quantize_checkpoint, separate_experts
from tests.tiny_models import load_weights, save_weights, write_checkpoint
from tests.tiny_tokenizer import CORPUS

BRIEF = ("--calibration-tokens", 512)


def structured_checkpoint(folder, architecture="llama", **config):
    """Like a trained model's, and unlike a random one's, its activations lie mostly in a few directions."""
    weights, rng = load_weights(write_checkpoint(folder, architecture, **config)), np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((128, 128)))[0]
    squeeze = basis * (2.5 / np.arange(1, 129) ** 0.8) @ basis.T
    for name, values in weights.items():
        if "embed_tokens" in name:
            weights[name] = (values.astype(np.float32) @ squeeze).astype(np.float32)
        elif re.search("o_proj|down_proj|output_linear", name):
            weights[name] = (squeeze @ values.astype(np.float32) / 2).astype(np.float32)
    save_weights(folder, weights)
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return structured_checkpoint(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return structured_checkpoint(tmp_path_factory.mktemp("sparse"), "granitemoe", tie_word_embeddings=False)


@pytest.fixture(params=["dense", "sparse"])
def source(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def texts(tmp_path, monkeypatch):
    """Two different shuffles of the same words, in the working folder."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("seen.txt", "unseen.txt")):
        (tmp_path / name).write_text(" ".join(np.random.default_rng(seed).choice(CORPUS.split(), 1500)))


def divergences(mxtile, source, *files_and_flags):
    line = ("--text", "unseen.txt", "-c", 128, "--chunks", 8, "--reference", source, "--json")
    return [result["kld_mean"] for result in mxtile("eval", *files_and_flags, *line).json()["results"]]


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp6"])
def test_calibration_lowers_the_divergence_on_other_text_and_foresees_it(mxtile, source, recipe):
    line = ("quantize", source, "--calibration", "none", "--recipe", recipe, "--json", "-o")
    plain = mxtile(*line, "plain.gguf")
    assert plain.err.count("\n") == 1 and "Not calibrated" in plain.err
    text, own = (
        mxtile(*line, "text.gguf", "--calibration", "seen.txt", "--calibration-tokens", 1024),
        mxtile(*line, "own.gguf", "--calibration", "self", *BRIEF),
    )
    assert "Not calibrated" not in text.err + own.err
    before, after, by_itself = divergences(mxtile, source, "plain.gguf", "text.gguf", "own.gguf", "--backend", "scalar")
    assert after < 0.6 * before and by_itself < 0.8 * before
    # Only roughly: these models saturate, and their routers flip. Text and last bits alone move the dense one from
    # 2.6 to 5. A real model is held to 30% in tests/oracle/test_calibration.py.
    assert 0.25 < sum(tensor["divergence"] or 0 for tensor in text.json()["tensors"]) / after < 7
    found = [mxtile("inspect", name, "--verify", "--json").json()["calibration"] for name in ("plain.gguf", "own.gguf")]
    assert found == [
        {"method": "none", "tokens": 0, "input_scales": False},
        {"method": "self", "tokens": 512, "input_scales": True},
    ]
    assert "not calibrated; no input scales" in mxtile("inspect", "plain.gguf").out


def test_threads_and_layouts_change_no_value_and_the_dry_run_knows_the_size(mxtile, source, tmp_path):
    line = ("quantize", source, "--recipe", "nvfp4", "--set", "*down*=mxfp6", "--calibration", "self", *BRIEF, "--json")
    mxtile(*line, "-t", 1, "-o", "tile.gguf").json()
    for layout in ("cpu", "ggml"):
        written = mxtile(*line, "-t", 3, "--layout", layout, "-o", "direct.gguf", "--force").json()
        assert mxtile("repack", "tile.gguf", "--layout", layout, "-o", "moved.gguf", "--force", "--json").json()[
            "lossless"
        ]
        assert (tmp_path / "direct.gguf").read_bytes() == (tmp_path / "moved.gguf").read_bytes()
        assert mxtile(*line, "--layout", layout, "--dry-run").json()["bytes"] == written["bytes"]
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize(("recipe", "span"), [("nvfp4", 6 * 448), ("mxfp6", 448)])
def test_input_scales_are_the_largest_inputs(mxtile, dense, tmp_path, recipe, span):
    mxtile(
        "quantize", dense, "--set", f"*={recipe}", "--calibration", "seen.txt", *BRIEF, "-o", "m.gguf", "--json"
    ).json()
    model, written = open_source(str(dense)), open_gguf(tmp_path / "m.gguf")
    program, ids = build_program(model), Texts.of(model, "seen.txt", 512).given
    projections = [(at, op) for at, op in enumerate(program.ops) if isinstance(op, Project)]
    assert len(projections) == 7
    for at, op in projections:
        ops = tuple(before for before in program.ops[:at] if not isinstance(before, KeepOutputs))
        start = replace(program, ops=(*ops, KeepOutputs(op.source)), outputs=(op.source,))
        largest = max(np.abs(reference_logits(start, text)).max() for text in ids)
        for target in op.targets:
            assert written.scales(target.weight.name)[1] * span == pytest.approx([largest], rel=0.2)


def test_measured_scales_serve_narrowed_activations_as_well_as_each_tokens_own(mxtile, source):
    line = ("quantize", source, "--calibration", "none", "--recipe", "nvfp4", "--json", "-o")
    mxtile(*line, "m.gguf", "--calibration", "seen.txt", "--calibration-tokens", 1024).json()
    mxtile(*line, "plain.gguf").json()
    (fp8, fp4), own = (
        [divergences(mxtile, file, file, "--activations", kind)[0] for kind in ("fp8", "fp4")]
        for file in ("m.gguf", "plain.gguf")
    )
    assert 0 < 3 * fp8 < fp4 and [fp8, fp4] == pytest.approx(own, rel=0.4)
    assert "is not calibrated" in mxtile("eval", "plain.gguf", "-f", "seen.txt", "-c", 64, "--activations", "fp8").err
    refused = mxtile("eval", "m.gguf", "-f", "seen.txt", "--activations", "int8", "--backend", "scalar")
    assert refused.status == 1 and "cannot round activations" in refused.err


def test_unreached_experts_and_dead_channels_are_reported_and_rounded(mxtile, tmp_path):
    weights = load_weights(folder := write_checkpoint(tmp_path / "in", "granitemoe"))
    weights["model.layers.0.block_sparse_moe.router.layer.weight"][:] = 0  # Ties go to the first two.
    weights["model.layers.1.input_layernorm.weight"][:3] = 0
    weights["model.layers.0.self_attn.o_proj.weight"][:] = 0  # No gradient reaches its queries, keys and values.
    save_weights(folder, weights)
    outcome = mxtile("quantize", folder, "--calibration", "seen.txt", *BRIEF, "-o", "m.gguf", "--json")
    found, down = outcome.json()["calibration"], "blk.0.ffn_down_exps.weight"
    assert found["unreached_experts"][down] == [2, 3, 4]
    assert found["dead_channels"]["blk.1.attn_q.weight"] == 3
    assert "blk.0.attn_v.weight" in found["singular"]
    assert all(words in outcome.err for words in ("3 of the experts got no token", "never active", "singular"))
    assert max(tensor["error"] or 0 for tensor in outcome.json()["tensors"]) < 0.045
    inputs = open_gguf(tmp_path / "m.gguf").scales(down)[1]
    assert inputs[0] != inputs[1] and (inputs[2:] == inputs[:2].max()).all()


def test_a_tensor_that_rounds_to_zero_is_named(mxtile, tmp_path):
    weights = load_weights(folder := write_checkpoint(tmp_path / "in"))
    weights["model.layers.0.mlp.down_proj.weight"] *= 2.0**-40
    save_weights(folder, weights)
    outcome = mxtile("quantize", folder, "--set", "*down*=q8_0", "--calibration", "seen.txt", *BRIEF)
    assert "100% of blk.0.ffn_down.weight rounds to zero" in outcome.err


@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
def test_imported_tensors_keep_their_values_and_get_the_input_scales_they_lack(mxtile, tmp_path, architecture):
    folder = write_checkpoint(tmp_path / "in", architecture, num_hidden_layers=1)
    if architecture == "granitemoe":
        separate_experts(folder)
    quantize_checkpoint(
        folder, shutil.copytree(folder, tmp_path / "twin"), {"q_proj": modelopt, "mlp.": mxfp4, "experts": mxfp4}
    )
    assert mxtile("quantize", folder, "--calibration", "none", "-o", "kept.gguf", "--json").json()["lossless"]
    assert mxtile("quantize", folder, "-o", "m.gguf", "--calibration", "seen.txt", *BRIEF, "--json").json()["lossless"]
    kept, calibrated = open_gguf(tmp_path / "kept.gguf"), open_gguf(tmp_path / "m.gguf")
    imported = [name for name, tensor in kept.tensors.items() if tensor.layout.header_bytes]
    assert len(imported) == 4
    for name in imported:
        assert (calibrated.values(name) == kept.values(name)).all()
        assert (calibrated.scales(name)[1] != 1).all()
        assert (calibrated.scales(name)[1] == kept.scales(name)[1]).all() == ("attn_q" in name)
    widest = re.search(r"to (\S+)$", mxtile("quantize", folder, "--bpw", 30).err)[1]
    planned = mxtile("quantize", folder, "--bpw", widest, "--dry-run", "--json").json()["tensors"]
    assert all(tensor["exact"] for tensor in planned if tensor["name"] in imported)


def test_the_report_puts_the_worst_tensor_first(mxtile, dense):
    for flags, column in (([], 4), (["--calibration", "seen.txt", *BRIEF], 5)):
        report = mxtile(
            "quantize", dense, "--calibration", "none", "--recipe", "nvfp4", *flags, "-o", "m.gguf", "--force"
        ).out
        _, *lines, last = report.split("\n\n")[0].splitlines()
        assert last == "These are the worst 5 of 15 tensors. --json lists all."
        rows = [line.split() for line in lines]
        figures = [float(row[column].rstrip("%")) for row in rows]
        assert len(rows) == 5 and figures == sorted(figures, reverse=True) and figures[0] > figures[-1]


def test_an_importance_matrix_lowers_the_weighted_error(mxtile, source, tmp_path):
    sums = importance_for(model := open_source(str(source)))
    line = ("quantize", source, "--calibration", "none", "--recipe", "nvfp4", "--json", "-o")
    mxtile(*line, "plain.gguf").json()
    outcome = mxtile(*line, "weighted.gguf", "--imatrix", write_importance(tmp_path / "m.gguf", sums))
    assert outcome.json()["calibration"]["method"] == "imatrix" and "no input scales" in outcome.err
    plain, weighted = (open_gguf(tmp_path / name) for name in ("plain.gguf", "weighted.gguf"))
    for name in (name for name in sums if "gate_inp" not in name):
        before, after = (
            ((file.values(name) - model.values(name)) ** 2 * sums[name][:, None]).sum() for file in (plain, weighted)
        )
        assert after < 0.75 * before, name


@pytest.mark.parametrize("layout", ["tile", "ggml"])
def test_mixed_lands_just_under_its_target_and_its_saved_recipe_repeats_it(mxtile, source, tmp_path, layout):
    line = ("quantize", source, "--calibration", "seen.txt", *BRIEF, "--layout", layout, "--json", "-o")
    by_bits = mxtile(*line, "bits.gguf", "--recipe", "mixed", "--bpw", 6.5, "--save-recipe", "plan.toml").json()
    assert 0.99 * 6.5 <= by_bits["bits_per_weight"] <= 6.5
    assert len({tensor["format"] for tensor in by_bits["tensors"]} - {"f32"}) > 1
    mxtile(*line, "again.gguf", "--recipe", "plan.toml").json()
    assert (tmp_path / "again.gguf").read_bytes() == (tmp_path / "bits.gguf").read_bytes()
    target = by_bits["bytes"] + 12_345
    mxtile(*line, "size.gguf", "--size", target).json()
    assert 0.99 * target <= (tmp_path / "size.gguf").stat().st_size <= target


def test_mixed_spends_its_bytes_where_they_matter_and_obeys_set(mxtile, tmp_path):
    weights = load_weights(folder := write_checkpoint(tmp_path / "in"))
    weights["model.layers.0.mlp.down_proj.weight"] *= 2.0**-8
    save_weights(folder, weights)
    outcome = mxtile("quantize", folder, "--bpw", 7, "--set", "blk.0.attn_v=nvfp4", *BRIEF, "--json")
    formats = {tensor["name"].removesuffix(".weight"): tensor["format"] for tensor in outcome.json()["tensors"]}
    assert [formats[f"blk.0.{part}"] for part in ("ffn_gate", "ffn_up", "ffn_down", "attn_v")] == ["mxfp4"] * 3 + [
        "nvfp4"
    ]
    assert formats["blk.1.ffn_down"] == "q8_0" and outcome.json()["calibration"]["method"] == "self"


def test_mixed_takes_llama_cpps_types_where_they_win_and_auto_alone_does_not(mxtile, tmp_path):
    folder = write_checkpoint(tmp_path / "in", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    line, found = ("quantize", folder, "--bpw", 5.5, *BRIEF, "--json", "-o"), {}
    for name, flags in (("mixed.gguf", ()), ("own.gguf", ("--recipe", "nvfp4", "--set", "*=auto"))):
        found[name] = {tensor["format"] for tensor in mxtile(*line, name, *flags).json()["tensors"]}
    assert "q5_k" in found["mixed.gguf"] and found["own.gguf"] <= {"f32", "nvfp4", "mxfp6", "q8_0"}
    mixed, own = divergences(mxtile, folder, *found)
    assert mixed < 0.8 * own


def test_errors_are_fed_back_within_runs_of_columns_and_effort_lengthens_those(mxtile, tmp_path, monkeypatch):
    monkeypatch.setattr("mxtile.recipes.calibration.steps.MOST_COLUMNS", 256)
    folder = structured_checkpoint(tmp_path / "in", intermediate_size=768, num_hidden_layers=1)
    line = ("quantize", folder, "--recipe", "bf16", "--set", "*down*=q4_k", "--json", "-o")
    mxtile(*line, "plain.gguf", "--calibration", "none").json()
    for effort in (1, 3):
        mxtile(
            *line, f"{effort}.gguf", "--calibration", "seen.txt", "--calibration-tokens", 2048, "--effort", effort
        ).json()
    plain, in_runs, whole = divergences(mxtile, folder, "plain.gguf", "1.gguf", "3.gguf", "--backend", "scalar")
    assert whole < in_runs < 0.7 * plain


@pytest.mark.parametrize("flag", ["--bpw", "--size"])
def test_the_targets_that_an_error_names_can_be_reached(mxtile, dense, flag):
    outcome = mxtile("quantize", dense, "--calibration", "none", flag, 1)
    assert outcome.status == 1
    for target in re.search(r"Give from (\S+) to (\S+)", outcome.err).groups():
        assert mxtile("quantize", dense, "--calibration", "none", flag, target, "--dry-run").status == 0


@pytest.mark.parametrize(
    ("content", "flags", "status", "cause"),
    [
        (b"", ["--calibration", "bad"], 1, "bad is empty"),
        (b" \r\n" * 900, ["--calibration", "bad"], 1, "bad is empty"),
        (b"Just a few words.", ["--calibration", "bad"], 1, "too short"),
        (bytes(range(256)) * 40, ["--calibration", "bad"], 1, "not valid UTF-8"),
        (bytes(range(1, 128)) * 40, ["--calibration", "bad"], 1, "not text"),
        (b"", ["--calibration", "missing"], 1, "cannot read missing"),
        (b"", ["--calibration", "."], 1, "cannot read"),
        (b"", ["--calibration", "self", "--calibration-tokens", 10], 1, "at least 256"),
        (b"", ["--calibration", "seen.txt", "-o", "seen.txt", "--force"], 1, "one of the input files"),
        (b"text", ["--imatrix", "bad"], 1, "not an importance matrix"),
        (b"", ["--size", "4GiB"], 1, "cannot be reached"),
        (b"", ["--size", "big"], 2, "not a size"),
        (b"", ["--split-max-size", "big"], 2, "not a size"),
        (b"", ["--split-max-size", 0], 2, "more than 0"),
        (b"", ["--effort", 0], 2, "--effort"),
        (b"", ["--bpw", "nan"], 2, "a number"),
        (b"", ["--bpw", 6, "--size", "1MB"], 2, "not both"),
        (b"", ["--bpw", 4, "--recipe", "nvfp4"], 1, "cannot be reached, as recipe nvfp4 takes"),
        (b"", ["--set", "*=auto"], 1, "--bpw or --size"),
        (b"", ["--bpw", 6, "--save-recipe", "bad"], 1, "already exists"),
        (b"", ["--bpw", 6, "--save-recipe", "x", "-o", "x"], 1, "both name"),
    ],
)
def test_bad_input_is_refused_before_the_long_work(mxtile, dense, tmp_path, monkeypatch, content, flags, status, cause):
    monkeypatch.setattr(quantizing, "Workers", lambda threads: pytest.fail("the work began"))
    (tmp_path / "bad").write_bytes(content)
    outcome = mxtile("quantize", dense, "--calibration", "none", *flags)
    assert (outcome.status, outcome.out) == (status, "") and cause in outcome.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad", "seen.txt", "unseen.txt"]


def test_mixed_passes_over_a_format_that_cannot_hold_a_tensor(mxtile, tmp_path):
    weights = load_weights(folder := write_checkpoint(tmp_path / "in", num_hidden_layers=1, max_position_embeddings=64))
    weights["model.layers.0.mlp.down_proj.weight"] *= 2.0**28
    weights["model.layers.0.mlp.up_proj.weight"] *= 2.0**-8
    save_weights(folder, weights)
    line = ("quantize", folder, "--calibration", "seen.txt", "--calibration-tokens", 128, "--json")
    outcome = mxtile(*line, "--bpw", 8)
    formats = {tensor["name"]: tensor["format"] for tensor in outcome.json()["tensors"]}
    assert formats["blk.0.ffn_down.weight"] == "mxfp6" and 7.92 <= outcome.json()["bits_per_weight"] <= 8
    assert "blk.0.ffn_down.weight holds weights too large for q8_0, so it gets" in outcome.err
    demanded = mxtile(*line, "--set", "*down*=q8_0")
    assert demanded.status == 1 and "too large for q8_0. Give it a wider format" in demanded.err
