"""The disk's room is checked before the work, against what the work then really takes."""

import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from mxtile.formats.checkpoint.safetensors_file import StoredTensor
from mxtile.recipes.calibration.saved import SavedWork
from mxtile.recipes.planning.disk_estimate import peak_disk_bytes
from mxtile.recipes.planning.job import Request, prepare
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack import layout_conversion
from mxtile.system.errors import MxtileError
from tests.faults.processes import bound_by_permissions, run
from tests.tiny_models import write_checkpoint

PLAIN = {"calibration": "none"}
CALIBRATED = {"calibration": "self", "calibration_tokens": 128}


@pytest.fixture(scope="module")
def source(tmp_path_factory, one_tokenizer):
    return str(write_checkpoint(tmp_path_factory.mktemp("in"), "granitemoe", max_position_embeddings=32))


def with_free_bytes(monkeypatch, free):
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


def taken(folder):
    """By the files in it, those without a name included."""
    sizes = {path.stat().st_ino: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().is_relative_to(folder):
                sizes[link.stat().st_ino] = link.stat().st_size
    return sum(sizes.values())


@pytest.mark.skipif(sys.platform != "linux", reason="nameless files cannot be seen here")
@pytest.mark.parametrize(
    "options",
    [
        PLAIN,
        PLAIN | {"layout": "ggml"},
        CALIBRATED,
        CALIBRATED | {"bpw": 8, "layout": "ggml"},
        CALIBRATED | {"recipe": "stock", "bpw": 8},
    ],
)
def test_the_estimate_holds_all_that_is_on_the_disk_at_once(source, tmp_path, monkeypatch, options):
    needed, seen, sync = peak_disk_bytes([prepare(Request(source, tmp_path / "m.gguf", **options))]), [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (seen.append(taken(tmp_path)), sync(file)))
    monkeypatch.setattr("mxtile.recipes.repack.repacking._report", lambda *_: seen.append(taken(tmp_path)) or {})
    quantize(source, tmp_path / "m.gguf", **options)
    assert (0.55 if "calibration_tokens" in options else 0.95) * needed < max(seen) <= needed


@pytest.mark.parametrize("flags", [["--layout", "ggml"], [], ["--bpw", 6]])
def test_quantize_reads_no_weight_if_only_the_output_would_fit(mxtile, source, tmp_path, monkeypatch, flags):
    line = ("quantize", source, *flags, "-o", tmp_path / "m.gguf")
    with_free_bytes(monkeypatch, mxtile(*line, "--dry-run", "--json").json()["bytes"] + 10_000)
    monkeypatch.setattr(StoredTensor, "entries", lambda *_: pytest.fail("the work began"))
    outcome = mxtile(*line)
    assert outcome.status == 1 and re.search(r"m.gguf needs [\d.]+ MB, and its disk has [\d.]+ MB free", outcome.err)
    assert not list(tmp_path.iterdir())


def test_repack_scans_nothing_if_its_output_would_not_fit(mxtile, tiny_gguf, tmp_path, monkeypatch):
    with_free_bytes(monkeypatch, tiny_gguf.stat().st_size)
    monkeypatch.setattr(layout_conversion, "long_slices", lambda *_: pytest.fail("the work began"))
    outcome = mxtile("repack", tiny_gguf, "--layout", "ggml", "-o", tmp_path / "m.gguf")
    assert outcome.status == 1 and "MB free" in outcome.err and not list(tmp_path.iterdir())


@pytest.mark.posix
def test_a_disk_that_fills_up_loses_no_finished_step_and_that_counts_as_room(source, tmp_path, monkeypatch):
    request, finish = Request(source, tmp_path / "m.gguf", **CALIBRATED), SavedWork.finish_step
    at_first = peak_disk_bytes([prepare(request)])

    def finish_and_fill(*arguments):
        finish(*arguments)
        monkeypatch.setattr(os, "pwrite", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left on device")))

    monkeypatch.setattr(SavedWork, "finish_step", finish_and_fill)
    with pytest.raises(MxtileError, match=r"cannot write .*m.gguf: No space left"):
        quantize(source, request.output, **CALIBRATED)
    saved = sum(path.stat().st_size for path in (tmp_path / ".m.gguf.resume").iterdir())
    assert saved and peak_disk_bytes([prepare(request)]) == at_first - saved


@pytest.mark.oracle
def test_a_read_only_source_folder_is_only_read(source, tiny_gguf, tmp_path):
    folder, prefix = shutil.copytree(source, tmp_path / "in"), bound_by_permissions()
    shutil.copy(tiny_gguf, folder / "a.gguf")
    for path in [*folder.iterdir(), folder]:
        path.chmod(0o555)
    lines = [
        ("quantize", ".", "--layout", "ggml", "--calibration", "self", "--calibration-tokens", 128, "-o", "../m.gguf"),
        ("repack", "a.gguf", "--layout", "cpu", "-o", "../r.gguf"),
        ("quantize", ".", "--calibration", "none"),
    ]
    statuses, _, errs = zip(*(run(*line, prefix=prefix, cwd=folder) for line in lines), strict=True)
    folder.chmod(0o755)
    assert statuses == (0, 0, 1) and "its folder is read-only. Choose another place with -o" in errs[2], errs
