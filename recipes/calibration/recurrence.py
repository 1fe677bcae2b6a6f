"""What the gradients of recurrent ops share: a causal convolution, and the decay from one position to a later one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats
from mxtile.native.cpu.exponential import exponentiate
from mxtile.native.ops import Convolution
from mxtile.recipes.calibration.activations import LOWEST_EXPONENT, activate


def convolved(source: Floats, taps: Floats) -> Floats:
    found = np.zeros_like(source)
    for delay, tap in enumerate(taps[::-1][: len(source)]):
        found[delay:] += source[: len(source) - delay] * tap
    return found


def through_taps(gradient: Floats, taps: Floats) -> Floats:
    """The gradient of `convolved`'s source, from that of its result. It is the same convolution, backward in time."""
    return np.ascontiguousarray(convolved(gradient[::-1], taps)[::-1])


def convolution_gradients(op: Convolution, source: Floats, out: Floats) -> list[Floats]:
    sums = convolved(source, op.taps)
    return [through_taps(out * activate(op.activation, sums if op.bias is None else sums + op.bias)[1], op.taps)]


def decay_matrix(log_decay: Floats) -> Floats:
    """[later, earlier]: how much of what one position writes is left at another. It is 0 above the diagonal."""
    total = np.cumsum(log_decay, dtype=np.float64)
    logs = np.tril(total[:, None] - total).astype(np.float32)
    return np.tril(np.where(logs > LOWEST_EXPONENT, exponentiate(np.maximum(logs, LOWEST_EXPONENT)), np.float32(0)))


def through_decay_matrix(d_logs: NDArray[np.floating[Any]]) -> Floats:
    """The gradient of `log_decay`, from that of the logarithms of the matrix."""
    d_logs = np.tril(d_logs, -1)
    return np.asarray(np.cumsum((d_logs.sum(axis=1) - d_logs.sum(axis=0))[::-1])[::-1])
