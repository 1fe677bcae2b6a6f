"""Kernel launches as data, and their recording into a CUDA graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from mxtile.formats.errors import MxtileError
from mxtile.native.gpu.device import Device
from mxtile.native.gpu.driver import C, ffi
from mxtile.native.gpu.targets import Module

Fields = dict[str, Any]
"""The contents of a struct of arguments.h."""

FLOAT = 4
"""Bytes; an int has as many."""


def divide_up(count: int, each: int) -> int:
    return -(-count // each)


@dataclass(frozen=True)
class Launch:
    module: Module
    kernel: str
    struct: str
    arguments: Fields
    grid: tuple[int, ...]
    threads: int = C.ROW_THREADS
    shared_bytes: int = 0
    together: bool = False
    """Whether its blocks wait for each other, so that all must run at once."""


def enqueue(device: Device, stream: Any, launches: Sequence[Launch]) -> None:
    """Each kernel but the first may start early. The first is the one that waits for the copies before it."""
    for index, launch in enumerate(launches):
        wanted = {
            C.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: device.overlaps and index > 0,
            C.CU_LAUNCH_ATTRIBUTE_COOPERATIVE: launch.together,
        }
        attributes = ffi.new("CUlaunchAttribute[]", [(name, 0, [1]) for name, on in wanted.items() if on])
        shape = (*launch.grid, 1, 1)[:3], (launch.threads, 1, 1), launch.shared_bytes
        config = ffi.new("CUlaunchConfig *", (*shape, stream, attributes, len(attributes)))
        arguments = ffi.new(f"{launch.struct} *", launch.arguments)
        kernel = device.kernel(launch.module, launch.kernel)
        device.driver.call("cuLaunchKernelEx", config, kernel, ffi.new("void *[]", [arguments]), ffi.NULL)


class Graph:
    """Work that is recorded once and then run with one call."""

    def __init__(self, device: Device, stream: Any) -> None:
        self._driver, self._stream = device.driver, stream
        self._executable = ffi.NULL

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Takes in what is put on the stream meanwhile."""
        graph = ffi.new("void **")
        self._driver.call("cuStreamBeginCapture_v2", self._stream, C.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        except BaseException:
            with suppress(MxtileError):  # The first failure names the cause.
                self._driver.call("cuStreamEndCapture", self._stream, graph)
            raise
        else:
            self._driver.call("cuStreamEndCapture", self._stream, graph)
            self._executable = self._driver.get("cuGraphInstantiateWithFlags", "void *", graph[0], 0)
        finally:
            if graph[0]:
                self._driver.call("cuGraphDestroy", graph[0])

    def run(self) -> None:
        self._driver.call("cuGraphLaunch", self._executable, self._stream)
        self._driver.call("cuStreamSynchronize", self._stream)

    def close(self) -> None:
        self._driver.call("cuGraphExecDestroy", self._executable)
