"""Work that is recorded once and then run with one call."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mxtile.formats.errors import MxtileError
from mxtile.native.gpu.driver import RELAXED_CAPTURE, Driver, ffi


class Graph:
    def __init__(self, driver: Driver, stream: Any) -> None:
        self._driver, self._stream = driver, stream
        self._executable = ffi.NULL

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Takes in what is put on the stream meanwhile."""
        graph = ffi.new("void **")
        self._driver.call("begin_capture", self._stream, RELAXED_CAPTURE)
        try:
            yield
        except BaseException:
            with suppress(MxtileError):  # The first failure names the cause.
                self._driver.call("end_capture", self._stream, graph)
            raise
        else:
            self._driver.call("end_capture", self._stream, graph)
            self._executable = self._driver.get("instantiate", "void *", graph[0], 0)
        finally:
            if graph[0]:
                self._driver.call("destroy_graph", graph[0])

    def run(self) -> None:
        self._driver.call("launch_graph", self._executable, self._stream)
        self._driver.call("await_stream", self._stream)

    def close(self) -> None:
        self._driver.call("destroy_instance", self._executable)
