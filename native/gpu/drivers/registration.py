"""Lets an AMD GPU's kernels read the host's own memory, which has to be registered with the runtime first."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from mxtile.formats.arrays import Bytes
from mxtile.native.gpu.drivers.driver import PORTABLE_AND_MAPPED, C, Driver, OutOfMemory, ffi
from mxtile.system.errors import MxtileError
from mxtile.system.memory import memory_bytes

SWITCH = "MXTILE_HIP_IN_PLACE"
"""Set to 1, it asks for this. It is no default, because AMD advises against registering gigabytes."""


class Registry:
    """Counts each array's users, since several engines may have one model open and the runtime does not count."""

    def __init__(self, driver: Driver, card: int) -> None:
        self._driver, self._card = driver, card
        self._users: Counter[int] = Counter()

    def addresses(self, arrays: Sequence[Bytes], cleanup: ExitStack) -> list[Any]:
        """The GPU's address of each array, until `cleanup`. The arrays must not change, and not partly overlap."""
        advice = f"Unset {SWITCH} to copy them instead"
        needed = sum({one.ctypes.data: one.size for one in arrays if not self._users[one.ctypes.data]}.values())
        if needed > (available := memory_bytes()):  # The driver would never stop swapping pages in.
            sizes = f"{needed / 1e6:,.0f} MB, and the host has {available / 1e6:,.0f} MB available"
            raise OutOfMemory(f"the weights to be read in place take {sizes}. {advice}")
        try:
            return [self._register(array, cleanup) for array in arrays]
        except MxtileError as error:
            raise type(error)(f"the weights cannot be read in place: {error}. {advice}") from error

    def _register(self, array: Bytes, cleanup: ExitStack) -> Any:
        # Not whole pages: the runtime refuses any call on a range that only starts in a registered one.
        host = ffi.from_buffer(array)
        if not self._users[array.ctypes.data]:
            self._driver.call("pin", host, array.size, PORTABLE_AND_MAPPED)
            with suppress(MxtileError):  # Without it the GPU reads the same bytes, but past its cache.
                self._driver.call("hipMemAdvise", host, array.size, C.hipMemAdviseSetCoarseGrain, self._card)
        self._users[array.ctypes.data] += 1
        cleanup.callback(self._release, array)
        return self._driver.get("pinned_address", "void *", host, 0)

    def _release(self, array: Bytes) -> None:
        self._users[array.ctypes.data] -= 1
        if not self._users[array.ctypes.data]:
            self._driver.call("unpin", ffi.from_buffer(array))
