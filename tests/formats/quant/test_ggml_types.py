"""What other people's GGUFs hold: further types, older type numbers and split files."""

import struct

import gguf
import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.gguf.summary import summarize
from mxtile.formats.model import TensorInfo
from mxtile.formats.quant.table import MXFP6
from mxtile.system.errors import MxtileError
from tests.foreign_files import Type, random_blocks, write_foreign
from tests.gguf_edits import write_gguf


@pytest.mark.parametrize(
    ("kind", "bits"), [(Type.Q4_0, 4.5), (Type.Q4_K, 4.5), (Type.Q6_K, 6.5625), (Type.IQ2_XXS, 2.0625)]
)
def test_other_types_keep_their_bytes_and_names(tmp_path, kind, bits):
    data = random_blocks(kind, 6).reshape(2, 3, -1)
    (path,) = write_foreign(tmp_path / "a.gguf", {"w": (kind, data)})
    summary = summarize(model := open_gguf(path))
    np.testing.assert_array_equal(model.values("w"), gguf.dequantize(data, kind))
    assert (summary["tensors"][0]["format"], summary["bits_per_weight"]) == (kind.name.lower(), bits)

    write_gguf(tmp_path / "copy.gguf", {}, [model.tensors["w"]], [model.tensors["w"].read()])
    (copy,) = gguf.GGUFReader(tmp_path / "copy.gguf").tensors
    assert (copy.tensor_type, copy.data.tobytes()) == (kind, data.tobytes())


def test_a_type_that_nothing_decodes_is_named(tmp_path):
    (path,) = write_foreign(tmp_path / "a.gguf", {"w": (Type.Q8_K, np.zeros((1, 292), np.uint8))})
    with pytest.raises(MxtileError, match=r"tensor w has type 15 \(llama.cpp's Q8_K\)"):
        open_gguf(path)


def renumber(path, old, new):
    """Changes the type of every matrix of 16 x 128."""
    entry = struct.Struct("<QQI")
    path.write_bytes(path.read_bytes().replace(entry.pack(128, 16, old), entry.pack(128, 16, new)))


def test_type_42_is_told_by_its_size(tmp_path):
    rng, layout, path = np.random.default_rng(0), MXFP6.layouts[0], tmp_path / "tiles.gguf"
    codes, scales = rng.integers(0, 64, (16, 128), np.uint8), rng.integers(120, 130, (16, 4), np.uint8)
    data = np.concatenate([np.zeros(32, np.uint8), layout.pack(codes, scales)])
    write_gguf(path, {}, [TensorInfo(name, (16, 128), MXFP6, layout) for name in "ab"], [data, data])
    renumber(path, 50, 42)
    assert struct.pack("<QQI", 128, 16, 42) in path.read_bytes()
    np.testing.assert_array_equal(open_gguf(path).values("b"), MXFP6.decode(codes, scales))

    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(MxtileError, match="cut short"):
        open_gguf(path)

    (path,) = write_foreign(path, {name: (Type.Q4_0, np.zeros((16, 72), np.uint8)) for name in "ab"})
    renumber(path, Type.Q4_0, 42)
    with pytest.raises(MxtileError, match="Q2_0"):
        open_gguf(path)


def write_parts(path, names="abcde"):
    tensors = {name: (Type.F32, np.full((2, 3), ord(name), np.float32)) for name in names}
    return write_foreign(path, tensors, {"general.name": "whole"}, split_max_tensors=2)


def test_any_part_opens_the_whole(tmp_path):
    parts = write_parts(tmp_path / "m.gguf")
    assert len(parts) == 3
    for part in parts:
        model = open_gguf(part)
        assert model.metadata == {"general.architecture": "llama", "general.name": "whole"}
        assert [model.values(name)[1, 2] for name in model.tensors] == list(b"abcde")
        assert summarize(model)["bytes"] == sum(path.stat().st_size for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda parts, others: parts[1].unlink(), r"m-00002-of-00003\.gguf is missing"),
        (lambda parts, others: parts[2].write_bytes(parts[1].read_bytes()), "is not part 3"),
        (lambda parts, others: others[2].replace(parts[2]), "hold 6 tensors, not 5"),
        (lambda parts, others: parts[1].write_bytes(parts[1].read_bytes()[:-40]), "00002-of-00003.*cut short"),
    ],
)
def test_parts_that_do_not_make_a_whole(tmp_path, spoil, cause):
    parts = write_parts(tmp_path / "m.gguf")
    spoil(parts, write_parts(tmp_path / "other.gguf", "uvwxyz"))
    with pytest.raises(MxtileError, match=cause):
        open_gguf(parts[0])
