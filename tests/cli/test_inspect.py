import json

from mxtile.formats.gguf.reader import open_gguf
from mxtile.recipes.quantize import quantize
from tests.gguf_edits import overwrite, without_checksums
from tests.tiny_models import write_checkpoint


def test_json_gives_shapes_formats_and_scales(mxtile, tmp_path):
    path = quantize(
        str(write_checkpoint(tmp_path, "granitemoe")), tmp_path / "moe.gguf", recipe="nvfp4", calibration="none"
    ).output
    result, model = mxtile("inspect", path, "--json").json(), open_gguf(path)
    assert (result["architecture"], result["recipe"], result["bytes"]) == ("granitemoe", "nvfp4", path.stat().st_size)
    assert result["metadata"]["tokenizer.ggml.tokens"] == {"length": 299}
    tensors = {tensor["name"]: tensor for tensor in result["tensors"]}
    assert tensors["blk.0.attn_k.weight"] == {
        "name": "blk.0.attn_k.weight",
        "shape": [64, 128],
        "format": "nvfp4",
        "layout": "tile",
        "bytes": 32 + 8 * 576,
        "weight_scale": model.tensors["blk.0.attn_k.weight"].read()[:4].view("<f4")[0],
        "input_scale": 1,
    }
    experts = tensors["blk.0.ffn_up_exps.weight"]
    assert experts["weight_scale"] == model.values("blk.0.ffn_up_exps.scale").tolist()
    assert experts["input_scale"] == [1] * 5
    assert "5 x 64 x 128" in mxtile("inspect", path, "--tensors").out


def test_text_lists_tensors_only_when_asked(mxtile, tiny_gguf):
    short, long = mxtile("inspect", tiny_gguf).out, mxtile("inspect", tiny_gguf, "--tensors").out
    assert "llama.block_count" in short and "mxfp6" in short and "blk.0" not in short
    assert long.startswith(short) and "blk.1.ffn_down.weight" in long


def test_a_truncated_file_is_an_error(mxtile, tiny_gguf, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(tiny_gguf.read_bytes()[:-100])
    outcome = mxtile("inspect", tmp_path / "cut.gguf")
    assert (outcome.status, outcome.out) == (1, "")
    assert "cut.gguf is damaged: it is cut short" in outcome.err


def test_verify_passes_fails_or_says_that_there_is_no_checksum(mxtile, tiny_gguf, tmp_path):
    assert "every tensor matches its checksum" in mxtile("inspect", tiny_gguf, "--verify").out
    (path := tmp_path / "a.gguf").write_bytes(tiny_gguf.read_bytes())
    unchecked = mxtile("inspect", without_checksums(path), "--verify")
    assert unchecked.status == 0 and "has no checksum" in unchecked.out
    overwrite(path, "blk.1.ffn_up.weight", 0, b"\xff" * 4)
    text, as_json = mxtile("inspect", path, "--verify"), mxtile("inspect", path, "--verify", "--json")
    assert text.status == as_json.status == 1
    assert "FAILED: tensor blk.1.ffn_up.weight" in text.out and "a.gguf is damaged" in text.err
    assert json.loads(as_json.out)["verify"] == {
        "ok": False,
        "checksum": "absent",
        "problems": ["tensor blk.1.ffn_up.weight has the weight scale nan in its header"],
    }
