"""Before a model runs on a GPU, a tiny one of the same formats and head sizes must agree with the CPU's result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from weakref import WeakKeyDictionary

import numpy as np

from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.limits import CACHE_BITS
from mxtile.formats.quant.ggml_types import ForeignFormat, format_of_name
from mxtile.formats.quant.scales import input_range
from mxtile.formats.quant.table import F32, FORMATS, BlockFormat, Format, PlainFormat
from mxtile.native import ops
from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.cpu.targets import SCALAR
from mxtile.native.engine import Engine, Limits
from mxtile.native.gpu.arithmetic import TOKEN_SCALED, Arithmetic
from mxtile.native.gpu.coverage import cpu_only
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.engine import GpuEngine
from mxtile.native.gpu.field_layout import unit_columns
from mxtile.native.gpu.modules import FORMATS_BY_ACTIVATIONS, PADDED_HEAD_SIZES, padded_head_size
from mxtile.native.gpu.retiling import table_format
from mxtile.native.operands import Buffer, Weight
from mxtile.native.ops import Op
from mxtile.native.program import Program, operands
from mxtile.native.sequences import Sequences
from mxtile.system.errors import MxtileError

BATCHES = (66, 1, 1, 2)
"""Batch sizes that cover each path of the matmul kernels, and a repeated batch."""
LONG_BATCHES = (66, 66, 66, 66, 1, 1, 2)
"""Batch sizes that reach a context long enough for decoding to split it over several blocks."""
WIDTH = 64
SOURCE_UNITS = 3
"""Enough for prefill's buffers to alternate."""
TOLERANCE = 0.03
"""The relative error allowed per token. BF16 or INT8 rounding stays under it; a wrong lane or scale is far over."""
TIPPED_SHARE, TIPPED_TOLERANCE = 0.1, 0.3
"""A few tokens may differ more: the CPU rounds to FP8 and FP4 as the GPU does, but a last bit can flip a rounding."""
CACHE_TOLERANCES = {"q4_0": 0.3}
"""The CPU and the GPU round a cache to different codes, each with an error of its own."""
INPUT_LIMIT = 4
DRAWN_BLOCKS = 1 << 13

Trial = Callable[[np.random.Generator], tuple[list[Op], Buffer]]
Check = tuple[str, Trial, str | None]
"""A name, the builder of the ops, and the activation rounding that the CPU has to simulate."""

_passed: WeakKeyDictionary[Device, set[str]] = WeakKeyDictionary()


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
    return ops.Embed(Buffer("given", width), _weight(rng, format, sum(LONG_BATCHES), width), width**0.5)


def _products(rng: np.random.Generator, format: Format) -> tuple[list[Op], Buffer]:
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


