"""The gradient of attention."""

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats
from mxtile.native.cpu.exponential import exponentiate
from mxtile.native.ops import Attention

QUERIES = 64
"""Queries per chunk. Each chunk attends only to the keys up to its end."""
NEGLIGIBLE = -40.0
"""A lower score is raised to this, which keeps subnormal numbers, and their slowness, out of the products."""


def _undo_rope(op: Attention, heads: Floats) -> None:
    """Takes a gradient [position, head, size] back through RoPE, in place."""
    pairs = len(op.rope.frequencies)
    angles = np.arange(len(heads), dtype=np.float32)[:, None, None] * op.rope.frequencies.astype(np.float32)
    cos, sin = np.cos(angles) * np.float32(op.rope.magnitude), np.sin(angles) * np.float32(op.rope.magnitude)
    x = heads[..., 0 : 2 * pairs : 2] if op.rope.interleaved else heads[..., :pairs]
    y = heads[..., 1 : 2 * pairs : 2] if op.rope.interleaved else heads[..., pairs : 2 * pairs]
    x[:], y[:] = x * cos + y * sin, y * cos - x * sin


def _is_chosen(op: Attention, blocks: Floats, start: int, end: int) -> NDArray[np.bool_]:
    """[query, key]: whether sparse attention has the key in a chosen block, or after the last complete one."""
    numbers, complete = np.arange(end) // op.block_size, (np.arange(start, end)[:, None] + 1) // op.block_size
    return np.asarray((numbers >= complete) | [np.isin(numbers, own) for own in blocks[start:end]])


def attention_gradients(
    op: Attention, query: Floats, key: Floats, value: Floats, out: Floats, blocks: Floats | None = None
) -> list[Floats]:
    """Q, K and V gradients of one sequence, given that of `out`. Inputs are after RoPE, and results before it."""
    length, group = len(query), op.heads // op.kv_heads

    def by_key_head(rows: Floats, size: int) -> Floats:
        """Regroups the rows as [KV head, position x query head, head size]."""
        return np.ascontiguousarray(rows.reshape(length, op.kv_heads, -1).swapaxes(0, 1)).reshape(op.kv_heads, -1, size)

    q, k = (by_key_head(rows, op.head_size) for rows in (query * np.float32(op.scale), key))
    v, d_out = (by_key_head(rows, op.value_size) for rows in (value, out))
    d_q, d_k, d_v = np.empty_like(q), np.zeros_like(k), np.zeros_like(v)
    for start in range(0, length, QUERIES):
        end = min(start + QUERIES, length)
        rows, back = slice(start * group, end * group), np.arange(start, end).repeat(group)[:, None] - np.arange(end)
        seen = (back >= 0) & (back < (op.window or length))
        if blocks is not None:
            seen &= _is_chosen(op, blocks, start, end).repeat(group, axis=0)
        weights = q[:, rows] @ k[:, :end].mT
        if op.soft_cap:
            capped = np.tanh(weights / np.float32(op.soft_cap))
            weights = capped * np.float32(op.soft_cap)
        weights += np.where(seen, np.float32(0), np.float32(-np.inf))
        weights -= (most := weights.max(axis=2, keepdims=True))
        exponentiate(np.maximum(weights, NEGLIGIBLE, out=weights))
        totals = weights.sum(axis=2, keepdims=True)
        if op.sinks is not None:
            sinks = np.tile(op.sinks.reshape(op.kv_heads, group, 1), (1, end - start, 1))
            totals += exponentiate(np.minimum(sinks - most, -NEGLIGIBLE))
        weights /= totals
        d_v[:, :end] += weights.mT @ d_out[:, rows]
        d_scores = d_out[:, rows] @ v[:, :end].mT
        d_scores -= np.vecdot(d_scores, weights)[..., None]
        d_scores *= weights * (1 - np.square(capped)) if op.soft_cap else weights
        d_q[:, rows] = d_scores @ k[:, :end]
        d_k[:, :end] += d_scores.mT @ q[:, rows]
    d_q *= op.scale
    results = [
        d.reshape(op.kv_heads, length, -1).swapaxes(0, 1).reshape(length, -1, d.shape[2]) for d in (d_q, d_k, d_v)
    ]
    if op.temperature:
        results[0] *= 1 + op.temperature * np.log1p(np.arange(length) // op.temperature_period)[:, None, None]
    for rotated in results[:2]:
        _undo_rope(op, rotated)
    return [result.reshape(length, -1) for result in results]
