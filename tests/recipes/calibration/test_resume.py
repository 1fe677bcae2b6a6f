"""A calibrated run that is stopped goes on from its last finished step, or says why it cannot."""

import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from mxtile.recipes import fingerprint
from mxtile.recipes.calibration import steps
from mxtile.recipes.calibration.saved import SavedWork
from mxtile.recipes.quantize import quantize
from mxtile.runtime.sources import open_source
from tests.faults.processes import contents
from tests.importance_files import importance_for, write_importance
from tests.tiny_models import edit_config, load_weights, save_weights, write_checkpoint
from tests.tiny_tokenizer import CORPUS

STEPS = 13
"""The text; the embedding, attention and experts forward; those and the head back, twice; and tuning."""
SAVED, OUTPUT = Path(".m.gguf.resume"), Path("m.gguf")
LINE = ("quantize", "in", "--bpw", "6.5", "--calibration", "text", "--calibration-tokens", "192", "-o", "m.gguf")
OPTIONS = {"bpw": 6.5, "calibration": "text", "calibration_tokens": 192}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory, one_tokenizer):
    """A run's inputs, its file, and a copy of what it had saved after each step. The head is tied."""
    folder, finish, count = tmp_path_factory.mktemp("earlier"), SavedWork.finish_step, iter(range(1, 100))
    sizes = {"num_hidden_layers": 1, "num_local_experts": 3, "max_position_embeddings": 64}
    write_checkpoint(folder / "in", "granitemoe", **sizes)
    (folder / "text").write_text(CORPUS * 3)

    def finish_and_copy(self, *arguments):
        finish(self, *arguments)
        shutil.copytree(self.folder, folder / str(next(count)))

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(SavedWork, "finish_step", finish_and_copy)
        result = quantize("in", OUTPUT, **OPTIONS)
    assert next(count) == STEPS + 1
    return folder, result


