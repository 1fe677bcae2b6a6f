"""Programs on the C engine, with the memory that they compute in."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from mxtile.native.cpu.binding import BoundOps, Pool, allocate_state, map_in
from mxtile.native.cpu.selection import Selection
from mxtile.native.cpu.targets import CpuTarget
from mxtile.native.engine import Limits, Span, StatePool, Values, count_rows
from mxtile.native.operands import Buffer, Weight
from mxtile.native.ops import Op
from mxtile.native.program import Program, operands
from mxtile.system.mapping import expect_random_reads, reserve_zeroed


class CpuEngine:
    def __init__(self, target: CpuTarget, programs: Sequence[Program], limits: Limits) -> None:
        """The programs share the threads, and any buffer that they have in common."""
        self.limits, ops = limits, tuple(op for program in programs for op in program.ops)
        self._buffers = {
            buffer: reserve_zeroed(4 * limits.batch * buffer.width).view(np.float32).reshape(limits.batch, buffer.width)
            for buffer in operands(ops, Buffer)
        }
        self._pool = Pool(target, limits.threads, limits.prefetch, Selection.of(ops))
        self._bound = {
            program: BoundOps(self._pool, program.ops, self._buffers, program.activation_dtype) for program in programs
        }
        self._seconds: dict[Op, float] | None = None
        on_disk = {table for program in programs for table in program.hashed_tables}
        for weight in operands(ops, Weight):
            if weight in on_disk:
                expect_random_reads(weight.data)
            elif limits.preload:
                map_in(self._pool, weight)

    def allocate(self, ops: Sequence[Op], pages: int, slots: int) -> StatePool:
        return allocate_state(self._pool, ops, pages, slots)

    def run(self, program: Program, spans: Sequence[Span], state: StatePool, inputs: Values) -> Values:
        if not self._bound:
            raise ValueError("the engine is closed")
        rows, kept = count_rows(program, spans, inputs)
        for buffer, values in inputs.items():
            self._buffers[buffer][:rows] = values
        self._bound[program].run(spans, state, self._seconds)
        return {buffer: self._buffers[buffer][:kept] for buffer in program.outputs}

    @contextmanager
    def timing(self) -> Iterator[dict[Op, float]]:
        """The seconds that each op has taken within the block."""
        self._seconds = defaultdict(float)
        try:
            yield self._seconds
        finally:
            self._seconds = None

    def close(self) -> None:
        self._pool.close()
        self._bound, self._buffers = {}, {}
