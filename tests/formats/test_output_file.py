import errno
import os

import pytest

from mxtile.formats.errors import MxtileError
from mxtile.formats.output_file import check_output, whole_file


def write(path, data=b"new", *, force=False, inputs=()):
    with whole_file(path, len(data), force=force, inputs=inputs) as file:
        file.write(data)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_existing_file_is_replaced_only_with_force(tmp_path):
    write(tmp_path / "a", b"old")
    with pytest.raises(MxtileError, match="--force"):
        write(tmp_path / "a")
    assert contents(tmp_path) == {"a": b"old"}
    write(tmp_path / "a", force=True)
    assert contents(tmp_path) == {"a": b"new"}


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(MxtileError, match="already exists"), whole_file(tmp_path / "a", 1, force=False):
        (tmp_path / "a").write_bytes(b"theirs")
    assert contents(tmp_path) == {"a": b"theirs"}


def test_a_second_writer_is_refused_and_does_not_disturb_the_first(tmp_path):
    with whole_file(tmp_path / "a", 5, force=True) as file:
        file.write(b"first")
        file.flush()
        with pytest.raises(MxtileError, match="another run"):
            write(tmp_path / "a", force=True)
        assert not (tmp_path / "a").exists()
    assert contents(tmp_path) == {"a": b"first"}


def test_what_a_killed_run_left_is_cleared(tmp_path):
    (tmp_path / ".a.partial").write_bytes(b"a longer remnant")
    write(tmp_path / "a")
    assert contents(tmp_path) == {"a": b"new"}


def test_a_full_disk_is_named_before_or_during_the_work(tmp_path):
    with pytest.raises(MxtileError, match="MB free"), whole_file(tmp_path / "a", 1 << 62, force=False):
        pytest.fail("the work started")
    with pytest.raises(MxtileError, match="No space left"), whole_file(tmp_path / "a", 1, force=False):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert contents(tmp_path) == {}


def test_places_that_cannot_be_outputs(tmp_path):
    write(tmp_path / "input", b"old")
    (tmp_path / "link").symlink_to("input")
    for name, cause in {"link": "input files", "absent/a": "no folder", ".": "not a regular file"}.items():
        with pytest.raises(MxtileError, match=cause):
            write(tmp_path / name, force=True, inputs=[tmp_path / "input"])
    assert contents(tmp_path) == {"input": b"old", "link": b"old"}


def test_a_read_only_folder_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)  # Permissions do not bind root.
    with pytest.raises(MxtileError, match=r"folder is read-only.*--plot"):
        check_output(tmp_path / "a", force=True, flag="--plot")
