import shutil

import pytest

from tests.tiny_models import write_checkpoint

GREEDY = ("--raw", "-p", "hello", "-n", 8, "--temp", 0, "--backend", "scalar", "--json")


@pytest.mark.parametrize("layout", ["cpu", "ggml"])
def test_the_result_runs_alike_and_is_described(mxtile, tiny_gguf, tmp_path, layout):
    outcome = mxtile("repack", tiny_gguf, "-o", output := tmp_path / "b.gguf", "--layout", layout, "--json")
    result, inspected = outcome.json(), mxtile("inspect", output, "--verify", "--json").json()
    assert (result["output"], result["layout"], result["lossless"]) == (str(output), layout, True)
    assert ("ollama" in result["loads_in"]) == (layout == "ggml")
    assert (result["bytes"], result["bits_per_weight"]) == (inspected["bytes"], inspected["bits_per_weight"])
    grown = [tensor for tensor in result["tensors"] if tensor["bytes"] > tensor["source_bytes"]]
    assert bool(grown) == ("grows" in outcome.err) == (layout == "ggml")
    assert mxtile("run", output, *GREEDY).json()["tokens"] == mxtile("run", tiny_gguf, *GREEDY).json()["tokens"]


def test_a_loss_shows_in_text_and_json(mxtile, tmp_path):
    folder = write_checkpoint(tmp_path / "in")
    quantize = "quantize", folder, "--calibration", "none", "--set", "*=nvfp4", "--force", "-o"
    tile, export = mxtile(*quantize, tmp_path / "a.gguf", "--json").json(), ("--layout", "ggml", "--force")
    repack = "repack", tile["output"], "-o", tmp_path / "b.gguf", *export
    outcome, result = mxtile(*repack), mxtile(*repack, "--json").json()
    assert "NOT lossless: 1 tensor changed" in outcome.out
    assert "warning: token_embd.weight is not kept exactly" in outcome.err
    assert not result["lossless"] and [t["name"] for t in result["tensors"] if not t["exact"]] == ["token_embd.weight"]
    direct = mxtile(*quantize, tmp_path / "c.gguf", *export, "--json").json()
    assert (direct["altered_by_layout"], tile["altered_by_layout"]) == (["token_embd.weight"], [])


@pytest.mark.parametrize(
    ("options", "programs", "line"),
    [
        ("--recipe mxfp6", 1, "Loads in mxtile; not in llama.cpp or ollama, as the tile layout is not llama.cpp's"),
        ("--recipe q8_0", 3, "Loads in mxtile, llama.cpp and ollama"),
        ("--recipe mxfp4 --layout ggml --dry-run", 3, "Would load in mxtile, llama.cpp and ollama"),
        ("--recipe nvfp4 --layout ggml", 2, "not in ollama, as ollama has no nvfp4"),
    ],
)
def test_the_last_line_says_which_programs_load_the_file(mxtile, tmp_path, options, programs, line):
    folder = write_checkpoint(tmp_path / "in", num_hidden_layers=1)
    command = "quantize", folder, "--calibration", "none", "-o", tmp_path / "a.gguf", "--force", *options.split()
    assert line in mxtile(*command).out.splitlines()[-1]
    assert mxtile(*command, "--json").json()["loads_in"] == ["mxtile", "llama.cpp", "ollama"][:programs]


def test_bad_requests_change_nothing(mxtile, tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_gguf, "a.gguf")
    (tmp_path / "link.gguf").hardlink_to("a.gguf")
    write_checkpoint(tmp_path / "in")
    assert mxtile("quantize", "in", "--calibration", "none", "--recipe", "mxfp8", "-o", "eight.gguf").status == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    for line, cause in {
        "repack a.gguf -o a.gguf --layout cpu --force": "one of the input files",
        "repack a.gguf -o link.gguf --layout cpu --force": "one of the input files",
        "repack a.gguf -o eight.gguf --layout cpu": "--force",
        "repack eight.gguf -o a.gguf --layout ggml --force": "no type for mxfp8",
        "quantize a.gguf -o b.gguf": "already quantized",
    }.items():
        outcome = mxtile(*line.split())
        assert (outcome.status, outcome.out) == (1, "") and cause in outcome.err, line
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before
