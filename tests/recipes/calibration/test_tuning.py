"""Tuning the norms of a model that is rounded to few bits."""

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.recipes.calibration import steps, tuning
from mxtile.recipes.calibration.saved import SavedWork
from mxtile.recipes.quantize import quantize
from mxtile.runtime.sources import open_source
from tests.tiny_models import write_checkpoint
from tests.tiny_tokenizer import CORPUS

OPTIONS = {"recipe": "q2_k", "overrides": ["*=q2_k", "*attn_v*=nvfp4"], "calibration_tokens": 2048, "layout": "tile"}


@pytest.fixture(scope="module")
def source(tmp_path_factory, one_tokenizer):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 64}
    return str(write_checkpoint(tmp_path_factory.mktemp("in"), **sizes))


@pytest.fixture(scope="module")
def tuned(source, tmp_path_factory):
    return quantize(source, tmp_path_factory.mktemp("out") / "tuned.gguf", **OPTIONS)


def differing(first, second):
    return {name for name in first.tensors if not np.array_equal(first.values(name), second.values(name))}


def test_it_changes_only_the_norms_says_so_and_lowers_the_divergence_on_other_text(
    source, tuned, tmp_path, monkeypatch, mxtile
):
    monkeypatch.setattr(steps, "LEAST_ESTIMATE", np.inf)
    untuned = quantize(source, tmp_path / "m.gguf", **OPTIONS)
    norms = {name for name in tuned.changes if "norm" in name}
    assert untuned.tuned is None and differing(open_gguf(tuned.output), open_gguf(untuned.output)) == norms
    assert {name for name, change in tuned.changes.items() if change.note == "tuned" and not change.exact} == norms
    (text := tmp_path / "text").write_text(CORPUS * 3)
    scores = mxtile("eval", tuned.output, untuned.output, "-f", text, "-c", 64, "--reference", source, "--json")
    after, before = (result["kld_mean"] for result in scores.json()["results"])
    assert after < 0.97 * before and tuned.tuned.after < tuned.tuned.before


def test_the_divergence_that_it_lowers_is_that_from_the_original(source, tmp_path, monkeypatch):
    """The MXFP6 copy that calibration runs on is as far from a nearly exact file as from one in MXFP6."""
    found, tune = [], tuning.Tuner.tune

    def recorded(self, cost):
        found.append((yield from tune(self, cost)))
        return found[-1]

    monkeypatch.setattr(steps, "LEAST_ESTIMATE", 0)
    monkeypatch.setattr(tuning.Tuner, "tune", recorded)
    for recipe in ("bf16", "mxfp6"):
        quantize(source, tmp_path / recipe, recipe=recipe, overrides=["*.0.attn_q=mxfp6"], calibration_tokens=256)
    assert 0 < 3 * found[0].before < found[1].before


def test_a_result_that_is_worse_is_dropped(source, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "CHANNEL_RATE", -0.05)
    result = quantize(source, tmp_path / "m.gguf", **OPTIONS | {"calibration_tokens": 512})
    assert result.tuned is None
    assert not any("norm" in name for name in differing(open_gguf(result.output), open_source(source)))


def test_a_result_that_overshoots_a_little_on_the_rounded_text_is_kept(source, tmp_path, monkeypatch):
    """These are the held-out figures of a real model, whose divergence on new text fell from 0.31 to 0.26."""
    figures = iter([0.1146, 0.1168])
    monkeypatch.setattr(tuning.Tuner, "_divergence", lambda self, texts: next(figures))
    result = quantize(source, tmp_path / "m.gguf", **OPTIONS | {"calibration_tokens": 512})
    assert any("norm" in name for name in differing(open_gguf(result.output), open_source(source)))


def test_threads_the_layout_and_resuming_change_no_gain(source, tuned, tmp_path, monkeypatch):
    finish, options = SavedWork.finish_step, OPTIONS | {"layout": "cpu", "threads": 3}

    def stop_after_tuning(self, facts, data):
        finish(self, facts, data)
        if len(facts["places"]) == 13:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SavedWork, "finish_step", stop_after_tuning)
        quantize(source, tmp_path / "m.gguf", **options)
    monkeypatch.setattr(tuning.Tuner, "tune", lambda *arguments: pytest.fail("it was tuned again"))
    resumed = quantize(source, tmp_path / "m.gguf", **options)
    assert not differing(open_gguf(resumed.output), open_gguf(tuned.output))
