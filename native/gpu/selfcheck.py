"""Before a model runs on a GPU, a tiny one of the same formats and head sizes must agree with the CPU's result."""

from contextlib import closing
from weakref import WeakKeyDictionary

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.errors import MxtileError
from mxtile.formats.table import F32, BlockFormat, Format, PlainFormat
from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.cpu.targets import SCALAR
from mxtile.native.gpu.device import Device
from mxtile.native.gpu.engine import GpuEngine
from mxtile.native.gpu.retiling import device_format
from mxtile.native.gpu.targets import padded_head_size
from mxtile.native.program import (
    Attention,
    Buffer,
    Embed,
    Engine,
    Experts,
    Gated,
    KeepOutputs,
    Limits,
    Norm,
    Op,
    Program,
    Project,
    Rope,
    Target,
    Weight,
)

BATCHES = (66, 1, 2)
"""One for each of the product kernels' paths."""
TOKENS = sum(BATCHES)
WIDTH = 64
TOLERANCE = 0.03
"""Of a token's result. Rounding to BF16 stays under a third of it, and one wrong lane or scale is far beyond it."""

_passed: WeakKeyDictionary[Device, set[str]] = WeakKeyDictionary()


def _weight(rng: np.random.Generator, format: Format, rows: int, columns: int, experts: int = 1) -> Weight:
    """Scaled so that inputs of unit size give results of unit size."""
    layout, values = format.layouts[0], rng.uniform(-1, 1, (experts * rows, columns)).astype(np.float32)
    if isinstance(format, BlockFormat):
        codes = format.element.encode(values * format.element.largest)
        scales = format.scale.encode(2 ** rng.uniform(-2, 1, (experts * rows, columns // format.block)))
        body, values = format.layouts[0].pack(codes, scales), format.decode(codes, scales)
    else:
        assert isinstance(format, PlainFormat)
        body = format.encode(values)
    data = np.concatenate([np.zeros(layout.header_bytes, np.uint8), body])
    sizes = (rng.uniform(0.7, 1.3, experts) / values.std() / columns**0.5).astype(np.float32)
    return Weight("self-check", format, layout, experts, rows, columns, data, sizes, np.ones_like(sizes))


def _given(rng: np.random.Generator, width: int, format: Format = F32) -> Embed:
    return Embed(Buffer("given", width), _weight(rng, format, TOKENS, width), width**0.5)


def _products(rng: np.random.Generator, format: Format) -> tuple[list[Op], Buffer]:
    state, router = _given(rng, WIDTH, format), _given(rng, 3)
    normed, inner, out = (Buffer(name, WIDTH) for name in ("normed", "inner", "out"))
    gate, up, down = (_weight(rng, format, WIDTH, WIDTH) for _ in range(3))
    gates, ups, downs = (_weight(rng, format, WIDTH, WIDTH, router.out.width) for _ in range(3))
    return [
        state,
        router,
        Norm(normed, state.out, rng.uniform(0.5, 1.5, WIDTH).astype(np.float32), 1e-5),
        Gated(inner, normed, gate, up),
        Project(inner, (Target(out, down),)),
        Experts(out, normed, router.out, gates, ups, downs, top_k=2),
    ], out


def _attention(rng: np.random.Generator, size: int) -> tuple[list[Op], Buffer]:
    query, key, value, out = _given(rng, 2 * size), _given(rng, size), _given(rng, size), Buffer("out", 2 * size)
    rope = Rope(np.geomspace(1, 0.01, size // 2, dtype=np.float32), interleaved=True)
    return [query, key, value, Attention(out, query.out, key.out, value.out, 2, 1, size, size**-0.5, rope)], out


def _results(engine: Engine) -> Floats:
    with closing(engine):
        starts = np.cumsum([0, *BATCHES[:-1]]).tolist()
        parts = [engine.forward(range(at, at + n), at, n).copy() for at, n in zip(starts, BATCHES, strict=True)]
    return np.concatenate(parts)


def _compare(device: Device, name: str, ops: list[Op], out: Buffer) -> None:
    program, limits = Program((*ops, KeepOutputs(out)), out), Limits(TOKENS, max(BATCHES))
    found, wanted = _results(GpuEngine(device, program, limits)), _results(CpuEngine(SCALAR, program, limits))
    error = (np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()
    if not error <= TOLERANCE:
        raise MxtileError(
            f"the {device.target.name} kernels for {name} differ from the CPU's by {error:.0%} on {device.name}, "
            "so the cuda back end will not run. Choose another with --backend"
        )


def check_kernels(device: Device, program: Program) -> None:
    """Checks the kernels that `program` uses, each once in a process."""
    passed, rng = _passed.setdefault(device, set()), np.random.default_rng
    for name, format in {format.name: format for format in map(device_format, program.operands(Weight))}.items():
        if name not in passed:
            _compare(device, name, *_products(rng(0), format))
            passed.add(name)
    for size in {padded_head_size(op.head_size) for op in program.ops if isinstance(op, Attention)}:
        if (name := f"heads of {size}") not in passed:
            _compare(device, name, *_attention(rng(0), size))
            passed.add(name)
