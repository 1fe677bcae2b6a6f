import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from mxtile.cli import output


def test_text_from_files_cannot_steer_a_terminal(capsys):
    output.print_table(["name", "n"], [["\x1b[2J[bold]\n", 1], ["日本", 100]], right={1})
    output.notice("a\rb\x9b")
    captured = capsys.readouterr()
    assert captured.out.splitlines() == ["name               n", r"\x1b[2J[bold]\n    1", "日本             100"]
    assert captured.err == "a\\rb\\x9b\n"


def test_markdown(capsys):
    output.print_markdown(["name", "n"], [["a|b", 100]], right={1})
    assert capsys.readouterr().out.splitlines() == ["| name |   n |", "| ---- | --: |", r"| a\|b | 100 |"]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("![a](b) <i>", r"!\[a\](b) \<i\>"),
        ("_a_ q8_0 ~b~ &amp; $c$", r"\_a\_ q8_0 \~b\~ \&amp; \$c\$"),
        ("http://a www.b @c", r"http\://a www\.b \@c"),
        ("# a", r"\# a"),
        ("-1.5", "-1.5"),
    ],
)
def test_markdown_holds_no_markup(text, shown):
    assert output.markdown_text(text) == shown


def test_a_notice_is_short_and_forges_no_other(capsys):
    output.notice("a" * 10**6 + "\nerror: b")
    first, second = capsys.readouterr().err.splitlines()
    assert (len(first) <= output.LONGEST_NOTICE, second) == (True, "  | error: b")


@pytest.mark.parametrize(
    ("value", "cell"),
    [("\t@a", "' @a"), ("+a", "'+a"), (Path("-a"), "'-a"), ("a;=1", "a;'=1"), ("\n=1", r"\n=1"), ("a-b", "a-b")],
)
def test_csv_cells(capsys, value, cell):
    output.print_csv([value], [])
    assert list(csv.reader(capsys.readouterr().out.splitlines())) == [[cell]]


def test_csv_holds_no_formulas(capsys):
    output.print_csv(["name", "n"], [["=1+1", -2], ['a,"b"', 3]])
    assert list(csv.reader(capsys.readouterr().out.splitlines()))[1:] == [["'=1+1", "-2"], ['a,"b"', "3"]]


def test_json_is_strict(capsys):
    output.print_json({"path": Path("a"), "values": (np.float32([1, np.inf]), np.int64(2), float("nan"))})
    assert json.loads(capsys.readouterr().out) == {"path": "a", "values": [[1, None], 2, None]}


def test_without_a_terminal_progress_is_a_line_now_and_then(capsys):
    report = output.plain_progress("Work", iter([0, 1, 11, 12, 22]).__next__)
    for done in range(4):
        report(done, 4, f"step {done}")
    assert (
        capsys.readouterr().err
        == "Work: 25% after 11 s, about 30 s left (step 1)\nWork: 75% after 22 s, about 7 s left (step 3)\n"
    )


def test_no_time_left_is_guessed_from_the_first_instant(capsys):
    output.plain_progress("Work", iter([0, 10]).__next__)(1, 1000, "")
    assert capsys.readouterr().err == "Work: 0% after 10 s\n"


def test_on_a_terminal_progress_is_a_bar_without_markup(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with output.progress_bar("Work") as report:
        report(1, 4, "[/red]")
    captured = capsys.readouterr()
    assert ("25%" in captured.err, "[/red]" in captured.err, captured.out) == (True, True, "")
