import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mxtile.formats.quant.table import MXFP4, MXFP6, MXFP8, NVFP4, Q8_0
from mxtile.native.cpu.targets import TOOL_TARGETS
from mxtile.native.search.block_formats import ScaleSearch

TILED = [MXFP6, NVFP4, MXFP4, MXFP8]
each_format = pytest.mark.parametrize("format", [*TILED, Q8_0], ids=lambda format: format.name)


@pytest.fixture(scope="module", params=TOOL_TARGETS, ids=lambda target: target.name)
def target(request):
    if not request.param.runs_here():
        pytest.skip(f"this CPU lacks {request.param.name}")
    return request.param


def awkward_blocks(format, seed, count):
    """Light and heavy tails, at sizes from below the smallest E4M3 scale to above the largest."""
    rng = np.random.default_rng(seed)
    values = rng.standard_t(rng.choice([1.5, 4, 100], (count, 1)), (count, format.block))
    values[rng.random(values.shape) < 0.05] = 0
    return (values * 2 ** rng.uniform(-11, 11, (count, 1))).astype(np.float32)


def error_under(format, blocks, scales):
    nearest = format.element.decode(format.element.encode(blocks / scales))
    return ((blocks - nearest * scales) ** 2).sum(-1)


def achieved_error(search, blocks, weight_scale):
    rounded = search.round(blocks, weight_scale)
    decoded = search.format.decode(rounded.codes, rounded.scales).astype(np.float64) * weight_scale
    return ((blocks - decoded) ** 2).sum(-1)


@pytest.mark.parametrize("format", TILED, ids=lambda format: format.name)
@settings(max_examples=6)
@given(seed=st.integers(0, 1 << 30), count=st.integers(1, 41), weight_scale=st.sampled_from([1, 0.375, 1.4375]))
def test_agrees_with_trying_every_scale(target, format, seed, count, weight_scale):
    search, blocks = ScaleSearch(format, target), awkward_blocks(format, seed, count)
    scales = format.scale.values[np.isfinite(format.scale.values) & (format.scale.values > 0)].astype(np.float64)
    least = error_under(format, blocks, scales[:, None, None] * weight_scale).min(0)
    np.testing.assert_allclose(achieved_error(search, blocks, weight_scale), least, rtol=1e-4)
    np.testing.assert_allclose(search.errors(blocks, weight_scale), least, rtol=1e-3)


@each_format
def test_never_loses_to_the_scale_from_the_maximum(target, format):
    blocks = awkward_blocks(format, 1, 500)
    maxima = np.abs(blocks).max(1, keepdims=True).astype(np.float64)
    scales = format.scale.decode(format.scale.encode(maxima / format.element.largest)).astype(np.float64)
    plain = error_under(format, blocks, np.maximum(scales, format.scale.values[1]))
    searched = achieved_error(ScaleSearch(format, target), blocks, 1.0)
    assert (searched <= plain * (1 + 1e-4)).all()
    assert (searched < plain * 0.95).mean() > 0.1


@each_format
def test_codes_are_the_nearest_with_ties_to_even_and_no_negative_zero(target, format):
    element = format.element
    ladder = np.unique(element.values[np.abs(element.values) <= element.largest])
    middles = (ladder[1:] + ladder[:-1]) / 2
    probes = np.concatenate([ladder, middles, middles * 1.001, middles * 0.999, [-0.0]])
    blocks = np.full((len(probes), format.block), element.largest, np.float32)  # These hold the scale at 1.
    blocks[:, 3] = probes
    rounded = ScaleSearch(format, target).round(blocks, 1.0)
    expected = element.encode(blocks / format.scale.decode(rounded.scales))
    expected[element.decode(expected) == 0] = 0
    np.testing.assert_array_equal(rounded.codes, expected)


@each_format
def test_zero_blocks_get_scale_one_and_lost_blocks_are_counted(target, format):
    blocks = np.zeros((3, format.block), np.float32)
    blocks[1, 5], blocks[2, 0] = 1e-44, 1.0
    rounded = ScaleSearch(format, target).round(blocks, 1.0)
    assert format.scale.decode(rounded.scales)[0] == 1
    assert rounded.codes.any(1).tolist() == [False, False, True]
    assert rounded.vanished == 1


def test_maxima_pass_on_nan_and_infinity(target):
    blocks = np.ones((3, 16), np.float32)
    blocks[0, 9], blocks[1, 15], blocks[2, 0] = -7, np.nan, -np.inf
    np.testing.assert_array_equal(ScaleSearch(NVFP4, target).maxima(blocks), [7, np.nan, np.inf])
