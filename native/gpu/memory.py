"""An engine's memory. All of it is listed before any is taken, so that a shortage is reported with its sizes."""

import mmap
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.errors import MxtileError
from mxtile.native.gpu.device import Device
from mxtile.native.gpu.driver import ffi
from mxtile.native.gpu.launches import FLOAT
from mxtile.native.gpu.retiling import device_bytes, device_layout
from mxtile.native.program import Weight

WEIGHTS, CACHE, WORK = "weights", "KV cache", "work space"


@dataclass
class Region:
    purpose: str
    size: int
    content: Callable[[], Bytes] | None
    """Makes what it starts with, if not zeros."""
    address: Any = ffi.NULL


class Memory:
    """Regions by key. Until `allocate`, asking for one enters it in the list and gives a null address."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._regions: dict[Hashable, Region] = {}
        self._allocated = False

    def zeros(self, key: Hashable, size: int, purpose: str = WORK) -> Any:
        """A region as large as the most that was asked for under this key."""
        region = self._regions.setdefault(key, Region(purpose, size, None))
        assert not self._allocated or (region.address and size <= region.size)
        region.size = max(region.size, size)
        return region.address

    def floats(self, values: Floats | None) -> Any:
        """A copy of an array of the program's."""
        if values is None or not values.size:
            return ffi.NULL
        return self._copy(
            id(values), values.size * FLOAT, lambda: np.ascontiguousarray(values, np.float32).view(np.uint8)
        )

    def weight(self, weight: Weight) -> Any:
        size = device_layout(weight).body_bytes((weight.experts, weight.rows, weight.columns))
        return self._copy(weight, size, lambda: device_bytes(weight))

    def _copy(self, key: Hashable, size: int, content: Callable[[], Bytes]) -> Any:
        assert not self._allocated or key in self._regions
        return self._regions.setdefault(key, Region(WEIGHTS, size, content)).address

    def allocate(self, cleanup: ExitStack) -> None:
        self._check_room()
        driver = self._device.driver
        for region in self._regions.values():
            region.address = driver.get("cuMemAlloc_v2", "void *", region.size)
            cleanup.callback(driver.call, "cuMemFree_v2", region.address)
        for region in self._regions.values():
            if region.content is None:
                driver.call("cuMemsetD8_v2", region.address, 0, region.size)
            else:
                driver.call("cuMemcpyHtoD_v2", region.address, ffi.from_buffer(region.content()), region.size)
        driver.call("cuCtxSynchronize")
        self._allocated = True

    def _check_room(self) -> None:
        sizes: Counter[str] = Counter()
        for region in self._regions.values():
            sizes[region.purpose] += region.size
        free, total = self._device.free_memory()
        if sizes.total() > free:
            parts = ", ".join(f"{purpose} {_megabytes(sizes[purpose])}" for purpose in (WEIGHTS, CACHE, WORK))
            advice = "a shorter context (-c)" if sizes.total() - sizes[CACHE] < free else "a smaller model or format"
            raise MxtileError(
                f"the model needs {_megabytes(sizes.total())} on the GPU ({parts}), but {self._device.name} has "
                f"{_megabytes(free)} of {_megabytes(total)} free. Try {advice}, or a CPU back end"
            )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def pinned(device: Device, size: int, cleanup: ExitStack) -> Bytes:
    """Host memory that the GPU copies to and from directly. It stays readable after the cleanup."""
    array = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
    address = ffi.from_buffer(array)
    device.driver.call("cuMemHostRegister_v2", address, size, 0)
    cleanup.callback(device.driver.call, "cuMemHostUnregister", address)
    return array
