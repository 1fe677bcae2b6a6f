"""What commands print: results on standard output, progress and messages on standard error.

Names and metadata come from untrusted files, so everything printed here is escaped to plain text.
"""

import json
import math
import re
import sys
import time
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from mxtile.formats.progress import Progress

PLAIN_LINE_SECONDS = 10.0
LONGEST_NOTICE = 10000

# Control characters except tab and line feed, Unicode line breaks, bidi controls, surrogates and noncharacters.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# Markdown syntax, including some viewers' formulas, mentions, emoji names and autolinks. `_` inside a word is safe.
_MARKUP = r"[\\|`*<>\[\]~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=[wW]{3})\.|^[#+=-](?![\d.]|$)"
# The start of a spreadsheet formula. Where semicolons separate cells, one can also start after each semicolon.
_FORMULA = r"""(^|;)(?=[\s"]*[-=+@\uff0b\uff0d\uff1d\uff20])"""

Rows = Sequence[Sequence[object]]


def plain(text: str) -> str:
    """Escapes every character that could control a terminal, as in `\\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def print_text(text: str) -> None:
    """Prints part of the result on standard output."""
    print(plain(text))


def notice(text: str) -> None:
    """Prints a message on standard error. Continuation lines get a prefix, so that none can pose as a message."""
    if len(text) > LONGEST_NOTICE:
        text = f"{text[: LONGEST_NOTICE // 2]} [...] {text[-LONGEST_NOTICE // 2 :]}"
    print(plain(text).replace("\n", "\n  | "), file=sys.stderr, flush=True)


def _jsonable(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if hasattr(value, "tolist"):
        return _jsonable(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def print_json(result: Mapping[str, object]) -> None:
    """One strict JSON object. Paths and numpy values are converted, and a number that is not finite is null."""
    print(json.dumps(_jsonable(result)), flush=True)


def one_line(value: object) -> str:
    return plain(str(value)).replace("\n", "\\n").replace("\t", " ")


def markdown_text(value: object) -> str:
    return re.sub(_MARKUP, r"\\\g<0>", one_line(value))


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def _aligned(lines: list[list[str]], right: Collection[int]) -> list[list[str]]:
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

    def pad(column: int, cell: str) -> str:
        fill = " " * (widths[column] - _width(cell))
        return fill + cell if column in right else cell + fill

    return [[pad(column, cell) for column, cell in enumerate(line)] for line in lines]


def print_table(headers: Sequence[str], rows: Rows, right: Collection[int] = ()) -> None:
    """Aligned columns, never cut or wrapped. `right` numbers the right-aligned ones; `headers` may be empty."""
    lines = [[one_line(value) for value in row] for row in ([headers, *rows] if headers else rows)]
    for line in _aligned(lines, right):
        print("  ".join(line).rstrip())


def print_markdown(headers: Sequence[str], rows: Rows, right: Collection[int] = ()) -> None:
    cells = [[markdown_text(value) for value in row] for row in (headers, *rows)]
    head, *body = _aligned(cells, right)
    rule = ["-" * max(1, len(cell) - 1) + (":" if column in right else "-") for column, cell in enumerate(head)]
    for line in (head, rule, *body):
        print(f"| {' | '.join(line)} |")


def print_csv(headers: Sequence[str], rows: Rows) -> None:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    import csv

    def field(value: object) -> object:
        return re.sub(_FORMULA, r"\1'", one_line(value)) if isinstance(value, str | Path) else value

    csv.writer(sys.stdout, lineterminator="\n").writerows([field(value) for value in row] for row in (headers, *rows))


def human_bytes(count: float) -> str:
    """A size in decimal units, such as `112.4 MB`."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{count:.0f} B"


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def plain_progress(title: str, clock: Callable[[], float] = time.monotonic) -> Progress:
    """Reports progress as an occasional plain line, for logs."""
    started = last = idle = clock()  # Work that has several passes reports 0 again before each.

    def report(done: int, total: int, step: str) -> None:
        nonlocal last, idle
        now = clock()
        idle = idle if done else now
        if now - last >= PLAIN_LINE_SECONDS:
            last = now
            percent = 100 * done // max(total, 1)  # Below 1%, startup time would dominate an estimate.
            left = f", about {_duration((now - idle) * (total - done) / done)} left" if 0 < percent < 100 else ""
            reached = f"{title}: {percent}% after {now - started:.0f} s{left}"
            notice(one_line(reached + (step and f" ({step})")))

    return report


def _start_bar(title: str, stack: ExitStack) -> Progress:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[step]}", markup=False),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=3600,
    )
    task = bar.add_task(one_line(title), total=None, step="")
    stack.enter_context(bar)
    return lambda done, total, step: bar.update(task, completed=done, total=total, step=one_line(step))


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """A bar on a terminal, drawn from the first report until the block ends; elsewhere, occasional plain lines."""
    if not sys.stderr.isatty():
        yield plain_progress(title)
        return
    with ExitStack() as stack:
        bar = cache(lambda: _start_bar(title, stack))
        yield lambda done, total, step: bar()(done, total, step)
