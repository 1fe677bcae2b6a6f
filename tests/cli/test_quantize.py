import pytest

from tests.tiny_models import write_checkpoint


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_checkpoint(tmp_path / "tiny", intermediate_size=96)


def test_json_describes_the_file_and_notices_stay_off_standard_output(mxtile, folder):
    outcome = mxtile(
        "quantize", folder, "--calibration", "none", "--recipe", "nvfp4", "--set", "*attn_v*=bf16", "-t", 2, "--json"
    )
    result = outcome.json()
    assert result["output"] == "tiny-nvfp4.gguf"
    inspected = mxtile("inspect", result["output"], "--json").json()
    assert (result["bytes"], result["bits_per_weight"]) == (inspected["bytes"], inspected["bits_per_weight"])
    formats = {tensor["name"]: tensor["format"] for tensor in inspected["tensors"]}
    assert {tensor["name"]: tensor["format"] for tensor in result["tensors"]} == formats
    assert (formats["blk.1.attn_v.weight"], formats["blk.1.attn_q.weight"]) == ("bf16", "nvfp4")
    assert "warning: blk.0.ffn_down.weight gets q8_0" in outcome.err


def test_a_dry_run_prints_the_plan_and_writes_nothing(mxtile, folder):
    outcome = mxtile("quantize", folder, "--calibration", "none", "--dry-run")
    (line,) = (line for line in outcome.out.splitlines() if line.startswith("blk.1.ffn_down.weight"))
    assert "128 x 96" in line and "q8_0 instead of mxfp6" in line
    assert "Would write tiny-mxfp6.gguf" in outcome.out
    assert list(folder.parent.iterdir()) == [folder]


def test_an_existing_output_needs_force(mxtile, folder):
    (output := folder.parent / "out.gguf").write_bytes(b"old")
    refused = mxtile("quantize", folder, "--calibration", "none", "-o", output)
    assert (refused.status, refused.out, output.read_bytes()) == (1, "", b"old")
    assert "--force" in refused.err
    assert "Wrote" in mxtile("quantize", folder, "--calibration", "none", "-o", output, "--force").out
    assert output.read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize("option", [("--layout", "rows"), ("--recipe", "fp5"), ("--set", "nothing=mxfp6")])
def test_bad_options_write_nothing(mxtile, folder, option):
    outcome = mxtile("quantize", folder, "--calibration", "none", *option)
    assert (outcome.status, outcome.out) == (2 if option[0] == "--layout" else 1, "")
    assert option[1] in outcome.err
    assert list(folder.parent.iterdir()) == [folder]
