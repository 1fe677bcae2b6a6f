"""The room of large files comes back, and the command is never the one that waits for it in the kernel."""

import io
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from mxtile.recipes.quantize import quantize
from mxtile.system import freeing
from mxtile.system.freeing import SLOW_TO_FREE, free_in_child, truncate_in_steps
from mxtile.system.output_file import atomic_output, scratch_file
from mxtile.system.temporary_files import remove
from tests.faults.processes import PATIENCE_SECONDS, Process, contents, on_linux

HOLDING = """
import os, sys
from pathlib import Path
from mxtile.cli import signals
from mxtile.system import temporary_files
from mxtile.system import output_file

signals.GRACE_SECONDS = 1e6
signals.install()
output, size = Path(sys.argv[1]), int(sys.argv[2])
try:
    with output_file.atomic_output(output, 0, force=True) as named, output_file.scratch_file(output, 0) as nameless:
        with temporary_files.workspace(output.parent, "work") as folder, (folder / "inner").open("wb") as inner:
            for file in (named, nameless, inner):
                file.truncate(size)
            os.kill(os.getpid(), 2)
except KeyboardInterrupt:
    print("unwound", flush=True)
    input()
"""


def removed_but_open(folder):
    """The process that has each such file of the folder open, by the file's inode."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for link in (process / "fd").iterdir():
                with suppress(OSError):
                    if (name := str(link.readlink())).startswith(str(folder)) and "(deleted)" in name:
                        found[link.stat().st_ino] = int(process.name)
    return found


def sparse(path, size=SLOW_TO_FREE):
    with path.open("wb") as file:
        file.truncate(size)
    return path


@pytest.fixture
def waits(monkeypatch, tmp_path):
    """What the folder holds each time that a holder is waited for."""
    seen, wait = [], os.waitpid

    def waitpid(*arguments):
        seen.append(sorted(path.name for path in tmp_path.iterdir()))
        return wait(*arguments)

    monkeypatch.setattr(os, "waitpid", waitpid)
    return seen


@on_linux
@pytest.mark.parametrize(("size", "held"), [(SLOW_TO_FREE, 3), (SLOW_TO_FREE - 1, 0)])
def test_after_a_signal_another_process_has_the_large_temporary_files(tmp_path, size, held):
    with Process(tmp_path / "a.gguf", size, script=HOLDING, stdin=subprocess.PIPE) as process:
        assert process.popen.stdout.readline() == "unwound\n"
        holders = removed_but_open(tmp_path)
        assert (len(holders), contents(tmp_path)) == (held, {}) and process.popen.pid not in holders.values()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while removed_but_open(tmp_path):
        assert time.monotonic() < deadline


@on_linux
def test_a_removed_file_is_held_elsewhere_until_the_block_ends(tmp_path):
    before = set(Path("/proc/self/fd").iterdir())
    with free_in_child(path := sparse(tmp_path / "a"), tmp_path / "missing"):
        path.unlink()
        (holder,) = removed_but_open(tmp_path).values()
    assert holder != os.getpid() and not Path(f"/proc/{holder}").exists()
    assert set(Path("/proc/self/fd").iterdir()) == before


@pytest.mark.parametrize(("size", "count"), [(SLOW_TO_FREE, 1), (SLOW_TO_FREE - 1, 0)])
def test_replaced_and_removed_files_are_freed_aside(tmp_path, waits, size, count):
    with atomic_output(path := sparse(tmp_path / "a", size), 3, force=True) as file:
        file.write(b"new")
    assert (waits, path.read_bytes()) == ([["a"]] * count, b"new")
    remove(sparse(path, size))
    assert waits == [["a"]] * count + [[]] * count


def test_files_are_still_removed_where_no_process_can_be_started(tmp_path, monkeypatch):
    monkeypatch.setattr(freeing, "_HOLDER", (str(tmp_path / "no-shell"),))
    remove(sparse(tmp_path / "a"))
    assert contents(tmp_path) == {}


def test_a_file_is_cut_down_in_steps(tmp_path):
    sizes = []

    class Watched(io.FileIO):
        def truncate(self, size):
            sizes.append(super().truncate(size))

    with Watched(sparse(tmp_path / "a", 3 * SLOW_TO_FREE + 1), "r+") as file:
        truncate_in_steps(file, 5)
    assert sizes == [2 * SLOW_TO_FREE + 1, SLOW_TO_FREE + 1, 5]


def test_a_scratch_file_gives_its_room_back_though_it_is_still_open(tmp_path):
    with scratch_file(tmp_path / "a", 0) as file:
        file.write(b"abc")
        other = os.dup(file.fileno())
    with os.fdopen(other, "rb") as still_open:
        assert os.fstat(still_open.fileno()).st_size == 0


def test_the_output_has_its_name_before_the_wait_for_the_saved_work(tiny_gguf, tmp_path, waits):
    """Or Ctrl-C during that wait would lose both."""

    def enlarge(done, total, step):
        if done == total:
            os.truncate(tmp_path / ".a.gguf.resume" / "results", SLOW_TO_FREE)

    quantize(str(tiny_gguf.parent / "llama"), tmp_path / "a.gguf", calibration_tokens=256, progress=enlarge)
    assert waits[-1] == ["a.gguf"]