@pytest.fixture(autouse=True)
def stopped_after(earlier, tmp_path, monkeypatch):
    """The inputs are copies in the working folder, so their paths and dates differ."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(earlier[0] / "in", "in", copy_function=shutil.copy)
    shutil.copy(earlier[0] / "text", "text")
    return lambda step: shutil.copytree(earlier[0] / str(step), SAVED)


def files():
    return sorted(path.name for path in Path().iterdir())


def assert_finished(earlier):
    assert OUTPUT.read_bytes() == (earlier[0] / OUTPUT).read_bytes()
    assert files() == ["in", "m.gguf", "text"]


@pytest.mark.parametrize(
    "step", [1, 5, 9, STEPS, *(pytest.param(n, marks=pytest.mark.oracle) for n in (2, 3, 4, 6, 8, 10, 12))]
)
def test_each_step_leads_to_the_same_file_and_report_and_is_not_done_again(earlier, stopped_after, monkeypatch, step):
    stopped_after(step)
    with (SAVED / "results").open("ab") as results:
        results.write(b"half of the next step")
    (SAVED / "step.next").write_bytes(b"half of its facts")
    finish, finished = SavedWork.finish_step, []
    monkeypatch.setattr(SavedWork, "finish_step", lambda *arguments: finished.append(finish(*arguments)))
    result = quantize("in", OUTPUT, threads=3, **OPTIONS)
    assert_finished(earlier)
    assert len(finished) == STEPS - step
    assert (result.changes, result.fallbacks) == (earlier[1].changes, earlier[1].fallbacks)
    assert result.fallbacks.seldom_reached_experts


def change_a_weight():
    weights = load_weights(Path("in"))
    weights["model.norm.weight"][-1] *= 2
    before = Path("in/model.safetensors").stat()
    save_weights(Path("in"), weights)
    os.utime("in/model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))


def interrupt_at_the_first_step(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(steps, "stand_in", interrupt)


@pytest.mark.parametrize(
    ("change", "flags", "named"),
    [
        (change_a_weight, [], "the source"),
        (lambda: edit_config(Path("in"), rope_theta=500.0), [], "the source"),
        (lambda: Path("text").write_text(CORPUS.upper() * 3), [], "the calibration text"),
        (None, ["--calibration-tokens", 256], "the calibration text"),
        (None, ["--calibration", "self"], "the calibration text"),
        (None, ["--effort", 2], "the effort"),
        (None, ["--bpw", 7], "the size"),
        (None, ["--split-max-size", "100kB"], "the size"),
        (None, ["--layout", "cpu"], "the recipe or layout"),
        (None, ["--set", "*attn_v*=mxfp4"], "the recipe or layout"),
        (lambda: write_importance(Path("i"), importance_for(open_source("in"))), ["--imatrix", "i"], "the importance"),
    ],
)
def test_a_change_is_named_and_the_earlier_work_is_left_alone(
    mxtile, earlier, stopped_after, monkeypatch, change, flags, named
):
    stopped_after(STEPS)
    change and change()
    interrupt_at_the_first_step(monkeypatch)
    outcome = mxtile(*(LINE[:2] + LINE[4:] if "--bpw" in flags else LINE), *flags)
    assert f"is not used, as {named}" in outcome.err and "starts over" in outcome.err
    assert outcome.status == 130 and [path.name for path in Path().glob(".*")] == [SAVED.name]
    assert contents(SAVED) == contents(earlier[0] / str(STEPS))


@pytest.mark.parametrize("name", ["mxtile's code", "numpy", "the CPU"])
def test_other_software_or_hardware_is_a_change(mxtile, stopped_after, monkeypatch, name):
    stopped_after(STEPS)
    monkeypatch.setitem(fingerprint.toolchain(), name, "another")
    interrupt_at_the_first_step(monkeypatch)
    assert f"is not used, as {name} changed" in mxtile(*LINE).err


@pytest.mark.oracle
def test_after_a_change_the_file_is_that_of_a_fresh_run(mxtile, stopped_after):
    stopped_after(STEPS - 1)
    change_a_weight()
    assert "starts over" in mxtile(*LINE).err
    assert mxtile(*LINE, "-o", "fresh.gguf").status == 0
    assert OUTPUT.read_bytes() == Path("fresh.gguf").read_bytes()


def flipped(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize("name", ["results", "step"])
@pytest.mark.parametrize("damage", [flipped, lambda data: data[:-1], lambda data: b"", lambda data: bytes(len(data))])
def test_damage_is_noticed(mxtile, stopped_after, monkeypatch, name, damage):
    stopped_after(STEPS - 2)
    (SAVED / name).write_bytes(damage((SAVED / name).read_bytes()))
    interrupt_at_the_first_step(monkeypatch)
    assert f"{SAVED} is damaged. Calibration starts over" in mxtile(*LINE).err


@pytest.mark.oracle
def test_a_token_past_the_vocabulary_is_damage_though_the_checksums_hold(mxtile, earlier, stopped_after):
    stopped_after(1)
    (SAVED / "results").write_bytes(results := struct.pack("<i", 1 << 30) + (SAVED / "results").read_bytes()[4:])
    step = (SAVED / "step").read_bytes()[:-4]
    end = 8 + int.from_bytes(step[:8], "little")
    text = json.dumps(json.loads(step[8:end]) | {"results": [len(results), zlib.crc32(results)]}).encode()
    step = struct.pack("<Q", len(text)) + text + step[end:]
    (SAVED / "step").write_bytes(step + struct.pack("<I", zlib.crc32(step)))
    assert "is damaged" in mxtile(*LINE).err
    assert_finished(earlier)


def test_an_interrupted_run_says_where_its_work_is(mxtile, earlier, stopped_after, monkeypatch):
    stopped_after(STEPS - 1)
    with monkeypatch.context() as patch:
        interrupt_at_the_first_step(patch)
        outcome = mxtile(*LINE)
    assert outcome.status == 130 and f"stays in {SAVED}" in outcome.err and files() == [str(SAVED), "in", "text"]
    assert f"{STEPS - 1} of {STEPS} steps" in mxtile(*LINE).err
    assert_finished(earlier)


@pytest.mark.parametrize("flags", [["--calibration", "none"], ["--recipe", "bf16"], ["--calibration-tokens", 64]])
def test_another_run_to_the_same_output_keeps_the_saved_work(mxtile, earlier, stopped_after, flags):
    stopped_after(STEPS)
    assert mxtile(*LINE, "--dry-run").status == 0
    other = mxtile("quantize", "in", "-o", OUTPUT, *flags)
    assert other.status == 0 and f"{SAVED} still holds" in other.err
    assert f"{STEPS} of {STEPS} steps" in mxtile(*LINE, "--force").err
    assert_finished(earlier)


@pytest.mark.oracle
def test_a_second_run_on_the_output_is_refused_and_disturbs_nothing(mxtile, earlier, stopped_after):
    refused = []

    def try_others(done, total, step):
        if done and not refused:
            refused.extend(
                [mxtile(*LINE, "--layout", "cpu"), mxtile("quantize", "in", "--calibration", "none", "-o", OUTPUT)]
            )

    stopped_after(5)
    quantize("in", OUTPUT, progress=try_others, **OPTIONS)
    assert [(o.status, "another run is writing" in o.err) for o in refused] == [(1, True)] * 2
    assert_finished(earlier)


def test_a_link_in_the_folders_place_is_not_followed(mxtile, earlier, stopped_after):
    stopped_after(3).rename("elsewhere")
    SAVED.symlink_to("elsewhere")
    outcome = mxtile(*LINE)
    assert outcome.status == 1 and f"{SAVED} is in the way" in outcome.err
    assert Path("elsewhere/step").read_bytes() == (earlier[0] / "3/step").read_bytes()


KILLED_MIDWAY = """
import os, sys
from mxtile.cli.main import main
from mxtile.recipes.calibration.fitting import Fitter

number, add = int(sys.argv.pop(1)), Fitter._add

def add_and_signal(self, record, expert, *rest):
    add(self, record, expert, *rest)
    if expert == 1:
        os.kill(os.getpid(), number)

Fitter._add = add_and_signal
main()
"""


@pytest.mark.parametrize(
    ("number", "status"),
    [
        (9, 9 if sys.platform == "win32" else -9),
        *(pytest.param(n, 128 + n, marks=pytest.mark.oracle) for n in (signal.SIGINT, signal.SIGTERM)),
    ],
)
def test_a_process_that_is_killed_in_the_middle_of_a_layer(mxtile, earlier, number, status):
    done = subprocess.run([sys.executable, "-c", KILLED_MIDWAY, str(int(number)), *LINE], capture_output=True)
    assert done.returncode == status and not OUTPUT.exists(), done.stderr
    assert f"9 of {STEPS} steps" in mxtile(*LINE).err
    assert_finished(earlier)