def _attention(rng: np.random.Generator, size: int, cache_type: str) -> tuple[list[Op], Buffer]:
    query, key, value, out = (_input(rng, 2 * size), _input(rng, size), _input(rng, size), Buffer("out", 2 * size))
    rope = ops.Rope(np.geomspace(1, 0.01, size // 2, dtype=np.float32), interleaved=True)
    return [
        query,
        key,
        value,
        ops.Attention(out, query.out, key.out, value.out, 2, 1, size, size**-0.5, rope, 0, cache_type),
    ], out


def _delta_net(rng: np.random.Generator, size: int) -> tuple[list[Op], Buffer]:
    heads, out = 2, Buffer("out", WIDTH)
    source, decay, rate = _input(rng, 2 * size + WIDTH), _input(rng, heads), _input(rng, heads)
    taps, decays = rng.standard_normal((4, source.out.width), np.float32), np.array([-0.01, -0.5], np.float32)
    return [
        source,
        decay,
        rate,
        ops.DeltaNet(out, source.out, decay.out, rate.out, taps, decays, -decays, 1, 1e-3),
    ], out


def _rows(rng: np.random.Generator) -> tuple[list[Op], Buffer]:
    wide, out, part = _input(rng, 2 * WIDTH), _input(rng, WIDTH), Buffer("part", WIDTH)
    return [
        wide,
        out,
        ops.Copy(part, wide.out, start=3, runs=2),
        ops.Norm(out.out, part, rng.uniform(0.5, 1.5, WIDTH).astype(np.float32), 1e-5, accumulate=True),
        ops.Gate(out.out, out.out, part, "gelu"),
        ops.Gate(out.out, out.out, part, "sigmoid"),
        ops.SoftCap(out.out, out.out, 1.5),
    ], out.out


def _results(
    open_engine: Callable[[list[Program], Limits], Engine], program: Program, batches: Sequence[int]
) -> Floats:
    """It uses the second slot, and pages are handed out from the last, so no kernel finds its state by chance."""
    with closing(open_engine([program], Limits(sum(batches), max(batches), sequences=2))) as engine:
        sequences, parts, at = Sequences(engine, program), [], 0
        for count in batches:
            parts.append(sequences.forward(range(at, at + count), at, count, slot=1).copy())
            at += count
    return np.concatenate(parts)


def _check(device: Device, activation_dtype: str | None, trial: Trial, simulated: str | None) -> tuple[float, bool]:
    """The worst token's relative error, and whether all are in tolerance. The first batch is rounded to `simulated`."""
    steps, out = trial(np.random.default_rng(0))
    program = Program((*steps, ops.KeepOutputs(out)), (out,), activation_dtype)
    caches = [op.cache for op in steps if isinstance(op, ops.Attention)]
    batches = LONG_BATCHES if caches else BATCHES
    first, cpu = batches[0], partial(CpuEngine, SCALAR)
    found = _results(partial(GpuEngine, device), program, batches)
    wanted = _results(cpu, replace(program, activation_dtype=None), batches)
    if simulated:
        wanted[:first] = _results(cpu, replace(program, activation_dtype=simulated), [first])
    errors = np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    allowed = np.full(len(errors), max([TOLERANCE, *(CACHE_TOLERANCES.get(cache.type, 0) for cache in caches)]))
    if simulated:
        allowed[np.argsort(-errors[:first])[: int(TIPPED_SHARE * first)]] = TIPPED_TOLERANCE
    return float(errors.max()), bool((errors <= allowed).all())


def _for_format(arithmetic: Arithmetic, format: Format) -> Check:
    kinds = arithmetic.of_one(format.name), arithmetic.of_batch(format.name, is_prefill=True)
    name = f"{format.name} with {' and '.join(dict.fromkeys(kinds))} activations"
    return name, partial(_products, format=format), kinds[1] if kinds[1] in TOKEN_SCALED else None


def _for_attention(size: int, cache_type: str) -> Check:
    return f"heads of {size} in {cache_type}", partial(_attention, size=size, cache_type=cache_type), None


def _for_delta_net(size: int) -> Check:
    return f"DeltaNet with keys of {size}", partial(_delta_net, size=size), None


_FOR_ROWS: Check = "gates, copies, caps and norms", _rows, None


def _checks(arithmetic: Arithmetic, program: Program) -> Iterator[Check]:
    lacking = cpu_only(program.ops)
    own = tuple(op for op in program.ops if op not in lacking)
    yield from (_for_format(arithmetic, format) for format in map(table_format, operands(own, Weight)))
    for op in own:
        if isinstance(op, ops.Attention):
            yield _for_attention(padded_head_size(op.head_size), op.cache_type)
        elif isinstance(op, ops.DeltaNet):
            yield _for_delta_net(padded_head_size(op.key_size))
        elif isinstance(op, ops.Gate | ops.Copy | ops.Norm | ops.SoftCap):
            yield _FOR_ROWS


def check_kernels(device: Device, program: Program) -> None:
    """Checks the kernels that `program` uses, each once in a process."""
    passed = _passed.setdefault(device, set())
    for name, trial, simulated in _checks(Arithmetic(device.target, program.activation_dtype), program):
        error, has_passed = (0, True) if name in passed else _check(device, program.activation_dtype, trial, simulated)
        if not has_passed:
            raise MxtileError(
                f"the {device.target.name} kernels for {name} differ from the CPU's by {error:.0%} on {device.name}, "
                "so this back end will not run. Choose another with --backend"
            )
        passed.add(name)


def check_everything(device: Device) -> Iterator[tuple[str, float, bool]]:
    """Each check's name, its worst error and whether it has passed."""
    for kind in device.target.activations:
        for name in FORMATS_BY_ACTIVATIONS[kind]:
            title, trial, simulated = _for_format(
                Arithmetic(device.target, kind), FORMATS.get(name) or format_of_name(name)
            )
            yield title, *_check(device, kind, trial, simulated)
    for_heads = [_for_attention(size, cache_type) for size in PADDED_HEAD_SIZES for cache_type in CACHE_BITS]
    for title, trial, simulated in (*for_heads, *map(_for_delta_net, PADDED_HEAD_SIZES), _FOR_ROWS):
        yield title, *_check(device, None, trial, simulated)
