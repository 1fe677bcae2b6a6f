"""llama.cpp's programs as oracles.

They are looked for in the folder that `MXTILE_LLAMA_CPP` names, and otherwise on PATH.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.oracle.required import lacking

FOLDER_VARIABLE = "MXTILE_LLAMA_CPP"
THREADS = 2
ATTEMPTS = 8
"""llama-perplexity logs from a thread of its own, and on a busy machine it can exit before the last lines are out."""

_FIGURES = {
    "ppl": r"(?:Final estimate: PPL =|Mean PPL\(Q\) +:) *(\S+)",
    "ppl_error": r"(?:Final estimate: PPL =|Mean PPL\(Q\) +:) *\S+ \S+ +(\S+)",
    "ppl_ratio": r"Mean PPL\(Q\)/PPL\(base\) *: *(\S+)",
    "kld_mean": r"Mean +KLD: *(\S+)",
    "kld_mean_error": r"Mean +KLD: *\S+ \S+ +(\S+)",
    "kld_median": r"Median +KLD: *(\S+)",
    "kld_p99": r"99\.0% +KLD: *(\S+)",
    "kld_p999": r"99\.9% +KLD: *(\S+)",
    "kld_max": r"Maximum KLD: *(\S+)",
    "delta_p_rms": r"RMS Δp *: *(\S+)",
    "same_top": r"Same top p: *(\S+)",
}
_PERCENTAGES = ("delta_p_rms", "same_top")


def program(name):
    """The path of a program such as `llama-quantize`. Call it before long work, so that a skip comes first."""
    found = shutil.which(name, path=os.environ.get(FOLDER_VARIABLE) or None)
    if found is None:
        lacking(f"no {name}: put llama.cpp's programs on PATH, or name their folder in {FOLDER_VARIABLE}")
    return Path(found)


def run(name, *arguments):
    """The finished process, with its output as text. It must succeed."""
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def is_build_9222():
    """conda-forge's build, whose limits docs/interchange.md lists."""
    done = subprocess.run([program("llama-perplexity"), "--version"], capture_output=True, text=True)
    return "3c585b3" in done.stdout + done.stderr


def require_architecture(variant):
    if variant.startswith("qwen4") and is_build_9222():
        pytest.skip("llama.cpp 9222 is older than this architecture")


def quantize(source, output, kind):
    """llama.cpp's own file of a type such as `Q4_K_M`."""
    run("llama-quantize", source, output, kind, THREADS)
    return output


def tokenize(model, text, *, parse_special=False):
    """The ids of the text in a file, with BOS if the model wants it."""
    flags = [] if parse_special else ["--no-parse-special"]
    listed = run("llama-tokenize", "-m", model, "-f", text, "--ids", "--no-escape", "--log-disable", *flags).stdout
    return [int(index) for index in re.findall(r"\d+", listed)]


def perplexity(model, text, *, context=128, chunks=2, save=None, reference=None):
    """llama-perplexity's figures under the keys of `mxtile eval --json`.

    It writes its logits to the file `save`, or compares with the logits file `reference`, for which it needs at
    least 100 scored tokens.
    """
    arguments = ["-m", model, "-f", text, "-c", context, "-b", context, "--chunks", chunks, "-t", THREADS, "-ngl", 0]
    if save or reference:
        arguments += ["--kl-divergence-base", save or reference, *(["--kl-divergence"] if reference else [])]
    last = "same_top" if reference else "ppl"
    for _ in range(ATTEMPTS):
        done = run("llama-perplexity", *arguments, "--no-warmup")
        found = {key: re.search(pattern, done.stdout + done.stderr) for key, pattern in _FIGURES.items()}
        if found[last]:
            break
    assert found[last], done.stderr[-2000:]
    return {key: float(match[1]) / (100 if key in _PERCENTAGES else 1) for key, match in found.items() if match}
