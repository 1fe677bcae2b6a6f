"""Rounds a matrix with GPTQ-style error feedback, both along its rows and down its columns."""

import numpy as np

from mxtile.formats.arrays import Floats, Indices, Scales
from mxtile.formats.quant.codec import Metric
from mxtile.native.search.patches import PATCH, Rounded, Search, Workspace
from mxtile.recipes.parallel import raise_if_cancelled


def _restore_order(transposed: Scales, down: Indices, across: Indices) -> Scales:
    """Converts [column][row] in the metrics' orders back to [row][column] in the original order."""
    return np.ascontiguousarray(transposed[np.argsort(across)].T[np.argsort(down)])


def round_with_feedback(
    search: Search, values: Floats, weight_scale: float, inputs: Metric, outputs: Metric
) -> Rounded:
    """`inputs` is the metric along a row of `values`, and `outputs` the one down a column."""
    assert values.shape == (len(outputs.order), len(inputs.order))
    (count, columns), block, width = values.shape, search.format.block, search.patch_columns
    work = Workspace(search, inputs, outputs)
    for top in range(0, count, PATCH):
        part = values[outputs.order[top : top + PATCH]].take(inputs.order, axis=1)
        work.weights[:, top : top + len(part)] = (part / np.float32(weight_scale)).T

    for left in range(0, columns, width):
        across, carried = slice(left, left + width), work.carried[: columns - left]
        if inputs.feedback is not None:
            np.matmul(inputs.feedback[:left, across].T, work.errors[:left], out=carried)
        else:
            carried[:] = 0
        for top in range(0, count, PATCH):
            raise_if_cancelled()
            down = slice(top, min(top + PATCH, len(work.losses)))
            if outputs.feedback is not None:
                np.matmul(carried[:, :top], outputs.feedback[:top, down], out=work.offsets[: len(carried), down])
            search.round_patch(work, across, down)
    codes = _restore_order(work.codes, outputs.order, inputs.order)
    scales = _restore_order(work.scales, outputs.order, inputs.order[:: search.run])
    weights, errors = (array.reshape(columns // block, block, -1) for array in (work.weights, work.errors))
    vanished = int(np.count_nonzero((errors == weights).all(axis=1) & (weights != 0).any(axis=1)))
    squared_error = float(np.vecdot(errors, errors).sum(dtype=np.float64))
    loss = float(work.losses[:count].astype(np.float64) @ outputs.costs)
    return Rounded(codes, scales, vanished, squared_error * weight_scale**2, loss * weight_scale**2)
