from dataclasses import replace

import gguf
import numpy as np
import pytest

from mxtile.formats import rows
from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.gguf.verify import verify
from mxtile.formats.quant.scales import sibling_tensors
from mxtile.formats.quant.table import MXFP4, MXFP6, MXFP8, NVFP4, Q8_0
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.originals import Original, original_keys
from mxtile.recipes.repack.q8_carrier import Carrier
from mxtile.recipes.repack.repacking import repack
from mxtile.system.errors import MxtileError
from tests.gguf_edits import (
    assert_same,
    block_tensor,
    overwrite,
    random_blocks,
    stock_weights,
    weights,
    without_checksums,
    write_tensors,
)
from tests.tiny_models import write_checkpoint

UP, EXPERTS, EMBEDDING = "blk.0.ffn_up.weight", "blk.0.ffn_up_exps.weight", "token_embd.weight"


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(rows, "SLICE_WEIGHTS", 6200)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """With experts, a head, and a vocabulary that ends in a partial group of rows."""
    folder = tmp_path_factory.mktemp("moe")
    return str(write_checkpoint(folder, "granitemoe", num_hidden_layers=1, tie_word_embeddings=False))


def repacked(path, layout, threads=2):
    return repack(path, path.with_suffix(f".{layout}.gguf"), layout, threads=threads)


def there_and_back(path, layout):
    there = repacked(path, layout)
    assert repacked(there.output, "tile", threads=1).output.read_bytes() == path.read_bytes()
    assert not there.inexact and there.bytes == there.output.stat().st_size
    return open_gguf(there.output)


@pytest.mark.parametrize(
    ("recipe", "layout", "file_type"),
    [
        *(("mxfp6", "cpu", 1010), ("nvfp4", "cpu", 1011), ("mxfp4", "cpu", 1012), ("mxfp8", "cpu", 1013)),
        *(("mxfp6", "ggml", 7), ("nvfp4", "ggml", 39), ("mxfp4", "ggml", 38)),
    ],
)
def test_a_layout_keeps_the_values_leads_back_and_is_what_quantize_writes(
    checkpoint, tmp_path, recipe, layout, file_type
):
    tile = quantize(checkpoint, tmp_path / "a.gguf", recipe=recipe, calibration="none").output
    model = there_and_back(tile, layout)
    assert {tensor.layout.name for tensor in model.tensors.values()} == {layout, "plain"}
    assert model.metadata["general.file_type"] == file_type
    assert_same(stock_weights(model.path) if layout == "ggml" else weights(model), weights(open_gguf(tile)))
    direct = quantize(checkpoint, tmp_path / "direct.gguf", recipe=recipe, layout=layout, threads=3, calibration="none")
    assert direct.output.read_bytes() == model.path.read_bytes()
    assert quantize(checkpoint, recipe=recipe, layout=layout, dry_run=True, calibration="none").bytes == direct.bytes
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize(
    ("weight_scale", "low", "high", "sibling"),
    [(1.25, 115, 125, None), (0.1, 115, 125, 0.1), (1.0, 60, 100, 2.0**-46), (1.0, 200, 210, 2.0**69)],
    ids=["exact in f16", "too many digits", "forty tiny octaves", "huge"],
)
def test_q8_0_needs_a_sibling_only_where_f16_falls_short(tmp_path, weight_scale, low, high, sibling):
    tensor = block_tensor(UP, MXFP6, *random_blocks(MXFP6, (100, 128), low, high), weight_scale, 0.5)
    tile = write_tensors(tmp_path / "a.gguf", tensor)
    model = open_gguf(exported := repacked(tile, "ggml").output)
    assert_same(stock_weights(exported), weights(open_gguf(tile)))
    assert list(model.tensors) == [UP, *["blk.0.ffn_up.scale"] * bool(sibling)]
    assert model.scales(UP) == (np.float32(sibling or 1), 1)
    back = open_gguf(repacked(exported, "cpu").output)
    assert (list(back.tensors), back.tensors[UP].format) == ([UP], MXFP6)
    assert back.scales(UP) == (np.float32(weight_scale), 0.5)
    assert_same(weights(back), weights(model))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", [EMBEDDING, EXPERTS])
def test_blocks_too_small_to_matter_get_no_sibling_and_the_loss_is_told(tmp_path, name, seed):
    """As in Granite 3.1 1B-A400M, where some blocks of the first experts are under 1e-20."""
    rng = np.random.default_rng(seed)
    codes, scales = random_blocks(MXFP6, (3, 32, 128) if name == EXPERTS else (96, 128), 119, 122)
    small = rng.random(scales.shape) < 0.2
    small[: seed % 2] = True  # A whole expert, or a row.
    scales[small] = rng.integers(0, 112, small.sum())
    tile = write_tensors(tmp_path / "a.gguf", block_tensor(name, MXFP6, codes, scales, 1 + rng.integers(16) / 16))
    result, wanted = repacked(tile, "ggml"), open_gguf(tile).values(name)
    errors = np.abs(stock_weights(result.output)[name] - wanted)
    assert [tensor.name for tensor in result.tensors] == result.inexact == [name]
    assert result.changes[name].layout_error == errors.max() < 1e-6
    assert not errors.reshape(*scales.shape, -1)[~small].any()
    back = open_gguf(repacked(result.output, "tile").output)
    assert back.tensors[name].format is MXFP6
    assert_same(weights(back), stock_weights(result.output))


