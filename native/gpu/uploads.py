"""Copies weights to a GPU's memory in the background, while its kernels run.

Where a weight's bytes only have to change places, the GPU moves them.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from mxtile.formats.arrays import Bytes
from mxtile.formats.quant.table import Format
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import NON_BLOCKING_STREAM, C
from mxtile.native.gpu.launches import FLOAT, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import ROWS
from mxtile.native.gpu.retiling import byte_sources, device_bytes
from mxtile.native.operands import Weight

LANDING_BYTES = 1 << 25
"""The most that is sent at a time in the file's order."""
GATHERING = Launch(ROWS, "gather_bytes", "Gathering", {}, ())

Copy = tuple[Any, Bytes] | tuple[Any, Weight, Format]
"""An address, and either bytes or a weight with the format that it is to have there."""


class Uploader:
    """A thread and a stream of its own."""

    def __init__(self, memory: Memory, weights: Sequence[tuple[Weight, Format]]) -> None:
        """Lists the memory that it needs for weights like these."""
        self._device: Device = memory.device
        self._memory, self._thread = memory, ThreadPoolExecutor(1)
        self._stream: Any = None
        for weight, format in weights:
            self._gathering(weight, format)
        self._device.load([GATHERING])

    def start(self, cleanup: ExitStack) -> None:
        """Once the memory is there. `cleanup` waits for the copy that is under way, and drops the others."""
        if self._stream:
            return
        self._stream = self._device.driver.get("create_stream", "void *", NON_BLOCKING_STREAM)
        cleanup.callback(self._device.driver.call, "destroy_stream", self._stream)
        cleanup.callback(self._thread.shutdown, cancel_futures=True)

    def _gathering(self, weight: Weight, format: Format) -> tuple[Any, Any, int] | None:
        """Where the bytes land, the table of their sources, and the bytes of a strip. None if that will not do."""
        if (sources := byte_sources(self._device.target, weight, format)) is None:
            return None
        landing = self._memory.zeros("landing", min(weight.data.size, max(LANDING_BYTES, sources.size)))
        return landing, self._memory.table(sources), sources.size

    def _pieces(self, address: Any, weight: Weight, format: Format) -> Iterator[tuple[Any, Bytes, Launch | None]]:
        """Where to send which bytes, and the launch that then puts them in their place."""
        if not (gathering := self._gathering(weight, format)):
            for part in device_bytes(self._device.target, weight, format):
                yield address, part, None
                address += part.nbytes
            return
        (landing, table, strip), body = gathering, weight.data[weight.layout.header_bytes :]
        for at in range(0, body.size, step := max(LANDING_BYTES // strip, 1) * strip):
            arguments = {"source": landing, "out": address + at, "sources": table, "words": strip // FLOAT}
            grid = (part := body[at : at + step]).size // strip, divide_up(strip // FLOAT, C.ROW_THREADS)
            yield landing, part, Launch(ROWS, GATHERING.kernel, GATHERING.struct, arguments, grid)

    def _upload(self, copies: Sequence[Copy]) -> None:
        self._device.enter()
        for copy in copies:
            for address, part, launch in self._pieces(*copy) if len(copy) == 3 else [(*copy, None)]:
                self._device.upload(address, part, self._stream)
                if launch:
                    self._device.enqueue(self._stream, launch, False)
                self._device.driver.call("await_stream", self._stream)

    def submit(self, copies: Sequence[Copy]) -> Future[None]:
        return self._thread.submit(self._upload, copies)
