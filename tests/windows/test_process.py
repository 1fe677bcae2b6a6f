"""The real program on Windows: its console's keys, its children, files that are in use, pipes and paths."""

import ctypes
import json
import msvcrt
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from mxtile.system.direct_reader import SECTOR, Version, open_uncached
from mxtile.system.file_io import read_at
from mxtile.system.mapping import reserve_zeroed
from mxtile.system.windows.console import CTRL_BREAK, CTRL_C
from tests.conftest import Outcome

PATIENCE_SECONDS = 300
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
PAUSING = """
import ctypes, importlib, os, sys, threading, time
from mxtile.cli.main import main

kernel32 = ctypes.windll.kernel32
module, name = sys.argv.pop(1).split(":")
owner = importlib.import_module(module)
original = getattr(owner, name)


def pausing(*arguments, **options):
    setattr(owner, name, original)
    result = original(*arguments, **options)
    os.write(1, b"%d\\n" % os.getpid())
    exec(sys.stdin.readline())
    return result


kernel32.SetConsoleCtrlHandler(None, False)  # The tests may have been started with Ctrl-C ignored.
setattr(owner, name, pausing)
main()
"""
WRITING = "mxtile.system.output_file:sync"


def press(key):
    """A console delivers a key by starting a thread at CtrlRoutine. Wine's can be asked to do that only for Ctrl-C."""
    if key == CTRL_C:
        return "kernel32.GenerateConsoleCtrlEvent(0, 0)"
    return f"kernel32.CreateThread(None, 0, kernel32.CtrlRoutine, {key}, 0, None)"


def start(*arguments, **options):
    """In a console of its own, so that its keys do not reach the tests."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, creationflags=subprocess.CREATE_NO_WINDOW, **PIPES, **options)


def finish(process, given=""):
    out, err = process.communicate(given.encode(), PATIENCE_SECONDS)
    return Outcome(process.returncode, out.decode(), err.decode())


def run(*arguments, given="", **options):
    with start("-m", "mxtile.cli", *arguments, **options) as process:
        return finish(process, given)


@contextmanager
def paused(place, *arguments):
    """The program after its first call of `place`. It waits for a line of Python, which it runs before it goes on."""
    with start("-c", PAUSING, place, *arguments) as process:
        try:
            line = process.stdout.readline()
            assert line, finish(process)
            process.itself = psutil.Process(int(line))  # A virtual environment's python.exe only starts the real one.
            yield process
        finally:
            process.kill()


@pytest.fixture
def old(tmp_path):
    (tmp_path / "out.gguf").write_bytes(b"old")
    return tmp_path / "out.gguf"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("wait", ["time.sleep(100)", "kernel32.Sleep(100000)"], ids=["Python", "C"])
@pytest.mark.parametrize(("key", "status", "word"), [(CTRL_C, 130, "interrupted"), (CTRL_BREAK, 143, "terminated")])
def test_a_key_ends_the_command_and_leaves_the_old_file(tiny_gguf, old, key, status, word, wait):
    with paused(WRITING, "repack", tiny_gguf, "-o", old, "--force") as process:
        found = finish(process, f"{press(key)}; {wait}\n")
    assert (found.status, found.err.split()[-1:]) == (status, [word])
    assert contents(old.parent) == {old.name: b"old"}


def test_ctrl_break_drains_the_server(tiny_gguf, tmp_path):
    with paused("mxtile.system.signals:install", "serve", tiny_gguf, "--port", 0, "--json") as process:
        later = f"while not os.path.exists({str(tmp_path / 'now')!r}): time.sleep(0.01)\n{press(CTRL_BREAK)}"
        process.stdin.write(f"threading.Thread(target=exec, args=({later!r}, globals())).start()\n".encode())
        process.stdin.flush()
        assert process.stdout.readline(), finish(process)
        (tmp_path / "now").touch()
        assert finish(process).status == 0


def test_the_next_run_clears_what_a_killed_one_left(tiny_gguf, old):
    with paused(WRITING, "repack", tiny_gguf, "-o", old, "--force") as process:
        assert "another run is writing" in run("repack", tiny_gguf, "-o", old, "--force").err
        process.itself.kill()
        process.wait()
    assert old.read_bytes() == b"old" and len(contents(old.parent)) == 2
    assert run("repack", tiny_gguf, "-o", old, "--force").status == 0
    assert contents(old.parent) == {old.name: tiny_gguf.read_bytes()}


def test_children_die_with_a_killed_command(tiny_gguf):
    with paused("mxtile.system.signals:install", "backends") as process:
        line = "from mxtile.system.confinement import confined; os.write(1, b'%d\\n' % confined(os.getpid)); "
        process.stdin.write(f"{line}confined(time.sleep, 1000)\n".encode())
        process.stdin.flush()
        worker = psutil.Process(int(process.stdout.readline()))
        process.itself.kill()
        assert psutil.wait_procs([worker], PATIENCE_SECONDS) == ([worker], [])


def test_an_output_that_is_open_is_refused_before_the_work(tiny_gguf, old):
    with old.open("rb"):
        found = run("repack", tiny_gguf, "-o", old, "--force")
    assert found.status == 1 and "is open in some program" in found.err
    assert contents(old.parent) == {old.name: b"old"}


def test_the_work_is_kept_if_the_output_is_opened_meanwhile(tiny_gguf, old):
    with paused(WRITING, "repack", tiny_gguf, "-o", old, "--force") as process, old.open("rb"):
        found = finish(process, "\n")
    assert found.status == 1 and "out.new.gguf" in found.err
    assert contents(old.parent) == {old.name: b"old", "out.new.gguf": tiny_gguf.read_bytes()}


def test_a_page_that_cannot_be_read_ends_the_command_tidily(tiny_gguf, old):
    """The exception is raised by hand, on a thread that has no Python beneath it, as the engine's have not."""
    code = "ctypes.c_size_t(0xC0000006)"
    thread = f"kernel32.CreateThread(None, 0, ctypes.windll.ntdll.RtlRaiseStatus, {code}, 0, None)"
    with paused(WRITING, "repack", tiny_gguf, "-o", old, "--force") as process:
        found = finish(process, f"{thread}; time.sleep(100)\n")
    assert found.status == 1 and "its disk has failed" in found.err
    assert contents(old.parent) == {old.name: b"old"}