def test_an_outlier_does_not_excuse_the_loss_of_all_else(tmp_path):
    codes, scales = random_blocks(MXFP6, (32, 128), 100, 103)
    scales[0, 0] = 130
    tile = write_tensors(tmp_path / "a.gguf", block_tensor(UP, MXFP6, codes, scales))
    assert_same(stock_weights(repacked(tile, "ggml").output), weights(open_gguf(tile)))


@pytest.mark.parametrize(
    ("scales", "has_sibling"),
    [
        ([1, 1, 1], False),
        ([2.0**-30, 1, 8], False),
        ([1, 1.25, 1], True),
        ([2.0**-120, 1, 1], True),
        ([1, -2, 1], True),
    ],
)
def test_mxfp4_takes_powers_of_two_into_its_blocks(tmp_path, scales, has_sibling):
    experts = block_tensor(EXPERTS, MXFP4, *random_blocks(MXFP4, (3, 16, 64)))
    siblings = sibling_tensors(EXPERTS, np.float32(scales), np.float32([3, 4, 5]))
    tile = write_tensors(tmp_path / "a.gguf", experts, *siblings, metadata={"general.file_type": 1001})
    model = there_and_back(tile, "ggml")
    assert list(model.tensors) == [EXPERTS, *[siblings[0].name] * has_sibling]
    assert_same(stock_weights(model.path), weights(open_gguf(tile)))


def test_exporting_an_export_drops_the_siblings_that_it_does_not_need(tmp_path):
    """The first release wrote one for every input scale, and for any block that F16 could not hold."""
    codes, scales = random_blocks(MXFP6, (2, 16, 64), 119, 122)
    scales[1, 5, 0] = 100
    inputs, carrier = np.float32([0.5, 2]), Carrier(MXFP6, 1.5, 1.5 * 2.0**-6)
    carried = block_tensor(EXPERTS, Q8_0, *carrier.widen((codes.reshape(32, -1), scales.reshape(32, -1))))
    siblings = sibling_tensors(EXPERTS, np.float32([carrier.sibling_scale] * 2), inputs)
    keys = original_keys({EXPERTS: Original(MXFP6, np.float32([1.5, 1.5]), inputs)})
    old = write_tensors(tmp_path / "old.gguf", replace(carried, shape=codes.shape), *siblings, metadata=keys)
    result = repacked(old, "ggml")
    assert [tensor.name for tensor in result.tensors] == [EXPERTS]
    for path, bound in ((old, 0), (result.output, 1e-7)):
        back = open_gguf(repacked(path, "tile").output)
        assert back.tensors[EXPERTS].format is MXFP6 and back.scales(EXPERTS)[1].tolist() == [0.5, 2]
        assert np.abs(back.values(EXPERTS) - 1.5 * MXFP6.decode(codes, scales)).max() <= bound


def test_the_scale_of_a_block_of_zeros_does_not_matter(tmp_path):
    codes, scales = random_blocks(MXFP6, (16, 64))
    codes[3, :32], scales[3, 0] = [0, 32] * 16, 0
    tile = write_tensors(tmp_path / "a.gguf", block_tensor(EMBEDDING, MXFP6, codes, scales, 1.5, 0.25))
    result = repacked(tile, "ggml")
    back = open_gguf(repacked(result.output, "tile").output)
    assert not result.inexact and [tensor.name for tensor in result.tensors] == [EMBEDDING]
    assert (back.tensors[EMBEDDING].format, back.scales(EMBEDDING)) == (MXFP6, (1.5, 0.25))
    assert_same(weights(back), weights(open_gguf(tile)))


@pytest.mark.parametrize(
    ("name", "format", "weight_scale", "low", "bound"),
    [(EMBEDDING, MXFP6, 0.1, 115, 2**-11), (EMBEDDING, NVFP4, 0.1, 115, 1 / 250), (UP, MXFP6, 1, 20, 2**-24)],
    ids=["a scale with no place", "nvfp4 with no place for its scale", "too wide a range"],
)
def test_a_loss_is_small_and_counted(tmp_path, caplog, name, format, weight_scale, low, bound):
    tensor = block_tensor(name, format, *random_blocks(format, (100, 128), low), weight_scale)
    tile = write_tensors(tmp_path / "a.gguf", tensor)
    result, wanted = repacked(tile, "ggml"), open_gguf(tile).values(name)
    errors = np.abs(stock_weights(result.output)[name] - wanted)
    assert 0 < errors.max() <= bound * np.abs(wanted).max()
    assert result.inexact == [name] and "token_embd.scale" not in open_gguf(result.output).tensors
    said = f"{np.count_nonzero(errors):,} of 12,800 weights change, by at most {errors.max():.3g}"
    assert said in result.changes[name].note and said in caplog.text
    assert result.changes[name].layout_error == errors.max()
    back = open_gguf(repacked(result.output, "tile").output)
    assert back.tensors[name].format is (Q8_0 if name == EMBEDDING else format)
    assert_same(weights(back), stock_weights(result.output))


