"""examples/Makefile, run by make with the real program."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.oracle import llama_cpp
from tests.tiny_tokenizer import CORPUS

ROOT = Path(__file__).parents[1]
BRIEF = {
    "QUANTIZE_FLAGS": "--calibration-tokens 256",
    "EVAL_FLAGS": "-c 64 --chunks 2",
    "BENCH_FLAGS": "-p 16 -n 4 -r 2 --no-check",
}


def make(folder, *targets, **variables):
    """The status, the mxtile commands that were run, and all that was printed."""
    settings = [f"{name}={value}" for name, value in (BRIEF | variables).items()]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    command = ["make", "-f", ROOT / "examples" / "Makefile", *targets, *settings]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, re.findall(r"^mxtile (\w+)", done.stdout, re.MULTILINE), done.stdout + done.stderr


def rows(table):
    head, _, *body = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    return [dict(zip(head, row, strict=True)) for row in body]


@pytest.mark.oracle
@pytest.mark.full
def test_the_whole_job(mxtile, tmp_path):
    text, out = ROOT / "LICENSE", tmp_path / "quants"
    status, _, printed = make(tmp_path, TEXT=text, MAX_KLD=0.3)
    assert status == 0, printed
    quality = {Path(row["model"]).stem: row for row in rows((out / "quality.md").read_text())}
    divergence = {recipe: float(row["mean KLD"].split()[0]) for recipe, row in quality.items()}
    assert 0 < divergence["mxfp6"] < min(divergence["nvfp4"], divergence["mixed"])
    assert f"Would write quants/mxfp6.gguf: {quality['mxfp6']['size']}" in printed
    speeds = rows((out / "speed.md").read_text().split("\n\n")[0])
    assert len(speeds) == 2 * len(quality) and all(float(row["tokens/s"]) > 0 for row in speeds)
    assert mxtile("inspect", out / "nvfp4.gguf", "--json").json()["calibration"]["method"] == "self"
    assert make(tmp_path, TEXT=text, MAX_KLD=0.3)[:2] == (0, [])

    status, commands, printed = make(tmp_path, "gate", TEXT=text, SHIP="nvfp4", MAX_KLD=0.001)
    assert (status, commands) == (2, ["eval"]) and "is above --max-kld 0.001" in printed
    theirs = llama_cpp.perplexity(out / "mxfp6-llama.cpp.gguf", text, context=64, chunks=2)
    exactly = (
        "--text",
        text,
        "-c",
        64,
        "--chunks",
        2,
        "--backend",
        "scalar",
    )  # 8-bit activations move so few tokens by 3%.
    ours = mxtile("eval", out / "mxfp6.gguf", *exactly, "--json").json()["results"][0]
    assert theirs["ppl"] == pytest.approx(ours["ppl"], rel=0.03)


@pytest.mark.full
def test_only_what_has_changed_is_made_again(tiny_gguf, tmp_path):
    (tmp_path / "text").write_text(CORPUS * 10)
    (tmp_path / "mine.toml").write_text((ROOT / "recipes/presets/mxfp8.toml").read_text())
    job = {"MODEL": tiny_gguf.parent / "llama", "RECIPES": "mxfp6 mine", "MAX_KLD": 1}
    status, commands, printed = make(tmp_path, **job)
    assert (status, commands) == (2, ["quantize"] * 2) and "Name the text" in printed
    assert not list(tmp_path.rglob("*.gguf"))

    job["TEXT"], exported = "text", tmp_path / "quants" / "mxfp6-llama.cpp.gguf"
    assert make(tmp_path, "compare", "export", **job)[0] == 0 and exported.exists()
    assert make(tmp_path, "calibrate", "export", **job, FLAGS_mine="--layout cpu")[:2] == (0, ["quantize"])
    for _ in range(2):
        assert make(tmp_path, "export", **job | {"MAX_KLD": 0})[:2] == (2, ["eval"]) and not exported.exists()
    assert make(tmp_path, "export", **job)[:2] == (0, ["eval", "repack", "eval"]) and exported.exists()
