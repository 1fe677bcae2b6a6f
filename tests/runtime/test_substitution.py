import gguf
import numpy as np
import pytest

from mxtile.formats import rows
from mxtile.formats.gguf.reader import open_gguf
from mxtile.recipes.quantize import quantize
from mxtile.runtime import substitution
from mxtile.runtime.substitution import foreign_types, loaded_bytes, substitute
from mxtile.system.errors import MxtileError
from tests.foreign_files import Type, random_blocks, requantize, write_foreign
from tests.tiny_models import write_checkpoint


def model_of(tmp_path, kind, data):
    return open_gguf(write_foreign(tmp_path / "a.gguf", {"w": (kind, data), "norm": (Type.F32, np.ones(4, "f4"))})[0])


@pytest.mark.parametrize("kind", [Type.TQ2_0, Type.TQ1_0])
def test_exact_and_near_copies(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(rows, "SLICE_WEIGHTS", 3 * 256)
    data = random_blocks(kind, 10).reshape(2, 5, -1)
    data[1, 1] = 0
    model, values = model_of(tmp_path, kind, data), gguf.dequantize(data, kind)
    exact, near = substitute(model, True, 2), substitute(model, False, 2)
    np.testing.assert_array_equal(exact.values("w"), values)
    step = np.abs(values).reshape(-1, 32).max(axis=1, keepdims=True) / 127
    assert (np.abs(near.values("w") - values).reshape(-1, 32) <= 0.501 * step + 4e-6).all()
    assert (foreign_types(model), foreign_types(near), near.tensors["w"].format.name) == (
        [kind.name.lower()],
        [],
        "q8_0",
    )
    assert loaded_bytes(model, exact=True) == 4 * (values.size + 4)


def test_damaged_and_oversized_models_are_refused(tmp_path, monkeypatch):
    model = model_of(tmp_path, Type.TQ2_0, np.full((2, 66), 0xFF, np.uint8))
    with pytest.raises(MxtileError, match="tensor w holds NaN"):
        substitute(model, False, 1)
    monkeypatch.setattr(substitution, "memory_bytes", lambda: 200)
    with pytest.raises(MxtileError, match="that are available"):
        substitute(model, True, 1)


@pytest.mark.parametrize(("kind", "bits"), [(Type.Q5_0, 5.5), (Type.TQ2_0, 2.06)], ids=["kernels", "converted"])
def test_the_commands_take_a_split_file_of_another_type(mxtile, tmp_path, kind, bits):
    folder = write_checkpoint(tmp_path / "in", hidden_size=256, intermediate_size=256)
    source = quantize(str(folder), tmp_path / "a.gguf", recipe="bf16").output
    theirs, is_converted = requantize(source, tmp_path / "q.gguf", kind, split_max_tensors=8), kind is Type.TQ2_0
    decoded = requantize(theirs, tmp_path / "f.gguf", Type.F32)
    prompt = ("-p", "the dog", "-n", 2, "--temp", 0, "--json")
    ran = mxtile("run", theirs, *prompt)
    assert ran.json()["tokens"] == mxtile("run", decoded, *prompt).json()["tokens"]
    assert ran.json()["prompt_tokens"] == mxtile("run", source, *prompt).json()["prompt_tokens"]
    assert ("no kernels for" in ran.err) == is_converted

    bench = ("bench", theirs, decoded, "-p", 0, "-n", 1, "-r", 1)
    found = [result["converted_from"] for result in mxtile(*bench, "--json").json()["results"]]
    assert found == [["tq2_0"] * is_converted, []]
    assert ["(tq2_0 run as q8_0)" in line for line in mxtile(*bench).out.splitlines()[:3]] == [
        False,
        is_converted,
        False,
    ]

    (text := tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog " * 3)
    line = "eval", theirs, "--text", text, "-c", 16, "--reference", decoded, "--backend", "scalar", "--json"
    (result,) = mxtile(*line).json()["results"]
    assert result["kld_max"] <= (0 if is_converted else 1e-6)
    assert result["bytes"] == sum(part.stat().st_size for part in tmp_path.glob("q-*"))
    assert bits < result["bits_per_weight"] < bits + 0.1


def test_a_scale_that_is_nan_gives_an_error_and_no_reply(mxtile, tiny_gguf, tmp_path):
    path = requantize(tiny_gguf, tmp_path / "a.gguf", Type.Q4_0)
    at = open_gguf(path).tensors["blk.0.ffn_up.weight"].place.offset
    (damaged := tmp_path / "b.gguf").write_bytes(path.read_bytes()[:at] + b"\xff\xff" + path.read_bytes()[at + 2 :])
    outcome = mxtile("run", damaged, "-p", "the dog", "-n", 2)
    assert (outcome.status, outcome.out.strip()) == (1, "") and "weights are damaged" in outcome.err
