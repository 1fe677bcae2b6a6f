"""Programs in the shapes of real models, with random weights."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from mxtile.formats.quant.table import F32
from mxtile.native.operands import Buffer
from mxtile.native.ops import Attention, Embed, Experts, Gated, KeepOutputs, Norm, Project, Rope, Target
from mxtile.native.program import Program
from tests.native.weights import from_body, random_weight

HEAD_SIZE = 128
DISTINCT_STRIPS = 61


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    head_norms: bool = False
    experts: int = 0
    top_k: int = 0


SHAPES = {
    "qwen3-4b": Shape(36, 2560, 9728, 32, 8, 151936, head_norms=True),
    "llama3-8b": Shape(32, 4096, 14336, 32, 8, 128256),
    "qwen3-14b": Shape(40, 5120, 17408, 40, 8, 151936, head_norms=True),
    "qwen3-32b": Shape(64, 5120, 25600, 64, 8, 151936, head_norms=True),
    "qwen3-30b-a3b": Shape(48, 2048, 768, 32, 4, 151936, head_norms=True, experts=128, top_k=8),
}


@cache
def _large_weight(format, rows, columns, experts, seed):
    """Strips of 16 rows, drawn from a few: encoding billions of fresh weights would take minutes."""
    rng = np.random.default_rng([seed, rows, columns])
    few = random_weight(rng, format, 16 * DISTINCT_STRIPS, columns)
    strips = few.data[few.layout.header_bytes :].reshape(DISTINCT_STRIPS, -1)
    body = strips[rng.integers(DISTINCT_STRIPS, size=experts * rows // 16)].ravel()
    return from_body(format, few.layout, body, (experts, rows, columns), few.scales * rng.uniform(0.8, 1.2, experts))


def random_model(shape, format):
    """The layers share their bytes on the host, but each has its own copy on the GPU."""
    rng = np.random.default_rng(0)
    stream, normed, inner = Buffer("stream", shape.width), Buffer("normed", shape.width), Buffer("inner", shape.inner)
    query, attended = (Buffer(name, shape.heads * HEAD_SIZE) for name in ("query", "attended"))
    key, value = (Buffer(name, shape.kv_heads * HEAD_SIZE) for name in ("key", "value"))
    router, logits = Buffer("router", shape.experts or 1), Buffer("logits", shape.vocabulary)
    rope = Rope(np.geomspace(1, 1e-6, HEAD_SIZE // 2, dtype=np.float32), interleaved=not shape.head_norms)

    def weight(out, source, experts=1, seed=0):
        return replace(_large_weight(format, out.width, source.width, experts, seed))

    def norm(out, source, span):
        return Norm(out, source, rng.uniform(0.5, 1.5, span).astype(np.float32), 1e-5)

    def project(source, *outs, **options):
        targets = tuple(Target(out, weight(out, source, seed=seed)) for seed, out in enumerate(outs))
        return Project(source, targets, **options)

    # Small steps along the stream keep a random network from blowing up rounding errors.
    ops, step = [Embed(stream, weight(logits, stream), shape.width**0.5)], shape.layers**-0.5
    for layer in range(shape.layers):
        ops += [norm(normed, stream, shape.width), project(normed, query, key, value)]
        ops += [norm(heads, heads, HEAD_SIZE) for heads in (query, key) if shape.head_norms]
        ops.append(
            Attention(attended, query, key, value, shape.heads, shape.kv_heads, HEAD_SIZE, HEAD_SIZE**-0.5, rope)
        )
        ops.append(project(attended, stream, scale=step, accumulate=True))
        ops += [KeepOutputs(stream)] * (layer == shape.layers - 1)
        ops.append(norm(normed, stream, shape.width))
        gate, up = (weight(inner, normed, shape.experts or 1, seed) for seed in range(2))
        if shape.experts:
            ops.append(Project(normed, (Target(router, random_weight(rng, F32, shape.experts, shape.width)),)))
            ops.append(
                Experts(stream, normed, router, gate, up, weight(stream, inner, shape.experts), shape.top_k, step)
            )
        else:
            ops += [Gated(inner, normed, gate, up), project(inner, stream, scale=step, accumulate=True)]
    ops += [norm(normed, stream, shape.width), project(normed, logits)]
    starts = [op for op in ops if isinstance(op, Norm) and op.source is stream]
    return Program(tuple(ops), (logits,), stage_starts=frozenset(starts), layer_starts=frozenset(starts[::2]))
