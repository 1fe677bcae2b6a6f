import numpy as np
import pytest

from mxtile.native.cpu.exponential import exponentiate


@pytest.mark.parametrize("shape", [(0,), (1,), (7, 3), (1001, 64)])
def test_it_is_within_three_units_of_the_last_place(shape):
    values = np.random.default_rng(0).uniform(-86, 87.9, shape).astype(np.float32).T
    wanted = np.exp(values.astype(np.float64))
    assert exponentiate(values) is values
    np.testing.assert_allclose(values, wanted, rtol=3 * 2.0**-23)


def test_its_ends():
    assert exponentiate(np.float32([0, -88, -np.inf])).tolist() == [1, 0, 0]


def test_a_view_with_gaps_is_refused_and_not_left_as_it_was():
    with pytest.raises(AssertionError):
        exponentiate(np.zeros((4, 4), np.float32)[:, ::2])
