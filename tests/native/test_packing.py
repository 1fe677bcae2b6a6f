import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxtile.native.cpu.targets import TOOL_TARGETS
from mxtile.native.packing import binding
from mxtile.native.packing.binding import crc32, pack, translate, unpack
from tests.formats.quant.test_layouts import BLOCK_STORAGES


@pytest.fixture(autouse=True, scope="module", params=TOOL_TARGETS, ids=lambda target: target.name)
def each_target(request):
    if not request.param.runs_here():
        pytest.skip(f"this CPU has no {request.param.name}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(binding, "best_tool_target", lambda: request.param)
        binding._load.cache_clear()
        binding._packing.cache_clear()
        yield
    binding._load.cache_clear()
    binding._packing.cache_clear()


@pytest.mark.parametrize(("format", "layout"), [case for case in BLOCK_STORAGES if case.values[1].header_bytes])
@given(rows=st.integers(1, 50), tiles=st.integers(1, 4), seed=st.integers(0, 1 << 30))
def test_c_gives_the_bytes_of_the_reference(format, layout, rows, tiles, seed):
    rng, columns = np.random.default_rng(seed), 64 * tiles
    codes = rng.integers(0, 1 << format.element.bits, (rows, columns), np.uint8)
    scales = rng.integers(0, 256, (rows, columns // format.block), np.uint8)
    body = layout.pack(codes, scales)
    assert pack(layout, codes, scales).tobytes() == body.tobytes()
    for found, wanted in zip(unpack(layout, body, rows, columns), (codes, scales), strict=True):
        assert np.array_equal(found, wanted)


@pytest.mark.parametrize(("entries", "columns"), [(256, 37), (64, 48)])
def test_translate_is_a_look_up_even_in_a_strided_view(entries, columns):
    rng = np.random.default_rng(0)
    table, codes = rng.integers(0, 256, entries, np.uint8), rng.integers(0, entries, (7, 50), np.uint8)[:, :columns]
    assert np.array_equal(translate(table, codes), table[codes])


@pytest.mark.parametrize("start", [0, 0x12345678, 0xFFFFFFFF])
def test_the_checksum_is_zlibs_at_any_length_and_alignment(start):
    data = memoryview(np.random.default_rng(0).bytes(100_000))
    for size in (*range(260), 99_990):
        part = data[size % 7 :][:size]
        assert crc32(part, start) == zlib.crc32(part, start), size
