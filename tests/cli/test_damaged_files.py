"""A GGUF is compared with its checksums before it is used, and only once while it stays the same."""

import os
import shutil

import pytest

from mxtile.formats.gguf import checked_files, checksums
from mxtile.formats.gguf.reader import open_gguf
from mxtile.system import change_stamps
from tests.gguf_edits import without_checksums
from tests.tiny_tokenizer import CORPUS

RUN = ("-p", "hello", "-n", 1)
SCORE = ("--text", "text", "-c", 32, "--chunks", 1)


@pytest.fixture
def copy(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checked_files, "cache_root", lambda: tmp_path / "cache")
    monkeypatch.setattr(checked_files, "is_past_last_tick", lambda stats: True)
    (tmp_path / "text").write_text(CORPUS)
    return shutil.copy(tiny_gguf, tmp_path / "copy.gguf")


@pytest.fixture
def summed(monkeypatch):
    names, checksum = [], checksums._tensor_checksum
    monkeypatch.setattr(checksums, "_tensor_checksum", lambda tensor: names.append(tensor.name) or checksum(tensor))
    return names


def zero_the_end(path):
    """In place, and with the modification time put back."""
    before, stamps = path.stat(), change_stamps.change_stamps([path], set())
    while change_stamps.change_stamps([path], set()) == stamps:
        with path.open("r+b") as file:
            file.seek(-2048, os.SEEK_END)
            file.write(bytes(2048))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "line",
    [
        lambda bad, good: ("run", bad, *RUN),
        lambda bad, good: ("run", good, *RUN, "--spec", bad),
        lambda bad, good: ("bench", bad, "-p", 0, "-n", 1, "-r", 1, "--no-check"),
        lambda bad, good: ("eval", good, bad, *SCORE),
        lambda bad, good: ("eval", good, *SCORE, "--reference", bad),
    ],
    ids=["run", "draft", "bench", "eval", "reference"],
)
def test_damage_after_a_passed_check_is_refused(mxtile, copy, tiny_gguf, line):
    assert mxtile("run", copy, *RUN).status == 0
    zero_the_end(copy)
    status, out, err = mxtile(*line(copy, tiny_gguf))
    assert (status, out) == (1, "") and f"{copy} is damaged: tensor" in err


def test_an_unchanged_file_is_read_once_under_any_of_its_names(mxtile, copy, summed):
    copy.with_name("link.gguf").symlink_to(copy)
    for name in (copy, copy, "link.gguf"):
        assert mxtile("run", name, *RUN).status == 0
    assert sorted(summed) == sorted(open_gguf(copy).tensors)


def test_a_file_that_changed_a_moment_ago_is_not_remembered(monkeypatch):
    monkeypatch.setattr(change_stamps.time, "time_ns", lambda: 100_500_000_000)
    settled = {
        t: change_stamps.is_past_last_tick([(t,)]) for t in (100_499_000_000, 100_400_000_000, 10**11, 97 * 10**9)
    }
    assert list(settled.values()) == [False, True, False, True]


def test_without_a_writable_cache_the_file_is_checked_each_time(mxtile, copy, summed):
    copy.with_name("cache").touch()
    assert [mxtile("run", copy, *RUN).status for _ in range(2)] == [0, 0]
    assert len(summed) == 2 * len(open_gguf(copy).tensors)


def test_damage_that_verify_finds_cancels_the_record(mxtile, copy, monkeypatch):
    monkeypatch.setattr(checked_files, "change_stamps", lambda *_: [(1,)])  # A failing disk changes no times.
    assert mxtile("run", copy, *RUN).status == 0
    zero_the_end(copy)
    assert mxtile("inspect", copy, "--verify").status == 1
    assert "does not match its checksum" in mxtile("run", copy, *RUN).err


def test_a_damaged_list_of_tensors_is_refused(mxtile, copy):
    copy.write_bytes(copy.read_bytes().replace(b"blk.1.attn_q", b"blk.1.attn_x"))
    assert "its list of tensors has changed" in mxtile("run", copy, *RUN).err


def test_a_file_without_checksums_is_not_read(mxtile, copy, summed):
    assert mxtile("run", without_checksums(copy), *RUN).status == 0
    assert not summed
