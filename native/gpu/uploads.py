"""Copies to a GPU's memory in the background, while its kernels run."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import NON_BLOCKING_STREAM, ffi
from mxtile.native.gpu.memory import Content


class Uploader:
    """A thread and a stream of its own. `cleanup` waits for the copy that is under way, and drops the others."""

    def __init__(self, device: Device, cleanup: ExitStack) -> None:
        self._device, self._stream = device, device.driver.get("create_stream", "void *", NON_BLOCKING_STREAM)
        cleanup.callback(device.driver.call, "destroy_stream", self._stream)
        self._thread = ThreadPoolExecutor(1)
        cleanup.callback(self._thread.shutdown, cancel_futures=True)

    def _upload(self, copies: Sequence[tuple[Any, Content]]) -> None:
        self._device.enter()
        for address, content in copies:
            for part in content():
                self._device.driver.call("queue_upload", address, ffi.from_buffer(part), part.nbytes, self._stream)
                self._device.driver.call("await_stream", self._stream)
                address += part.nbytes

    def submit(self, copies: Sequence[tuple[Any, Content]]) -> Future[None]:
        """Each copy is an address and its content."""
        return self._thread.submit(self._upload, copies)
