"""Before a model runs on a GPU, a tiny one of the same formats and head sizes must agree with the CPU's result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.limits import CACHE_BITS
from mxtile.formats.quant.ggml_types import format_of_name
from mxtile.formats.quant.table import FORMATS, Format
from mxtile.native import ops
from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.cpu.targets import SCALAR
from mxtile.native.engine import Engine, Limits
from mxtile.native.gpu import check_programs
from mxtile.native.gpu.arithmetic import TOKEN_SCALED, Arithmetic
from mxtile.native.gpu.check_programs import Steps
from mxtile.native.gpu.coverage import GENERAL_HEAD_SIZES, PADDED_HEAD_SIZES, cpu_only, is_plain
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.engine import GpuEngine
from mxtile.native.gpu.launches import FUSED_ACTIVATIONS, divide_up
from mxtile.native.gpu.modules import FORMATS_BY_ACTIVATIONS, padded_head_size
from mxtile.native.gpu.networks import is_fused
from mxtile.native.gpu.retiling import table_format
from mxtile.native.operands import Weight
from mxtile.native.ops import Op
from mxtile.native.program import Program, operands
from mxtile.native.sequences import Sequences
from mxtile.system.errors import MxtileError

BATCHES = (66, 1, 1, 2)
"""Batch sizes that cover each path of the matmul kernels, and a repeated batch."""
LONG_BATCHES = (66, 66, 66, 66, 1, 1, 2)
"""Batch sizes that reach a context long enough for decoding to split it over several blocks."""
assert sum(LONG_BATCHES) <= check_programs.TOKENS
TOLERANCE = 0.03
"""The relative error allowed per token. BF16 or INT8 rounding stays under it; a wrong lane or scale is far over."""
TIPPED_SHARE, TIPPED_TOLERANCE = 0.1, 0.3
"""A few tokens may differ more: the CPU rounds to FP8 and FP4 as the GPU does, but a last bit can flip a rounding."""
CACHE_TOLERANCES = {"q4_0": 0.3}
"""The CPU and the GPU round a cache to different codes, each with an error of its own."""

Trial = Callable[[np.random.Generator], Steps]
Check = tuple[str, Trial, str | None]
"""A name, the builder of the ops, and the activation rounding that the CPU has to simulate."""

_passed: WeakKeyDictionary[Device, set[str]] = WeakKeyDictionary()


def _results(
    open_engine: Callable[[list[Program], Limits], Engine], program: Program, batches: Sequence[int]
) -> Floats:
    """It uses the second slot, and pages are handed out from the last, so no kernel finds its state by chance."""
    with closing(open_engine([program], Limits(sum(batches), max(batches), sequences=2))) as engine:
        sequences, parts, at = Sequences(engine, program), [], 0
        for count in batches:
            outputs = count if isinstance(program.ops[-1], ops.KeepOutputs) else divide_up(count, 2)
            parts.append(sequences.forward(range(at, at + count), at, outputs, slot=1).copy())
            at += count
    return np.concatenate(parts)


def _check(device: Device, activation_dtype: str | None, trial: Trial, simulated: str | None) -> tuple[float, bool]:
    """The worst token's relative error, and whether all are in tolerance. The first batch is rounded to `simulated`."""
    steps, out = trial(np.random.default_rng(0))
    kinds = set(map(type, steps))
    ending = [] if ops.KeepOutputs in kinds else [ops.KeepOutputs(out)]
    program = Program((*steps, *ending), (out,), activation_dtype)
    caches = [op.cache for op in steps if isinstance(op, ops.Attention)]
    batches = LONG_BATCHES if caches and ops.Indexer not in kinds else BATCHES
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
    return name, partial(check_programs.products, format=format), kinds[1] if kinds[1] in TOKEN_SCALED else None


def _for_attention(size: int, cache_type: str, is_tuned: bool) -> Check:
    name = f"heads of {size} in {cache_type}" + ("" if is_tuned else " with sinks and a soft cap")
    make = check_programs.attention if is_tuned else check_programs.general_attention
    return name, partial(make, size=size, cache_type=cache_type), None


