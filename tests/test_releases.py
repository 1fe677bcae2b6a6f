"""What an earlier release wrote and accepted still works. Each release in docs/format.md is taken from git and run."""

import io
import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.oracle.required import lacking
from tests.tiny_models import write_checkpoint

pytestmark = pytest.mark.oracle

ROOT = Path(__file__).parents[1]
RELEASES = re.findall(r"(?m)^\| \d+ \| [\d.]+ \| `([0-9a-f]{7,})` \|$", (ROOT / "docs/format.md").read_text("utf-8"))
CALIBRATED = "--calibration self --calibration-tokens 256"
FILES = {
    "tile.gguf": "llama --recipe mxfp6 --set *ffn_up*=mxfp8 --set *ffn_gate*=mxfp4",
    "mixed.gguf": f"granitemoe --recipe mixed --bpw 6 {CALIBRATED} --layout cpu --save-recipe saved.toml",
    "stock.gguf": f"llama --recipe nvfp4 {CALIBRATED} --layout ggml",
    "hybrid.gguf": "qwen35moe --recipe nvfp4",
    "windowed.gguf": "gemma3 --layout cpu",
}
SCORE = "eval {} --text text.txt -c 32 --chunks 2 --backend scalar --json"
PLAN = "quantize granitemoe --recipe {} --dry-run --json"
WITH_JSON = (
    "quantize llama -o out.gguf --force --json",
    "repack mixed.gguf -o out.gguf --layout ggml --force --json",
    "run tile.gguf -p hello -n 2 --json",
    "bench tile.gguf mixed.gguf -p 4 -n 2 -r 1 -t 1 --profile --json",
    "eval tile.gguf --text text.txt --reference llama -c 32 --chunks 1 --json",
    "inspect tile.gguf --verify --json",
    "recipes --json",
    "backends --json",
)


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """The folder in which that release has written `FILES`, and a function that gives the output of its commands."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", "--prefix=mxtile/", request.param], capture_output=True)
    if archive.returncode:
        has_history = not subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD^"], capture_output=True).returncode
        (lacking if has_history else pytest.skip)(f"this copy lacks commit {request.param}")
    sources, folder = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("files")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(sources, **{"filter": "data"} if hasattr(tarfile, "data_filter") else {})

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(sources)}
        done = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def command(line):
        return python("-m", "mxtile.cli", *line.split())

    assert python("-c", "import mxtile.cli as cli; print(cli.__file__)").startswith(str(sources))
    (folder / "text.txt").write_text("The quick brown fox jumps over the lazy dog, 1234 times.\n" * 20)
    for name, arguments in FILES.items():
        architecture = arguments.split()[0]
        write_checkpoint(folder / architecture, architecture)
        command(f"quantize {arguments} -o {name}")
    return folder, command


@pytest.fixture
def then(release, monkeypatch):
    folder, command = release
    monkeypatch.chdir(folder)
    return command


def key_paths(value, path=()):
    if isinstance(value, dict):
        inner = [key_paths(item, (*path, key)) for key, item in value.items()]
    else:
        inner = [key_paths(item, path) for item in value] if isinstance(value, list) else []
    return {path}.union(*inner)


def options(help_text):
    """Those that the help lists, not those that its examples or descriptions mention."""
    heads = re.findall(r"(?m)^  (-\S+(?: \S+)*)", help_text)
    return {option for head in heads for option in re.findall(r"(?<![\w-])--?[a-z][\w-]*", head)}


def test_a_release_is_listed():
    assert RELEASES


@pytest.mark.parametrize("name", FILES)
def test_its_files_open_whole(then, mxtile, name):
    old, new = json.loads(then(f"inspect {name} --json")), mxtile("inspect", name, "--verify", "--json").json()
    assert new["verify"]["checksum"] == "match"
    assert old["metadata"].items() <= new["metadata"].items()
    for before, now in zip(old["tensors"], new["tensors"], strict=True):
        assert before.items() <= now.items()
    old, new = json.loads(then(SCORE.format(name))), mxtile(*SCORE.format(name).split()).json()
    assert new["results"][0]["ppl"] == pytest.approx(old["results"][0]["ppl"], rel=1e-3)


def formats(plan):
    return {tensor["name"]: tensor["format"] for tensor in plan["tensors"]}


def test_its_recipes_give_the_same_formats(then, mxtile):
    Path("printed.toml").write_text(then("recipes nvfp4"))
    for recipe in ("saved.toml", "printed.toml"):
        before = formats(json.loads(then(PLAN.format(recipe))))
        assert {"mxfp6", "nvfp4"} <= set(before.values())
        assert formats(mxtile(*PLAN.format(recipe).split(), "--calibration", "none").json()) == before


@pytest.mark.parametrize("line", WITH_JSON, ids=lambda line: line.split()[0])
def test_its_options_and_json_keys_remain(then, mxtile, line):
    name = line.split()[0]
    assert {"--json"} < options(then(f"{name} --help")) <= options(mxtile(name, "--help").out)
    assert key_paths(json.loads(then(line))) <= key_paths(mxtile(*line.split()).json())
