"""The cost of rounding errors along one axis of a matrix, factored for error feedback in one sweep."""

from collections.abc import Sequence

import numpy as np

from mxtile.formats.arrays import Floats, Indices
from mxtile.formats.quant.codec import Metric
from mxtile.recipes.parallel import raise_if_cancelled

PANEL = 64


def _factor_in_place(matrix: Floats, strip: int) -> Floats:
    """Turns a positive definite matrix into U, where it was U D U' with D block diagonal. Returns D's diagonal.

    This is Cholesky's method from the last row up, in F32: numpy's would take four times the memory.
    """
    costs = np.empty(len(matrix), np.float32)
    for end in range(len(matrix), 0, -PANEL):
        raise_if_cancelled()
        start = max(end - PANEL, 0)
        panel = matrix[:end, start:end]
        panel -= matrix[:end, end:] @ matrix[start:end, end:].T
        corner = np.linalg.cholesky(panel[start:][::-1, ::-1].astype(np.float64))[::-1, ::-1]
        panel[:start] = panel[:start] @ np.linalg.inv(corner).T.astype(np.float32)
        panel[start:] = corner
        matrix[end:, start:end] = 0
    for start in range(0, len(matrix), PANEL):
        raise_if_cancelled()
        panel = matrix[: start + PANEL, start : start + PANEL]
        strips = np.arange(panel.shape[1]) // strip
        own = np.where(strips[:, None] == strips, panel[start:], 0)
        costs[start : start + PANEL] = np.square(own).sum(axis=1)
        panel[:] = panel @ np.linalg.inv(own) if strip > 1 else panel / np.diagonal(own)
    return costs


def by_importance(importance: Floats, nesting: Sequence[int]) -> Indices:
    """Orders channels by falling importance, since the last errors cannot be compensated.

    Neighbours stay together in runs of each size in `nesting`, largest first, and keep their order in the smallest.
    """
    order, outer = np.arange(len(importance)), len(importance)
    for size in (size for size in nesting if outer % size == 0):
        runs = order.reshape(-1, outer // size, size)
        ranks = np.argsort(-importance[runs].sum(axis=2), axis=1, kind="stable")
        order, outer = np.take_along_axis(runs, ranks[..., None], axis=1).ravel(), size
    return order


def diagonal_metric(importance: Floats) -> Metric:
    return Metric(np.arange(len(importance)), importance)


def full_metric(moments: Floats, unit: float, added: Floats, nesting: Sequence[int] = (1,), strip: int = 1) -> Metric:
    """Factors `moments` / `unit` plus `added` on the diagonal. Raises LinAlgError unless that is positive definite.

    `nesting` is `by_importance`'s. No error is fed forward inside a `strip`.
    """
    order = by_importance(np.diagonal(moments) / np.float32(unit) + added, nesting)
    matrix = np.empty_like(moments)
    for start in range(0, len(order), PANEL):
        raise_if_cancelled()
        panel = matrix[start : start + PANEL]
        moments[order[start : start + PANEL]].take(order, axis=1, out=panel, mode="clip")
        panel /= np.float32(unit)
    matrix.reshape(-1)[:: len(matrix) + 1] += added[order]
    if not np.isfinite(costs := _factor_in_place(matrix, strip)).all():
        raise np.linalg.LinAlgError("the moments are not finite")
    return Metric(order, costs, matrix)
