import hashlib

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxtile.formats.quant.layouts import HEADER, as_matrices
from mxtile.formats.quant.table import FORMATS, GGUF_TYPES, MXFP4, MXFP6, MXFP8, NVFP4, Q8_0, BlockFormat, decode_body

BLOCK_STORAGES = [
    pytest.param(format, layout, id=f"{format.name}-{layout.name}")
    for format in FORMATS.values()
    if isinstance(format, BlockFormat)
    for layout in format.layouts
]


def patterned(format, rows, columns):
    """Codes and scales from arithmetic alone, so that pinned bytes depend on no random generator."""
    row, column = np.indices((rows, columns))
    codes = (row * 7 + column * 13 + row * column // 5) % (1 << format.element.bits)
    return codes.astype(np.uint8), (90 + (row * 3 + column // 16) % 37)[:, :: format.block].astype(np.uint8)


@pytest.mark.parametrize(("format", "layout"), BLOCK_STORAGES)
@given(rows=st.integers(1, 50), tiles=st.integers(1, 4), seed=st.integers(0, 1 << 30))
def test_pack_and_unpack_round_trip(format, layout, rows, tiles, seed):
    rng, columns = np.random.default_rng(seed), 64 * tiles
    codes = rng.integers(0, 1 << format.element.bits, (rows, columns), format.element.dtype)
    scales = rng.integers(0, 1 << format.scale.bits, (rows, columns // format.block), format.scale.dtype)
    body = layout.pack(codes, scales)
    assert body.size == layout.body_bytes((rows, columns))
    for found, wanted in zip(layout.unpack(body, rows, columns), (codes, scales), strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(("format", "layout"), BLOCK_STORAGES)
def test_slices_of_rows_join(format, layout):
    codes, scales = patterned(format, 41, 128)
    joined = np.concatenate([layout.pack(codes[:32], scales[:32]), layout.pack(codes[32:], scales[32:])])
    np.testing.assert_array_equal(joined, layout.pack(codes, scales))


@pytest.mark.parametrize(("format", "layout"), BLOCK_STORAGES)
def test_strided_views_pack_as_their_copies(format, layout):
    codes, scales = (part[:, : part.shape[1] // 2] for part in patterned(format, 16, 256))
    np.testing.assert_array_equal(layout.pack(codes, scales), layout.pack(codes.copy(), scales.copy()))


@pytest.mark.parametrize("name", ["19x64", "32x128", "3x16x192"])
def test_mxfp6_matches_the_public_implementation(shared, name):
    vector = np.load(shared / "vectors" / f"mxfp6-tile-{name}.npz")
    payload, values = vector["payload"], vector["values"]
    (layout,), (experts, rows, columns) = MXFP6.layouts[:1], as_matrices(values.shape)
    weight_scale, input_scale = HEADER.unpack_from(payload)
    body = payload[HEADER.size :]
    np.testing.assert_array_equal(decode_body(MXFP6, layout, body, values.shape) * weight_scale, values)
    repacked = layout.pack(*layout.unpack(body, experts * rows, columns))
    assert HEADER.pack(weight_scale, input_scale) + repacked.tobytes() == payload.tobytes()


def documented_place(format, row, column):
    """(bit of the code, byte of the scale) within a tile, by the formulas of docs/format.md."""
    g, lower = row % 8, row // 8
    if format.element.bits == 4:
        lane, slot = 4 * g + column % 32 // 8, 8 * (2 * (column // 32) + lower) + column % 8
        return 128 * lane + 4 * slot, 512 + (2 * g + lower) * (64 // format.block) + column // format.block
    fragment, c = divmod(column, 32)
    lane, slot = 4 * g + c % 16 // 4, 4 * (2 * (c // 16) + lower) + c % 4
    if format is MXFP6:
        return 8 * (416 * fragment + 12 * lane) + 6 * slot, 416 * fragment + 384 + 4 * g + lower
    return 8 * (512 * fragment + 16 * lane + slot), 1024 + (2 * g + lower) * 2 + fragment


@pytest.mark.parametrize("format", [MXFP6, NVFP4, MXFP4, MXFP8], ids=lambda format: format.name)
def test_every_code_and_scale_is_where_the_manual_says(format):
    codes, scales = patterned(format, 16, 64)
    tile = format.layouts[0].pack(codes, scales)
    bits = int.from_bytes(tile.tobytes(), "little")
    for row, column in np.ndindex(16, 64):
        code_bit, scale_byte = documented_place(format, row, column)
        assert (bits >> code_bit) % (1 << format.element.bits) == codes[row, column]
        assert tile[scale_byte] == scales[row, column // format.block]


def documented_cpu_code(format, unit, row, column):
    """By the formulas of docs/format.md."""
    words = unit[: 128 * format.element.bits].view("<u4").reshape(-1, 16)[:, row].tolist()
    if format.element.bits != 6:
        per_word = 32 // format.element.bits
        return (words[column // per_word] >> format.element.bits * (column % per_word)) % (1 << format.element.bits)
    a, b, c = ((word >> 16 * (column % 4 // 2)) % 65536 for word in words[column // 16 * 3 :][:3])
    x = ([a, b, c, (a >> 2) ^ (b >> 4) ^ (c >> 6)][column % 16 // 4] >> 8 * (column % 2)) % 64
    base = (-60, -56, -28, -24, 4, 0, 36, 32, -30, -26, 2, 6, -15, -13, -11, -9)[x % 16]
    return format.element.encode(-0.0 if x == 51 else (base + 8 * (x // 16)) / 8)


@pytest.mark.parametrize("format", [MXFP6, NVFP4, MXFP4, MXFP8], ids=lambda format: format.name)
def test_the_cpu_layout_is_as_the_manual_says_and_has_no_unused_bytes(format):
    codes, scales = patterned(format, 16, 64)
    unit = format.layouts[1].pack(codes, scales)
    assert unit.size == codes.size * format.element.bits // 8 + scales.size
    for row, column in np.ndindex(16, 64):
        assert documented_cpu_code(format, unit, row, column) == codes[row, column]
        slot = (16 * (column // 32) + row) * (32 // format.block) + column % 32 // format.block
        assert unit[128 * format.element.bits + slot] == scales[row, column // format.block]


GOLDEN = {
    50: ("mxfp6", "tile", "40a39db8518d50a7de21ec37", "df56f749bcfa1b87890f4f7a531cffac"),
    1010: ("mxfp6", "cpu", "053e579c6f75dfe89b56a3c2", "71eb36b70c1cad9e7fe905dedd8209fd"),
    1000: ("nvfp4", "tile", "d07a14be683512efd07a14be", "0b00463cd5795286c5572f7dd3646e63"),
    1011: ("nvfp4", "cpu", "d07a14be47e19b36be6813be", "bf2a93a7a3f98d3741c81e3698b92997"),
    1001: ("mxfp4", "tile", "d07a14be683512efd07a14be", "ff1da25470d4e0849b3d9c8ad167a5c2"),
    1012: ("mxfp4", "cpu", "d07a14be47e19b36be6813be", "ee937ff732629e39790d5f290ccbe300"),
    1002: ("mxfp8", "tile", "000d1a2738465563d0ddeaf7", "a9121de9d39ffe9f5df810a4a4750f56"),
    1013: ("mxfp8", "cpu", "000d1a270714212e0e1b2836", "8382e68cfdaddc8888d72c9412fe9505"),
}


@pytest.mark.parametrize("gguf_type", GOLDEN)
def test_golden_bytes(gguf_type):
    """Released files hold these bytes: a change here breaks them."""
    format, layout = GGUF_TYPES[gguf_type]
    body = layout.pack(*patterned(format, 19, 128)).tobytes()
    assert (format.name, layout.name, body[:12].hex(), hashlib.sha256(body).hexdigest()[:32]) == GOLDEN[gguf_type]


@pytest.mark.parametrize("format", [Q8_0, NVFP4, MXFP4], ids=lambda format: format.name)
def test_stock_types_decode_as_in_the_gguf_package(format):
    (codes, scales), layout = patterned(format, 5, 192), format.layouts[-1]
    packed = layout.pack(codes, scales).reshape(5, -1)
    expected = gguf.dequantize(packed, gguf.GGMLQuantizationType(layout.gguf_type))
    assert gguf.GGMLQuantizationType(layout.gguf_type).name == format.name.upper()
    np.testing.assert_array_equal(format.decode(codes, scales), expected)


def test_shapes_that_tiles_cannot_hold_are_explained():
    layout = MXFP6.layouts[0]
    assert layout.shape_error((19, 64)) is None
    assert "96 columns" in layout.shape_error((16, 96))
    assert "19 rows" in layout.shape_error((2, 19, 64))
