import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxtile.native.packing.binding import pack, translate, unpack
from tests.formats.test_layouts import BLOCK_STORAGES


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


def test_translate_is_a_look_up_even_in_a_strided_view():
    rng = np.random.default_rng(0)
    table, codes = rng.permutation(256).astype(np.uint8), rng.integers(0, 256, (7, 40), np.uint8)[:, 3:]
    assert np.array_equal(translate(table, codes), table[codes])
