import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from cffi.recompiler import Recompiler

from mxtile.native import build
from mxtile.native.library import LIBRARY_FILE, library_artifact, load
from mxtile.system.errors import MxtileError


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Makes a library whose one function returns a given expression, with an empty cache."""
    monkeypatch.setenv("MXTILE_CACHE", str(tmp_path / "cäche [1]"))
    api, source = tmp_path / "answer.h", tmp_path / "answer.c"
    api.write_text("#pragma GCC visibility push(default)\nint answer(void);\n#pragma GCC visibility pop\n")

    def artifact(expression):
        source.write_text(f'#include "answer.h"\nint answer(void) {{ return {expression}; }}\n')
        return library_artifact("answer", api, [source])

    return artifact


def entries():
    return sorted(path.name for path in build.cache_root().glob("*-*") if path != build._workspace(path.parent))


def test_builds_once_without_a_system_compiler_and_again_when_the_source_changes(answer, caplog, monkeypatch):
    monkeypatch.setenv("PATH", "")
    caplog.set_level(logging.INFO)
    assert [load(answer(value)).lib.answer() for value in (42, 42, 43, 42)] == [42, 42, 43, 42]
    assert caplog.text.count("Compiling the answer kernels") == 2


def test_a_damaged_entry_is_built_again(answer):
    library = answer(7).get() / LIBRARY_FILE
    library.write_bytes(library.read_bytes()[:500])
    assert answer(7).cached() is None
    assert load(answer(7)).lib.answer() == 7
    assert len(entries()) == 1


def test_processes_that_start_at_once_all_succeed(answer, tmp_path):
    answer(5)
    script = (
        "import pathlib, sys; from mxtile.native.library import library_artifact, load; p = pathlib.Path(sys.argv[1]);"
        "sys.exit(load(library_artifact('answer', p / 'answer.h', [p / 'answer.c'])).lib.answer())"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script, tmp_path]) for _ in range(3)]
    assert [process.wait() for process in processes] == [5, 5, 5]
    assert len(entries()) == 1


def test_threads_that_start_at_once_all_succeed_in_one_workspace(answer):
    together = threading.Barrier(8)

    def make(folder):
        together.wait(60)
        (folder / "result").write_text("whole")

    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(build.Artifact.get, [build.Artifact(name, [], [], make) for name in "ab" * 4]))
    assert [(folder / "result").read_text() for folder in folders] == ["whole"] * 8
    assert [name[:2] for name in entries()] == ["a-", "b-"]


def test_a_mended_entry_is_not_taken_for_the_damaged_one(answer, monkeypatch):
    """The first thread has found it damaged, and is held up while a second one could mend it."""
    artifact = build.Artifact("a", [], [], lambda folder: (folder / "result").write_text("whole"))
    (result := artifact.get() / "result").write_text("damaged")
    rename, second = Path.rename, []

    def slow_rename(path, target):
        if target.name == "damaged" and not second:
            second.append(None)
            second[0] = pool.submit(lambda: (artifact.get() / "result").stat().st_ino)
            wait(second, 0.2)
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", slow_rename)
    with ThreadPoolExecutor(1) as pool:
        artifact.get()
    assert (result.read_text(), result.stat().st_ino) == ("whole", second[0].result())


def test_building_leaves_standard_output_to_other_threads(answer, monkeypatch, capsys):
    write = Recompiler.write_source_to_f
    monkeypatch.setattr(Recompiler, "write_source_to_f", lambda *arguments: (print("a result"), write(*arguments)))
    answer(3).get()
    assert capsys.readouterr().out == "a result\n"


def test_a_filled_cache_needs_no_zig(answer, monkeypatch):
    answer(1).get()
    monkeypatch.setattr(build, "zig_version", lambda: None)
    assert load(answer(1)).lib.answer() == 1
    with pytest.raises(MxtileError, match="install ziglang"):
        answer(2).get()


def test_a_failed_build_says_why_and_leaves_nothing(answer):
    with pytest.raises(MxtileError, match="undeclared identifier 'nonsense'"):
        answer("nonsense").get()
    assert entries() == []
    assert {path.name for path in build._workspace(build.cache_root()).iterdir()} == {"owner", "zig"}


def test_a_cache_that_cannot_be_written_is_explained(answer, tmp_path, monkeypatch):
    monkeypatch.setenv("MXTILE_CACHE", str(tmp_path / "answer.h" / "below a file"))
    with pytest.raises(MxtileError, match="Set MXTILE_CACHE"):
        answer(1).get()


@pytest.mark.posix
def test_a_user_without_a_home_is_told_what_to_set(monkeypatch):
    for name in ("MXTILE_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with pytest.raises(MxtileError, match="no home folder"):
        build.cache_root()
