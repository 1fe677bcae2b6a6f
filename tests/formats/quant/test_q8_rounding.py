import numpy as np
import pytest

from mxtile.formats.quant.q8_rounding import round_to_q8
from mxtile.formats.quant.table import Q8_0

SMALLEST = 2.0**-24


@pytest.mark.parametrize(
    ("weights", "scale", "codes"),
    [
        ([-63.5, 0.25, 0.75, 10.1], 0.5, [-127, 0, 2, 20]),
        ([50 * SMALLEST, -3 * SMALLEST, 0.6 * SMALLEST, 0.4 * SMALLEST], SMALLEST, [50, -3, 1, 0]),
        ([0, 0, 0, 0], SMALLEST, [0, 0, 0, 0]),
        ([3e38, -1e7, 65504, 1], 65504, [127, -127, 1, 0]),
    ],
    ids=["ties go to even", "too small for f16", "zeros", "too large for f16"],
)
def test_a_block_gets_the_nearest_scale_that_keeps_its_weights(weights, scale, codes):
    values = np.full((2, 64), 127, np.float32)
    values[1, :32] = [0] * 28 + weights
    found, scales = round_to_q8(values)
    assert Q8_0.scale.decode(scales).tolist() == [[1, 1], [scale, 1]]
    assert found.view(np.int8).tolist() == [[127] * 64, [0] * 28 + codes + [127] * 32]
