"""The op list in float64 numpy: what every engine is measured against."""

import numpy as np

from mxtile.native.program import Attention, Embed, Experts, Gated, KeepOutputs, Norm, Project
from tests.native.weights import exact_values

CACHE_TYPE = np.float16


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def turn(x, rope):
    pairs = len(rope.frequencies)
    angles = (np.arange(len(x), dtype=np.float32)[:, None, None] * rope.frequencies).astype(np.float64)
    first = np.arange(pairs) * (2 if rope.interleaved else 1)
    second = first + (1 if rope.interleaved else pairs)
    turned = x.copy()
    turned[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
    turned[..., second] = x[..., first] * np.sin(angles) + x[..., second] * np.cos(angles)
    return turned


def attend(op, query, key, value):
    count = len(query)
    query, key, value = (x.reshape(count, -1, op.head_size) for x in (query, key, value))
    query, key = turn(query, op.rope), turn(key, op.rope)
    key, value = (x.astype(CACHE_TYPE).astype(np.float64).repeat(op.heads // op.kv_heads, 1) for x in (key, value))
    distance = np.arange(count)[:, None] - np.arange(count)
    visible = (distance >= 0) & (distance < (op.window or count))
    scores = query.transpose(1, 0, 2) @ key.transpose(1, 2, 0) * op.scale
    mixed = softmax(np.where(visible, scores, -np.inf)) @ value.transpose(1, 0, 2)
    return mixed.transpose(1, 0, 2).reshape(count, -1)


def mix_experts(op, source, router):
    gate, up, down = (exact_values(weight) for weight in (op.gate, op.up, op.down))
    mixed = np.zeros((len(source), op.out.width))
    for token, x in enumerate(source):
        chosen = np.argsort(-router[token], kind="stable")[: op.top_k]
        for expert, share in zip(chosen, softmax(router[token, chosen]), strict=True):
            mixed[token] += share * (down[expert] @ (silu(gate[expert] @ x) * (up[expert] @ x)))
    return mixed


def reference_logits(program, tokens):
    """The logits of every token of a text that starts at position 0."""
    held = {}
    for op in program.ops:
        match op:
            case Embed():
                held[op.out] = exact_values(op.table)[0, tokens] * op.scale
            case Norm():
                x = held[op.source].reshape(len(tokens), -1, len(op.gain))
                normed = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + op.epsilon) * op.gain
                held[op.out] = normed.reshape(len(tokens), -1)
            case Project():
                for target in op.targets:
                    y = held[op.source] @ exact_values(target.weight)[0].T + (0 if target.bias is None else target.bias)
                    held[target.out] = y * op.scale + (held[target.out] if op.accumulate else 0)
            case Gated():
                x = held[op.source]
                held[op.out] = silu(x @ exact_values(op.gate)[0].T) * (x @ exact_values(op.up)[0].T)
            case Attention():
                held[op.out] = attend(op, held[op.query], held[op.key], held[op.value])
            case Experts():
                held[op.out] = held[op.out] + op.scale * mix_experts(op, held[op.source], held[op.router])
            case _:
                assert isinstance(op, KeepOutputs)
    return held[program.logits]
