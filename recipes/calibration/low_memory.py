"""An engine that keeps only a few of a large model's layers in memory at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mxtile.native.cpu.binding import allocate_state
from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.cpu.targets import best_cpu_target
from mxtile.native.engine import Limits, Span, StatePool, Values
from mxtile.native.operands import Weight
from mxtile.native.ops import Op
from mxtile.native.program import Program
from mxtile.native.sequences import Sequences
from mxtile.system.mapping import PAGE_BYTES, map_scratch, release
from mxtile.system.output_file import scratch_file

RESIDENT_BYTES = 256 << 20
"""Weights and caches that fit in this stay in memory."""
WINDOW_BYTES = 32 << 20
"""A larger model's pages are released after every this many bytes. They stay in the page cache if it has room."""


def _bytes(op: Op, limits: Limits) -> int:
    state = op.state.sequence_bytes(limits.context) if op.state else 0
    return sum(weight.data.size for weight in op.weights) + limits.sequences * state


def _windows(program: Program, limits: Limits) -> Iterator[Program]:
    start = resident = 0
    for index, op in enumerate(program.ops):
        if resident > WINDOW_BYTES and op in program.stage_starts:
            yield program.fragment(start, index)
            start, resident = index, 0
        resident += _bytes(op, limits)
    yield program.fragment(start)


class _WindowedEngine(CpuEngine):
    """Runs its program in fragments. After each it releases the weights, and the state, which lies in `scratch`."""

    def __init__(self, program: Program, limits: Limits, scratch: BinaryIO) -> None:
        self._windows, self._scratch = list(_windows(program, limits)), scratch
        self._mapped = [program.operands(Weight)[0].data]
        super().__init__(best_cpu_target(), self._windows, limits)

    def allocate(self, ops: Sequence[Op], pages: int, slots: int) -> StatePool:
        sizes = [memory.address.size for memory in super().allocate(ops, pages, slots).memories.values()]
        *starts, end = np.cumsum([size + -size % PAGE_BYTES for size in sizes]).tolist()
        self._mapped.append(whole := map_scratch(self._scratch, end))
        parts = iter(np.split(whole, starts))
        return allocate_state(self._pool, ops, pages, slots, lambda size: next(parts)[:size])

    def run(self, program: Program, spans: Sequence[Span], state: StatePool, inputs: Values) -> Values:
        """Every token must be an output, so that all fragments have the same rows."""
        values = dict(inputs)
        for window in self._windows:
            values |= super().run(window, spans, state, {buffer: values[buffer] for buffer in window.inputs})
            for view in self._mapped:
                release(view)
        return {buffer: values[buffer] for buffer in program.outputs}


@contextmanager
def low_memory_sequences(program: Program, limits: Limits, beside: Path) -> Iterator[Sequences]:
    """A large model's state goes in a scratch file on `beside`'s disk. The logits are the same either way."""
    is_large = sum(_bytes(op, limits) for op in program.ops) > RESIDENT_BYTES
    with scratch_file(beside, 0) as scratch:
        engine = (
            _WindowedEngine(program, limits, scratch) if is_large else CpuEngine(best_cpu_target(), [program], limits)
        )
        with closing(engine):
            yield Sequences(engine, program)