_SIZED: dict[type[Op], tuple[str, Callable[..., Steps]]] = {
    ops.Indexer: ("sparse attention with an indexer", check_programs.sparse_attention),
    ops.DeltaNet: ("DeltaNet with keys", check_programs.delta_net),
    ops.StateSpace: ("Mamba2 with states", check_programs.state_space),
}


def _for_size(kind: type[Op], size: int) -> Check:
    name, make = _SIZED[kind]
    return f"{name} of {(size := padded_head_size(size))}", partial(make, size=size), None


_FOR_ROWS: Check = "gates, copies, caps and norms", check_programs.rows, None
_FOR_NETWORKS: Check = "sigmoid routing, experts' biases and matrices for each head", check_programs.networks, None
_FOR_STREAMS: Check = "several residual streams", check_programs.streams, None
_FOR_BORROWING: Check = "a borrowed KV cache", check_programs.borrowed_cache, None
_FOR_CONVOLUTION: Check = "convolutions", check_programs.convolution, None


def _for_op(op: Op) -> Check | None:
    """For the kernels that it needs besides the matmuls."""
    match op:
        case ops.Attention():
            return _for_attention(padded_head_size(op.head_size), op.cache_type, is_plain(op))
        case ops.Indexer():
            return _for_size(ops.Indexer, op.key.width)
        case ops.DeltaNet():
            return _for_size(ops.DeltaNet, op.key_size)
        case ops.StateSpace():
            return _for_size(ops.StateSpace, op.state_size)
        case ops.Convolution():
            return _FOR_CONVOLUTION
        case ops.MixStreams() | ops.Inject() | ops.MatchStreams():
            return _FOR_STREAMS
        case ops.Route() | ops.ProjectHeads():
            return _FOR_NETWORKS
        case ops.Gated() | ops.Experts() if not is_fused(op):
            return _FOR_NETWORKS
        case ops.Experts() if op.biases or not op.accumulate:
            return _FOR_NETWORKS
        case ops.Gate():
            return _FOR_ROWS if op.activation in FUSED_ACTIVATIONS else _FOR_NETWORKS
        case ops.Copy() | ops.Norm() | ops.SoftCap() | ops.Scale():
            return _FOR_ROWS
    return None


def _checks(arithmetic: Arithmetic, program: Program) -> Iterator[Check]:
    lacking = cpu_only(program.ops)
    own = tuple(op for op in program.ops if op not in lacking)
    yield from (_for_format(arithmetic, format) for format in map(table_format, operands(own, Weight)))
    yield from filter(None, map(_for_op, own))
    if any(op.keeper is not op for op in own):
        yield _FOR_BORROWING


def check_kernels(device: Device, program: Program) -> None:
    """Checks the kernels that `program` uses, each once in a process."""
    passed = _passed.setdefault(device, set())
    for name, trial, simulated in _checks(Arithmetic(device.target, program.activation_dtype), program):
        error, has_passed = (0, True) if name in passed else _check(device, program.activation_dtype, trial, simulated)
        if not has_passed:
            raise MxtileError(
                f"the {device.target.name} kernels for {name} differ from the CPU's by {error:.0%} on {device.name}, "
                "so this card will not run the model"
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
    checks = [_for_attention(size, kind, True) for size in PADDED_HEAD_SIZES for kind in CACHE_BITS]
    checks += [_for_attention(size, kind, False) for size in GENERAL_HEAD_SIZES for kind in CACHE_BITS]
    checks += [_for_size(kind, size) for kind in _SIZED for size in PADDED_HEAD_SIZES]
    for title, trial, simulated in (*checks, _FOR_ROWS, _FOR_NETWORKS, _FOR_STREAMS, _FOR_BORROWING, _FOR_CONVOLUTION):
        yield title, *_check(device, None, trial, simulated)
