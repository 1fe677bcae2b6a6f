from itertools import combinations

import numpy as np
import pytest

from mxtile.formats import rows

VALUES = np.arange(3 * 8 * 6, dtype=np.float32).reshape(3, 8, 6)
FUSED, MATRIX = rows.from_values("fused", VALUES), rows.from_values("matrix", VALUES.reshape(24, 6))
HEAD_ORDER = [head + row for head in range(0, 24, 6) for row in (0, 3, 1, 4, 2, 5)]
VIEWS = {
    "interleaved": (rows.interleave_heads(MATRIX, 6), VALUES.reshape(24, 6)[HEAD_ORDER]),
    "bias": (rows.interleave_heads(rows.from_values("bias", VALUES.ravel()[:24]), 6), VALUES.ravel()[HEAD_ORDER]),
    "part": (rows.some_rows(FUSED, 3, 4), VALUES[:, 3:7]),
    "part of transposed": (rows.some_rows(rows.transpose_experts(FUSED), 1, 5), VALUES.swapaxes(1, 2)[:, 1:]),
    "stacked": (rows.stack_experts(*(rows.from_values("one", matrix) for matrix in VALUES)), VALUES),
}


@pytest.mark.parametrize("name", VIEWS)
def test_any_range_of_rows_is_that_of_the_whole(name):
    view, whole = VIEWS[name]
    flat = whole.reshape(-1, whole.shape[-1])
    assert (view.shape, view.read().tobytes()) == (whole.shape, whole.tobytes())
    for start, stop in combinations(range(len(flat) + 1), 2):
        assert np.array_equal(rows.row_values(view, start, stop), flat[start:stop])
