"""Each command that writes a file, under each fault: the old file stays whole, and no litter outlasts the next run."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from mxtile.recipes.quantize import quantize
from mxtile.runtime.evaluation.evaluator import WORKSPACE_PREFIX
from mxtile.system import output_file
from mxtile.system.temporary_files import OWNER_FILE, workspace
from tests.faults.processes import Process, bound_by_permissions, contents, on_linux, run, slow, small_disk
from tests.tiny_tokenizer import CORPUS

OLD = b"the old file"
BEFORE_WRITING, BEFORE_RENAMING = "mxtile.system.output_file:_check_room", "os:fsync"
WRITERS = ["quantize", *(pytest.param(name, marks=pytest.mark.full) for name in ("repack", "eval", "bench"))]
ENDINGS = {signal.SIGINT: (130, "interrupted"), signal.SIGTERM: (143, "terminated"), signal.SIGHUP: (129, "hung up")}


@pytest.fixture
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text").write_text(CORPUS * 3)
    return path


@pytest.fixture
def writing(tiny_gguf, text):
    """The command line that replaces a file in a folder, and that file's name."""

    def command(writer, folder):
        name, *arguments = {
            "quantize": ("a.gguf", tiny_gguf.parent / "llama", "--calibration", "none", "-o"),
            "repack": ("a.gguf", tiny_gguf, "--layout", "cpu", "-o"),
            "eval": ("a.kld", "--reference", tiny_gguf, "--text", text, "-c", 32, "--chunks", 2, "--save-reference"),
            "bench": ("a.svg", tiny_gguf, "-p", 0, "-n", 1, "-r", 1, "--plot"),
        }[writer]
        return [writer, *arguments, folder / name, "--force", "-t", 1], name

    return command


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal(writing, tmp_path, writer, number):
    command, name = writing(writer, tmp_path)
    (tmp_path / name).write_bytes(OLD)
    with Process(*command, pause=BEFORE_RENAMING) as process:
        assert (tmp_path / f".{name}.partial").stat().st_size
        status, _, err = process.end_with(number)
    assert (status, err.splitlines()[-1]) == ENDINGS[number] and "Traceback" not in err
    assert contents(tmp_path) == {name: OLD}


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGHUP, marks=slow)], ids=lambda n: n.name)
def test_a_signal_while_native_code_does_not_return(writing, tmp_path, number):
    command, name = writing("repack", tmp_path)
    (tmp_path / name).write_bytes(OLD)
    with Process(*command, pause=f"{BEFORE_RENAMING}!") as process:
        status, out, err = process.end_with(number)
    assert (status, err.splitlines()[-1], out) == (*ENDINGS[number], "")
    assert contents(tmp_path) == {name: OLD}


@slow
def test_nohup_is_respected(writing, tmp_path):
    command, name = writing("repack", tmp_path)
    with Process(*command, pause=BEFORE_RENAMING, ignored=[signal.SIGHUP]) as process:
        process.popen.send_signal(signal.SIGHUP)
        assert process.resume()[0] == 0
    assert list(contents(tmp_path)) == [name]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_second_run_is_refused_until_the_first_is_killed(mxtile, writing, tmp_path, writer):
    command, name = writing(writer, tmp_path)
    (tmp_path / name).write_bytes(OLD)
    with Process(*command, pause=BEFORE_RENAMING) as first:
        before = contents(tmp_path)
        status, _, err = mxtile(*command)
        assert status == 1 and f"error: another run is writing {tmp_path / name}. Wait for it" in err
        assert first.end_with(signal.SIGKILL)[0] == -signal.SIGKILL
    assert contents(tmp_path) == before and before.keys() == {name, f".{name}.partial"} and before[name] == OLD
    assert mxtile(*command).status == 0
    assert list(contents(tmp_path)) == [name] and (tmp_path / name).read_bytes() != OLD


@slow
def test_the_first_of_two_runs_is_undisturbed(writing, tiny_gguf, tmp_path):
    command, name = writing("quantize", tmp_path)
    with Process(*command, pause=BEFORE_RENAMING) as first:
        status, _, err = run(*command)
        assert status == 1 and "another run" in err
        assert first.resume()[0] == 0
    assert contents(tmp_path) == {name: tiny_gguf.read_bytes()}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("when", [pytest.param("from the start", marks=slow), "midway"])
def test_a_full_disk(writing, tmp_path, writer, when):
    with small_disk(tmp_path / "disk") as disk:
        command, name = writing(writer, disk.place)
        (disk.folder / name).write_bytes(OLD)
        if when == "midway":
            with Process(*command, prefix=disk.prefix, pause=BEFORE_WRITING) as process:
                disk.fill(leaving=4096)
                status, _, err = process.resume()
        else:
            disk.fill(leaving=4096)
            status, _, err = run(*command, prefix=disk.prefix)
        disk.empty()
        assert contents(disk.folder) == {name: OLD}
    assert status == 1 and all(words in err.splitlines()[-1] for words in ("error: ", name, "Make room")), err


@slow
def test_a_read_only_folder(writing, tmp_path):
    command, name = writing("quantize", tmp_path)
    (tmp_path / name).write_bytes(OLD)
    tmp_path.chmod(0o555)
    status, _, err = run(*command, prefix=bound_by_permissions())
    tmp_path.chmod(0o755)
    assert (status, contents(tmp_path)) == (1, {name: OLD}) and "its folder is read-only" in err


def test_the_reference_that_a_killed_eval_kept_is_cleared_and_a_running_ones_is_not(
    mxtile, monkeypatch, tiny_gguf, text, tmp_path
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (killed := tmp_path / f"{WORKSPACE_PREFIX}killed").mkdir()
    for name in (OWNER_FILE, "reference.kld"):
        (killed / name).touch()
    (strangers := tmp_path / f"{WORKSPACE_PREFIX}notes").mkdir()
    with workspace(tmp_path, WORKSPACE_PREFIX) as running:
        assert mxtile("eval", tiny_gguf, "--text", text, "-c", 32, "--chunks", 1).status == 0
        assert set(tmp_path.iterdir()) == {strangers, running}


@on_linux
def test_the_output_has_its_name_before_the_saved_work_is_freed(tiny_gguf, tmp_path, monkeypatch):
    """Freeing is slow, and Ctrl-C during it would otherwise lose both."""
    still_open, rename = [], output_file.rename_temporary

    def watched(partial, target):
        still_open.extend(os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
        rename(partial, target)

    monkeypatch.setattr(output_file, "rename_temporary", watched)
    quantize(str(tiny_gguf.parent / "llama"), tmp_path / "a.gguf", calibration_tokens=256)
    assert f"{tmp_path}/.a.gguf.resume/results (deleted)" in still_open
    assert [path.name for path in tmp_path.iterdir()] == ["a.gguf"]
