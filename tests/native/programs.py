"""Small programs that put one op, or a whole model, in front of an engine."""

from contextlib import closing

import numpy as np

from mxtile.formats.quant.ggml_types import WITH_KERNELS
from mxtile.formats.quant.table import F32, Q8_0
from mxtile.native.backends import CpuBackend
from mxtile.native.engine import Limits
from mxtile.native.operands import Buffer
from mxtile.native.ops import Attention, DeltaNet, Embed, Experts, Gated, KeepOutputs, Norm, Project, Rope, Target
from mxtile.native.program import Program
from mxtile.native.sequences import Sequences
from tests.native.weights import plain_weight, random_weight

ROUNDS_INPUTS = ("mxfp6", "nvfp4", "mxfp4", *WITH_KERNELS)
"""The formats for which tuned CPU kernels round activations to 8 bits."""


def given(values):
    """A buffer in which token i gets values[i], and the op that fills it."""
    buffer = Buffer("given", values.shape[1])
    return buffer, Embed(buffer, plain_weight(values))


def ending_in(out, *ops):
    return Program((*ops, KeepOutputs(out)), (out,))


def open_sequences(backend, program, limits, pages=None):
    return closing(Sequences(backend.open([program], limits), program, pages))


def run(backend, program, batches, threads=2, prefetch=None):
    """Every token's logits, with the tokens 0, 1, 2 ... fed in batches of the given sizes."""
    with open_sequences(backend, program, Limits(sum(batches), max(batches), threads, prefetch)) as engine:
        starts = np.cumsum([0, *batches]).tolist()
        parts = [engine.forward(range(at, at + n), at, n).copy() for at, n in zip(starts, batches, strict=False)]
    return np.concatenate(parts)


def relative_error(found, wanted):
    """The worst token's."""
    assert found.shape == wanted.shape
    return (np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)).max()


def tolerance(backend, format):
    """Of one product, relative to the size of its result. Only `scalar` promises not to round activations."""
    if backend.name == "scalar" or (isinstance(backend, CpuBackend) and format.name not in ROUNDS_INPUTS):
        return 1e-4 if format is Q8_0 else 1e-5
    return 1.5e-2


def rope(pairs, interleaved=True):
    return Rope((100.0 ** (-np.arange(pairs) / max(pairs, 1))).astype(np.float32), interleaved)


def attention(tokens, heads, kv_heads, size, pairs, interleaved=True, window=0):
    rng = np.random.default_rng(size)
    made = [given(rng.standard_normal((tokens, count * size))) for count in (heads, kv_heads, kv_heads)]
    (query, key, value), fills = zip(*made, strict=True)
    out = Buffer("out", heads * size)
    op = Attention(out, query, key, value, heads, kv_heads, size, 2 * size**-0.5, rope(pairs, interleaved), window)
    return ending_in(out, *fills, op)


def delta_net(tokens, key_heads=2, value_heads=4, key_size=24, value_size=40, span=4):
    """The first head never forgets, and the last forgets everything."""
    rng = np.random.default_rng(key_size)
    widths = 2 * key_heads * key_size + value_heads * value_size, value_heads, value_heads
    inputs, fills = zip(*(given(2 * rng.standard_normal((tokens, width))) for width in widths), strict=True)
    out, taps = Buffer("out", value_heads * value_size), rng.standard_normal((span, widths[0]), np.float32)
    decays = -np.geomspace(1e-4, 1e3, value_heads, dtype=np.float32), rng.standard_normal(value_heads, np.float32)
    return ending_in(out, *fills, DeltaNet(out, *inputs, taps, *decays, key_heads, 1e-3))


def small_model(format, experts=0, seed=0):
    """Two transformer layers with a vocabulary of 101. With `experts`, all are chosen, so rounding cannot reroute."""
    rng = np.random.default_rng(seed)
    state, normed, query, mixed = (Buffer(name, 128) for name in ("state", "normed", "query", "mixed"))
    key, value, hidden, logits = Buffer("key", 64), Buffer("value", 64), Buffer("hidden", 192), Buffer("logits", 101)

    def to(out, source, format=format):
        return Target(out, random_weight(rng, format, out.width, source.width))

    def norm():
        return Norm(normed, state, rng.uniform(0.5, 1.5, 128).astype(np.float32), 1e-5)

    table = random_weight(rng, format, 101, 128)
    ops = [Embed(state, table, 11.0)]
    for _ in range(2):
        ops += [
            norm(),
            Project(normed, (to(query, normed), to(key, normed), to(value, normed))),
            Attention(mixed, query, key, value, 4, 2, 32, 32**-0.5, rope(16)),
            Project(mixed, (to(state, mixed),), 0.5, accumulate=True),
            norm(),
        ]
        gate, up, down = (random_weight(rng, format, *shape, experts or 1) for shape in [(192, 128)] * 2 + [(128, 192)])
        if experts:
            router = Buffer("router", experts)
            ops += [
                Project(normed, (to(router, normed, F32),)),
                Experts(state, normed, router, gate, up, down, experts),
            ]
        else:
            ops += [Gated(hidden, normed, gate, up), Project(hidden, (Target(state, down),), accumulate=True)]
    return Program((*ops, KeepOutputs(state), norm(), Project(normed, (Target(logits, table),))), (logits,))
