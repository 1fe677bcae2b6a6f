"""Cuts a forward pass where nothing but the residual stream is alive, and runs one such stage on the CPU engine."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.cpu.binding import BoundOps, Pool, allocate_state
from mxtile.native.cpu.targets import best_cpu_target
from mxtile.native.engine import DECODE_TOKENS, Span, pages_for
from mxtile.native.operands import Buffer, Weight
from mxtile.native.ops import Gate, Gated, KeepOutputs, Op, Project, Target
from mxtile.native.program import Program, operands
from mxtile.system.errors import MxtileError


@dataclass(frozen=True, eq=False)
class Stage:
    """The embedding, half a layer, or the head. Half a layer reads the residual stream, then only adds to it."""

    ops: tuple[Op, ...]
    stream: Buffer

    @property
    def weights(self) -> list[Weight]:
        return operands(self.ops, Weight)

    @property
    def products_per_token(self) -> int:
        return int(sum(op.work(1, 0).products for op in self.ops if op.weights))


def multiplied(ops: Sequence[Op]) -> list[Weight]:
    """The ops' matmul weights, which excludes an embedding table that is only looked up."""
    return list(dict.fromkeys(weight for op in ops for weight in op.weights))


def reading_gated(ops: Sequence[Op]) -> set[str]:
    """The names of the down projections, other than routed experts'."""
    gated = {op.out for op in ops if isinstance(op, Gated)}
    gated |= {op.out for op in ops if isinstance(op, Gate) and op.source in gated}  # A shared expert has its own gate.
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
    ops = [op for op in program.ops if not isinstance(op, KeepOutputs)]
    (stream,), starts = ops[0].writes, [0, *(at for at, op in enumerate(ops) if op in program.stage_starts)]
    return [Stage(tuple(ops[start:stop]), stream) for start, stop in pairwise([*starts, len(ops)])]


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

    def output(self, stage: Stage, stream: Floats, tokens: Sequence[int] = ()) -> Floats:
        """What the stage writes last: the logits, or else `stream`, which is updated in place."""
        own = (buffer for buffer in operands(stage.ops, Buffer) if buffer is not stage.stream)
        buffers = {buffer: np.empty((len(stream), buffer.width), np.float32) for buffer in own} | {stage.stream: stream}
        self.run(stage.ops, buffers, len(stream), tokens)
        return buffers[stage.ops[-1].writes[0]]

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
