"""Names and metadata from files stay text, whichever command shows them."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from mxtile.formats.gguf.reader import open_gguf
from tests.fuzzing.judge import STEERING
from tests.fuzzing.mutations import HOSTILE
from tests.gguf_edits import write_tensors
from tests.tiny_models import edit_config, write_checkpoint

SHOWN = r"\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e[/red][link=x]"


def assert_shown_as_text(outcome, status=0):
    assert outcome.status == status, outcome.err
    assert SHOWN in outcome.out + outcome.err
    assert not STEERING.search(outcome.out + outcome.err)


@pytest.fixture
def changed(tiny_gguf, tmp_path):
    def write(metadata, *extra):
        model = open_gguf(tiny_gguf)
        tensors = (*model.tensors.values(), *(replace(model.tensors["output_norm.weight"], name=n) for n in extra))
        return write_tensors(tmp_path / "a.gguf", *tensors, metadata={**model.metadata, **metadata})

    return write


@pytest.mark.parametrize("metadata", [{"general.name": HOSTILE}, {HOSTILE: 1}, {"tags": [HOSTILE]}])
def test_metadata(mxtile, changed, metadata):
    assert_shown_as_text(mxtile("inspect", changed(metadata)))


def test_a_tensors_name(mxtile, changed):
    path = changed({}, HOSTILE)
    assert_shown_as_text(mxtile("inspect", path, "--tensors"))
    assert_shown_as_text(mxtile("run", path, "-p", "a"), 1)
    assert_shown_as_text(mxtile("run", path, "-p", "a", "--debug"), 1)
    as_json = mxtile("inspect", path, "--json")
    assert as_json.json()["tensors"][-1]["name"] == HOSTILE and not STEERING.search(as_json.out)


def test_a_templates_own_message(mxtile, changed):
    path = changed({"tokenizer.chat_template": f"{{{{ raise_exception({HOSTILE!r}) }}}}"})
    assert_shown_as_text(mxtile("run", path, "-p", "a"), 1)


def test_a_configuration(mxtile, tmp_path):
    edit_config(write_checkpoint(tmp_path, num_hidden_layers=1), model_type=HOSTILE)
    assert_shown_as_text(mxtile("quantize", tmp_path, "--calibration", "none", "--dry-run"), 1)


def test_a_printed_recipe_loads_as_it_was(mxtile, tmp_path):
    path = tmp_path / "a.toml"
    path.write_text('name = "\\u001b\\u009b\\u202e\\u007f"\nrules = [{match = "*", format = "f32"}]')
    wanted, printed = mxtile("recipes", path, "--json").json(), mxtile("recipes", path).out
    path.write_text(printed)
    assert not STEERING.search(printed)
    assert mxtile("recipes", path, "--json").json() == wanted


@pytest.mark.posix
def test_a_files_name_in_a_benchmark(mxtile, tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bench = ("bench", shutil.copy(tiny_gguf, "=1+$x^$<b>\x1b.gguf"), "-p", 0, "-n", 1, "-r", 1, "-t", 1, "--format")
    (row,) = csv.DictReader(mxtile(*bench, "csv", "--plot", "a.svg").out.splitlines())
    assert row["model"] == r"'=1+$x^$<b>\x1b.gguf"
    assert r"=1+$x^$<b>\x1b" in "".join(ElementTree.parse("a.svg").getroot().itertext())
    assert r"1+\$x^\$\<b\>\\x1b" in mxtile(*bench, "md").out


@pytest.mark.parametrize(
    "line",
    [
        "quantize {source} -o {new}.gguf --save-recipe {new}.toml --recipe {recipe}",
        "quantize {source} --dry-run --recipe {recipe} -o {new}.gguf",
        "quantize {source} --dry-run --imatrix {text}",
        "quantize {source} -o {new}.gguf --calibration {text} --calibration-tokens 9000",
        "repack {model} --layout cpu -o {new}.gguf",
        "repack {model} --layout cpu -o {model}",
        "run {model} -p a -n 1 -c 999 --json",
        "run {model} -p a --spec mtp",
        "eval {model} -f {text} -c 8 --chunks 1 --reference {source} --save-reference {new}.kld --max-kld 0",
        "bench {model} -p 0 -n 1 -r 1 -t 1",
        "bench {model} --baseline {text}",
        "inspect {text}",
        "recipes {text}",
    ],
)
@pytest.mark.posix
def test_the_names_of_files_in_every_command(mxtile, tiny_gguf, tmp_path, monkeypatch, line):
    """An archive names its files, and a shell's pattern puts those names on the command line."""
    monkeypatch.chdir(tmp_path)
    name = HOSTILE.replace("/", "")
    paths = {"model": shutil.copy(tiny_gguf, f"{name}.gguf"), "recipe": f"{name}.toml", "text": f"{name}.txt"}
    paths |= {"source": shutil.copytree(tiny_gguf.parent / "llama", name), "new": f"{name}-new"}
    Path(paths["recipe"]).write_text('rules = [{match = "*", format = "bf16"}]')
    Path(paths["text"]).write_text("the quick brown fox " * 9)
    outcome = mxtile(*(word.format_map(paths) for word in line.split()))
    assert r"\x1b]0;title" in outcome.out + outcome.err
    assert not STEERING.search(outcome.out + outcome.err) and "unexpected " not in outcome.err
