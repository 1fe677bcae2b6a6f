"""A whole program on the C engine, with the memory that it computes in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.cpu.binding import BoundOps, Pool, map_in, untouched
from mxtile.native.cpu.targets import CpuTarget
from mxtile.native.program import Buffer, Limits, Program, Weight


class CpuEngine:
    def __init__(self, target: CpuTarget, program: Program, limits: Limits, texts: int = 1) -> None:
        """With several `texts`, a batch holds an equal run of tokens from each in turn, all from one position."""
        self.program, self._limits, self._vocabulary, self._texts = program, limits, program.vocabulary, texts
        self._seconds: list[float] | None = None
        buffers = {
            buffer: untouched(4 * limits.batch * buffer.width).view(np.float32).reshape(limits.batch, buffer.width)
            for buffer in program.operands(Buffer)
        }
        self._logits = buffers[program.logits]
        self._pool = Pool(target, limits.threads, limits.prefetch)
        self._ops: BoundOps | None = BoundOps(
            self._pool, program.ops, buffers, limits.context, texts, program.narrowing
        )
        for weight in program.operands(Weight):
            map_in(target, weight)

    def forward(self, tokens: Sequence[int], position: int, outputs: int = 1) -> Floats:
        if self._ops is None:
            raise ValueError("the engine is closed")
        self._limits.check(self._vocabulary, tokens, position, outputs, self._texts)
        self._ops.run(len(tokens), tokens, position, outputs, self._seconds)
        return self._logits[:outputs]

    @contextmanager
    def timing(self) -> Iterator[list[float]]:
        """The seconds that each op has taken within the block."""
        self._seconds = [0.0] * len(self.program.ops)
        try:
            yield self._seconds
        finally:
            self._seconds = None

    def close(self) -> None:
        self._pool.close()
        self._ops = None
