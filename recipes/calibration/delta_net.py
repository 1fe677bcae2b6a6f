"""The gradient of Gated DeltaNet.

A calibration text is short, so a head is taken as products of [position, position] matrices, and no state is formed.
With D the decay from one position to a later one, the corrections U that the tokens write, and the results, are

    U = rate x (V - (KK' x D, below the diagonal) U)        out = (QK' x D) U
"""

from typing import Any

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.ops import DeltaNet
from mxtile.recipes.calibration.activations import activate, sigmoid
from mxtile.recipes.calibration.recurrence import convolved, decay_matrix, through_decay_matrix, through_taps


def _head(q: Floats, k: Floats, v: Floats, log_decay: Floats, rate: Floats, d_out: Floats) -> tuple[Any, ...]:
    """One head's gradients with respect to `q`, `k`, `v`, `log_decay` and `rate`."""
    decays, rate = decay_matrix(log_decay), rate[:, None]
    overlaps = np.tril(k @ k.T, -1)
    # The decays are quotients of running products, so they can be applied after inverting.
    inverse = np.linalg.inv(np.eye(len(k), dtype=np.float32) + rate * overlaps) * decays
    overlaps *= decays
    scores, u = q @ k.T * decays, inverse @ (rate * v)

    d_right = inverse.T @ (scores.T @ d_out)
    d_v = rate * d_right
    d_scores, d_overlaps = d_out @ u.T, np.tril(-d_v @ u.T, -1)
    d_log_decay = through_decay_matrix(d_scores * scores + d_overlaps * overlaps)
    d_scores *= decays
    d_overlaps *= decays
    d_k = d_scores.T @ q + (d_overlaps + d_overlaps.T) @ k
    return d_scores @ k, d_k, d_v, d_log_decay, np.vecdot(d_right, v - overlaps @ u)


def delta_net_gradients(op: DeltaNet, source: Floats, decay: Floats, rate: Floats, out: Floats) -> list[Floats]:
    """The gradients of `source`, `decay` and `rate` for one sequence, given the output's gradient `out`."""
    length, heads, first_value = len(source), op.key_heads, op.source.width - op.out.width
    mixed, slopes = activate("silu", convolved(source, op.taps))
    raw, v = mixed[:, :first_value].reshape(length, 2 * heads, -1), mixed[:, first_value:].reshape(*rate.shape, -1)
    lengths = np.sqrt(np.vecdot(raw, raw) + np.float32(op.epsilon))[..., None]
    units, raised, rates = raw / lengths, decay + op.decay_bias, sigmoid(rate)
    log_decays = op.decay_scale * np.logaddexp(raised, np.float32(0))

    d_out = out.reshape(v.shape) * np.float32(op.key_size**-0.5)
    d_units, d_v, d_log_decays, d_rates = np.zeros_like(raw), np.empty_like(v), np.empty_like(rate), np.empty_like(rate)
    for head in range(op.value_heads):
        query, key = head % heads, heads + head % heads
        own = (part[:, head] for part in (v, log_decays, rates, d_out))
        d_q, d_k, d_v[:, head], d_log_decays[:, head], d_rates[:, head] = _head(units[:, query], units[:, key], *own)
        d_units[:, query] += d_q
        d_units[:, key] += d_k

    d_raw = (d_units - units * np.vecdot(d_units, units)[..., None]) / lengths
    d_convolved = np.concatenate([d_raw.reshape(length, -1), d_v.reshape(length, -1)], axis=1) * slopes
    d_source = through_taps(d_convolved, op.taps)
    return [d_source, d_log_decays * op.decay_scale * sigmoid(raised), d_rates * rates * (1 - rates)]
