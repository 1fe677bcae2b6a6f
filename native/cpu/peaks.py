"""Loops that only read memory or only multiply, in the best instructions that this CPU has."""

from mxtile.formats.arrays import Bytes
from mxtile.native.cpu.binding import Pool
from mxtile.native.cpu.targets import best_cpu_target

READ_BLOCK = 1 << 20


class PeakLoops:
    def __init__(self, threads: int, prefetch: int | None) -> None:
        self._pool = Pool(best_cpu_target(), threads, prefetch)
        self._ffi, self._lib = self._pool.library.ffi, self._pool.library.lib
        assert self._lib.MX_READ_BLOCK == READ_BLOCK

    def read(self, memory: Bytes, streams: int) -> int:
        """The XOR of the 32-bit words in `memory`'s whole blocks. Each thread reads 1 to 8 streams in parallel."""
        start = self._ffi.from_buffer("uint8_t[]", memory)
        return int(self._lib.mx_read_memory(self._pool.handle, start, memory.size // READ_BLOCK, streams))

    def multiply(self, integers: bool, rounds: int) -> float:
        """Returns the number of products made: of 8-bit integers, or in F32."""
        return float(self._lib.mx_repeat_products(self._pool.handle, integers, rounds))
