"""Runs programs on a GPU. A call is one round trip: its inputs go up, the kernels run and its outputs come down."""

import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats
from mxtile.native.engine import DECODE_TOKENS, Limits, Span, StatePool, Values, count_rows
from mxtile.native.gpu.batches import Batch, Step
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import NON_BLOCKING_STREAM, ffi
from mxtile.native.gpu.launches import FLOAT, Launch
from mxtile.native.gpu.memory import Memory, pinned
from mxtile.native.gpu.plan import STATE_BYTES, Plan, Shape, ring_sizes, span_ints
from mxtile.native.gpu.retiling import device_format, matrix_bytes
from mxtile.native.gpu.uploads import Copy, Uploader
from mxtile.native.operands import Buffer, Weight
from mxtile.native.ops import Experts, Op
from mxtile.native.program import Program
from mxtile.system.errors import MxtileError
from mxtile.system.mapping import drop_pages
from mxtile.system.stopping import stop_flag

KEPT_BATCHES = 8
"""How many prepared calls are kept for each program."""

Batches = dict[tuple[StatePool, tuple[Shape, ...]], Batch]


def _release(device: Device, cleanup: ExitStack) -> None:
    # After a kernel's fault the driver fails every call, and that fault has been reported.
    with suppress(MxtileError), cleanup:
        device.enter()


def _close_all(prepared: Iterable[Batches]) -> None:
    for batches in prepared:
        while batches:
            batches.popitem()[1].close()


def _with_steps_uploaded(device: Device, launches: list[Launch], cleanup: ExitStack) -> list[Launch]:
    """Puts the steps of all the chains into one allocation."""
    if not (tables := b"".join(ffi.buffer(launch.steps) for launch in launches if launch.steps)):
        return launches
    address = device.driver.get("allocate", "void *", len(tables))
    cleanup.callback(device.driver.call, "free", address)
    device.driver.call("upload", address, tables, len(tables))
    device.driver.synchronize()
    for at, launch in enumerate(launches):
        if launch.steps:
            launches[at] = replace(launch, arguments=launch.arguments | {"steps": address})
            address += ffi.sizeof(launch.steps)
    return launches


