"""`quantize --split-max-size`."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from mxtile.formats.gguf import writer
from mxtile.formats.gguf.reader import open_gguf
from tests.tiny_models import write_checkpoint
from tests.tiny_tokenizer import CORPUS


@pytest.fixture
def line(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "quantize", write_checkpoint(tmp_path_factory.mktemp("in"), "granitemoe"), "--calibration", "none"


def files():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("layout", ["tile", "ggml"])
def test_the_parts_keep_to_the_limit_and_hold_the_whole_file(mxtile, line, layout):
    split = (*line, "--layout", layout, "-o", "m.gguf", "--split-max-size", "150kB", "--json")
    planned, report = mxtile(*split, "--dry-run").json(), mxtile(*split).json()
    count, sizes = len(files()), [Path(name).stat().st_size for name in files()]
    assert count > 2 and files() == [f"m-{number + 1:05}-of-{count:05}.gguf" for number in range(count)]
    assert report["parts"] == planned["parts"] == files() and report["output"] == files()[0]
    assert max(sizes) <= 150_000 and sum(sizes) == report["bytes"] and "ollama" not in report["loads_in"]
    for number, name in enumerate(files()):
        fields = gguf.GGUFReader(name).fields if layout == "ggml" else None
        assert not fields or [fields[f"split.{key}"].contents() for key in ("no", "count")] == [number, count]
    assert mxtile("inspect", files()[-1], "--verify", "--json").json()["verify"]["checksum"] == "match"
    assert mxtile(*line, "--layout", layout, "-o", "whole.gguf").status == 0
    assert mxtile("repack", report["output"], "--layout", layout, "-o", "joined.gguf").status == 0
    assert Path("joined.gguf").read_bytes() == Path("whole.gguf").read_bytes()
    Path("text").write_text(CORPUS)
    scores = mxtile("eval", *report["parts"], "whole.gguf", "-f", "text", "-c", 32, "--json").json()["results"]
    assert len(scores) == 2 and scores[0]["ppl"] == scores[1]["ppl"]


def test_any_limit_is_kept_unless_one_item_exceeds_it(tiny_gguf):
    model = open_gguf(tiny_gguf)
    tensors = list(model.tensors.values())
    for limit in np.random.default_rng(0).integers(1, tiny_gguf.stat().st_size, 100).tolist():
        first, *others = parts = writer.gguf_parts(model.metadata, tensors, limit)
        assert [tensor for part in parts for tensor in part.tensors] == tensors
        assert first.size <= limit or not first.tensors
        assert all(part.tensors and (part.size <= limit or len(part.tensors) == 1) for part in others)


def test_a_file_that_fits_is_not_split_and_a_tensor_that_does_not_is_named(mxtile, line):
    assert mxtile(*line, "-o", "m.gguf", "--split-max-size", "1GB").status == 0 and files() == ["m.gguf"]
    assert "token_embd.weight alone takes" in mxtile(*line, "-o", "n.gguf", "--split-max-size", "20kB").err


def test_a_size_counts_all_the_parts(mxtile, line):
    size = mxtile(*line, "--dry-run", "--json").json()["bytes"] * 9 // 10
    assert mxtile(*line, "--size", size, "--split-max-size", "40kB").status == 0
    assert 0.99 * size <= sum(Path(name).stat().st_size for name in files()) <= size


def test_nothing_is_replaced_unasked_and_a_failure_leaves_no_part(mxtile, line, monkeypatch):
    split = (*line, "-o", "m.gguf", "--split-max-size", "150kB")
    for name in ("m-00002-of-00009.gguf", "m.gguf"):
        Path(name).write_text("mine")
        assert "already exists" in mxtile(*split).err
    with monkeypatch.context() as patch:
        patch.setattr("mxtile.recipes.destination.sync", lambda file: (_ for _ in ()).throw(OSError(28, "full")))
        assert mxtile(*split, "--force").status == 1 and files() == ["m-00002-of-00009.gguf", "m.gguf"]
    assert "m.gguf is an earlier file" in mxtile(*split, "--force").err and Path("m.gguf").read_text() == "mine"
