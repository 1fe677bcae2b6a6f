"""Rounds to any codec, in numpy. A search in C replaces these methods for the formats that it knows."""

from dataclasses import dataclass

import numpy as np

from mxtile.formats.arrays import Codes, Floats, Scales
from mxtile.formats.quant.codec import Codec, Metric

STRIP = 8
"""How many rows are rounded together, with no feedback among them: search.h's MX_STRIP."""
ROW_PADDING = 16
"""Row padding of the working arrays. Without it, a column of a patch would map to a single cache set."""


@dataclass(frozen=True)
class Rounded:
    codes: Codes
    scales: Scales
    vanished: int
    """The number of non-zero blocks that were rounded to all zeros."""
    squared_error: float
    loss: float = 0.0
    """The cost of the errors under the metrics, if they were fed back."""


class Workspace:
    """A matrix that is being rounded with error feedback. search.h's `MxPatch` describes the arrays.

    They are [column][row] in the metrics' orders. `carried` and `offsets` hold only the current `width` columns.
    """

    def __init__(self, codec: Codec, inputs: Metric, outputs: Metric, width: int) -> None:
        self.inputs, self.outputs = inputs, outputs
        columns, rows = len(inputs.order), -(-len(outputs.order) // STRIP) * STRIP
        assert outputs.feedback is None or rows == len(outputs.order)
        self.weights, self.errors = np.zeros((2, columns, rows + ROW_PADDING), np.float32)[..., :rows]
        self.carried, self.offsets = np.zeros((2, width, rows + ROW_PADDING), np.float32)[..., :rows]
        self.codes = np.empty((columns, rows + ROW_PADDING), np.uint8)[:, :rows]
        self.scales = np.empty((columns // codec.block, rows + ROW_PADDING), codec.scale_dtype)[:, :rows]
        self.losses = np.zeros(rows, np.float32)


class Search:
    def __init__(self, format: Codec) -> None:
        self.format, self.patch_columns = format, format.block

    def round(self, values: Floats, weight_scale: float) -> Rounded:
        """Rounds finite values [rows, columns] without feedback."""
        codes, scales = self.format.fit(values / np.float32(weight_scale))
        decoded = self.format.decode(codes, scales) * np.float32(weight_scale)
        held, holds = (array.reshape(scales.size, -1).any(axis=1) for array in (values, decoded))
        return Rounded(codes, scales, int((held & ~holds).sum()), float(np.square(values - decoded, dtype=float).sum()))

    def round_patch(self, work: Workspace, across: slice, down: slice) -> None:
        """Rounds `patch_columns` columns of some rows, given the feedback from the patches above and to the left."""
        block, inputs, outputs = self.format.block, work.inputs, work.outputs.feedback
        own = None if inputs.feedback is None else inputs.feedback[across, across]
        metric = Metric(inputs.order[across] % block, inputs.costs[across], own)
        feedback = np.eye(block, dtype=np.float32) if own is None else own
        inverse, unsorted = np.linalg.inv(feedback.T), np.argsort(metric.order)
        for now in (
            [down] if outputs is None else (slice(top, top + STRIP) for top in range(down.start, down.stop, STRIP))
        ):
            weights, outside = work.weights[across, now], work.offsets[:, now] + work.carried[:, now]
            if outputs is not None:
                outside += work.carried[:, down.start : now.start] @ outputs[down.start : now.start, now]
            # The codec is given the values that would cancel the feedback from outside the block.
            codes, scales = self.format.fit((weights + inverse @ outside)[unsorted].T, metric)
            work.codes[across, now], work.scales[across.start // block, now] = codes.T[metric.order], scales[:, 0]
            work.errors[across, now] = errors = weights - self.format.decode(codes, scales).T[metric.order]
            work.carried[:, now] += (inside := feedback.T @ errors)
            work.losses[now] += metric.costs @ np.square(outside + inside)
