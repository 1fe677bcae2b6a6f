"""Other people's GGUFs in the cpu layout, and back."""

from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.model import Tensor
from mxtile.formats.quant.ggml_types import WITH_KERNELS
from mxtile.formats.quant.layouts import HEADER
from mxtile.formats.quant.scales import sibling_tensors
from mxtile.formats.quant.table import MXFP6, NVFP4, layout_of
from mxtile.recipes.repack.repacking import repack
from mxtile.recipes.repack.stock_files import keeps_its_keys
from tests.foreign_files import Type, moderate_blocks, random_blocks, requantize, write_foreign

COPIED_KEYS = {"mxtile.format_version": 1, "mxtile.checksum.list": 7, "mxtile.checksum.tensors": [1, 2], "last": "x"}
"""As llama-quantize leaves them when its source came from mxtile."""


@pytest.mark.parametrize("keys", [{"general.file_type": 15}, COPIED_KEYS], ids=["stock", "copied keys"])
def test_every_type_comes_back_byte_for_byte(tmp_path, keys):
    tensors = {name: (kind := Type[name.upper()], random_blocks(kind, 19)) for name in (*WITH_KERNELS, "tq1_0")}
    tensors["experts"] = Type.Q6_K, moderate_blocks(Type.Q6_K, 3 * 32 * 2).reshape(3, 32, -1)
    tensors["odd experts"] = Type.Q4_K, random_blocks(Type.Q4_K, 10).reshape(2, 5, -1)
    tensors |= {"most": (Type.Q8_0, random_blocks(Type.Q8_0, 300)), "four": (Type.MXFP4, random_blocks(Type.MXFP4, 16))}
    (stock,) = write_foreign(tmp_path / "stock.gguf", tensors, keys)
    written = repack(stock, tmp_path / "cpu.gguf", "cpu", threads=2)
    before, after = open_gguf(stock), open_gguf(written.output)
    assert {name for name, tensor in after.tensors.items() if tensor.layout.name != "cpu"} == {
        "tq1_0",
        "odd experts",
        "most",
    }
    assert "cpu layout is not llama.cpp's" in written.obstacles["llama.cpp"]
    for name in tensors:
        np.testing.assert_array_equal(after.values(name), before.values(name))
    through_tile = repack(written.output, tmp_path / "tile.gguf", "tile").output
    for source in (written.output, through_tile):
        back = repack(source, tmp_path / "back.gguf", "ggml", force=True)
        assert back.output.read_bytes() == stock.read_bytes() and back.bytes == stock.stat().st_size


def test_the_interleaved_file_runs_alike_and_is_guarded_by_checksums(mxtile, tiny_gguf, tmp_path):
    stock, own = requantize(tiny_gguf, tmp_path / "stock.gguf", Type.Q5_1), tmp_path / "cpu.gguf"
    assert mxtile("repack", stock, "-o", own, "--layout", "cpu", "--json").json()["loads_in"] == ["mxtile"]
    prompt = "-p", "the dog the dog the", "-n", 8, "--temp", 0, "--json"
    wanted = mxtile("run", stock, *prompt).json()["tokens"]
    assert mxtile("run", own, *prompt, "--spec", stock).json()["tokens"] == wanted
    assert mxtile("inspect", own, "--verify").status == 0
    (damaged := tmp_path / "damaged.gguf").write_bytes(own.read_bytes()[:-2000] + bytes(2000))
    for line in (("run", damaged, *prompt), ("repack", damaged, "-o", tmp_path / "back.gguf", "--layout", "ggml")):
        assert "does not match its checksum" in mxtile(*line).err


def test_a_file_whose_tensors_need_the_exports_records_does_not_pass_for_a_stock_file(tmp_path):
    tile = MXFP6.layouts[0]
    codes = MXFP6.encode(np.random.default_rng(0).standard_normal((16, 64), np.float32))
    stored = np.concatenate([np.frombuffer(HEADER.pack(1, 1), np.uint8), tile.pack(*codes)])
    (plain,) = write_foreign(tmp_path / "plain.gguf", {"four": (Type.Q4_0, random_blocks(Type.Q4_0, 16))})
    model = open_gguf(plain)
    tensors = {**model.tensors, "six": Tensor("six", (16, 64), MXFP6, tile, stored.view)}
    assert keeps_its_keys(model, "cpu") and not keeps_its_keys(replace(model, tensors=tensors), "cpu")
    scaled = {
        **model.tensors,
        "token_embd.weight": replace(
            tensors["six"], name="token_embd.weight", format=NVFP4, layout=layout_of(NVFP4, "ggml")
        ),
    }
    assert keeps_its_keys(replace(model, tensors=scaled), "cpu")
    scaled |= {one.name: one for one in sibling_tensors("token_embd.weight", np.array([2], np.float32))}
    assert not keeps_its_keys(replace(model, tensors=scaled), "cpu")
