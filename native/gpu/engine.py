"""Runs a program on a GPU. A batch is one graph: the tokens go up, the kernels run and the logits come down."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.errors import MxtileError
from mxtile.native.gpu.device import Device
from mxtile.native.gpu.driver import C, ffi
from mxtile.native.gpu.fusion import fuse_norms
from mxtile.native.gpu.launches import FLOAT, Graph, enqueue
from mxtile.native.gpu.memory import Memory, pinned
from mxtile.native.gpu.plan import Plan
from mxtile.native.program import Limits, Program

KEPT_GRAPHS = 8


def _release(device: Device, cleanup: ExitStack) -> None:
    # After a kernel's fault the driver fails every call, and that fault has been reported.
    with suppress(MxtileError), cleanup:
        device.enter()


def _close_all(graphs: dict[tuple[int, int], Graph]) -> None:
    while graphs:
        graphs.popitem()[1].close()


class GpuEngine:
    def __init__(self, device: Device, program: Program, limits: Limits) -> None:
        self._device, self._program, self._limits = device, program, limits
        self._vocabulary = program.vocabulary
        self._ops, self._norms = fuse_norms(program)
        self._memory = Memory(device)
        self._graphs: dict[tuple[int, int], Graph] = {}
        """By the numbers of tokens and outputs, the last used last."""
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
        for tokens in {1, min(C.FEW_TOKENS, self._limits.batch), self._limits.batch}:
            plan = self._plan(tokens)
            for launch in plan.launches(self._ops, tokens):
                device.kernel(launch.module, launch.kernel)
            plan.address(self._program.logits)
        self._memory.allocate(cleanup)
        self._inputs = pinned(device, (1 + self._limits.batch) * FLOAT, cleanup).view(np.int32)
        self._logits_cleanup = cleanup.enter_context(ExitStack())
        self._stream = device.driver.get("cuStreamCreate", "void *", C.CU_STREAM_NON_BLOCKING)
        cleanup.callback(device.driver.call, "cuStreamDestroy_v2", self._stream)
        cleanup.callback(_close_all, self._graphs)

    def _plan(self, tokens: int) -> Plan:
        return Plan(self._device, self._memory, self._limits, self._norms, tokens)

    def _make_room(self, outputs: int) -> None:
        """Pinned memory for a whole batch's logits is slow to get, and most callers want one token's."""
        if outputs > len(self._logits):
            width = self._program.logits.width
            _close_all(self._graphs)
            self._logits = self._logits[:0]
            self._logits_cleanup.close()
            room = pinned(self._device, outputs * width * FLOAT, self._logits_cleanup)
            self._logits = room.view(np.float32).reshape(outputs, width)

    def _record(self, tokens: int, outputs: int) -> Graph:
        self._make_room(outputs)
        if len(self._graphs) == KEPT_GRAPHS:
            self._graphs.pop(next(iter(self._graphs))).close()
        call, stream = self._device.driver.call, self._stream
        plan, graph = self._plan(tokens), Graph(self._device, stream)
        with graph.recording():
            call("cuMemcpyHtoDAsync_v2", plan.inputs, ffi.from_buffer(self._inputs), (1 + tokens) * FLOAT, stream)
            enqueue(self._device, stream, list(plan.launches(self._ops, outputs)))
            if outputs:
                logits, address = self._logits[:outputs], plan.address(self._program.logits)
                call("cuMemcpyDtoHAsync_v2", ffi.from_buffer(logits), address, logits.nbytes, stream)
        return graph

    def forward(self, tokens: Sequence[int], position: int, outputs: int = 1) -> Floats:
        if not self._finalizer.alive:
            raise ValueError("the engine is closed")
        self._limits.check(self._vocabulary, tokens, position, outputs)
        self._device.enter()
        shape = len(tokens), outputs
        graph = self._graphs[shape] = self._graphs.pop(shape) if shape in self._graphs else self._record(*shape)
        self._inputs[: 1 + len(tokens)] = position, *tokens
        graph.run()
        return self._logits[:outputs]

    def close(self) -> None:
        self._finalizer()
