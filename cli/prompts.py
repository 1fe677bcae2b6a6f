"""Where the prompt of `mxtile run` comes from: options, files and standard input."""

import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from mxtile.formats.text import decode_blocks, parse_json, read_blocks, without_last_line_feed
from mxtile.system.errors import MxtileError
from mxtile.system.standard_streams import is_input_a_terminal, is_input_waiting

STANDARD_INPUT = Path("-")

log = logging.getLogger(__name__)


def prompt_files(texts: Sequence[str], files: Sequence[Path]) -> Sequence[Path]:
    """The files to read the prompt from. If no prompt is given, that is standard input, unless it is a terminal."""
    return files if texts or files or is_input_a_terminal() else [STANDARD_INPUT]


def file_blocks(file: Path) -> Iterator[str]:
    if file != STANDARD_INPUT:
        return read_blocks(file)
    return decode_blocks(sys.stdin.buffer, "standard input") if sys.stdin else iter(())


def prompt_blocks(texts: Sequence[str], files: Sequence[Path]) -> Iterator[str]:
    """The texts and then the files, with a blank line between two that are not empty. Files are read bit by bit."""
    gap = ""
    for source in (*([text] for text in texts), *(without_last_line_feed(file_blocks(file)) for file in files)):
        for number, block in enumerate(filter(None, source)):
            yield block if number else gap + block
            gap = "\n\n"


@contextmanager
def naming_unread_input(files: Sequence[Path]) -> Iterator[None]:
    """Warns of unread standard input before the block, or after if it came late. A `while read` loop still gets it."""

    def warn() -> bool:
        if is_waiting := STANDARD_INPUT not in files and is_input_waiting(files):
            remedy = f"-f - adds it to the prompt, and <{os.devnull} says that it is not meant"
            log.warning("standard input was not read; %s", remedy)
        return is_waiting

    is_said = warn()
    yield
    if not is_said:
        warn()


def template_variables(assignments: Sequence[str]) -> dict[str, Any]:
    """Parses the NAME=JSON values of `--template-var`."""
    variables = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not (equals and name.isidentifier()) or name == "messages":
            problem = f"{assignment} should be NAME=JSON, with any name but messages"
            raise typer.BadParameter(problem, param_hint="--template-var")
        try:
            json.loads(value)
            variables[name] = parse_json(f'{{"value": {value}}}', name)["value"]
        except (ValueError, RecursionError, MxtileError) as error:
            problem = (
                f"the value of {name} is not JSON. Write true, false, a number, or text in quotes: {name}='\"text\"'"
            )
            raise typer.BadParameter(problem, param_hint="--template-var") from error
    return variables
