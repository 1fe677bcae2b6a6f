"""This machine's peak memory bandwidth and multiply rates, which every result is compared with."""

import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from statistics import median

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.native.cpu.peaks import READ_BLOCK, PeakLoops
from mxtile.native.work import Work
from mxtile.system.cpu_info import cache_bytes
from mxtile.system.memory import memory_bytes

LEAST_UNCACHED = 256 << 20
MEASURING_SECONDS = 0.1
SETTLING_SECONDS = 0.004
"""After this long, the threads of the engine that ran last have stopped spinning."""
STREAMS = (1, 2, 4, 8)
ROUNDS = 1 << 18


def uncached_bytes() -> int:
    """A buffer size large enough that rereading it finds next to nothing in the CPU's caches."""
    return min(max(LEAST_UNCACHED, 4 * cache_bytes()), memory_bytes() // 8)


@dataclass(frozen=True)
class Peaks:
    bytes_per_second: float
    integer_products_per_second: float
    float_products_per_second: float

    def least_seconds(self, work: Work) -> dict[str, float]:
        """The least time that `work` can take under each limit: memory bandwidth and multiply rate."""
        multiplying = work.integer_products / self.integer_products_per_second
        multiplying += work.float_products / self.float_products_per_second
        return {"memory": work.bytes / self.bytes_per_second, "multiply": multiplying}


def median_peaks(readings: list[Peaks]) -> Peaks:
    return Peaks(*map(median, zip(*map(astuple, readings), strict=True)))


def _rate(run: Callable[[], float], seconds: float) -> float:
    """Calls `run` for at least `seconds`, and returns the sum of its results per second."""
    time.sleep(SETTLING_SECONDS)
    amount, started = 0.0, time.perf_counter()
    while not amount or time.perf_counter() - started < seconds:
        amount += run()
    return amount / (time.perf_counter() - started)


class PeakMeter:
    """Measures the machine's peaks as often as asked, since they drift as the results do."""

    def __init__(self) -> None:
        self._runs: dict[int, list[Callable[[], float]]] = {}
        self.readings: dict[int, list[Peaks]] = {}
        """Keyed by thread count."""

    @cached_property
    def _memory(self) -> Bytes:
        return np.full(max(1, uncached_bytes() // READ_BLOCK) * READ_BLOCK, 1, np.uint8)

    def reserve(self) -> Bytes:
        """Allocates the bandwidth test's buffer now, before the models have used up the available memory."""
        return self._memory

    def _read(self, loops: PeakLoops, streams: int) -> float:
        loops.read(self._memory, streams)
        return self._memory.size

    def _prepare(self, threads: int) -> list[Callable[[], float]]:
        """A loop for each peak. The read loop is the fastest found, as a slow one would flatter the kernels."""
        plain, prefetching = PeakLoops(threads, 0), PeakLoops(threads, None)
        readers = [partial(self._read, loops, streams) for loops in (plain, prefetching) for streams in STREAMS]
        rates = [[_rate(reader, 0) for reader in readers] for _ in range(3)]
        fastest = readers[int(np.max(rates, axis=0).argmax())]
        return [fastest, partial(prefetching.multiply, True, ROUNDS), partial(prefetching.multiply, False, ROUNDS)]

    def read(self, threads: int) -> Peaks:
        if threads not in self._runs:
            self._runs[threads] = self._prepare(threads)
        peaks = Peaks(*(_rate(run, MEASURING_SECONDS) for run in self._runs[threads]))
        self.readings.setdefault(threads, []).append(peaks)
        return peaks
