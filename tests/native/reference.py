"""The op list in float64 numpy: what every engine is measured against."""

import numpy as np

from mxtile.native.ops import (
    Attention,
    Copy,
    DeltaNet,
    Embed,
    Experts,
    Gate,
    Gated,
    KeepOutputs,
    Norm,
    Project,
    SoftCap,
)
from tests.native.weights import exact_values

CACHE_TYPE = np.float16


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


ACTIVATIONS = {"silu": silu, "gelu": gelu, "sigmoid": sigmoid}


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


def attend(op, query, key, value, operand_type=np.float64):
    """Queries, and the values' weights before they are divided by their sum, are rounded to `operand_type`."""
    count = len(query)
    query, key, value = (x.reshape(count, -1, op.head_size) for x in (query, key, value))
    query, key = turn(query, op.rope).astype(operand_type).astype(np.float64), turn(key, op.rope)
    key, value = (x.astype(CACHE_TYPE).astype(np.float64).repeat(op.heads // op.kv_heads, 1) for x in (key, value))
    distance = np.arange(count)[:, None] - np.arange(count)
    visible = (distance >= 0) & (distance < (op.window or count))
    scores = query.transpose(1, 0, 2) @ key.transpose(1, 2, 0) * op.scale
    scores = np.where(visible, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = weights.astype(operand_type) @ value.transpose(1, 0, 2) / weights.sum(-1, keepdims=True)
    return mixed.transpose(1, 0, 2).reshape(count, -1)


def recur(op, source, decay, rate):
    count, span = len(source), len(op.taps)
    padded = np.pad(source, ((span - 1, 0), (0, 0)))
    mixed = silu(sum(padded[tap : tap + count] * op.taps[tap] for tap in range(span)))
    parts = np.split(mixed, [op.key_heads * op.key_size, 2 * op.key_heads * op.key_size], axis=1)
    query, key = (
        np.tile(x.reshape(count, op.key_heads, -1), (1, op.value_heads // op.key_heads, 1)) for x in parts[:2]
    )
    query, key = (x / np.sqrt((x**2).sum(-1, keepdims=True) + op.epsilon) for x in (query, key))
    value, decay = parts[2].reshape(count, op.value_heads, -1), np.logaddexp(0, decay + op.decay_bias) * op.decay_scale
    state, out = np.zeros((op.value_heads, op.key_size, op.value_size)), np.empty_like(value)
    for token in range(count):
        state *= np.exp(decay[token])[:, None, None]
        correction = sigmoid(rate[token])[:, None] * (value[token] - np.einsum("hk,hkv->hv", key[token], state))
        state += key[token][:, :, None] * correction[:, None]
        out[token] = np.einsum("hk,hkv->hv", query[token], state) / op.key_size**0.5
    return out.reshape(count, -1)


def copy(op, source, out):
    source, out = (x.reshape(len(x), op.runs, -1).copy() for x in (source, out))
    if op.out.width > op.source.width:
        out[..., op.start : op.start + source.shape[2]] = source
    else:
        out = source[..., op.start : op.start + out.shape[2]]
    return out.reshape(len(out), -1)


def unrounded(x, weight, expert, tokens):
    return x


def mix_experts(op, source, router, rounded=unrounded):
    values = {weight: exact_values(weight) for weight in op.weights}
    mixed = np.zeros((len(source), op.out.width))
    for token, x in enumerate(source):
        chosen = np.argsort(-router[token], kind="stable")[: op.top_k]
        for expert, share in zip(chosen, softmax(router[token, chosen]), strict=True):

            def times(weight, x, expert=expert, token=token):
                return values[weight][expert] @ rounded(x[None], weight, expert, [token])[0]

            mixed[token] += share * times(op.down, silu(times(op.gate, x)) * times(op.up, x))
    return mixed


def reference_logits(program, tokens, rounded=unrounded, attention_type=np.float64):
    """The logits of every token of a text that starts at position 0. A product's inputs go through `rounded`."""

    def times(weight, x):
        return rounded(x, weight, 0, range(len(x))) @ exact_values(weight)[0].T

    held = {}
    for op in program.ops:
        match op:
            case Embed():
                held[op.out] = exact_values(op.table)[0, tokens] * op.scale
            case Norm():
                x = held[op.source].reshape(len(tokens), -1, len(op.gain))
                normed = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + op.epsilon) * op.gain
                held[op.out] = normed.reshape(len(tokens), -1) + (held[op.out] if op.accumulate else 0)
            case Project():
                for target in op.targets:
                    y = times(target.weight, held[op.source]) + (0 if target.bias is None else target.bias)
                    held[target.out] = y * op.scale + (held[target.out] if op.accumulate else 0)
            case Gated():
                gate, up = (times(weight, held[op.source]) for weight in (op.gate, op.up))
                held[op.out] = ACTIVATIONS[op.activation](gate) * up
            case Gate():
                held[op.out] = held[op.source] * ACTIVATIONS[op.activation](held[op.gate])
            case Copy():
                held[op.out] = copy(op, held[op.source], held.get(op.out, np.zeros((len(tokens), op.out.width))))
            case DeltaNet():
                held[op.out] = recur(op, held[op.source], held[op.decay], held[op.rate])
            case Attention():
                held[op.out] = attend(op, held[op.query], held[op.key], held[op.value], attention_type)
            case Experts():
                held[op.out] = held[op.out] + op.scale * mix_experts(op, held[op.source], held[op.router], rounded)
            case SoftCap():
                held[op.out] = op.limit * np.tanh(held[op.source] / op.limit)
            case _:
                assert isinstance(op, KeepOutputs), f"there is no reference for {op.kind}"
    return held[program.logits]
