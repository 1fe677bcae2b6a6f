"""The gradients of the ops between several residual streams and a branch."""

from collections.abc import Mapping

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.operands import Buffer
from mxtile.native.ops import Inject, MatchStreams, MixStreams
from mxtile.recipes.calibration.activations import activate


def stream_gradients(
    op: MixStreams | Inject | MatchStreams, values: Mapping[Buffer, Floats], out: Floats
) -> dict[Buffer, Floats]:
    """The gradients of the op's inputs, by token and then in any shape. `out` is that of its result."""
    if isinstance(op, MatchStreams):
        query, key = (values[buffer].reshape(*out.shape, -1) for buffer in (op.query, op.key))
        root = np.abs(values[op.out])
        slope = (root > np.float32(op.least) ** 0.5) / (2 * np.maximum(root, op.least) * query.shape[2] ** 0.5)
        by_product = (out * slope)[..., None]
        return {op.query: by_product * key, op.key: by_product * query}
    source, (share, slope) = values[op.source], activate("sigmoid", values[op.gate].copy())
    if isinstance(op, MixStreams):
        each = np.tile(out, op.source.width // op.out.width)
        return {op.source: each * share, op.gate: each * source * slope}
    streams = out.reshape(*share.shape, -1) * np.float32(op.scale)
    return {op.source: share[:, None] @ streams, op.gate: np.vecdot(streams, source[:, None]) * slope}
