import errno
import os
import sys

import pytest

from mxtile.system.errors import MxtileError
from mxtile.system.output_file import atomic_output, check_output, scratch_file


def write(path, data=b"new", *, force=False, inputs=()):
    with atomic_output(path, len(data), force=force, inputs=inputs) as file:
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
    with pytest.raises(MxtileError, match="already exists"), atomic_output(tmp_path / "a", 1, force=False):
        (tmp_path / "a").write_bytes(b"theirs")
    assert contents(tmp_path) == {"a": b"theirs"}


def test_a_second_writer_is_refused_and_does_not_disturb_the_first(tmp_path):
    with atomic_output(tmp_path / "a", 5, force=True) as file:
        file.write(b"first")
        file.flush()
        with pytest.raises(MxtileError, match="another run"):
            write(tmp_path / "a", force=True)
        assert not (tmp_path / "a").exists()
    assert contents(tmp_path) == {"a": b"first"}


def test_a_file_system_may_have_no_locks(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("filelock.lock_descriptor", refuse)
    write(tmp_path / "a")
    assert contents(tmp_path) == {"a": b"new"}


def test_what_a_killed_run_left_is_cleared(tmp_path):
    (tmp_path / ".a.partial").write_bytes(b"a longer remnant")
    write(tmp_path / "a")
    assert contents(tmp_path) == {"a": b"new"}


def test_a_full_disk_is_named_before_or_during_the_work(tmp_path):
    with pytest.raises(MxtileError, match="MB free"), atomic_output(tmp_path / "a", 1 << 62, force=False):
        pytest.fail("the work started")
    with pytest.raises(MxtileError, match="No space left"), atomic_output(tmp_path / "a", 1, force=False):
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


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o664])
@pytest.mark.posix
def test_a_replaced_file_keeps_its_mode_and_is_private_meanwhile(tmp_path, mode):
    write(path := tmp_path / "a", b"old")
    path.chmod(mode)
    os.utime(path, (1, 1))
    (tmp_path / ".a.partial").touch(0o644)
    with atomic_output(path, 3, force=True) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600
        file.write(b"new")
    assert (path.stat().st_mode & 0o777, contents(tmp_path)) == (mode, {"a": b"new"})
    assert path.stat().st_mtime > 1


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner(tmp_path):
    write(path := tmp_path / "a", b"old")
    os.chown(path, 1234, 5678)
    write(path, force=True)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_the_file_that_it_names_is_written(tmp_path, exists):
    (store := tmp_path / "store").mkdir()
    if exists:
        write(store / "real", b"old")
    (tmp_path / "inner").symlink_to("store/real")
    (link := tmp_path / "link").symlink_to("inner")
    with pytest.raises(MxtileError, match="--force"):
        write(link)
    write(link, force=True)
    assert (str(link.readlink()), contents(store)) == ("inner", {"real": b"new"})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["inner", "link", "store"]


def test_a_loop_of_links_is_refused(tmp_path):
    (link := tmp_path / "a").symlink_to("a")
    with pytest.raises(MxtileError, match="symbolic links"):
        write(link, force=True)
    assert link.is_symlink()


@pytest.mark.posix
def test_a_scratch_file_gives_its_room_back_though_it_is_still_open(tmp_path):
    with scratch_file(tmp_path / "a", 0) as file:
        file.write(b"abc")
        other = os.dup(file.fileno())
    with os.fdopen(other, "rb") as still_open:
        assert os.fstat(still_open.fileno()).st_size == 0
