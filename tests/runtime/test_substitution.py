import gguf
import numpy as np
import pytest

from mxtile.formats import rows
from mxtile.formats.gguf.reader import open_gguf
from mxtile.runtime import substitution
from mxtile.runtime.substitution import foreign_types, loaded_bytes, substitute
from mxtile.system.errors import MxtileError
from tests.foreign_files import Type, random_blocks, requantize, write_foreign


def model_of(tmp_path, kind, data):
    return open_gguf(write_foreign(tmp_path / "a.gguf", {"w": (kind, data), "norm": (Type.F32, np.ones(4, "f4"))})[0])


@pytest.mark.parametrize("kind", [Type.Q5_1, Type.Q4_K, Type.Q6_K, Type.IQ3_S])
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
    model = model_of(tmp_path, Type.Q4_0, np.full((2, 18), 0xFF, np.uint8))
    with pytest.raises(MxtileError, match="tensor w holds NaN"):
        substitute(model, False, 1)
    monkeypatch.setattr(substitution, "memory_bytes", lambda: 200)
    with pytest.raises(MxtileError, match="that are available"):
        substitute(model, True, 1)


def test_the_commands_take_a_split_file_of_another_type(mxtile, tiny_gguf, tmp_path):
    theirs = requantize(tiny_gguf, tmp_path / "q.gguf", Type.Q5_0, split_max_tensors=8)
    decoded = requantize(theirs, tmp_path / "f.gguf", Type.F32)
    prompt = ("-p", "the dog", "-n", 2, "--temp", 0, "--json")
    converted = mxtile("run", theirs, *prompt)
    assert converted.json()["tokens"] == mxtile("run", decoded, *prompt).json()["tokens"]
    assert converted.json()["prompt_tokens"] == mxtile("run", tiny_gguf, *prompt).json()["prompt_tokens"]
    assert "no kernels for q5_0" in converted.err

    bench = ("bench", theirs, decoded, "-p", 0, "-n", 1, "-r", 1)
    assert [result["converted_from"] for result in mxtile(*bench, "--json").json()["results"]] == [["q5_0"], []]
    assert ["(q5_0 run as q8_0)" in line for line in mxtile(*bench).out.splitlines()[:3]] == [False, True, False]

    (text := tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog " * 3)
    (result,) = mxtile("eval", theirs, "--text", text, "-c", 16, "--reference", decoded, "--json").json()["results"]
    assert (result["kld_max"], result["bytes"]) == (0, sum(part.stat().st_size for part in tmp_path.glob("q-*")))
    assert 5.5 < result["bits_per_weight"] < 5.6
