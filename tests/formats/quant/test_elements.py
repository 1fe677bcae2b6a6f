import ml_dtypes
import numpy as np
import pytest

from mxtile.formats.quant.elements import E2M1, E2M3, E4M3, E8M0, HALF, INT8
from mxtile.formats.quant.table import BF16

ORACLES = {
    E2M1: ml_dtypes.float4_e2m1fn,
    E2M3: ml_dtypes.float6_e2m3fn,
    E4M3: ml_dtypes.float8_e4m3fn,
    E8M0: ml_dtypes.float8_e8m0fnu,
}


@pytest.mark.parametrize("element", ORACLES, ids=lambda element: element.name)
def test_every_code_decodes_as_in_ml_dtypes(element):
    expected = np.arange(1 << element.bits, dtype=np.uint8).view(ORACLES[element]).astype(np.float32)
    np.testing.assert_array_equal(element.values, expected)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.signbit(element.values[finite]), np.signbit(expected[finite]))


@pytest.mark.parametrize("element", [E2M1, E2M3, E4M3], ids=lambda element: element.name)
def test_rounding_agrees_with_ml_dtypes_at_and_around_every_tie(element):
    ladder = np.sort(element.values[np.isfinite(element.values)])
    ties = (ladder[:-1] + ladder[1:]) / 2
    anywhere = np.random.default_rng(0).uniform(-element.largest, element.largest, 2000).astype(np.float32)
    values = np.concatenate([ladder, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), anywhere])
    np.testing.assert_array_equal(element.encode(values), values.astype(ORACLES[element]).view(np.uint8))


@pytest.mark.parametrize("element", [*ORACLES, INT8, HALF], ids=lambda element: element.name)
def test_codes_round_trip_and_overflow_saturates(element):
    codes = np.flatnonzero(np.isfinite(element.values))
    np.testing.assert_array_equal(element.encode(element.decode(codes)), codes)
    assert element.decode(element.encode([1e300]))[0] == element.largest


def test_bf16_agrees_with_ml_dtypes():
    bits = np.random.default_rng(1).integers(0, 1 << 32, 20000, np.uint32)
    values = np.concatenate([bits, bits & 0xFFFF0000 | 0x8000]).view(np.float32)
    values = values[np.isfinite(values)]
    expected = values.astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(BF16.encode(values), expected.view(np.uint8))
    np.testing.assert_array_equal(BF16.decode(expected.view(np.uint8)), expected.astype(np.float32))
