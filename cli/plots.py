"""Charts, drawn with matplotlib, which is an optional extra."""

import io
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mxtile.cli.output import one_line
from mxtile.system.errors import MxtileError
from mxtile.system.output_file import atomic_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = ("png", "svg", "pdf")
MARKERS = "osD^vPX"


class Point(NamedTuple):
    label: str
    bytes: int
    divergence: float
    error: float


class Bar(NamedTuple):
    test: str
    label: str
    rates: Sequence[float]
    """Empty if the results were wrong."""


def check_plot(path: Path) -> None:
    """Refuses a chart that could not be drawn, so that callers can do so before long work."""
    if path.suffix[1:].lower() not in KINDS:
        raise MxtileError(f"cannot draw {path}: its name should end in .png, .svg or .pdf")
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise MxtileError(f"cannot draw {path} without matplotlib. Install it: pip install matplotlib") from error


@contextmanager
def _drawing(path: Path, size: tuple[float, float], force: bool) -> Iterator["Figure"]:
    """Yields a figure and then saves it to `path`, reproducibly: the same drawing gives the same bytes."""
    import matplotlib
    from matplotlib.figure import Figure

    kind, picture = path.suffix[1:].lower(), io.BytesIO()
    with matplotlib.rc_context(
        {"text.parse_math": False, "text.usetex": False, "svg.hashsalt": "mxtile", "svg.fonttype": "none"}
    ):
        figure = Figure(figsize=size, dpi=min(150, 30000 / max(size)))
        yield figure
        undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
        figure.savefig(picture, format=kind, metadata=undated, bbox_inches="tight")
    with atomic_output(path, picture.tell(), force=force, flag="--plot") as file:
        file.write(picture.getvalue())


def plot_rates(path: Path, bars: Sequence[Bar], title: str, force: bool) -> None:
    """A panel for each test, with a bar for each median and a dot for each sample."""
    tests, labels = (list(dict.fromkeys(bar[field] for bar in bars)) for field in (0, 1))
    with _drawing(path, (1 + 3.5 * len(tests), 1.2 + 0.35 * len(labels)), force) as figure:
        figure.set_layout_engine("constrained")
        figure.suptitle(one_line(title))
        for test, axes in zip(tests, figure.subplots(1, len(tests), sharey=True, squeeze=False)[0], strict=True):
            axes.set(title=test, xlabel="Tokens per second", ylim=(len(labels) - 0.5, -0.5))
            axes.set_yticks(range(len(labels)), [one_line(label) for label in labels])
            for bar in (bar for bar in bars if bar.test == test):
                row = labels.index(bar.label)
                axes.barh(row, statistics.median(bar.rates or [0]), color=f"C{row % 10}")
                axes.plot(bar.rates, [row] * len(bar.rates), "k.", markersize=4)
                if not bar.rates:
                    axes.text(0, row, " wrong results", va="center")


def plot_divergence(path: Path, points: Sequence[Point], title: str, force: bool) -> None:
    """Mean KL divergence against file size."""
    from matplotlib import ticker

    unit, size = ("GB", 1e9) if max(point.bytes for point in points) >= 1e10 else ("MB", 1e6)
    with _drawing(path, (8, 5), force) as figure:
        axes = figure.add_subplot(xlabel=f"File size ({unit})", ylabel="Mean KL divergence", title=one_line(title))
        marks = [
            axes.errorbar(point.bytes / size, point.divergence, point.error, fmt=MARKERS[n % len(MARKERS)], capsize=3)
            for n, point in enumerate(points)
        ]
        lows, highs = ([point.divergence + sign * point.error for point in points] for sign in (-1, 1))
        if 0 < 8 * min(lows) < max(highs):
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if max(highs) < 1e4 * min(lows) else (1,)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        else:
            axes.set_ylim(0, 1.15 * max(highs) or 1)
        axes.margins(0.1)
        axes.grid(alpha=0.3)
        axes.legend(marks, [one_line(point.label) for point in points], loc="upper left", bbox_to_anchor=(1.01, 1))
