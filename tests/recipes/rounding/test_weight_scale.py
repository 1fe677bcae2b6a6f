import numpy as np
import pytest

from mxtile.formats.quant.table import MXFP4, MXFP6, MXFP8, NVFP4
from mxtile.native.search.block_formats import ScaleSearch
from mxtile.recipes.rounding.weight_scale import FACTORS, choose_weight_scale, sample_blocks, starting_scale

each_format = pytest.mark.parametrize("format", [MXFP6, NVFP4, MXFP8], ids=lambda format: format.name)


def choose(format, values):
    search = ScaleSearch(format)
    return choose_weight_scale(search, sample_blocks(search, np.array_split(values, 3), values.size))


def candidate_errors(format, values):
    start = starting_scale(format, float(np.abs(values).max()))
    return [ScaleSearch(format).errors(values, start * factor).sum() for factor in FACTORS]


@each_format
def test_a_small_matrix_gets_the_best_candidate(format):
    values = np.random.default_rng(0).standard_t(5, (64, 256)).astype(np.float32)
    found = ScaleSearch(format).errors(values, choose(format, values)).sum()
    assert found == pytest.approx(min(candidate_errors(format, values)), rel=1e-5)


@each_format
def test_a_sample_finds_a_scale_near_the_best_and_sees_rare_outliers(format):
    values = np.random.default_rng(1).standard_normal((1024, 512), np.float32)
    values[[77, 401, 1000], [300, 45, 170]] = 1337
    errors = candidate_errors(format, values)
    assert ScaleSearch(format).errors(values, choose(format, values)).sum() < 1.02 * min(errors)


@pytest.mark.parametrize(("size", "scale"), [(1, 1), (2.0**-60, 2.0**-18)])
def test_mxfp4_gets_a_power_of_two(size, scale):
    values = np.random.default_rng(0).uniform(-3, 3, (64, 256)).astype(np.float32)
    assert choose(MXFP4, values * np.float32(size)) == scale


def test_weights_on_a_stretched_grid_are_kept_exactly():
    codes = np.random.default_rng(2).integers(0, 64, (32, 64))
    values = MXFP6.element.decode(codes) * np.float32(1.3125 / 256)
    assert choose(MXFP6, values) == 1.3125
    assert ScaleSearch(MXFP6).errors(values, 1.3125).max() < 1e-15


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_seen_even_outside_the_sample(bad):
    values = np.ones((1024, 512), np.float32)
    values[700, 99] = bad
    assert sample_blocks(ScaleSearch(NVFP4), np.array_split(values, 3), values.size) is None


def test_the_first_of_equally_large_blocks_are_sampled():
    """BF16 weights tie often, and the file must not depend on how numpy's sort for this CPU orders them."""
    rng = np.random.default_rng(0)
    blocks = rng.uniform(-1, 1, (4096, NVFP4.block)).astype(np.float32)
    blocks[:, 0] = rng.integers(2, 5, len(blocks))
    sample = sample_blocks(ScaleSearch(NVFP4), [blocks], blocks.size)
    assert 1 < len(sample.largest) < (blocks[:, 0] == 4).sum()
    assert np.array_equal(sample.largest, blocks[blocks[:, 0] == 4][: len(sample.largest)])
