"""Decodes several sequences in one batch, a token at a time, with only a few of the model's layers in memory."""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.cpu.binding import BoundOps, Pool
from mxtile.native.cpu.targets import best_cpu_target
from mxtile.native.engine import Limits
from mxtile.native.operands import Buffer
from mxtile.native.program import Program
from mxtile.native.recurrence import Recurrence
from mxtile.recipes.calibration.stages import cut_into_stages
from mxtile.system.mapping import release
from mxtile.system.output_file import scratch_file

RESIDENT_BYTES = 256 << 20
"""Weights and caches that fit in this stay in memory."""
WINDOW_BYTES = 32 << 20
"""A larger model's pages are released after every this many bytes. They stay in the page cache if it has room."""

Step = Callable[[Sequence[int], int], Floats]
"""Maps each sequence's token at a position to its logits, which are valid until the next call."""


def _whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


@contextmanager
def _on_disk(size: int, beside: Path) -> Iterator[mmap.mmap]:
    with scratch_file(beside, size) as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # Otherwise a full disk would raise SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
        yield mmap.mmap(file.fileno(), size)


@contextmanager
def batched_decode(program: Program, texts: int, length: int, threads: int, beside: Path) -> Iterator[Step]:
    """Yields a step with an engine's exact logits. A large model's caches go in a scratch file on `beside`'s disk."""
    stages, limits = cut_into_stages(program), Limits(length, texts)
    ops = [op for stage in stages for op in stage.ops]
    buffers = {buffer: np.zeros((texts, buffer.width), np.float32) for buffer in program.operands(Buffer)}
    with ExitStack() as stack:
        stack.callback((pool := Pool(best_cpu_target(), threads)).close)
        bound, caches = BoundOps(pool, ops, buffers, length, texts), None
        sizes = {op: _whole_pages(size) for op, size in bound.state_sizes.items()}
        used = [sum(w.data.size for w in s.multiplied) + sum(sizes.get(op, 0) for op in s.ops) for s in stages]
        if sum(used) > RESIDENT_BYTES:
            caches = stack.enter_context(_on_disk(sum(sizes.values()), beside))
            parts = iter(np.split(np.frombuffer(caches, np.uint8), np.cumsum(list(sizes.values()))[:-1]))
            bound = BoundOps(pool, ops, buffers, length, texts, allocate=lambda size: next(parts))
        recurrence, ends = Recurrence(bound.memories), list(accumulate(len(stage.ops) for stage in stages))

        def step(tokens: Sequence[int], position: int) -> Floats:
            limits.check(program.vocabulary, tokens, position, texts, texts)
            with recurrence.advancing(position, 1) as pending:
                start = resident = 0
                for end, size in zip(ends, used, strict=True):
                    if (resident := resident + size) > WINDOW_BYTES or end == len(ops):
                        bound.run(texts, tokens, position, pending=pending, part=slice(start, end))
                        start, resident = end, 0
                        if caches:
                            caches.madvise(mmap.MADV_DONTNEED)
                            release(stages[0].weights[0].data)
            return buffers[program.logits]

        yield step
