"""A whole program on the C engine, with the memory that it computes in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.cpu.binding import BoundOps, Pool, map_in
from mxtile.native.cpu.targets import CpuTarget
from mxtile.native.engine import Limits
from mxtile.native.operands import Buffer, Weight
from mxtile.native.ops import KeepOutputs
from mxtile.native.program import Program
from mxtile.native.recurrence import Recurrence
from mxtile.system.mapping import reserve_zeroed

if TYPE_CHECKING:
    from mxtile.native.streaming.binding import ExpertStore


class CpuEngine:
    def __init__(
        self,
        target: CpuTarget,
        program: Program,
        limits: Limits,
        texts: int = 1,
        pool: Pool | None = None,
        store: "ExpertStore | None" = None,
        is_oversized: bool = False,
    ) -> None:
        """`texts` is the number of sequences. A batch holds an equal run of tokens from each, all from one position.

        The engine owns `store` and streams experts from it. With `is_oversized`, weights are paged in only when used.
        """
        self.store = store
        self.program, self._limits, self._vocabulary, self._texts = program, limits, program.vocabulary, texts
        self._seconds: list[float] | None = None
        self._buffers = {
            buffer: reserve_zeroed(4 * limits.batch * buffer.width).view(np.float32).reshape(limits.batch, buffer.width)
            for buffer in program.operands(Buffer)
        }
        self._target, self._pool = target, pool or Pool(target, limits.threads, limits.prefetch)
        self._ops: BoundOps | None = BoundOps(
            self._pool, program.ops, self._buffers, limits.context, texts, program.activation_dtype, store
        )
        self._recurrence = Recurrence(self._ops.memories)
        for weight in () if store or is_oversized else program.operands(Weight):
            map_in(target, weight)

    def beside(self, program: Program) -> "CpuEngine":
        """A second engine, with its own KV cache, that shares this one's threads. Closing either closes both."""
        return CpuEngine(self._target, program, self._limits, self._texts, self._pool)

    def forward(
        self,
        tokens: Sequence[int],
        position: int,
        outputs: int = 1,
        *,
        given: Floats | None = None,
        hidden: Floats | None = None,
    ) -> Floats:
        """Like `Engine.forward`. `given` has an input row for each token, if the program takes any.

        `hidden` is filled with the hidden states of as many of the last tokens as it has rows. That changes no logit.
        """
        if self._ops is None or not self._pool.close.alive:
            raise ValueError("the engine is closed")
        self._limits.check(self._vocabulary, tokens, position, outputs, self._texts)
        program, count = self.program, len(tokens)
        if hidden is not None and (hidden.shape[1:] != (program.hidden.width,) or len(hidden) > count):
            raise ValueError(f"an array {hidden.shape} cannot take the hidden states of {count} tokens")
        if (wanted := program.given and (count, program.given.width)) != (None if given is None else given.shape):
            raise ValueError(f"the program takes given rows of shape {wanted}")
        if program.given and given is not None:
            self._buffers[program.given][:count] = given
        with self._recurrence.advancing(position, count // self._texts) as pending:
            if hidden is not None and len(hidden) > outputs:
                self._run_with_more_hidden(self._ops, tokens, position, outputs, pending, hidden)
            else:
                self._ops.run(count, tokens, position, outputs, self._seconds, pending)
                if hidden is not None:
                    hidden[:] = self._buffers[program.hidden][outputs - len(hidden) : outputs]
        return self._buffers[program.logits][:outputs]

    def _run_with_more_hidden(
        self, ops: BoundOps, tokens: Sequence[int], position: int, outputs: int, pending: int, hidden: Floats
    ) -> None:
        """Runs the ops after `KeepOutputs` twice: without the LM head for `hidden`, then as usual for the outputs."""
        cut, keep = next((at, op) for at, op in enumerate(self.program.ops) if isinstance(op, KeepOutputs))
        stream, count = self._buffers[keep.buffer], len(tokens)
        ops.run(count, tokens, position, count, self._seconds, pending, slice(cut))
        last = stream[count - outputs : count].copy()
        ops.run(count, outputs=len(hidden), seconds=self._seconds, part=slice(cut, self.program.head))
        hidden[:] = self._buffers[self.program.hidden][: len(hidden)]
        if outputs:
            stream[:outputs] = last
            ops.run(outputs, seconds=self._seconds, part=slice(cut, None))

    def rewind(self, position: int) -> int:
        return self._recurrence.rewind(position)

    def snapshot(self, name: str = "") -> None:
        self._recurrence.snapshot(name)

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
        if self.store:
            self.store.close()
        self._ops, self._buffers, self._recurrence = None, {}, Recurrence([])
