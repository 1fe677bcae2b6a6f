"""A batch's copies and launches, made ready once and run many times. Each run is one round trip."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from mxtile.native.gpu.drivers.driver import C, Driver, ffi
from mxtile.system.errors import MxtileError

Step = Callable[[], None]
"""Puts one copy or launch on the stream."""


def _run_and_end(steps: Sequence[Step], driver: Driver, function: str, *arguments: object) -> None:
    try:
        for step in steps:
            step()
    except BaseException:
        with suppress(MxtileError):  # The first failure names the cause.
            driver.call(function, *arguments)
        raise
    driver.call(function, *arguments)


class Batch:
    """Enqueues its steps again on every run."""

    def __init__(self, driver: Driver, stream: Any, steps: Sequence[Step]) -> None:
        self._driver, self._stream, self._steps = driver, stream, steps
        self.cleanup = ExitStack()
        """Frees what the steps use."""

    def run(self, *meanwhile: Step) -> None:
        """Runs the steps and waits for them, even if interrupted: the caller goes on to overwrite the inputs.

        `meanwhile` is work for the CPU before the wait.
        """
        _run_and_end((*self._steps, *meanwhile), self._driver, "await_stream", self._stream)

    def close(self) -> None:
        self.cleanup.close()


class CudaGraph(Batch):
    """Captures its steps in a CUDA graph, so that a run is a single launch."""

    def __init__(self, driver: Driver, stream: Any, steps: Sequence[Step]) -> None:
        graph = ffi.new("void **")
        try:
            with driver.not_capturing:
                driver.call("cuStreamBeginCapture_v2", stream, C.CU_STREAM_CAPTURE_MODE_RELAXED)
                _run_and_end(steps, driver, "cuStreamEndCapture", stream, graph)
            executable = driver.get("cuGraphInstantiateWithFlags", "void *", graph[0], 0)
        finally:
            if graph[0]:
                driver.call("cuGraphDestroy", graph[0])
        super().__init__(driver, stream, [lambda: driver.call("cuGraphLaunch", executable, stream)])
        self.cleanup.callback(driver.call, "cuGraphExecDestroy", executable)
