"""Cuts a forward pass into its branches, and runs one such stage on the CPU engine."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.cpu.binding import BoundOps, Pool, allocate_state
from mxtile.native.cpu.targets import best_cpu_target
from mxtile.native.engine import DECODE_TOKENS, Span, pages_for
from mxtile.native.operands import Buffer, Weight
from mxtile.native.ops import Attention, Copy, Gate, Gated, KeepOutputs, Op, Project, Target
from mxtile.native.program import Program, needed, operands
from mxtile.system.errors import MxtileError


@dataclass(frozen=True, eq=False)
class Stage:
    """The embedding, a branch such as half a layer, or the head. A branch reads the stream, then changes it."""

    ops: tuple[Op, ...]
    stream: Buffer
    takes: tuple[Buffer, ...] = ()
    """What else it reads from earlier stages, such as borrowed keys and values. Each is written only once."""
    gives: tuple[Buffer, ...] = ()

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return self.stream, *self.takes

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.stream, *self.gives

    @property
    def weights(self) -> list[Weight]:
        return operands(self.ops, Weight)

    @property
    def products_per_token(self) -> int:
        return int(sum(op.work(1, 0).products for op in self.ops if op.weights))


def taken_apart(rows: Floats, buffers: Sequence[Buffer]) -> dict[Buffer, Floats]:
    """The values of buffers that lie side by side in `rows`."""
    parts = np.hsplit(rows, list(accumulate(buffer.width for buffer in buffers[:-1])))
    return dict(zip(buffers, map(np.ascontiguousarray, parts), strict=True))


def joined(values: Mapping[Buffer, Floats], buffers: Sequence[Buffer]) -> Floats:
    return np.hstack([values[buffer] for buffer in buffers]) if len(buffers) > 1 else values[buffers[0]]


def multiplied(ops: Sequence[Op]) -> list[Weight]:
    """The ops' matmul weights, which excludes an embedding table that is only looked up."""
    return list(dict.fromkeys(weight for op in ops for weight in op.weights))


def reading_gated(ops: Sequence[Op]) -> set[str]:
    """The names of the down projections, other than routed experts'."""
    gated = {op.out for op in ops if isinstance(op, Gated)}
    wholes = {op.out: op.source for op in ops if isinstance(op, Copy)}
    for op in ops:  # A shared expert has a gate of its own, and Phi's gate and up are parts of one product.
        if isinstance(op, Gate) and op.activation != "linear":
            gated |= {op.out} if op.source in gated or wholes.get(op.source, 0) == wholes.get(op.gate) else set()
    readers = [op for op in ops if isinstance(op, Project) and op.source in gated]
    return {weight.name for weight in multiplied(readers)}


def require_finite(values: Floats, source: object) -> None:
    if not math.isfinite(float(values.max()) - float(values.min())):
        raise MxtileError(
            f"{source} computes values that are not finite, so it cannot be calibrated; its weights are damaged or "
            "overflow. --calibration none rounds them without running the model"
        )


def cut_into_stages(program: Program) -> list[Stage]:
    """Splits the program into stages, with the embedding first and the head last."""
    # A stage runs alone, so one that would borrow a cache fills its own.
    ops = [replace(op, cache_of=None) if isinstance(op, Attention) else op for op in program.ops]
    ops = [op for op in ops if not isinstance(op, KeepOutputs)]
    stream, *_ = program.ops[program.cut].writes
    starts = [0, *(at for at, op in enumerate(ops) if op in program.stage_starts)]
    runs = [tuple(ops[start:stop]) for start, stop in pairwise([*starts, len(ops)])]
    written = [dict.fromkeys(buffer for op in run for buffer in op.writes) for run in runs]
    takes = [
        tuple(buffer for buffer in needed(run, ()) if buffer is not stream and buffer not in own)
        for run, own in zip(runs, written, strict=True)
    ]
    passed = {buffer for some in takes for buffer in some}
    gives = [tuple(buffer for buffer in own if buffer in passed) for own in written]
    return [Stage(run, stream, *sides) for run, *sides in zip(runs, takes, gives, strict=True)]


_own = threading.local()


@dataclass(frozen=True)
class Runner:
    """Runs ops on the CPU engine. Thread-safe: each calling thread has its own single-threaded pool."""

    length: int
    """The tokens in each sequence. A batch holds whole sequences."""

    def pool(self) -> Pool:
        """The calling thread's pool. The kernels may have to be compiled, which Ctrl-C stops only on the main one."""
        if not hasattr(_own, "pool"):
            _own.pool = Pool(best_cpu_target(), 1)
        pool: Pool = _own.pool
        return pool

    def run(self, ops: Sequence[Op], buffers: Mapping[Buffer, Floats], count: int, tokens: Sequence[int] = ()) -> None:
        length = self.length if any(op.state for op in ops) else count
        tokens, slots, pages = tokens or [0] * count, count // length, pages_for(length)
        spans = [
            Span(tokens[at * length :][:length], 0, 0, at, count > DECODE_TOKENS, range(at * pages, (at + 1) * pages))
            for at in range(slots)
        ]
        BoundOps(pool := self.pool(), ops, buffers).run(spans, allocate_state(pool, ops, slots * pages, slots))

    def values(self, stage: Stage, inputs: Floats, tokens: Sequence[int] = ()) -> dict[Buffer, Floats]:
        """What each buffer holds after the stage. `inputs` may be overwritten."""
        buffers = {buffer: np.empty((len(inputs), buffer.width), np.float32) for buffer in operands(stage.ops, Buffer)}
        buffers |= taken_apart(inputs, stage.inputs)
        self.run(stage.ops, buffers, len(inputs), tokens)
        return buffers

    def multiply(self, weight: Weight, rows: Floats) -> Floats:
        """`rows` times the transpose of `weight`. Rows that are too short are padded with zeros."""
        if missing := weight.columns - rows.shape[1]:
            rows = np.pad(rows, ((0, 0), (0, missing)))
        source, out = Buffer("source", weight.columns), Buffer("out", weight.rows)
        result = np.empty((len(rows), weight.rows), np.float32)
        self.run(
            [Project(source, (Target(out, weight),))], {source: np.ascontiguousarray(rows), out: result}, len(rows)
        )
        return result