def test_pipes_carry_utf_8_whatever_the_code_page(mxtile, tiny_gguf):
    text, greedy = "Grüße, 東京", ("-n", 20, "--temp", 0)
    plain = {key: value for key, value in os.environ.items() if key not in ("PYTHONUTF8", "PYTHONIOENCODING")}
    wanted = mxtile("run", tiny_gguf, "-p", text, *greedy, "--json").json()
    assert run("run", tiny_gguf, *greedy, given=text, env=plain).out == wanted["text"] + "\n"
    assert "模型.gguf" in run("inspect", "模型.gguf", env=plain).err


def test_a_reader_that_leaves_ends_the_command_quietly(tiny_gguf):
    with paused("mxtile.system.signals:install", "inspect", tiny_gguf, "--tensors") as process:
        process.stdout.close()
        process.stdin.write(b"\n")
        process.stdin.close()
        assert (process.wait(PATIENCE_SECONDS), process.stderr.read()) == (141, b"")


def test_a_long_path_with_spaces_and_other_scripts(mxtile, tiny_gguf, tmp_path):
    path = tmp_path.joinpath(*["мои модели 模型 " + "x" * 50] * 5, "a model.gguf")
    Path(f"\\\\?\\{path.parent}").mkdir(parents=True)
    assert len(str(path)) > 300 and run("repack", tiny_gguf, "-o", path, "--layout", "cpu").status == 0
    reply = "-p", "hi", "-n", 8, "--temp", 0, "--json"
    assert json.loads(run("run", path, *reply).out)["tokens"] == mxtile("run", tiny_gguf, *reply).json()["tokens"]


def test_a_direct_file_is_unbuffered_and_its_last_sector_may_be_short(tmp_path):
    (path := tmp_path / "file").write_bytes(data := os.urandom(SECTOR + 5))
    with path.open("rb") as file:
        version = Version.of(path, file.fileno())
    with open_uncached(version, direct=True) as file:
        mode, status, NO_BUFFERING = ctypes.c_uint32(), (ctypes.c_size_t * 2)(), 8
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.descriptor))
        assert not ctypes.windll.ntdll.NtQueryInformationFile(handle, status, ctypes.byref(mode), 4, 16)
        assert file.is_direct and mode.value & NO_BUFFERING
        out = reserve_zeroed(SECTOR)
        assert read_at(file.descriptor, SECTOR, out) == 5 and out[:5].tobytes() == data[SECTOR:]
        assert read_at(file.descriptor, 2 * SECTOR, out) == 0
