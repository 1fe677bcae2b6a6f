"""Charts, drawn with matplotlib, which is an optional extra."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mxtile.cli.output import plain
from mxtile.formats.errors import MxtileError
from mxtile.formats.output_file import whole_file

KINDS = ("png", "svg", "pdf")
MARKERS = "osD^vPX"


class Point(NamedTuple):
    label: str
    bytes: int
    divergence: float
    error: float


def check_plot(path: Path) -> None:
    """Refuses a chart that could not be drawn, so that callers can do so before long work."""
    if path.suffix[1:].lower() not in KINDS:
        raise MxtileError(f"cannot draw {path}: its name should end in .png, .svg or .pdf")
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise MxtileError(f"cannot draw {path} without matplotlib. Install it: pip install matplotlib") from error


def plot_divergence(path: Path, points: Sequence[Point], title: str, force: bool) -> None:
    """Mean KL divergence against file size. The same points give the same bytes."""
    import matplotlib
    from matplotlib import ticker
    from matplotlib.figure import Figure

    kind, picture = path.suffix[1:].lower(), io.BytesIO()
    unit, size = ("GB", 1e9) if max(point.bytes for point in points) >= 1e10 else ("MB", 1e6)
    with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "mxtile", "svg.fonttype": "none"}):
        figure = Figure(figsize=(8, 5), dpi=150)
        axes = figure.add_subplot(xlabel=f"File size ({unit})", ylabel="Mean KL divergence", title=plain(title))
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
        axes.legend(marks, [plain(point.label) for point in points], loc="upper left", bbox_to_anchor=(1.01, 1))
        undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
        figure.savefig(picture, format=kind, metadata=undated, bbox_inches="tight")
    with whole_file(path, picture.tell(), force=force, flag="--plot") as file:
        file.write(picture.getvalue())
