"""Draws quality.svg from the table in quality.md: `python docs/quality_plot.py`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

FOLDER = Path(__file__).parent
ROW = re.compile(r"^\| (\S+) \| (mxtile|llama\.cpp) \| ([^|]+?) \| ([\d.]+) \| ([\d.]+) \|$", re.MULTILINE)
STYLES = {"mxtile, calibrated": ("o", "C0"), "mxtile, not calibrated": ("x", "C7"), "llama.cpp": ("s", "C1")}


def series(maker: str, name: str) -> str:
    return maker if maker != "mxtile" else f"mxtile, {'not ' * ('plain' in name)}calibrated"


def main() -> None:
    rows = ROW.findall((FOLDER / "quality.md").read_text(encoding="utf-8"))
    models = list(dict.fromkeys(model for model, *_ in rows))
    matplotlib.rcParams.update({"svg.hashsalt": "mxtile", "svg.fonttype": "none"})
    figure = Figure(figsize=(5.5 * len(models), 4.5), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), sharey=True), models, strict=True):
        axes.set(title=model, xlabel="File size (MB)", ylabel="Mean KL divergence", yscale="log")
        for label, (marker, colour) in STYLES.items():
            points = [
                (name, float(x), float(y))
                for m, maker, name, x, y in rows
                if (m, series(maker, name)) == (model, label)
            ]
            axes.scatter([x for _, x, _ in points], [y for *_, y in points], marker=marker, color=colour, label=label)
            for name, x, y in points:
                text = name.strip("`").split("`")[0]
                offset, side = ((6, -3), "left") if label == "llama.cpp" else ((-6, -3), "right")
                axes.annotate(text, (x, y), offset, textcoords="offset points", ha=side, color=colour, fontsize=8)
        axes.set_yticks([0.003, 0.01, 0.03, 0.1], ["0.003", "0.01", "0.03", "0.1"])
        axes.margins(0.26, 0.1)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(FOLDER / "quality.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
