"""Standard output and error that cannot be written."""

import json
import os
from pathlib import Path

import pytest

from tests.faults.processes import Process, run, slow

needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.parametrize("arguments", [["--help"], ["recipes"], pytest.param(["--version"], marks=slow)], ids=str)
def test_a_closed_pipe_ends_it_quietly(closed_pipe, arguments):
    assert run(*arguments, stdout=closed_pipe, env={"PYTHONUNBUFFERED": None}) == (141, None, "")


@slow
def test_a_reader_that_leaves_during_a_reply(tiny_gguf):
    pause = "mxtile.runtime.generation.decoding:require_finite"  # So the reply cannot end before the reader leaves.
    with Process("run", tiny_gguf, "-p", "hi", "--raw", "--temp", 0, pause=pause) as process:
        process.popen.stdout.close()
        process.go_on()
        err = process.popen.stderr.read()
        assert process.popen.wait() == 141 and "error" not in err.lower()


@slow
def test_a_file_is_complete_though_its_report_is_lost(closed_pipe, tiny_gguf, tmp_path):
    arguments = "quantize", tiny_gguf.parent / "llama", "--calibration", "none", "-o", tmp_path / "a.gguf"
    assert run(*arguments, stdout=closed_pipe, stderr=closed_pipe)[0] == 141
    assert (tmp_path / "a.gguf").read_bytes() == tiny_gguf.read_bytes()


@needs_full_device
@pytest.mark.parametrize("arguments", [["--help"], pytest.param(["recipes", "--json"], marks=slow)], ids=str)
def test_a_full_disk_under_the_result(arguments):
    with Path("/dev/full").open("w") as full:
        status, _, err = run(*arguments, stdout=full, env={"PYTHONUNBUFFERED": None})
    assert (status, err) == (1, "error: cannot write to standard output: No space left on device. Send it elsewhere\n")


def test_standard_output_that_is_not_open():
    status, _, err = run("--help", prefix=["sh", "-c", 'exec "$@" >&-', "sh"])
    assert status == 1 and "cannot write to standard output: Bad file descriptor" in err


@pytest.mark.parametrize(
    "redirection", ["", *(pytest.param(r, marks=[slow, needs_full_device]) for r in ("2>&-", "2>/dev/full"))]
)
def test_lost_messages_change_neither_the_result_nor_the_status(closed_pipe, tiny_gguf, redirection):
    options = {"stderr": closed_pipe, "prefix": ["sh", "-c", f'exec "$@" {redirection}', "sh"]}
    warned_of = "-c", 300
    status, out, _ = run("run", tiny_gguf, "-p", "hi", "-n", 3, "--temp", 0, *warned_of, "--json", **options)
    assert (status, len(json.loads(out)["tokens"])) == (0, 3)
    assert run("run", "--what", **options)[:2] == (2, "")
