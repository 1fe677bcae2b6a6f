from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.quant.table import FORMATS, NVFP4, BlockFormat
from mxtile.native.cpu.targets import TOOL_TARGETS
from mxtile.native.search.block_formats import ScaleSearch
from mxtile.native.search.patches import STRIP
from mxtile.recipes.calibration.damping import INPUTS, damp, diagonal_prior
from mxtile.recipes.calibration.metric import full_metric
from mxtile.recipes.rounding.feedback import round_with_feedback
from mxtile.recipes.rounding.weight_scale import starting_scale

BLOCK_FORMATS = [format for format in FORMATS.values() if isinstance(format, BlockFormat)]


def moments(rng, size):
    """Of correlated channels of unequal strength. Without the damping, 4-bit errors would feed on each other."""
    rows = rng.standard_normal((4 * size, size)) / np.arange(1, size + 1) ** 0.7 @ rng.standard_normal((size, size))
    rows *= np.exp(rng.standard_normal(size) / 2)
    found = rows.T @ rows / len(rows)
    return (found + np.diag(np.diag(found)) / 10).astype(np.float32)


def undamped(matrix, **options):
    return full_metric(matrix, 1.0, np.zeros(len(matrix), np.float32), **options)


def decoded(search, rounded, scale):
    return search.format.decode(rounded.codes, rounded.scales).astype(np.float64) * scale


def test_a_metric_that_is_too_small_never_reaches_the_kernel():
    whole = diagonal_prior(64)
    with pytest.raises(AssertionError):
        replace(whole, costs=whole.costs[:32])
    with pytest.raises(AssertionError):
        round_with_feedback(
            ScaleSearch(BLOCK_FORMATS[0]), np.ones((64, 64), np.float32), 1.0, diagonal_prior(32), whole
        )


def test_blocks_that_vanish_are_counted_but_not_those_that_were_zero():
    values, search = np.ones((3, 64), np.float32), ScaleSearch(NVFP4)
    values[0, :16], values[1, 16:48] = 0, 1e-9
    assert round_with_feedback(search, values, 1.0, diagonal_prior(64), diagonal_prior(3)).vanished == 2
    assert search.round(values, 1.0).vanished == 2


@pytest.mark.parametrize("size", [16, 64, 208])
def test_a_metric_is_its_moments_factored(size):
    matrix = moments(np.random.default_rng(size), size)
    metric = undamped(matrix, nesting=(16, 1))
    assert (np.tril(metric.feedback) == np.eye(size)).all()
    assert (np.ptp(metric.order.reshape(-1, 16) // 16, axis=1) == 0).all()
    rebuilt = metric.feedback * metric.costs @ metric.feedback.T
    np.testing.assert_allclose(rebuilt, matrix[np.ix_(metric.order, metric.order)], atol=1e-5 * matrix.max())


@pytest.mark.parametrize("target", TOOL_TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("format", BLOCK_FORMATS, ids=lambda format: format.name)
def test_each_side_of_feedback_lowers_the_loss_and_reports_it(format, target):
    if not target.runs_here():
        pytest.skip(f"this CPU lacks {target.name}")
    rng, search = np.random.default_rng(0), ScaleSearch(format, target)
    values = rng.standard_normal((200, 320), np.float32)  # Several patches each way, the last ones partial.
    outputs, inputs = (moments(rng, size) for size in values.shape)
    scale = 1.25 * starting_scale(format, float(np.abs(values).max()))
    along = undamped(inputs, nesting=(format.block, 1))
    one = round_with_feedback(search, values, scale, along, diagonal_prior(len(values)))
    two = round_with_feedback(search, values, scale, along, undamped(outputs, strip=STRIP))
    errors = [decoded(search, rounded, scale) - values for rounded in (search.round(values, scale), one, two)]
    plain, after_one, after_two = (((outputs @ e) * (e @ inputs)).sum() for e in errors)
    assert after_two < 0.5 * after_one < 0.25 * plain
    assert one.loss == pytest.approx((errors[1] @ inputs * errors[1]).sum(), rel=1e-3)
    assert two.loss == pytest.approx(after_two, rel=0.05)
    assert two.squared_error == pytest.approx((errors[2] ** 2).sum(), rel=1e-3)


@pytest.mark.parametrize("format", BLOCK_FORMATS, ids=lambda format: format.name)
def test_importance_alone_spares_the_important_columns(format):
    rng, search = np.random.default_rng(1), ScaleSearch(format)
    values, importance = rng.standard_normal((61, 256), np.float32), np.ones(256, np.float32)
    values[3], importance[::32] = 0, 100
    scale = 1.25 * starting_scale(format, float(np.abs(values).max()))
    plain = (decoded(search, search.round(values, scale), scale) - values) ** 2
    even, weighted = (
        (decoded(search, round_with_feedback(search, values, scale, inputs, diagonal_prior(61)), scale) - values) ** 2
        for inputs in (diagonal_prior(256), diagonal_prior(256, importance / importance.mean()))
    )
    assert even.sum() == pytest.approx(plain.sum(), rel=0.08 if format.name == "q8_0" else 0.03)
    assert (weighted * importance).sum() <= (even * importance).sum()
    assert format.name != "nvfp4" or (weighted * importance).sum() < 0.6 * (plain * importance).sum()
    assert not weighted[3].any()


@pytest.mark.parametrize("fault", ["zero", "nan", "infinite", "indefinite"])
def test_unusable_moments_give_a_metric_without_feedback(fault):
    matrix = {
        "zero": np.zeros((32, 32)),
        "nan": np.where(np.eye(32), 1, np.nan),
        "infinite": np.diag(np.full(32, np.inf)),
        "indefinite": np.where(np.eye(32), 1, -50),
    }[fault]
    damped = damp(matrix.astype(np.float32), 1000, INPUTS)
    assert damped.singular and damped.metric.feedback is None
    assert (np.isfinite(damped.metric.costs) & (damped.metric.costs > 0)).all()


def test_one_token_and_dead_channels_still_give_feedback():
    token = np.float32([0] * 5 + [3] * 27)
    damped = damp(np.outer(token, token), 1, INPUTS)
    assert (damped.dead_channels, damped.singular) == (5, False)
    assert sorted(damped.metric.order[-5:]) == [0, 1, 2, 3, 4]
    assert not np.triu(damped.metric.feedback, 1)[:, -5:].any()
