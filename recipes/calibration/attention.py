"""The gradient of attention."""

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.ops import Attention

QUERIES = 64
"""Queries per chunk. Each chunk attends only to the keys up to its end."""
NEGLIGIBLE = -40.0
"""A lower score is raised to this, which keeps subnormal numbers, and their slowness, out of the products."""


def _undo_rope(op: Attention, heads: Floats) -> None:
    """Undoes RoPE on [position, head, size], in place."""
    pairs = len(op.rope.frequencies)
    angles = np.arange(len(heads), dtype=np.float32)[:, None, None] * op.rope.frequencies.astype(np.float32)
    cos, sin = np.cos(angles), np.sin(angles)
    x = heads[..., 0 : 2 * pairs : 2] if op.rope.interleaved else heads[..., :pairs]
    y = heads[..., 1 : 2 * pairs : 2] if op.rope.interleaved else heads[..., pairs : 2 * pairs]
    x[:], y[:] = x * cos + y * sin, y * cos - x * sin


def attention_gradients(op: Attention, query: Floats, key: Floats, value: Floats, out: Floats) -> list[Floats]:
    """Q, K and V gradients of one sequence, given that of `out`. Inputs are after RoPE, and results before it."""
    length, group, size = len(query), op.heads // op.kv_heads, op.head_size

    def by_key_head(rows: Floats) -> Floats:
        """Regroups the rows as [KV head, position x query head, head size]."""
        return np.ascontiguousarray(rows.reshape(length, op.kv_heads, -1).swapaxes(0, 1)).reshape(op.kv_heads, -1, size)

    q, k, v, d_out = by_key_head(query * np.float32(op.scale)), by_key_head(key), by_key_head(value), by_key_head(out)
    d_q, d_k, d_v = np.empty_like(q), np.zeros_like(k), np.zeros_like(v)
    for start in range(0, length, QUERIES):
        end = min(start + QUERIES, length)
        rows, back = slice(start * group, end * group), np.arange(start, end).repeat(group)[:, None] - np.arange(end)
        seen = (back >= 0) & (back < (op.window or length))
        weights = q[:, rows] @ k[:, :end].mT
        weights += np.where(seen, np.float32(0), np.float32(-np.inf))
        weights -= weights.max(axis=2, keepdims=True)
        np.exp(np.maximum(weights, NEGLIGIBLE, out=weights), out=weights)
        weights /= weights.sum(axis=2, keepdims=True)
        d_v[:, :end] += weights.mT @ d_out[:, rows]
        d_scores = d_out[:, rows] @ v[:, :end].mT
        d_scores -= np.vecdot(d_scores, weights)[..., None]
        d_scores *= weights
        d_q[:, rows] = d_scores @ k[:, :end]
        d_k[:, :end] += d_scores.mT @ q[:, rows]
    d_q *= op.scale
    results = [d.reshape(op.kv_heads, length, -1).swapaxes(0, 1).reshape(length, -1, size) for d in (d_q, d_k, d_v)]
    for rotated in results[:2]:
        _undo_rope(op, rotated)
    return [result.reshape(length, -1) for result in results]
