"""A model file that changes under the command that has mapped it."""

import os
import shutil
from pathlib import Path

import pytest

from tests.faults.processes import Process, contents, on_linux, slow

OPENED, PROMPT_READ = "mxtile.formats.gguf.reader:_open_part", "mxtile.runtime.generation.sampling:require_finite"


@pytest.fixture
def path(tiny_gguf, tmp_path):
    return Path(shutil.copy(tiny_gguf, tmp_path))


def replying(path):
    return Process("run", path, "-p", "hi", "-n", 20, "--temp", 0, "-t", 2, "--json", pause=PROMPT_READ)


@on_linux
def test_cut_short_during_a_reply(path):
    with replying(path) as process:
        os.truncate(path, 0)
        status, out, err = process.resume()
    assert (status, out) == (1, "") and f"error: {path} has been cut short while in use" in err


@slow
@on_linux
@pytest.mark.parametrize("command", ["repack", "inspect"])
def test_cut_short_while_python_reads_it(path, tmp_path, command):
    options = ["--verify"] if command == "inspect" else ["-o", tmp_path / "a.gguf", "--layout", "cpu"]
    pause = OPENED if command == "inspect" else "mxtile.system.output_file:_check_room"
    with Process(command, path, *options, pause=pause) as process:
        os.truncate(path, 0)
        status, _, err = process.resume()
    assert (status, contents(tmp_path)) == (1, {path.name: b""}) and f"{path} has been cut short while in use" in err


@slow
def test_overwritten_during_a_reply(path):
    with replying(path) as process, path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(1000))
        file.flush()
        os.utime(path, (1, 1))
        status, _, err = process.resume()
    assert (status, err.splitlines()[-1]) == (1, f"error: {path} has changed while in use. Run the command again")


@slow
def test_replaced_as_force_does_it_the_reply_goes_on(path, tmp_path):
    with replying(path) as process:
        (tmp_path / "new").write_bytes(b"another")
        (tmp_path / "new").replace(path)
        assert process.resume()[0] == 0