class GpuEngine:
    """Its weights go up with the first pool of state, so that a shortage of memory is reported with both sizes."""

    def __init__(
        self, device: Device, programs: Sequence[Program], limits: Limits, beds: Mapping[Weight, Hashable] | None = None
    ) -> None:
        """With `beds`, which `Memory` describes, weights can be sent later."""
        self._device, self.limits, self._memory = device, limits, Memory(device, beds)
        self._batches: dict[Program, Batches] = {program: {} for program in programs}
        """The prepared calls, the least recently used first."""
        self._staged: dict[Buffer, tuple[Floats, ExitStack]] = {}
        self._cleanup = cleanup = ExitStack()
        self._finalizer = weakref.finalize(self, _release, device, cleanup)
        with self._closing_on_failure():
            device.enter()
            # Planning the largest span of each kind lists all the memory and kernels that any call needs.
            shapes = [Shape(count, count) for count in (1, min(DECODE_TOKENS, limits.batch))]
            shapes += [Shape(count, count, is_prefill=True) for count in (1, limits.batch)]
            plans = [Plan(self._memory, limits, program, [shape]) for program in programs for shape in shapes]
            device.load(launch for plan in plans for launch in plan.launches())
            sendable = [(weight, device_format(weight)) for one in programs for op in one.ops for weight in op.weights]
            sendable = self._memory.unsent + ([] if beds is None else sendable)
            self._uploader = Uploader(self._memory, sendable) if sendable else None
            self._rings = {program: ring_sizes(program) for program in programs}
            size = limits.sequences * max(map(len, self._rings.values())) * span_ints(limits) + limits.batch
            self._integers = pinned(device, size * FLOAT, cleanup).view(np.int32)
            self._stream = device.driver.get("create_stream", "void *", NON_BLOCKING_STREAM)
            cleanup.callback(device.driver.call, "destroy_stream", self._stream)
            cleanup.callback(_close_all, self._batches.values())

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _enter(self) -> None:
        if not self._finalizer.alive:
            raise ValueError("the engine is closed")
        self._device.enter()

    def allocate(self, ops: Sequence[Op], pages: int, slots: int) -> StatePool:
        self._enter()
        counts = {op: pages if op.state.is_paged else slots for op in ops if op.state}
        regions = {op: self._memory.state(count, STATE_BYTES[type(op)](op)) for op, count in counts.items()}
        with self._closing_on_failure():
            self._memory.allocate(self._cleanup)
            if self._uploader:  # It comes after the memory, so it is stopped before that is freed.
                self._uploader.start(self._cleanup)
                while self._memory.unsent:
                    weight, format = self._memory.unsent.pop(0)
                    self._uploader.submit([(self._memory.weight(weight, format), weight, format)]).result()
                    drop_pages(weight.data)
            self._memory.map_weights(self._cleanup)
        return StatePool(regions, pages, slots)

    def _staging(self, buffer: Buffer, rows: int) -> Floats:
        """Pinned memory for a buffer's rows. It grows on demand, as pinning a whole batch of logits is slow."""
        if buffer not in self._staged:
            self._staged[buffer] = np.empty((0, buffer.width), np.float32), self._cleanup.enter_context(ExitStack())
        array, cleanup = self._staged[buffer]
        if rows > len(array):
            _close_all(self._batches.values())
            self._staged[buffer] = array[:0], cleanup
            cleanup.close()
            array = pinned(self._device, rows * buffer.width * FLOAT, cleanup).view(np.float32).reshape(rows, -1)
            self._staged[buffer] = array, cleanup
        return array[:rows]

    def _record(
        self, program: Program, state: StatePool, shapes: Sequence[Shape], inputs: Values, outputs: Values
    ) -> Batch:
        """`inputs` and `outputs` are in pinned memory."""
        with ExitStack() as cleanup:
            steps = self._steps(program, state, shapes, inputs, outputs, cleanup)
            batch = self._device.batch_type(self._device.driver, self._stream, steps)
            batch.cleanup.push(cleanup.pop_all())
        return batch

    def _steps(
        self,
        program: Program,
        state: StatePool,
        shapes: Sequence[Shape],
        inputs: Values,
        outputs: Values,
        cleanup: ExitStack,
    ) -> list[Step]:
        device, stream, rows = self._device, self._stream, sum(shape.tokens for shape in shapes)
        # A single token's logits go to the host as they are worked out, which saves waiting for a copy.
        used = {*program.inputs, *(buffer for op in program.ops for buffer in op.reads)}
        direct = {
            buffer: device.driver.get("pinned_address", "void *", ffi.from_buffer(array), 0)
            for buffer, array in outputs.items()
            if rows == len(array) == 1 and buffer not in used
        }
        plan = Plan(self._memory, self.limits, program, shapes, state, direct)

        def upload(address: Any, array: NDArray[Any]) -> Step:
            return partial(device.driver.call, "queue_upload", address, ffi.from_buffer(array), array.nbytes, stream)

        def download(array: Floats, address: Any) -> Step:
            return partial(device.driver.call, "queue_download", ffi.from_buffer(array), address, array.nbytes, stream)

        size = len(shapes) * len(self._rings[program]) * span_ints(self.limits) + rows
        steps = [upload(plan.integers, self._integers[:size])]
        steps += [upload(plan.row_address(buffer, 0), array) for buffer, array in inputs.items()]
        launches = _with_steps_uploaded(device, list(plan.launches()), cleanup)
        steps += [partial(device.enqueue, stream, one, at > 0) for at, one in enumerate(launches)]
        for buffer, array in outputs.items():
            for own in plan.kept if program.cut < len(program.ops) else plan.whole:
                if own.tokens and buffer not in direct:
                    steps.append(download(array[: own.tokens], plan.row_address(buffer, own.first)))
                array = array[own.tokens :]
        return steps

    def run(
        self, program: Program, spans: Sequence[Span], state: StatePool, inputs: Values, *meanwhile: Step
    ) -> Values:
        """`meanwhile` is work for the CPU, which is done while the GPU runs."""
        self._enter()
        if (flag := stop_flag.get()) and flag[0]:
            raise KeyboardInterrupt
        rows, kept = count_rows(program, spans, inputs)
        staged = {buffer: self._staging(buffer, rows) for buffer in inputs}
        outputs = {buffer: self._staging(buffer, kept) for buffer in program.outputs}
        key = state, tuple(Shape(len(span.tokens), span.outputs, span.is_prefill) for span in spans)
        batches = self._batches[program]
        if key not in batches and len(batches) == KEPT_BATCHES:
            batches.pop(next(iter(batches))).close()
        batch = batches[key] = batches.pop(key) if key in batches else self._record(program, *key, staged, outputs)
        for buffer, values in inputs.items():
            staged[buffer][:] = values
        size = span_ints(self.limits)
        for at, (span, ring) in enumerate(tables := list(product(spans, self._rings[program]))):
            pages = [span.slot * ring + page % ring for page in range(len(span.pages))] if ring else span.pages
            own = span.position, span.pending, span.slot, *pages
            self._integers[at * size :][: len(own)] = own
        self._integers[len(tables) * size :][:rows] = [token for span in spans for token in span.tokens]
        batch.run(*meanwhile)
        return outputs

    def send_weights(self, weights: Sequence[Weight]) -> Future[None]:
        """Starts to copy weights into their beds."""
        assert self._uploader
        copies = [(weight, device_format(weight)) for weight in weights]
        return self._uploader.submit([(self._memory.weight(*copy), *copy) for copy in copies])

    def send_expert(self, op: Experts, slot: int, expert: int, whole: Experts) -> Future[None]:
        """Starts to overwrite one expert of `op` with one of `whole`."""
        assert self._uploader
        copies: list[Copy] = []
        for weight, source in zip(op.weights, whole.weights, strict=True):
            format, own = device_format(weight), source.expert(expert)
            start = slot * matrix_bytes(self._device.target, format, own.rows, own.columns)
            copies.append((self._memory.weight(weight, format) + start, own, format))
            scale = np.array(own.scales, np.float32).view(np.uint8)
            copies.append((self._memory.floats(weight.scales) + slot * FLOAT, scale))
        for name, bias in op.biases.items():
            row = np.ascontiguousarray(whole.biases[name][expert], np.float32).view(np.uint8)
            copies.append((self._memory.floats(bias) + slot * row.size, row))
        return self._uploader.submit(copies)

    def close(self) -> None:
        self._finalizer()
