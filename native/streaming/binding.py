"""Opens the cache of experts over a model's files."""

import os
import weakref
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import astuple, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from mxtile.formats.model import Place
from mxtile.native.build import Artifact
from mxtile.native.library import SYSTEM, Library, library_artifact, load
from mxtile.native.ops import Experts
from mxtile.native.program import Program
from mxtile.system.direct_reader import open_uncached, read_failure
from mxtile.system.errors import MxtileError
from mxtile.system.mapping import reserve_zeroed

FOLDER = Path(__file__).parent
SOURCES = (FOLDER / "store.c", FOLDER / "io_threads.c", SYSTEM, FOLDER.parent / "cpu" / "engine.h")
MIN_SLOTS = 2
"""The fewest slots for each size of expert: one to compute from, and one to read into."""


def streaming_artifact(triple: str | None = None) -> Artifact:
    return library_artifact("expert cache", FOLDER / "store.h", SOURCES, triple=triple)


@cache
def _library() -> Library:
    return load(streaming_artifact())


@dataclass(frozen=True)
class CacheCounters:
    """The expert cache's statistics. store.h's `mx_counters` explains each field."""

    hits: int
    misses: int
    dropped: int
    bytes_read: int
    stall_seconds: float
    reading_seconds: float
    expert_seconds: float

    @property
    def hit_rate(self) -> float:
        """A dropped expert counts as a miss."""
        return self.hits / max(1, self.hits + self.misses + self.dropped)

    @property
    def dropped_share(self) -> float:
        return self.dropped / max(1, self.hits + self.misses + self.dropped)

    def __sub__(self, earlier: "CacheCounters") -> "CacheCounters":
        return CacheCounters(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


class SlotPools:
    """Layers may differ in format, so the cache has a pool of slots for each size of expert."""

    def __init__(self, program: Program) -> None:
        ops = [op for op in program.ops if isinstance(op, Experts)]
        self.ops, self.experts, library = ops, ops[0].router.width, _library()
        self.layers = library.ffi.new("mx_layer[]", len(ops))
        for layer, op in zip(self.layers, ops, strict=True):
            for extent, weight in zip(layer.matrices, (op.gate, op.up, op.down), strict=True):
                extent.bytes = weight.layout.body_bytes((weight.rows, weight.columns)) if weight else 0
        sizes = [library.lib.mx_slot_bytes(self.layers + index) for index in range(len(ops))]
        self._counts = {size: layers * self.experts for size, layers in Counter(sizes).items()}
        for layer, size in zip(self.layers, sizes, strict=True):
            layer.pool = list(self._counts).index(size)
        self.least_bytes = sum(size * min(count, MIN_SLOTS) for size, count in self._counts.items())
        self.whole_bytes = sum(size * count for size, count in self._counts.items())

    def slots(self, budget: int) -> dict[int, int]:
        """The slot count for each slot size. Beyond the minimum, each pool holds the same share of its experts."""
        spare, room = min(budget, self.whole_bytes) - self.least_bytes, max(1, self.whole_bytes - self.least_bytes)
        least = {size: min(count, MIN_SLOTS) for size, count in self._counts.items()}
        return {size: least[size] + (count - least[size]) * spare // room for size, count in self._counts.items()}


def _close_cache(library: Library, handle: Any, resources: ExitStack) -> None:
    with resources:
        library.lib.mx_cache_close(handle)


class ExpertStore:
    def __init__(
        self,
        pools: SlotPools,
        places: Mapping[str, Place],
        budget: int,
        io_threads: int,
        overlap: bool,
        drop_below: float,
    ) -> None:
        """`budget` is in bytes, and at least `pools.least_bytes`."""
        self._library = library = _library()
        self.drop_below, self.is_decoding = drop_below, False
        """Experts are dropped only while `is_decoding` is true."""
        slots, sector = pools.slots(budget), library.lib.MX_SECTOR
        self.slots, self.bytes = sum(slots.values()), sum(size * count for size, count in slots.items())
        # Kernels read a few bytes past either end of a matrix, so a pool has a spare sector at each.
        memories = [
            reserve_zeroed(size * count + 2 * sector, "a smaller --cache-mb", huge=True)[sector:]
            for size, count in slots.items()
        ]
        rooms = [(library.ffi.from_buffer("uint8_t[]", m), n) for m, n in zip(memories, slots.values(), strict=True)]
        with ExitStack() as resources:
            parts = {places[weight.name].file for op in pools.ops for weight in op.weights}
            files = {part: resources.enter_context(open_uncached(part, direct=True)) for part in parts}
            self._files = {file.descriptor: file for file in files.values()}
            self.is_direct = all(file.is_direct for file in files.values())
            for layer, op in zip(pools.layers, pools.ops, strict=True):
                for extent, weight in zip(layer.matrices, (op.gate or op.up, op.up, op.down), strict=True):
                    part, offset = places[weight.name]
                    _, extent.file, extent.is_direct = files[part]
                    extent.offset = offset + weight.layout.header_bytes
            self.handle = library.lib.mx_cache_open(
                pools.layers, len(pools.ops), pools.experts, rooms, len(rooms), io_threads, overlap
            )
            if not self.handle:
                raise MxtileError(f"cannot start {io_threads} threads for reading; try fewer (--io-threads)")
            resources.callback([rooms, pools].clear)  # The I/O threads write there until they have ended.
            self.close = weakref.finalize(self, _close_cache, library, self.handle, resources.pop_all())

    def clear(self) -> None:
        self._library.lib.mx_cache_clear(self.handle)

    def counters(self) -> CacheCounters:
        found = self._library.lib.mx_cache_counters(self.handle)
        return CacheCounters(*(getattr(found, field.name) for field in fields(CacheCounters)))

    def require_sound(self) -> None:
        """Raises if a read has failed or a file has changed since it was opened."""
        if (fault := self._library.lib.mx_cache_fault(self.handle)).error:
            cause = None if fault.error == self._library.lib.MX_ENDS_EARLY else os.strerror(fault.error)
            raise read_failure(self._files[fault.file].version.path, fault.offset, cause)
        for file in self._files.values():
            file.require_unchanged()
