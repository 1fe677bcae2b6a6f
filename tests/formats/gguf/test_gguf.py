import contextlib
import os
import struct

import gguf
import numpy as np
import pytest

from mxtile.formats.gguf import spec as gguf_spec
from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.gguf.writer import gguf_size
from mxtile.formats.model import TensorInfo
from mxtile.formats.quant.table import BF16, F32, MXFP6
from mxtile.system.errors import MxtileError
from tests.gguf_edits import write_gguf

METADATA = {
    "general.architecture": "llama",
    "text": "naïve 字",
    "flag": True,
    "count": 7,
    "ratio": 0.25,
    "signed": np.int32(-3),
    "wide": np.uint64(1 << 40),
    "words": ["a", "", "ü"],
    "kinds": np.array([1, -2], np.int32),
}
MATRIX, VECTOR = np.arange(30, dtype=np.float32).reshape(2, 3, 5), np.float32([1.5, -2, 3])
TENSORS = [TensorInfo("first", (2, 3, 5), BF16, BF16.layouts[0]), TensorInfo("other", (3,), F32, F32.layouts[0])]
DATA = [BF16.encode(MATRIX[0]), BF16.encode(MATRIX[1]), F32.encode(VECTOR)]


@pytest.fixture
def path(tmp_path):
    write_gguf(tmp_path / "a.gguf", METADATA, TENSORS, DATA)
    return tmp_path / "a.gguf"


def test_the_gguf_package_reads_what_we_write(path):
    reader = gguf.GGUFReader(path)
    for key, value in (METADATA | {"mxtile.format_version": 1}).items():
        np.testing.assert_equal(reader.fields[key].contents(), value)
    types = [reader.fields[key].types[-1].name for key in METADATA]
    assert types == ["STRING", "STRING", "BOOL", "UINT32", "FLOAT32", "INT32", "UINT64", "STRING", "INT32"]
    for tensor, values in zip(reader.tensors, (MATRIX, VECTOR), strict=True):
        np.testing.assert_array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), values)
    assert path.stat().st_size == gguf_size(METADATA, TENSORS)


def write_with_the_package(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(128)
    writer.add_token_list(["x", "字"])
    writer.add_token_scores([0.5, -1.0])
    writer.add_tensor("vector", VECTOR)
    writer.add_tensor("matrix", MATRIX)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_we_read_what_the_gguf_package_writes(tmp_path):
    model = open_gguf(write_with_the_package(tmp_path / "b.gguf"))
    tokens = model.metadata["tokenizer.ggml.tokens"]
    assert (len(tokens), tokens[1], list(tokens)) == (2, "字", ["x", "字"])
    assert model.metadata["tokenizer.ggml.scores"].tolist() == [0.5, -1.0]
    np.testing.assert_array_equal(model.values("matrix"), MATRIX)
    data = model.tensors["matrix"].read()
    assert not data.flags.writeable and np.shares_memory(data, model.tensors["matrix"].read())


def test_a_copy_through_the_reader_is_identical(path, tmp_path):
    model = open_gguf(path)
    tensors = list(model.tensors.values())
    write_gguf(tmp_path / "copy.gguf", model.metadata, tensors, (tensor.read() for tensor in tensors))
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("data", [DATA[:2], DATA[::-1], DATA + DATA[:1]])
def test_data_of_the_wrong_length_writes_nothing(tmp_path, data):
    with pytest.raises(ValueError, match=r"bytes|data left"):
        write_gguf(tmp_path / "a.gguf", METADATA, TENSORS, data)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("value", [-1, 1 << 32, 1e39, "\ud800"])
def test_a_value_that_does_not_fit_is_named(value):
    with pytest.raises(MxtileError, match=r"the\.key"):
        gguf_size({"the.key": value}, [])


def test_a_file_cut_anywhere_is_refused(path):
    for length in reversed(range(path.stat().st_size - 20)):  # The rest is padding.
        os.truncate(path, length)
        with pytest.raises(MxtileError, match=r"a\.gguf.*(cut short|not a GGUF)"):
            open_gguf(path)


def test_any_changed_header_byte_gives_a_model_or_a_message(path):
    whole, opened = path.read_bytes(), 0
    for place in range(len(whole) - 96):
        for byte in (0, 9, 255):
            with path.open("r+b") as file:
                file.write(whole[:place] + bytes([byte]))
            with contextlib.suppress(MxtileError):
                model = open_gguf(path)
                assert all(tensor.read().size == tensor.stored_bytes for tensor in model.tensors.values())
                opened += 1
    assert 0 < opened < 3 * (len(whole) - 96)


def entry(name=b"other", columns=3, gguf_type=0, offset=64):
    return name + struct.pack("<IQIQ", 1, columns, gguf_type, offset)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"GGUF\3\0\0\0", b"GGUF\4\0\0\0", "GGUF version 4"),
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\3\0\0\0\2\0\0\0", b"GGUF\3\0\0\0\0\0\0\1", "has 16777216 tensors, and the limit is"),
        (b"ratio", b"count", "key count appears twice"),
        (entry(), entry(name=b"first"), "tensor first appears twice"),
        (entry(), entry(offset=32), "first and other overlap"),
        (entry(), entry(offset=68), "multiple of 32"),
        (entry(), entry(columns=0), "other is empty"),
        (entry(), entry(gguf_type=MXFP6.layouts[0].gguf_type), "3 columns"),
        (entry(), entry(gguf_type=4321), "other has type 4321,"),
    ],
)
def test_damage_is_named(path, old, new, cause):
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(MxtileError, match=cause):
        open_gguf(path)


def test_files_of_other_kinds_are_explained(tmp_path, monkeypatch):
    write_gguf(tmp_path / "split.gguf", {"split.count": np.uint16(2)}, [], [])
    with monkeypatch.context() as patch:
        patch.setattr(gguf_spec, "FORMAT_VERSION", 2)
        write_gguf(tmp_path / "newer.gguf", {}, [], [])
    causes = {"split.gguf": "split", "newer.gguf": "format_version 2.*Upgrade"}
    for name, cause in (causes | {"absent.gguf": "No such file", ".": "not a file"}).items():
        with pytest.raises(MxtileError, match=cause):
            open_gguf(tmp_path / name)
