import struct
import zlib

import gguf
import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.gguf.verify import Verdict, verify
from mxtile.formats.quant.table import MXFP6, MXFP8, NVFP4, Q8_0
from mxtile.formats.rows import from_values
from tests.gguf_edits import block_tensor, overwrite, random_blocks, without_checksums, write_tensors

NAN = struct.pack("<f", np.nan)


@pytest.fixture
def path(tmp_path):
    codes, scales = random_blocks(Q8_0, (2, 64))
    return write_tensors(
        tmp_path / "a.gguf",
        block_tensor("six", MXFP6, *random_blocks(MXFP6, (19, 64))),
        block_tensor("four", NVFP4, *random_blocks(NVFP4, (19, 64)), layout=1),  # Its padding has NaN scales.
        block_tensor("stock", NVFP4, *random_blocks(NVFP4, (2, 3, 64)), layout=2),
        from_values("stock.scale", np.float32([2, 3])),
        block_tensor("eight", MXFP8, *random_blocks(MXFP8, (16, 64))),
        block_tensor("q", Q8_0, codes, scales.astype(np.uint16)),
        from_values("norm", np.float32([-1, 0, 1])),
    )


def test_checksums_are_as_the_manual_says(path):
    model = open_gguf(path)
    assert model.metadata["mxtile.checksum.tensors"].tolist() == [zlib.crc32(t.read()) for t in model.tensors.values()]
    listed = b"six 50 64 19\nfour 1011 64 19\nstock 40 64 3 2\nstock.scale 0 2\neight 1002 64 16\nq 8 64 2\nnorm 0 3\n"
    assert model.metadata["mxtile.checksum.list"] == zlib.crc32(listed)
    assert verify(model) == Verdict("match", [])


def test_only_a_checksum_notices_a_changed_weight(path):
    overwrite(path, "six", 40, b"\x01")
    assert verify(open_gguf(path)) == Verdict("mismatch", ["tensor six does not match its checksum"])
    assert verify(open_gguf(without_checksums(path))) == Verdict("absent", [])


@pytest.mark.parametrize(
    ("name", "offset", "data", "problem"),
    [
        ("six", 0, NAN, "weight scale nan"),
        ("six", 0, bytes(4), "weight scale 0"),
        ("four", 4, struct.pack("<f", -2), "input scale -2"),
        ("six", 32 + 384, b"\xff", "block scale that is NaN"),
        ("four", 32 + 512, b"\x7f", "block scale that is NaN"),
        ("stock", 37, b"\x90", "negative block scale"),
        ("stock.scale", 4, bytes(4), "not positive"),
        ("eight", 99, b"\xff", "holds NaN"),
        ("q", 34, b"\x00\x7c", "NaN or infinite"),
        ("norm", 8, NAN, "holds NaN"),
    ],
)
def test_bad_numbers_are_found_without_a_checksum(path, name, offset, data, problem):
    overwrite(without_checksums(path), name, offset, data)
    (found,) = verify(open_gguf(path)).problems
    assert found.startswith(f"tensor {name} ") and problem in found


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda whole: whole + bytes(100), "bytes follow the last tensor"),
        (lambda whole: whole.replace(b"eight", b"night"), "for other tensors"),
    ],
)
def test_damage_outside_the_tensors(path, edit, problem):
    path.write_bytes(edit(path.read_bytes()))
    (found,) = verify(open_gguf(path)).problems
    assert problem in found


def test_a_sibling_of_the_wrong_length(tmp_path):
    tensors = block_tensor("a.weight", MXFP6, *random_blocks(MXFP6, (3, 16, 64))), from_values("a.scale", np.ones(2))
    (found,) = verify(open_gguf(write_tensors(tmp_path / "a.gguf", *tensors))).problems
    assert "a.scale beside it" in found


def test_checksums_that_another_tool_copied_are_stale_and_no_damage(path, tmp_path):
    """As after llama-quantize, which keeps the keys and the norms."""
    kept = open_gguf(path).metadata
    writer = gguf.GGUFWriter(tmp_path / "b.gguf", "llama")
    writer.add_array("mxtile.checksum.tensors", kept["mxtile.checksum.tensors"].view(np.int32).tolist())
    writer.add_uint32("mxtile.checksum.list", kept["mxtile.checksum.list"])
    writer.add_tensor("six", np.ones((19, 64), np.float16))
    writer.add_tensor("norm", np.float32([-1, 0, 1]))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    assert verify(open_gguf(tmp_path / "b.gguf")) == Verdict("stale", [])


def test_another_writer_may_leave_a_header_scale_at_zero(path):
    overwrite(without_checksums(path), "six", 0, bytes(8))
    path.write_bytes(path.read_bytes().replace(b"mxtile.format_version", b"others.format_version"))
    assert verify(open_gguf(path)) == Verdict("absent", [])