@pytest.mark.parametrize(("weight_scale", "stored"), [(1.0, MXFP4), (1.75, Q8_0)])
def test_an_mxfp4_embedding_travels_exactly_without_siblings(tmp_path, weight_scale, stored):
    codes, scales = random_blocks(MXFP4, (19, 64))
    tensor = block_tensor(EMBEDDING, MXFP4, np.where(codes == 8, 0, codes), scales, weight_scale, 3)
    model = there_and_back(write_tensors(tmp_path / "a.gguf", tensor, metadata={"general.file_type": 1001}), "ggml")
    assert [tensor.format for tensor in model.tensors.values()] == [stored]


def test_a_header_scale_and_siblings_become_one_sibling(tmp_path):
    experts = block_tensor(EXPERTS, NVFP4, *random_blocks(NVFP4, (3, 16, 64)), 0.5, 2)
    sibling = rows.from_values("blk.0.ffn_up_exps.scale", np.float32([1, 2, 3]))
    tile = write_tensors(tmp_path / "a.gguf", sibling, experts, metadata={"general.file_type": 1000})
    there_and_back(tile, "cpu")
    model = open_gguf(repacked(tile, "ggml").output)
    assert model.values(sibling.name).tolist() == [0.5, 1, 1.5]
    assert model.values("blk.0.ffn_up_exps.input_scale").tolist() == [2, 2, 2]


def test_q8_0_that_another_tool_changed_stays_q8_0(tmp_path):
    tile = write_tensors(tmp_path / "a.gguf", block_tensor(UP, MXFP6, *random_blocks(MXFP6, (16, 64))))
    overwrite(exported := repacked(tile, "ggml").output, UP, 2, bytes([17]))
    result = repacked(without_checksums(exported), "tile")
    assert "no longer holds mxfp6" in result.changes[UP].note
    assert_same(weights(open_gguf(result.output)), weights(open_gguf(exported)))


def test_a_strangers_file_keeps_its_keys_and_what_fits_no_other_layout(tmp_path):
    writer, types, rng = gguf.GGUFWriter(tmp_path / "a.gguf", "unheard"), gguf.GGUFValueType, np.random.default_rng(0)
    writer.add_custom_alignment(64)
    for kind in set(types) - {types.STRING, types.ARRAY}:
        writer.add_key_value(f"one.{kind.name}", 1, kind)
        writer.add_key_value(f"many.{kind.name}", [1, 0], types.ARRAY, kind)
    writer.add_token_list([b"a", b"\xff\xfe"])
    writer.add_file_type(15)
    for name, columns in {UP: 64, "narrow.weight": 96}.items():
        blocks = gguf.quantize(rng.standard_normal((5, columns), np.float32), gguf.GGMLQuantizationType.MXFP4)
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.MXFP4)
    writer.add_tensor("k.weight", rng.integers(0, 60, (9, 144), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    result = repacked(tmp_path / "a.gguf", "cpu")
    assert [tensor.layout.name for tensor in result.tensors] == ["cpu", "ggml", "cpu"]
    assert "96 columns" in result.changes["narrow.weight"].note
    assert_same(weights(open_gguf(result.output)), stock_weights(tmp_path / "a.gguf"))
    before, after = (gguf.GGUFReader(p).fields for p in (tmp_path / "a.gguf", repacked(result.output, "ggml").output))
    for key in (key for key in before if not key.startswith("GGUF.")):
        assert b"".join(map(bytes, after[key].parts)) == b"".join(map(bytes, before[key].parts)), key


def test_a_file_without_checksums_gets_them(tmp_path):
    tile = write_tensors(tmp_path / "a.gguf", block_tensor(UP, MXFP6, *random_blocks(MXFP6, (16, 64))))
    assert verify(open_gguf(repacked(without_checksums(tile), "cpu").output)).checksum == "match"


@pytest.mark.parametrize("name", [EXPERTS, "blk.0.ffn_up_exps.scale"])
def test_damage_is_not_given_a_fresh_checksum(checkpoint, tmp_path, name):
    overwrite(tile := quantize(checkpoint, tmp_path / "a.gguf", calibration="none").output, name, 12, b"\x55")
    with pytest.raises(MxtileError, match=f"a.gguf is damaged: tensor {name} does not match"):
        repacked(tile, "ggml")
    assert list(tmp_path.iterdir()) == [tile]


def test_records_that_do_not_fit_are_refused(tmp_path):
    tensor = block_tensor(UP, MXFP8, *random_blocks(MXFP8, (16, 64)))
    with pytest.raises(MxtileError, match=r"mxtile\.original keys"):
        repacked(write_tensors(tmp_path / "a.gguf", tensor, metadata={"mxtile.original.tensors": [UP]}), "cpu")
