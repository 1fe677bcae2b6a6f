"""An engine that keeps only a few of a large model's layers in memory at a time."""

import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.cpu.targets import best_cpu_target
from mxtile.native.engine import Engine, Limits, Span, StatePool, Values
from mxtile.native.operands import Weight
from mxtile.native.ops import Op
from mxtile.native.placement import run_fragments
from mxtile.native.program import Program
from mxtile.system.mapping import release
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


class _WindowedEngine:
    """Runs its program in fragments, and releases the weights and the state, which lies on disk, after each."""

    def __init__(self, program: Program, limits: Limits, beside: Path) -> None:
        self._windows, self._beside, self._mapped = list(_windows(program, limits)), beside, program.operands(Weight)[0]
        self._engine = CpuEngine(best_cpu_target(), self._windows, limits)
        self.limits, self._cleanup = limits, ExitStack()
        self._cleanup.callback(self._engine.close)

    def allocate(self, ops: Sequence[Op], pages: int, slots: int) -> StatePool:
        sizes = [memory.address.size for memory in self._engine.allocate(ops, pages, slots).memories.values()]
        ends = np.cumsum([size + -size % mmap.PAGESIZE for size in sizes]).tolist()
        file = self._cleanup.enter_context(scratch_file(self._beside, ends[-1]))
        file.truncate(ends[-1])
        if hasattr(os, "posix_fallocate"):  # Otherwise a full disk would raise SIGBUS.
            os.posix_fallocate(file.fileno(), 0, ends[-1])
        self._on_disk = mmap.mmap(file.fileno(), ends[-1])
        starts = iter([0, *ends])
        return self._engine.allocate(
            ops, pages, slots, lambda size: np.frombuffer(self._on_disk, np.uint8, size, next(starts))
        )

    def _releasing(self) -> Iterator[tuple[CpuEngine, Program]]:
        for window in self._windows:
            yield self._engine, window
            self._on_disk.madvise(mmap.MADV_DONTNEED)
            release(self._mapped.data)

    def run(self, program: Program, spans: Sequence[Span], state: StatePool, inputs: Values) -> Values:
        return run_fragments(self._releasing(), spans, state, inputs)

    def close(self) -> None:
        self._cleanup.close()


def open_low_memory(program: Program, limits: Limits, beside: Path) -> Engine:
    """A large model's state goes in a scratch file on `beside`'s disk. The logits are the same either way."""
    if sum(_bytes(op, limits) for op in program.ops) > RESIDENT_BYTES:
        return _WindowedEngine(program, limits, beside)
    return CpuEngine(best_cpu_target(), [program], limits)
