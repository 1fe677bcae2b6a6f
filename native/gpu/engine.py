"""Runs a program on a GPU. A batch is one round trip: the tokens go up, the kernels run and the logits come down."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.engine import Limits
from mxtile.native.gpu.arithmetic import Arithmetic
from mxtile.native.gpu.batches import Batch, Step
from mxtile.native.gpu.delta_net import state_region
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import NON_BLOCKING_STREAM, C, ffi
from mxtile.native.gpu.fusion import fuse_norms
from mxtile.native.gpu.launches import FLOAT
from mxtile.native.gpu.memory import Memory, pinned
from mxtile.native.gpu.plan import TOKENS, Plan
from mxtile.native.ops import DeltaNet
from mxtile.native.program import Program
from mxtile.native.recurrence import Recurrence
from mxtile.system.errors import MxtileError

KEPT_BATCHES = 8


def _release(device: Device, cleanup: ExitStack) -> None:
    # After a kernel's fault the driver fails every call, and that fault has been reported.
    with suppress(MxtileError), cleanup:
        device.enter()


def _close_all(batches: dict[tuple[int, int], Batch]) -> None:
    while batches:
        batches.popitem()[1].close()


class GpuEngine:
    def __init__(self, device: Device, program: Program, limits: Limits) -> None:
        self._device, self._program, self._limits = device, program, limits
        self._vocabulary, self._arithmetic = program.vocabulary, Arithmetic(device.target, program.activation_dtype)
        self._ops, self._norms = fuse_norms(program)
        self._memory = Memory(device)
        self._recurrence = Recurrence(
            [state_region(self._memory, op) for op in program.ops if isinstance(op, DeltaNet)]
        )
        self._batches: dict[tuple[int, int], Batch] = {}
        """Prepared batches by their numbers of tokens and outputs, the least recently used first."""
        self._logits: Floats = np.empty((0, program.logits.width), np.float32)
        cleanup = ExitStack()
        self._finalizer = weakref.finalize(self, _release, device, cleanup)
        try:
            self._prepare(cleanup)
        except BaseException:
            self.close()
            raise

    def _prepare(self, cleanup: ExitStack) -> None:
        device = self._device
        device.enter()
        # Planning the largest batch of each kind lists all the memory and kernels that any batch needs.
        plans = {
            tokens: self._plan(tokens) for tokens in (1, min(C.FEW_TOKENS, self._limits.batch), self._limits.batch)
        }
        device.load([launch for tokens, plan in plans.items() for launch in plan.launches(self._ops, tokens)])
        plans[1].address(self._program.logits)
        self._memory.allocate(cleanup)
        self._inputs = pinned(device, (TOKENS + self._limits.batch) * FLOAT, cleanup).view(np.int32)
        self._logits_cleanup = cleanup.enter_context(ExitStack())
        self._stream = device.driver.get("create_stream", "void *", NON_BLOCKING_STREAM)
        cleanup.callback(device.driver.call, "destroy_stream", self._stream)
        cleanup.callback(_close_all, self._batches)

    def _plan(self, tokens: int) -> Plan:
        return Plan(self._device, self._arithmetic, self._memory, self._limits, self._norms, tokens)

    def _reserve_logits(self, outputs: int) -> None:
        """Grows the pinned logits buffer on demand: pinning a whole batch's is slow, and most callers want one row."""
        if outputs > len(self._logits):
            width = self._program.logits.width
            _close_all(self._batches)
            self._logits = self._logits[:0]
            self._logits_cleanup.close()
            room = pinned(self._device, outputs * width * FLOAT, self._logits_cleanup)
            self._logits = room.view(np.float32).reshape(outputs, width)

    def _record(self, tokens: int, outputs: int) -> Batch:
        self._reserve_logits(outputs)
        if len(self._batches) == KEPT_BATCHES:
            self._batches.pop(next(iter(self._batches))).close()
        device, stream, plan = self._device, self._stream, self._plan(tokens)
        call, inputs = device.driver.call, ffi.from_buffer(self._inputs)
        steps: list[Step] = [partial(call, "queue_upload", plan.inputs, inputs, (TOKENS + tokens) * FLOAT, stream)]
        for index, launch in enumerate(plan.launches(self._ops, outputs)):
            steps.append(partial(device.enqueue, stream, launch, follows_kernel=index > 0))
        if outputs:
            logits, address = self._logits[:outputs], plan.address(self._program.logits)
            steps.append(partial(call, "queue_download", ffi.from_buffer(logits), address, logits.nbytes, stream))
        return device.batch_type(device.driver, stream, steps)

    def _enter(self) -> None:
        if not self._finalizer.alive:
            raise ValueError("the engine is closed")
        self._device.enter()

    def forward(self, tokens: Sequence[int], position: int, outputs: int = 1) -> Floats:
        self._enter()
        self._limits.check(self._vocabulary, tokens, position, outputs)
        shape = len(tokens), outputs
        batch = self._batches[shape] = self._batches.pop(shape) if shape in self._batches else self._record(*shape)
        with self._recurrence.advancing(position, len(tokens)) as pending:
            self._inputs[: TOKENS + len(tokens)] = pending, position, *tokens
            batch.run()
        return self._logits[:outputs]

    def rewind(self, position: int) -> int:
        self._enter()
        return self._recurrence.rewind(position)

    def snapshot(self, name: str = "") -> None:
        """Saves the recurrent state in host memory."""
        self._enter()
        self._recurrence.snapshot(name)

    def close(self) -> None:
        self._finalizer()
