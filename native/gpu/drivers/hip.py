"""AMD GPUs, through the HIP runtime."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.native.gpu.batches import Batch
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import COMMON_CALLS, PORTABLE_AND_MAPPED, C, Driver, ffi
from mxtile.native.gpu.launches import Launch
from mxtile.native.gpu.targets import AMD_TARGETS, GpuTarget
from mxtile.system.errors import MxtileError

OLDEST_RUNTIME = 6, 1
"""HIP 6.0 cannot read the arguments of a kernel with dynamic shared memory."""
STAGING_BYTES = 1 << 23
BUS_ID_BYTES = 32
PCI_DEVICES = Path("/sys/bus/pci/devices")
IN_PLACE = "MXTILE_HIP_IN_PLACE"
"""Set to 1, it has weights read in place. That is no default, because registering gigabytes is reported to hang."""


class HipDriver(Driver):
    title = "HIP runtime"
    symbols: ClassVar[dict[str, str]] = {function: names[1] for function, names in COMMON_CALLS.items()}

    def _status_name(self, status: int) -> str | None:
        name = self._library.hipGetErrorName(status)
        return str(ffi.string(name).decode()) if name else None


def _text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def _architecture(properties: Any) -> str:
    """The card's architecture, without feature suffixes such as the one in `gfx90a:xnack-`."""
    return _text(properties.gcnArchName).partition(":")[0]


def _reserved_bytes(slot: str) -> int:
    """What the firmware sets aside for a GPU, if Linux tells. The runtime uses either that or the host's memory."""
    with suppress(OSError, ValueError):
        return int((PCI_DEVICES / slot.lower() / "mem_info_vram_total").read_bytes())
    return 0


def _pieces(data: Bytes) -> Iterator[tuple[int, Bytes]]:
    flat = np.frombuffer(data, np.uint8)
    return ((at, flat[at : at + STAGING_BYTES]) for at in range(0, flat.size, STAGING_BYTES))


class HipDevice(Device):
    """One of the GPUs that the runtime lists and that have a target. Integrated graphics counts only if it is alone."""

    batch_type = Batch
    """No graphs: ROCm 7.2 is reported to replay large ones with stale inputs."""

    def __init__(self, library: Any, target: GpuTarget | None = None, index: int = 0) -> None:
        super().__init__(driver := HipDriver(library))
        driver.call("hipInit", 0)
        self.driver_version = driver.get("hipRuntimeGetVersion", "int")
        if (version := divmod(self.driver_version // 100_000, 100)) < OLDEST_RUNTIME:
            raise MxtileError(
                "the HIP runtime is {}.{}, and {}.{} or later is needed".format(*version, *OLDEST_RUNTIME)
            )
        cards = [ffi.new("hipDeviceProp_tR0600 *") for _ in range(driver.get("hipGetDeviceCount", "int"))]
        for ordinal, card in enumerate(cards):
            driver.call("hipGetDevicePropertiesR0600", card, ordinal)
        allowed = [one for one in AMD_TARGETS if one.reorders_tiles or os.environ.get(IN_PLACE) == "1"]
        targets = {candidate.architecture: candidate for candidate in ([target] if target else allowed)}
        usable = [at for at, card in enumerate(cards) if _architecture(card) in targets and card.warpSize == C.WARP]
        if not usable:
            found = ", ".join(f"{_text(card.name)} is {_architecture(card)}" for card in cards) or "there is no AMD GPU"
            raise MxtileError(f"{found}, and the kernels need one of {', '.join(targets)}")
        usable = [at for at in usable if not cards[at].integrated] or usable
        self.usable_cards, self._index, card = len(usable), usable[index], cards[usable[index]]
        driver.call("hipDeviceGetPCIBusId", slot := ffi.new("char[]", BUS_ID_BYTES), BUS_ID_BYTES, self._index)
        self.identity = bytes(ffi.buffer(card.uuid)) + ffi.string(slot)  # Not every card has a UUID of its own.
        self.is_integrated = bool(card.integrated)
        self.shares_host_memory = self.is_integrated and _reserved_bytes(_text(slot)) < card.totalGlobalMem
        self.name, self.target = _text(card.name), targets[_architecture(card)]
        self.multiprocessors, self.shared_limit = card.multiProcessorCount, card.sharedMemPerBlock
        self.reads_host_memory = not self.target.reorders_tiles
        self._idle_staging: list[Bytes] = []

    def enter(self) -> None:
        self.driver.call("hipSetDevice", self._index)

    def free_memory(self) -> tuple[int, int]:
        """What the firmware reserves for the GPU is of no use to weights that stay in the file."""
        free, total = super().free_memory()
        return min(free, self._host_room()) if self.reads_host_memory else free, total

    @contextmanager
    def _staging(self) -> Iterator[Bytes]:
        """Copies go through pinned memory, because the runtime would register any other with the GPU for good.

        Then the system stops the GPU whenever it frees or moves such a page, and loading a large file hangs.
        """
        try:
            staging = self._idle_staging.pop()
        except IndexError:
            address = self.driver.get("hipHostMalloc", "void *", STAGING_BYTES, 0)
            staging = np.frombuffer(ffi.buffer(address, STAGING_BYTES), np.uint8)
        try:
            yield staging
        finally:
            self._idle_staging.append(staging)

    def upload(self, address: Any, data: Bytes, stream: Any = None) -> None:
        with self._staging() as staging:
            for at, piece in _pieces(data):
                staging[: piece.size] = piece
                super().upload(address + at, staging[: piece.size], stream)
                if stream:
                    self.driver.call("await_stream", stream)

    def download(self, data: Bytes, address: Any) -> None:
        with self._staging() as staging:
            for at, piece in _pieces(data):
                super().download(staging[: piece.size], address + at)
                piece[:] = staging[: piece.size]

    def _register(self, array: Bytes) -> None:
        """Not whole pages: the runtime refuses any call on a range that only starts in a registered one."""
        try:
            self.driver.call("pin", host := ffi.from_buffer(array), array.size, PORTABLE_AND_MAPPED)
        except MxtileError as error:
            raise type(error)(f"the weights cannot be read in place: {error}. Unset {IN_PLACE} to copy them") from error
        with suppress(MxtileError):  # Without it the GPU reads the same bytes, but past its cache.
            self.driver.call("hipMemAdvise", host, array.size, C.hipMemAdviseSetCoarseGrain, self._index)

    def _unregister(self, array: Bytes) -> None:
        self.driver.call("unpin", ffi.from_buffer(array))

    def _address(self, array: Bytes) -> Any:
        return self.driver.get("pinned_address", "void *", ffi.from_buffer(array), 0)

    def enqueue(self, stream: Any, launch: Launch, follows_kernel: bool) -> None:
        assert not launch.together
        grid, block = launch.shape
        shape = *grid, *block, launch.shared_bytes
        self.driver.call("hipModuleLaunchKernel", self._kernel(launch), *shape, stream, launch.parameters, ffi.NULL)
