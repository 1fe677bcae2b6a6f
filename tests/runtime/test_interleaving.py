"""Tiles become the cpu layout in memory when a model is loaded for decoding."""

import numpy as np
import psutil
import pytest

from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.native.operands import Weight
from mxtile.recipes.quantize import quantize
from mxtile.runtime import interleaving, model
from mxtile.runtime.model import Model
from tests.tiny_models import write_checkpoint


def opened(path, backend, **options):
    return Model.load(path).open(backend, Limits(40, 24, 2), **options)


def layouts(context):
    return {weight.name: weight.layout.name for weight in context.sequences.program.operands(Weight)}


@pytest.fixture(scope="module", params=["mxfp6", "nvfp4", "mxfp4", "mxfp8"])
def tiled(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("in"), "granitemoe", tie_word_embeddings=False)
    return quantize(str(folder), folder / "a.gguf", recipe=request.param, calibration="none").output


def test_the_logits_are_the_same_bits(cpu, tiled, monkeypatch):
    monkeypatch.setattr(interleaving, "UNITS_AT_ONCE", 11)
    with opened(tiled, cpu) as mapped, opened(tiled, cpu, interleave=True) as copied:
        changed = {name for name, layout in layouts(copied).items() if layout != layouts(mapped)[name]}
        assert changed == {name for name, layout in layouts(mapped).items() if layout == "tile"} - {"token_embd.weight"}
        assert "blk.0.ffn_down_exps.weight" in changed
        for tokens in (range(20), [7], [8, 9, 10], [3]):
            np.testing.assert_array_equal(copied.extend_each(list(tokens)), mapped.extend_each(list(tokens)))


def test_the_file_stays_mapped_if_memory_is_short(tiny_gguf, monkeypatch):
    monkeypatch.setattr(interleaving, "memory_bytes", lambda: tiny_gguf.stat().st_size)
    with opened(tiny_gguf, select_backend(cpu=True), interleave=True) as context:
        assert "cpu" not in layouts(context).values()


@pytest.mark.skipif(not psutil.LINUX, reason="reads the resident size of a mapping")
def test_the_copies_take_the_place_of_the_mapped_pages(tmp_path):
    folder = write_checkpoint(tmp_path, hidden_size=256, intermediate_size=4096)
    path = quantize(str(folder), tmp_path / "a.gguf", calibration="none").output
    with opened(path, select_backend(cpu=True), interleave=True) as context:
        context.extend([1, 2, 3])
        resident = sum(part.rss for part in psutil.Process().memory_maps() if part.path == str(path))
        assert resident < 0.3 * path.stat().st_size


@pytest.mark.parametrize(("tokens", "converts"), [(32, False), (33, True)])
def test_run_converts_unless_the_reply_is_short(mxtile, tiny_gguf, monkeypatch, tokens, converts):
    calls = []
    monkeypatch.setattr(model, "interleave_tiles", lambda file, *rest: calls.append(file) or file)
    assert mxtile("run", tiny_gguf, "-p", "the dog", "-n", tokens, "--json").json()["tokens"]
    assert bool(calls) == converts


def test_a_models_engines_share_one_copy(tiny_gguf):
    loaded, backend = Model.load(tiny_gguf), select_backend(cpu=True)
    with (
        loaded.open(backend, Limits(8), interleave=True) as one,
        loaded.open(backend, Limits(9), interleave=True) as two,
    ):
        first, second = (context.sequences.program.operands(Weight)[-1] for context in (one, two))
        assert first.layout.name == "cpu" and np.shares_memory(first.data, second.data)
