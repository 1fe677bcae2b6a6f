"""The kernel cache under each fault. `backends` needs only the small library that detects the CPU."""

import shutil

import pytest

from mxtile.native.cpu.targets import probe_artifact
from tests.faults.processes import Process, bound_by_permissions, contents, run, slow, small_disk


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def entry(cache):
    built = probe_artifact().get()
    return shutil.copytree(built, cache / built.name)


def names(cache):
    return sorted(path.name.split("-")[0] for path in cache.iterdir())


def run_read_only(cache):
    folders = [cache, *filter(lambda path: path.is_dir(), cache.iterdir())]
    for folder in folders:
        folder.chmod(0o555)
    try:
        return run("backends", env={"MXTILE_CACHE": cache}, prefix=bound_by_permissions())
    finally:
        for folder in folders:
            folder.chmod(0o755)


def test_a_read_only_cache_serves_until_something_is_missing(cache, entry):
    assert run_read_only(cache)[::2] == (0, "")
    (entry / "library.so").write_bytes(b"")
    before = contents(cache)
    problem = (
        f"error: cannot write the kernel cache {cache}: Permission denied. Set MXTILE_CACHE to a writable folder\n"
    )
    assert run_read_only(cache) == (1, "", problem)
    assert contents(cache) == before


DAMAGE = {
    "an empty library": lambda entry: (entry / "library.so").write_bytes(b""),
    "no binding": lambda entry: (entry / "binding.py").unlink(),
    "a link to nothing": lambda entry: (shutil.rmtree(entry), entry.symlink_to("nothing")),
}


@slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again(cache, entry, damage):
    DAMAGE[damage](entry)
    status, _, err = run("backends", env={"MXTILE_CACHE": cache})
    assert status == 0 and "the cached ones are damaged" in err
    assert names(cache) == ["CPU detection", "repair.lock"] and b"mx_features" in (entry / "library.so").read_bytes()


@slow
@pytest.mark.parametrize("room", [0, 100 << 10])
def test_a_full_disk(tmp_path, room):
    with small_disk(tmp_path / "disk") as disk:
        disk.fill(leaving=room)
        status, _, err = run("backends", env={"MXTILE_CACHE": disk.place}, prefix=disk.prefix)
        assert names(disk.folder) == ["ballast"]
    assert status == 1 and f"error: cannot write the kernel cache {disk.place}: No space left on device. Make" in err


@slow
def test_two_runs_at_once_leave_each_others_work_alone(cache):
    with Process("backends", env={"MXTILE_CACHE": cache}, pause="mxtile.native.build:run_child") as first:
        assert run("backends", env={"MXTILE_CACHE": cache})[0] == 0
        assert names(cache) == ["CPU detection", "building"]
        assert first.resume()[0] == 0
    assert names(cache) == ["CPU detection"]
