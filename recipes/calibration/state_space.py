"""The gradient of Mamba2's scan.

A calibration text is short, so no state is formed. With D a head's decay from one position to a later one, and t its
steps, the head's result is (CB' x D) (t x X) + skip x X.
"""

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.ops import StateSpace
from mxtile.recipes.calibration.activations import sigmoid
from mxtile.recipes.calibration.recurrence import decay_matrix, through_decay_matrix


def state_space_gradients(op: StateSpace, source: Floats, step: Floats, out: Floats) -> list[Floats]:
    """The gradients of `source` and `step` for one sequence, given the output's gradient `out`."""
    length, per_group = len(source), op.heads // op.groups
    x, d_out = source[:, : op.out.width].reshape(length, op.heads, -1), out.reshape(length, op.heads, -1)
    vectors = source[:, op.out.width :].reshape(length, 2, op.groups, -1)
    sizes = np.logaddexp(raised := step + op.step_bias, np.float32(0))
    d_x, d_vectors, d_sizes = d_out * op.skip[:, None], np.empty_like(vectors), np.empty_like(sizes)
    for group in range(op.groups):
        b, c = vectors[:, 0, group], vectors[:, 1, group]
        overlaps, d_overlaps = c @ b.T, np.zeros((length, length), np.float32)
        for head in range(group * per_group, (group + 1) * per_group):
            size, decays = sizes[:, head, None], decay_matrix(sizes[:, head] * op.decay_scale[head])
            d_inputs = (overlaps * decays).T @ d_out[:, head]
            d_own = d_out[:, head] @ (size * x[:, head]).T * decays
            d_overlaps += d_own
            d_x[:, head] += d_inputs * size
            by_decay = through_decay_matrix(d_own * overlaps) * op.decay_scale[head]
            d_sizes[:, head] = np.vecdot(d_inputs, x[:, head]) + by_decay
        d_vectors[:, 0, group], d_vectors[:, 1, group] = d_overlaps.T @ c, d_overlaps @ b
    return [np.hstack([d_x.reshape(length, -1), d_vectors.reshape(length, -1)]), d_sizes * sigmoid(raised)]
