"""The command lines that the help and the manual show are accepted by the real parser."""

import functools
import importlib
import re
import shlex
from pathlib import Path

import pytest

from mxtile.cli.application import COMMANDS


def command_lines(text):
    """The words after each `mxtile` that starts a line or follows a pipe, up to any redirection or comment."""
    for line in re.findall(r"(?:^ *|\| )mxtile ([^|>\n]*)", text, re.MULTILINE):
        yield shlex.split(line, comments=True)


@pytest.fixture
def parsed(mxtile, monkeypatch):
    """The name of the command that a command line reaches."""
    reached = []
    for name in COMMANDS:
        module = importlib.import_module(f"mxtile.cli.{name}")
        stand_in = functools.wraps(module.command)(lambda own=name, **arguments: reached.append(own))
        monkeypatch.setattr(module, "command", stand_in)

    def parse(words):
        assert mxtile(*words) == (0, "", ""), words
        return reached.pop()

    return parse


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_examples_of_its_own(mxtile, parsed, name):
    text, options = mxtile(name, "--help").out.split("Options:")
    assert {parsed(words) for words in command_lines(text.split("Example")[1])} == {name}
    assert "--json" in options and "--debug" in options


def test_the_first_help_has_examples(mxtile, parsed):
    assert [parsed(words) for words in command_lines(mxtile("--help").out)] == ["quantize", "run"]


def test_the_manual_has_examples_of_every_command(parsed):
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text(encoding="utf-8")
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    assert {parsed(words) for words in command_lines(blocks) if not words[0].startswith("-")} == set(COMMANDS)
