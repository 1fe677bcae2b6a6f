"""Draws quality.svg from the table in quality.md: `python docs/quality_plot.py`."""

import re
from collections import Counter
from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

FOLDER = Path(__file__).parent
ROW = re.compile(r"^\| (\S+) \| (\S+) \| ([\d.]+) \| ((?:[\d.]+ \| ){4})", re.MULTILINE)
STYLES = {"mxtile": ("o", "C0"), "llama.cpp": ("s", "C1")}


def main() -> None:
    rows = ROW.findall((FOLDER / "quality.md").read_text(encoding="utf-8"))
    peers = Counter(model for model, name, *_ in rows if not name.startswith("`"))
    models = [model for model, sizes in peers.items() if sizes > 1]
    matplotlib.rcParams.update({"svg.hashsalt": "mxtile", "svg.fonttype": "none"})
    figure = Figure(figsize=(4.5 * len(models), 4.5), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), sharey=True), models, strict=True):
        axes.set(title=model, xlabel="File size (MB)", ylabel="Mean KL divergence", yscale="log")
        for label, (marker, colour) in STYLES.items():
            points = [
                (name, float(size), geometric_mean(map(float, figures.replace("|", " ").split())))
                for m, name, size, figures in rows
                if m == model and name.startswith("`") == (label == "mxtile")
            ]
            axes.scatter([x for _, x, _ in points], [y for *_, y in points], marker=marker, color=colour, label=label)
            for name, x, y in points:
                offset, side = ((6, -3), "left") if label == "llama.cpp" else ((-6, -3), "right")
                if label == "llama.cpp" or model == "SmolLM2-135M":  # The others' recipes lie on top of each other.
                    axes.annotate(name.strip("`"), (x, y), offset, textcoords="offset points", ha=side, color=colour)
        axes.set_yticks([0.01, 0.03, 0.1, 0.3], ["0.01", "0.03", "0.1", "0.3"])
        axes.margins(0.26, 0.1)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(FOLDER / "quality.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
