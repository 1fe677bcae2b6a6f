"""Real shells on a terminal: completion is installed as a user does it, and Tab is pressed."""

import fcntl
import os
import pty
import re
import select
import shutil
import subprocess
import sys
import termios
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.faults.processes import PATIENCE_SECONDS, slow
from tests.oracle.required import lacking

FILES = ("small model.gguf", "mine.toml", "selection.txt")
SHOW = '#!/bin/sh\nprintf "[%s]" "$@"; echo "=$#"\n'
CONTROL_A = "\x01"
QUICK = {
    "qu\t m --rec\tnv\t --layout g\t": ["quantize", "m", "--recipe", "nvfp4", "--layout", "ggml"],
    "run sm\t": ["run", "small model.gguf"],
}
FURTHER = {
    "quantize m --recipe min\t": ["quantize", "m", "--recipe", "mine.toml"],
    "quantize m --calibration self\t": ["quantize", "m", "--calibration", "self"],
    "quantize m --calibration sele\t": ["quantize", "m", "--calibration", "selection.txt"],
    "backends --build al\t": ["backends", "--build", "all"],
    "recipes bf\t": ["recipes", "bf16"],
    "run m --spec ng\t --backend sc\t": ["run", "m", "--spec", "ngram", "--backend", "scalar"],
    "bench m --backend avx2,sc\t": ["bench", "m", "--backend", "avx2,scalar"],
}


@pytest.fixture
def home(tmp_path):
    """The environment of a user who has only just installed mxtile."""
    for name in FILES:
        (tmp_path / name).touch()
    (tmp_path / ".zshrc").touch()
    (programs := tmp_path / "programs").mkdir()
    (programs / "show").write_text(SHOW)
    (programs / "show").chmod(0o755)
    path = f"{Path(sys.executable).parent}:{programs}:{os.defpath}"
    return {"HOME": str(tmp_path), "PATH": path, "TERM": "dumb", "LANG": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1"}


@contextmanager
def terminal(shell, home):
    """Gives a function that types a command line, and returns the words that it had become."""
    if not (program := shutil.which(shell)):
        lacking(f"{shell} is not installed")
    subprocess.run([program, "-c", "mxtile --install-completion; true"], env=home, capture_output=True, check=True)
    keyboard, line = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), line)
    streams |= {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}

    def completed(keys):
        while termios.tcgetattr(line)[3] & termios.ICANON:  # Until the line editor reads single keys.
            assert process.poll() is None
            time.sleep(0.01)
        os.write(keyboard, f"mxtile {keys}{CONTROL_A}show \n".encode())
        screen = ""
        while not (shown := re.search(r"\[mxtile\]\[(.*)\]=\d", screen)):
            assert select.select([keyboard], [], [], PATIENCE_SECONDS)[0], screen
            screen += os.read(keyboard, 4096).decode(errors="replace")
        return shown[1].split("][")

    with subprocess.Popen([program, "-i"], env=home, cwd=home["HOME"], **streams) as process:
        try:
            yield completed
        finally:
            process.kill()
            os.close(keyboard)
            os.close(line)


@pytest.mark.parametrize(
    ("shell", "cases"),
    [
        pytest.param("bash", QUICK, id="bash"),
        pytest.param("bash", FURTHER, id="bash-further", marks=slow),
        *(pytest.param(shell, QUICK | FURTHER, id=shell, marks=slow) for shell in ("zsh", "fish")),
    ],
)
def test_tab(home, shell, cases):
    with terminal(shell, home) as completed:
        if shell == "zsh":  # Its first Tab only loads typer's script.
            completed("run \t")
        assert {keys: completed(keys) for keys in cases} == cases


def test_files_are_offered_beside_words_unless_a_shell_would_misread_their_names(mxtile, monkeypatch, home):
    monkeypatch.chdir(home["HOME"])
    for name in ("mi ne.toml", "mi\\$(true).toml", "mi\x1b.toml"):
        Path(name).touch()
    asked = {"_MXTILE_COMPLETE": "complete_bash", "COMP_WORDS": "mxtile quantize m --recipe mi", "COMP_CWORD": "4"}
    for name, value in asked.items():
        monkeypatch.setenv(name, value)
    assert mxtile().out.split() == ["mixed", "mine.toml"]
