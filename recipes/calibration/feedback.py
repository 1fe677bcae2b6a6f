"""Rounds a matrix with GPTQ-style error feedback, both along its rows and down its columns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Codes, Floats
from mxtile.native.search.binding import STRIP, Patch, Rounded, ScaleSearch
from mxtile.recipes.calibration.metric import Metric
from mxtile.recipes.parallel import raise_if_cancelled

PATCH = 128
"""The C kernel feeds errors forward inside a square of this size, and matrix products do so between squares."""
ROW_PADDING = 16
"""Row padding of the working arrays. Without it, a column of a patch would map to a single cache set."""
_NO_FEEDBACK = np.zeros((PATCH, PATCH), np.float32)


@dataclass(frozen=True)
class Fitted(Rounded):
    loss: float
    """The cost of the errors under the two metrics, in units of the squared weight scale."""


def _restore_order(transposed: Codes, down: NDArray[np.intp], across: NDArray[np.intp]) -> Codes:
    """Converts [column][row] in the metrics' orders back to [row][column] in the original order."""
    return np.ascontiguousarray(transposed[np.argsort(across)].T[np.argsort(down)])


def round_with_feedback(
    search: ScaleSearch, values: Floats, weight_scale: float, inputs: Metric, outputs: Metric
) -> Fitted:
    """`inputs` is the metric along a row of `values`, and `outputs` the one down a column."""
    (count, columns), block = values.shape, search.format.block
    rows = count + -count % STRIP
    assert outputs.feedback is None or rows == count
    weights, errors = np.zeros((2, columns, rows + ROW_PADDING), np.float32)[..., :rows]
    carried, offsets = np.zeros((2, PATCH, rows + ROW_PADDING), np.float32)[..., :rows]
    codes = np.empty((columns, rows + ROW_PADDING), np.uint8)[:, :rows]
    chosen = np.empty((columns // block, rows + ROW_PADDING), np.uint16)[:, :rows]
    losses = np.zeros(rows, np.float32)
    for top in range(0, count, PATCH):
        part = values[outputs.order[top : top + PATCH]].take(inputs.order, axis=1)
        weights[:, top : top + len(part)] = (part / np.float32(weight_scale)).T

    for left in range(0, columns, PATCH):
        raise_if_cancelled()
        across, width = slice(left, left + PATCH), min(PATCH, columns - left)
        if inputs.feedback is not None:
            np.matmul(inputs.feedback[:left, across].T, errors[:left], out=carried[:width])
        else:
            carried[:] = 0
        for top in range(0, rows, PATCH):
            down = slice(top, top + PATCH)
            if outputs.feedback is not None:
                np.matmul(carried[:width, :top], outputs.feedback[:top, down], out=offsets[:width, down])
            patch = Patch(
                weights=weights[across, down],
                column_feedback=_NO_FEEDBACK if inputs.feedback is None else inputs.feedback[across, across],
                row_feedback=None if outputs.feedback is None else outputs.feedback[down, down],
                column_costs=inputs.costs[across],
                errors=errors[across, down],
                carried=carried[:width, down],
                offsets=offsets[:width, down],
                losses=losses[down],
                codes=codes[across, down],
                chosen=chosen[left // block :, down],
            )
            search.round_patch(patch)
    scales = search.scale_codes.take(_restore_order(chosen[:, :count], outputs.order, inputs.order[::block]))
    loss = float(losses[:count].astype(np.float64) @ outputs.costs)
    codes = _restore_order(codes[:, :count], outputs.order, inputs.order)
    was_zero, is_zero = (~array.reshape(-1, block).any(axis=1) for array in (values, codes))
    squared_error = float(np.vecdot(errors, errors).sum(dtype=np.float64)) * weight_scale**2
    return Fitted(codes, scales, int(np.count_nonzero(is_zero & ~was_zero)), squared_error, loss)
