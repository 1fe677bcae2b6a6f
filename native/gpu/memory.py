"""An engine's GPU memory. All is listed before any is allocated, so that a shortage is reported with its sizes."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.quant.ggml_types import CODEBOOKS
from mxtile.formats.quant.table import Format
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import PORTABLE_AND_MAPPED, OutOfMemory, ffi
from mxtile.native.gpu.field_layout import byte_codebook
from mxtile.native.gpu.launches import FLOAT
from mxtile.native.gpu.retiling import byte_sources, device_bytes, device_size, is_taken_as_stored
from mxtile.native.operands import Weight
from mxtile.system.mapping import drop_pages, reserve_zeroed

WEIGHTS, CACHE, WORK = "weights", "KV cache", "work space"
LARGE_BYTES = 1 << 22
"""From this size on, a GPU reorders a weight faster than the host does."""
Content = Callable[[], Iterable[Bytes]]
"""Produces a region's initial bytes, in consecutive parts."""


@dataclass
class Region:
    device: Device
    purpose: str
    size: int
    content: Content | None = None
    """The initial bytes, or None for zeros."""
    address: Any = ffi.NULL
    parts: int = 1
    """How many pages or slots it holds, if it is an op's state."""

    def read(self, index: int) -> Bytes:
        copy = np.empty(self.size // self.parts, np.uint8)
        self.device.enter()
        self.device.download(copy, self.address + index * copy.size)
        return copy

    def write(self, index: int, saved: Bytes) -> None:
        self.device.enter()
        self.device.upload(self.address + index * saved.size, saved)
        self.device.driver.synchronize()  # The engine's stream does not wait for such a copy.

    def start(self) -> None:
        if not self.content:
            self.device.driver.call("fill", self.address, 0, self.size)
            return
        done = 0
        for part in self.content():
            assert done + part.nbytes <= self.size
            self.device.upload(self.address + done, part)
            done += part.nbytes
        assert done == self.size


class Memory:
    """Regions by key. Until `allocate`, asking for one enters it in the list and gives an address that is no use."""

    def __init__(self, device: Device, beds: Mapping[Weight, Hashable] | None = None) -> None:
        """The weights in `beds` are not uploaded. Those with the same bed take turns in one region.

        An engine with `beds`, even none, goes on to overwrite weights, so it never reads the file's own in place.
        """
        self.device, self._beds, self._reads_in_place = device, beds or {}, device.reads_host_memory and beds is None
        self.unsent: list[tuple[Weight, Format]] = []
        """The weights that `allocate` leaves to an `Uploader`."""
        self._in_place: dict[Weight, Any] = {}
        self._regions: dict[Hashable, Region] = {}
        self._numbers: dict[Hashable, int] = {}
        """Keeps work spaces apart before they have addresses, as a chain tells its values by their address."""

    def zeros(self, key: Hashable, size: int) -> Any:
        """The address of zeroed work space, as large as the largest size requested under this key."""
        region = self._regions.setdefault(key, Region(self.device, WORK, size))
        assert not region.address or size <= region.size
        region.size = max(region.size, size)
        return region.address or ffi.cast("void *", self._numbers.setdefault(key, len(self._numbers) + 1) << 40)

    def state(self, parts: int, part_bytes: int) -> Region:
        """A new, zeroed region for an op's pages or slots."""
        return self._regions.setdefault(object(), Region(self.device, CACHE, parts * part_bytes, parts=parts))

    def floats(self, values: Floats | None) -> Any:
        """The device address of a copy of one of the program's arrays."""
        return ffi.NULL if values is None or not values.size else self._floats(id(values), values)

    def input_limits(self, weight: Weight) -> Any:
        return self._floats((weight, "limits"), weight.input_limits)

    def weight(self, weight: Weight, format: Format) -> Any:
        target = self.device.target
        if self._reads_in_place and is_taken_as_stored(target, weight, format):
            return self._in_place.setdefault(weight, ffi.NULL)
        if weight in self._beds:
            return self.zeros(("bed", self._beds[weight]), device_size(target, weight, format))
        if (size := device_size(target, weight, format)) < LARGE_BYTES or byte_sources(target, weight, format) is None:
            return self._copy((weight, format), size, lambda: self._moved(weight, format))
        if (weight, format) not in self._regions:
            self.unsent.append((weight, format))
        return self._regions.setdefault((weight, format), Region(self.device, WEIGHTS, size)).address

    def _moved(self, weight: Weight, format: Format) -> Iterator[Bytes]:
        """The weight's bytes for the GPU. Its file's pages then go, or an integrated GPU would hold it twice."""
        yield from device_bytes(self.device.target, weight, format)
        drop_pages(weight.data)

    def codebook(self, weight: Weight) -> Any:
        if (name := weight.format.name) not in CODEBOOKS:
            return ffi.NULL
        return self._copy((name, "codebook"), byte_codebook(name).size, lambda: [byte_codebook(name)])

    def table(self, indices: NDArray[np.uint32]) -> Any:
        """The device address of a copy of an array that lasts as long as the engine."""
        return self._copy(id(indices), indices.nbytes, lambda: [indices.view(np.uint8)])

    def _floats(self, key: Hashable, values: Floats) -> Any:
        return self._copy(key, values.size * FLOAT, lambda: [np.ascontiguousarray(values, np.float32).view(np.uint8)])

    def _copy(self, key: Hashable, size: int, content: Content) -> Any:
        return self._regions.setdefault(key, Region(self.device, WEIGHTS, size, content)).address

    def allocate(self, cleanup: ExitStack) -> None:
        """Allocates and fills the regions that have been listed since the last call."""
        driver, regions = self.device.driver, [region for region in self._regions.values() if not region.address]
        self._check_room(regions)
        for region in regions:
            region.address = driver.get("allocate", "void *", region.size)
            cleanup.callback(driver.call, "free", region.address)
        for region in regions:
            region.start()
        driver.synchronize()

    def map_weights(self, cleanup: ExitStack) -> None:
        """Finds the addresses of the weights that are read in place. It follows the copies, which drop pages nearby."""
        for weight in [weight for weight, address in self._in_place.items() if not address]:
            self._in_place[weight] = self.device.read_in_place(weight.data[weight.layout.header_bytes :], cleanup)

    def _check_room(self, regions: Iterable[Region]) -> None:
        sizes: Counter[str] = Counter()
        for region in regions:
            sizes[region.purpose] += region.size
        free, total = self.device.free_memory()
        if sizes.total() > free:
            parts = ", ".join(f"{purpose} {_megabytes(sizes[purpose])}" for purpose in (WEIGHTS, CACHE, WORK))
            advice = "a shorter context (-c)" if sizes.total() - sizes[CACHE] < free else "a smaller model or format"
            raise OutOfMemory(
                f"the model needs {_megabytes(sizes.total())} on the GPU ({parts}), but {self.device.name} has "
                f"{_megabytes(free)} of {_megabytes(total)} free. Try {advice}, or a CPU back end"
            )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def pinned(device: Device, size: int, cleanup: ExitStack) -> Bytes:
    """Host memory that the GPU copies to and from directly. It stays readable after the cleanup."""
    array = reserve_zeroed(size, "a smaller batch (-b)")
    address = ffi.from_buffer(array)
    device.driver.call("pin", address, size, PORTABLE_AND_MAPPED)
    cleanup.callback(device.driver.call, "unpin", address)
    return array
