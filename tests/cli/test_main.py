import errno
import logging
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from mxtile.cli import recipes
from mxtile.cli.application import COMMANDS
from mxtile.system.errors import MxtileError

PROGRAM = [sys.executable, "-m", "mxtile.cli"]


def modules_loaded_by(*arguments):
    done = subprocess.run([PROGRAM[0], "-X", "importtime", *PROGRAM[1:], *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(re.findall(r"\| +([\w.]+)$", done.stderr, re.MULTILINE))


def replace_recipes(monkeypatch, action):
    def command() -> None:
        action()

    monkeypatch.setattr(recipes, "command", command)


def fail_with(monkeypatch, error):
    def action():
        raise error

    replace_recipes(monkeypatch, action)


def test_version_and_help(mxtile):
    assert mxtile("--version") == (0, f"mxtile {version('mxtile')}\n", "")
    status, out, _ = mxtile("-h")
    assert status == 0
    assert all(f"\n  {name} " in out for name in COMMANDS)
    assert "..." not in out.split("Commands:")[1]


@pytest.mark.parametrize("arguments", [[], ["frobnicate"], ["run"], ["run", "m.gguf", "-t", "0"], ["bench", "--what"]])
def test_wrong_usage(mxtile, arguments):
    status, out, err = mxtile(*arguments)
    assert (status, out, "Usage:" in err) == (2, "", True)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (MxtileError("a\x1b.gguf is bad"), 1, "error: a\\x1b.gguf is bad\n"),
        (OSError(errno.ENOSPC, "No space left", "a.gguf"), 1, "error: a.gguf: No space left\n"),
        (MemoryError(), 1, "error: out of memory\n"),
        (KeyError("k"), 1, "error: unexpected KeyError: 'k'. Run again with --debug to see where\n"),
        (KeyboardInterrupt(), 130, "interrupted\n"),
    ],
)
def test_failures(mxtile, monkeypatch, error, status, message):
    fail_with(monkeypatch, error)
    assert mxtile("recipes") == (status, "", message)


@pytest.mark.parametrize("arguments", [["--debug", "recipes"], ["recipes", "--debug"]])
def test_debug_shows_the_traceback(mxtile, monkeypatch, arguments):
    fail_with(monkeypatch, MxtileError("bad"))
    status, _, err = mxtile(*arguments)
    assert (status, err.startswith("Traceback"), err.endswith("error: bad\n")) == (1, True, True)


def test_log_records_go_to_standard_error(mxtile, monkeypatch):
    log = logging.getLogger("mxtile.somewhere")
    replace_recipes(monkeypatch, lambda: (log.debug("a"), log.info("b"), log.warning("c")))
    assert mxtile("recipes") == (0, "", "b\nwarning: c\n")


@pytest.mark.posix
def test_sigterm_lets_a_command_clean_up():
    script = """if True:
        import signal
        from mxtile.cli import main, recipes
        def command():
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                print("cleaned up")
        recipes.command = command
        main.main()
    """
    done = subprocess.run([sys.executable, "-c", script, "recipes"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (143, "cleaned up\n", "terminated\n")


def test_help_loads_nothing_heavy():
    loaded = modules_loaded_by("--help")
    assert "typer" in loaded
    assert not loaded & {"numpy", "rich", "tokenizers", "jinja2", "gguf", "huggingface_hub"}


def test_run_loads_only_what_it_needs(mxtile, tiny_gguf):
    arguments = ["run", str(tiny_gguf), "-p", "hello", "-n", "1"]
    mxtile(*arguments)  # Fills the kernel cache.
    loaded = modules_loaded_by(*arguments)
    assert "tokenizers" in loaded
    assert not loaded & {"rich", "gguf", "huggingface_hub", "ml_dtypes", "safetensors", "pycparser", "numpy.random"}
