"""The tiny programs of the self-check, one for each kind of kernel."""

from dataclasses import replace
from functools import cache

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.formats.quant.ggml_types import ForeignFormat
from mxtile.formats.quant.scales import input_range
from mxtile.formats.quant.table import BF16, F32, BlockFormat, Format, PlainFormat
from mxtile.native import ops
from mxtile.native.gpu.field_layout import unit_columns
from mxtile.native.operands import Buffer, Weight

TOKENS = 268
"""The programs have inputs for this many."""
WIDTH = 64
SOURCE_UNITS = 3
"""Enough for prefill's buffers to alternate."""
INPUT_LIMIT = 4
DRAWN_BLOCKS = 1 << 13

Steps = tuple[list[ops.Op], Buffer]
"""The ops, and the buffer that has their result."""


@cache
def stock_blocks(format: ForeignFormat) -> Bytes:
    """Some hundred blocks of one of llama.cpp's types: random bytes that happen to be moderate weights about 0."""
    blocks = np.random.default_rng(0).integers(256, size=(DRAWN_BLOCKS, format.layouts[0].unit_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        values = format.decode(blocks.ravel()).reshape(DRAWN_BLOCKS, -1)
        sizes = values.std(axis=1)
        return np.asarray(blocks[(sizes > 0.5) & (sizes < 8) & (np.abs(values.mean(axis=1)) < sizes / 2)])


def _weight(rng: np.random.Generator, format: Format, rows: int, columns: int, experts: int = 1) -> Weight:
    """A random weight, scaled so that inputs of unit size give results of unit size."""
    layout, values = format.layouts[0], rng.uniform(-1, 1, (experts * rows, columns)).astype(np.float32)
    if isinstance(format, BlockFormat):
        codes = format.element.encode(values * format.element.largest)
        scales = format.scale.encode(2 ** rng.uniform(-2, 1, (experts * rows, columns // format.block)))
        body, values = format.layouts[0].pack(codes, scales), format.decode(codes, scales)
    elif isinstance(format, ForeignFormat):
        body = rng.choice(stock_blocks(format), values.size // layout.unit_columns).ravel()
        values = format.decode(body)
    else:
        assert isinstance(format, PlainFormat)
        body = format.encode(values)
    data = np.concatenate([np.zeros(layout.header_bytes, np.uint8), body])
    sizes = (rng.uniform(0.7, 1.3, experts) / values.std() / columns**0.5).astype(np.float32)
    return Weight("self-check", format, layout, experts, rows, columns, data, sizes, np.ones_like(sizes))


def _calibrated(weight: Weight) -> Weight:
    limits = INPUT_LIMIT * np.linspace(1, 0.5, weight.experts, dtype=np.float32)
    return replace(weight, input_scales=limits / input_range(weight.format)) if weight.takes_input_scale else weight


def _input(rng: np.random.Generator, width: int, format: Format = F32) -> ops.Embed:
    return ops.Embed(Buffer("given", width), _weight(rng, format, TOKENS, width), width**0.5)


def products(rng: np.random.Generator, format: Format) -> Steps:
    narrow, wide = unit_columns(format), SOURCE_UNITS * unit_columns(format)
    state, router = _input(rng, wide, format), _input(rng, 3)
    normed, inner, out = Buffer("normed", wide), Buffer("inner", narrow), Buffer("out", WIDTH)
    shapes = (narrow, wide), (narrow, wide), (WIDTH, narrow)
    gate, up, down = (_weight(rng, format, *shape) for shape in shapes)
    gates, ups, downs = (_weight(rng, format, *shape, router.out.width) for shape in shapes)
    return [
        state,
        router,
        ops.Norm(normed, state.out, rng.uniform(0.5, 1.5, wide).astype(np.float32), 1e-5),
        ops.Gated(inner, normed, gate, up, "gelu"),
        ops.Project(inner, (ops.Target(out, _calibrated(down)),)),
        ops.Experts(out, normed, router.out, _calibrated(gates), _calibrated(ups), downs, top_k=2),
    ], out


def _rope(size: int, interleaved: bool) -> ops.Rope:
    return ops.Rope(np.geomspace(1, 0.01, size // 2, dtype=np.float32), interleaved)


def attention(rng: np.random.Generator, size: int, cache_type: str) -> Steps:
    query, key, value, out = (_input(rng, 2 * size), _input(rng, size), _input(rng, size), Buffer("out", 2 * size))
    rope = _rope(size, interleaved=True)
    return [
        query,
        key,
        value,
        ops.Attention(out, query.out, key.out, value.out, 2, 1, size, size**-0.5, rope, 0, cache_type),
    ], out


def general_attention(rng: np.random.Generator, size: int, cache_type: str) -> Steps:
    (*inputs, plain), out = attention(rng, size, cache_type)
    assert isinstance(plain, ops.Attention)
    rope, sinks = replace(plain.rope, magnitude=1.2), np.array([1, 3], np.float32)
    return [*inputs, replace(plain, rope=rope, sinks=sinks, soft_cap=1.5, temperature=0.2, temperature_period=50)], out


def borrowed_cache(rng: np.random.Generator) -> Steps:
    """The second attention has only the tokens whose results are wanted."""
    (*inputs, first), out = attention(rng, WIDTH, "f16")
    assert isinstance(first, ops.Attention)
    second = replace(first, out=Buffer("second", out.width), query=out, scale=1.0, cache_of=first)
    return [*inputs, first, ops.KeepOutputs(out, (first.key, first.value)), second], second.out


def sparse_attention(rng: np.random.Generator, size: int) -> Steps:
    """Its indexer chooses among so few blocks that no two scores are close, and rounding cannot change the choice."""
    query, key, out = _input(rng, 8 * size), _input(rng, size), Buffer("blocks", 2)
    gain, rope = rng.uniform(0.5, 1.5, size).astype(np.float32), _rope(size, interleaved=False)
    indexer = ops.Indexer(out, query.out, key.out, gain, 1e-5, rope, block_size=16)
    (*inputs, dense), result = attention(rng, WIDTH, "f16")
    assert isinstance(dense, ops.Attention)
    return [query, key, indexer, *inputs, replace(dense, blocks=out, block_size=indexer.block_size)], result


def state_space(rng: np.random.Generator, size: int) -> Steps:
    source, step, out = _input(rng, 2 * size + WIDTH), _input(rng, 2), Buffer("out", WIDTH)
    decays = np.array([-0.01, -0.5], np.float32)
    return [source, step, ops.StateSpace(out, source.out, step.out, decays, -decays, -decays, 1)], out


def convolution(rng: np.random.Generator) -> Steps:
    source, out, taps = _input(rng, WIDTH), Buffer("out", WIDTH), rng.standard_normal((4, WIDTH), np.float32)
    return [source, ops.Convolution(out, source.out, taps, taps[0].copy(), "silu")], out


def streams(rng: np.random.Generator) -> Steps:
    wide, gate, narrow, shares = _input(rng, 2 * WIDTH), _input(rng, 2 * WIDTH), Buffer("one", WIDTH), Buffer("each", 2)
    return [
        wide,
        gate,
        ops.MixStreams(narrow, wide.out, gate.out),
        ops.MatchStreams(shares, wide.out, gate.out),
        ops.Inject(wide.out, narrow, shares, 2.0),
    ], wide.out


def networks(rng: np.random.Generator) -> Steps:
    experts, heads = 6, 2
    source, router = _input(rng, heads * WIDTH), _input(rng, experts)
    chosen, state, out = Buffer("chosen", experts), Buffer("state", WIDTH), Buffer("out", WIDTH)
    gate, up, down = (_weight(rng, BF16, WIDTH, WIDTH, experts) for _ in range(3))
    gate_bias, up_bias, down_bias = rng.standard_normal((3, experts, WIDTH), np.float32)
    mixture = ops.Experts(out, state, chosen, gate, up, down, 2, activation="clamped", accumulate=False)
    return [
        source,
        router,
        ops.ProjectHeads(state, source.out, _weight(rng, BF16, WIDTH // heads, WIDTH, heads)),
        ops.Route(chosen, router.out, rng.uniform(0, 0.2, experts).astype(np.float32), 2, groups=3, used_groups=2),
        replace(mixture, gate_bias=gate_bias, up_bias=up_bias, down_bias=down_bias),
    ], out


def delta_net(rng: np.random.Generator, size: int) -> Steps:
    heads, out = 2, Buffer("out", WIDTH)
    source, decay, rate = _input(rng, 2 * size + WIDTH), _input(rng, heads), _input(rng, heads)
    taps, decays = rng.standard_normal((4, source.out.width), np.float32), np.array([-0.01, -0.5], np.float32)
    return [
        source,
        decay,
        rate,
        ops.DeltaNet(out, source.out, decay.out, rate.out, taps, decays, -decays, 1, 1e-3),
    ], out


def rows(rng: np.random.Generator) -> Steps:
    wide, out, part = _input(rng, 2 * WIDTH), _input(rng, WIDTH), Buffer("part", WIDTH)
    return [
        wide,
        out,
        ops.Copy(part, wide.out, start=3, runs=2),
        ops.Norm(out.out, part, rng.uniform(0.5, 1.5, WIDTH).astype(np.float32), 1e-5, accumulate=True),
        ops.Gate(out.out, out.out, part, "gelu"),
        ops.Gate(out.out, out.out, part, "sigmoid"),
        ops.SoftCap(out.out, out.out, 1.5),
        ops.Norm(out.out, part, rng.uniform(0.1, 0.5, WIDTH).astype(np.float32), 1e-5, accumulate=True, groups=2),
        ops.Scale(out.out, 0.7),
    ], out.out
