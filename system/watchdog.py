"""Limits another process from the outside, on systems where it cannot limit itself."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

POLL_SECONDS = 0.02


def _usage(processes: list[Any]) -> tuple[float, int]:
    """Seconds of CPU time, and resident bytes."""
    if sys.platform == "win32":  # Wine knows the times of another process only thread by thread.
        seconds = sum(thread.user_time + thread.system_time for each in processes for thread in each.threads())
    else:
        seconds = sum(sum(each.cpu_times()[:2]) for each in processes)
    return seconds, sum(each.memory_info().rss for each in processes)


def own_resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


class Watchdog:
    def __init__(self, pid: int, seconds: float, wall_seconds: float, megabytes: float) -> None:
        """Time counts from the first look, so a block that ends before it costs next to nothing."""
        self._pid, self._seconds, self._wall_seconds, self._bytes = pid, seconds, wall_seconds, megabytes * 1e6
        self._ended = threading.Event()
        self.exceeded: Literal["time", "memory"] | None = None

    def _watch(self, first_bytes: int) -> None:
        if self._ended.wait(POLL_SECONDS):
            return
        import psutil

        with suppress(psutil.Error, OSError):  # It has ended.
            top, looks = psutil.Process(self._pid), 0
            first_seconds, _ = _usage([top, *top.children(recursive=True)])
            while not self.exceeded and not self._ended.wait(POLL_SECONDS):
                # A virtual environment's python.exe only starts the real one.
                seconds, held = _usage(processes := [top, *top.children(recursive=True)])
                looks += 1
                if held - first_bytes > self._bytes:
                    self.exceeded = "memory"
                elif seconds - first_seconds > self._seconds or looks * POLL_SECONDS > self._wall_seconds:
                    self.exceeded = "time"
            for process in reversed(processes) if self.exceeded else ():
                process.kill()

    @contextmanager
    def watching(self, first_bytes: int) -> Iterator[None]:
        """Kills the process, and its children, if they exceed a limit within the block.

        Memory counts from the process's `own_resident_bytes`, since by the first look it can have taken a great deal.
        """
        threading.Thread(target=self._watch, args=(first_bytes,), daemon=True).start()
        try:
            yield
        finally:
            self._ended.set()
