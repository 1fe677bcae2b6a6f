"""The op list in float64 numpy: what every engine is measured against."""

import numpy as np

from mxtile.native.ops import (
    Attention,
    Convolution,
    Copy,
    DeltaNet,
    Embed,
    EmbedNgrams,
    Experts,
    Gate,
    Gated,
    Indexer,
    Inject,
    KeepOutputs,
    MatchStreams,
    MixStreams,
    Norm,
    Project,
    ProjectHeads,
    Route,
    Scale,
    SoftCap,
    StateSpace,
)
from tests.native.weights import exact_values

CACHE_TYPE = np.float16


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


ACTIVATIONS = {"silu": silu, "gelu": gelu, "sigmoid": sigmoid, "linear": lambda x: x}
ACTIVATIONS["relu2"] = lambda x: np.maximum(x, 0) ** 2


def activated(activation, *sides):
    """`sides` are the gate, if there is one, and up."""
    if activation == "clamped":
        gate, up = np.minimum(sides[0], 7), np.clip(sides[1], -7, 7)
        return gate * sigmoid(1.702 * gate) * (up + 1)
    return ACTIVATIONS[activation](sides[0]) * (sides[1] if len(sides) > 1 else 1)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def turn(x, rope, step=1):
    pairs = len(rope.frequencies)
    angles = (np.arange(0, step * len(x), step, dtype=np.float32)[:, None, None] * rope.frequencies).astype(np.float64)
    first = np.arange(pairs) * (2 if rope.interleaved else 1)
    second = first + (1 if rope.interleaved else pairs)
    turned = x.copy()
    turned[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
    turned[..., second] = x[..., first] * np.sin(angles) + x[..., second] * np.cos(angles)
    turned[..., : 2 * pairs] *= rope.magnitude
    return turned


def attend(op, query, key, value, operand_type=np.float64, blocks=None):
    """Queries, and the values' weights before they are divided by their sum, are rounded to `operand_type`."""
    count = len(query)
    query, key, value = (
        x.reshape(count, n, -1) for x, n in ((query, op.heads), (key, op.kv_heads), (value, op.kv_heads))
    )
    query = query * (1 + op.temperature * np.log(1 + np.arange(count) // op.temperature_period))[:, None, None]
    query, key = turn(query, op.rope).astype(operand_type).astype(np.float64), turn(key, op.rope)
    key, value = (x.astype(CACHE_TYPE).astype(np.float64).repeat(op.heads // op.kv_heads, 1) for x in (key, value))
    distance = np.arange(count)[:, None] - np.arange(count)
    visible = (distance >= 0) & (distance < (op.window or count))
    for token, chosen in enumerate(() if blocks is None else blocks):
        numbers = np.arange(count) // op.block_size
        visible[token] &= np.isin(numbers, chosen) | (numbers == (token + 1) // op.block_size)
    scores = query.transpose(1, 0, 2) @ key.transpose(1, 2, 0) * op.scale
    scores = np.where(visible, op.soft_cap * np.tanh(scores / op.soft_cap) if op.soft_cap else scores, -np.inf)
    weights = np.exp(scores - (most := scores.max(-1, keepdims=True)))
    totals = weights.sum(-1, keepdims=True) + (0 if op.sinks is None else np.exp(op.sinks[:, None, None] - most))
    mixed = weights.astype(operand_type) @ value.transpose(1, 0, 2) / totals
    return mixed.transpose(1, 0, 2).reshape(count, -1)


def block_scores(op, query, key):
    """[token, block], with minus infinity for the blocks that are not complete yet."""
    count, size = len(key) // op.block_size, op.key.width
    key = key[: count * op.block_size].astype(CACHE_TYPE).astype(np.float64).reshape(count, op.block_size, size)
    key = key.mean(1, keepdims=True)
    key = turn(key / np.sqrt(np.mean(key**2, -1, keepdims=True) + op.epsilon) * op.gain, op.rope, op.block_size)
    scores = np.maximum(turn(query.reshape(len(query), -1, size), op.rope) @ key[:, 0].astype(CACHE_TYPE).T, 0).sum(1)
    return np.where(np.arange(count) < np.arange(1, len(query) + 1)[:, None] // op.block_size, scores, -np.inf)


def index(op, query, key):
    out = np.full((len(key), op.out.width), -1.0)
    for token, scores in enumerate(block_scores(op, query, key)):
        best = np.argsort(-scores, kind="stable")[: min(op.out.width, (token + 1) // op.block_size)]
        out[token, : len(best)] = np.sort(best)
    return out


def ngram_rows(op, tokens):
    """[token, head]"""
    found, history = [], [op.boundary] * op.longest
    for token in map(int, tokens):
        history, hashes = [token, *history], [0]
        for each, multiplier in zip(history, op.multipliers, strict=False):
            hashes.append(hashes[-1] ^ each * multiplier % 2**64)
        own = np.repeat(np.uint64(hashes[2:]), op.heads // (op.longest - 1))
        found.append(op.offsets + np.int64(own % np.uint64(op.sizes)))
        history = [op.boundary] * op.longest if token == op.boundary else history
    return np.array(found)


def convolve(source, taps):
    padded = np.pad(source, ((len(taps) - 1, 0), (0, 0)))
    return sum(padded[at : at + len(source)] * tap for at, tap in enumerate(taps))


def scan(op, source, step):
    count = len(source)
    inputs, steps = source[:, : op.out.width].reshape(count, op.heads, -1), np.logaddexp(0, step + op.step_bias)
    vectors = source[:, op.out.width :].reshape(count, 2, op.groups, -1).repeat(op.heads // op.groups, axis=2)
    state, out = np.zeros((op.heads, op.state_size, inputs.shape[2])), inputs * op.skip[:, None]
    for token, (x, size, (b, c)) in enumerate(zip(inputs, steps, vectors, strict=True)):
        state = state * np.exp(op.decay_scale * size)[:, None, None] + np.einsum("h,hs,hv->hsv", size, b, x)
        out[token] += np.einsum("hs,hsv->hv", c, state)
    return out.reshape(count, -1)


def route(op, logits):
    out = np.full_like(logits, -np.inf)
    for token, own in enumerate(logits):
        groups = (sigmoid(own) + op.bias).reshape(op.groups, -1)
        groups[np.argsort(-np.sort(groups)[:, -2:].sum(1), kind="stable")[op.used_groups :]] = -np.inf
        chosen = np.argsort(-groups.ravel(), kind="stable")[: op.top_k]
        out[token, chosen] = -np.logaddexp(0, -own[chosen])
    return out


def recur(op, source, decay, rate):
    count, mixed = len(source), silu(convolve(source, op.taps))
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
                bias = {op.gate: op.gate_bias, op.up: op.up_bias, op.down: op.down_bias}[weight]
                product = values[weight][expert] @ rounded(x[None], weight, expert, [token])[0]
                return product if bias is None else product + bias[expert]

            mixed[token] += share * times(op.down, activated(op.activation, *(times(w, x) for w in op.first_weights)))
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
            case EmbedNgrams():
                held[op.out] = exact_values(op.table)[0, ngram_rows(op, tokens)].reshape(len(tokens), -1)
            case Indexer():
                held[op.out] = index(op, held[op.query], held[op.key])
            case MixStreams():
                held[op.out] = (held[op.source] * sigmoid(held[op.gate])).reshape(len(tokens), -1, op.out.width).sum(1)
            case Inject():
                shared = op.scale * sigmoid(held[op.gate])[:, :, None] * held[op.source][:, None]
                held[op.out] = shared.reshape(len(tokens), -1) + (held[op.out] if op.accumulate else 0)
            case MatchStreams():
                products = (held[op.query] * held[op.key]).reshape(len(tokens), op.out.width, -1)
                match = products.sum(2) / products.shape[2] ** 0.5
                held[op.out] = np.sign(match) * np.maximum(np.abs(match), op.least) ** 0.5
            case Norm():
                x = held[op.source].reshape(len(tokens), -1, op.groups, len(op.gain) // op.groups)
                normed = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + op.epsilon) * op.gain.reshape(op.groups, -1)
                held[op.out] = normed.reshape(len(tokens), -1) + (held[op.out] if op.accumulate else 0)
            case Project():
                for target in op.targets:
                    y = times(target.weight, held[op.source]) + (0 if target.bias is None else target.bias)
                    held[target.out] = y * op.scale + (held[target.out] if op.accumulate else 0)
            case Gated():
                held[op.out] = activated(op.activation, *(times(weight, held[op.source]) for weight in op.weights))
            case ProjectHeads():
                heads = zip(np.hsplit(held[op.source], op.heads), exact_values(op.weight), strict=True)
                rows = range(len(tokens))
                held[op.out] = np.hstack([rounded(x, op.weight, at, rows) @ w.T for at, (x, w) in enumerate(heads)])
            case Convolution():
                sums = convolve(held[op.source], op.taps) + (0 if op.bias is None else op.bias)
                held[op.out] = ACTIVATIONS[op.activation](sums) + (held[op.out] if op.accumulate else 0)
            case StateSpace():
                held[op.out] = scan(op, held[op.source], held[op.step])
            case Route():
                held[op.out] = route(op, held[op.source])
            case Scale():
                held[op.buffer] = held[op.buffer] * op.factor
            case Gate():
                held[op.out] = held[op.source] * ACTIVATIONS[op.activation](held[op.gate])
            case Copy():
                held[op.out] = copy(op, held[op.source], held.get(op.out, np.zeros((len(tokens), op.out.width))))
            case DeltaNet():
                held[op.out] = recur(op, held[op.source], held[op.decay], held[op.rate])
            case Attention():
                held[op.out] = attend(
                    op, held[op.query], held[op.key], held[op.value], attention_type, held.get(op.blocks)
                )
            case Experts():
                mixed = op.scale * mix_experts(op, held[op.source], held[op.router], rounded)
                held[op.out] = mixed + (held[op.out] if op.accumulate else 0)
            case SoftCap():
                held[op.out] = op.limit * np.tanh(held[op.source] / op.limit)
            case _:
                assert isinstance(op, KeepOutputs), f"there is no reference for {op.kind}"
    return held[program.logits]
