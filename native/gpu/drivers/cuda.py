"""NVIDIA GPUs, through the CUDA driver."""

from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from mxtile.native.gpu.batches import CudaGraph
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import COMMON_CALLS, C, Driver, ffi
from mxtile.native.gpu.launches import Launch
from mxtile.native.gpu.targets import NVIDIA_TARGETS, GpuTarget
from mxtile.system.errors import MxtileError

OLDEST_DRIVER = 12000
OLDEST_DRIVER_WITH_OVERLAP = 12030
"""Before CUDA 12.3, a graph cannot hold kernels that overlap."""
NAME_BYTES, UUID_BYTES = 256, 16
ALL_SHARED = 100
"""The percentage of the L1 cache to use as shared memory. Kernels that differ in it cannot run side by side."""


class CudaDriver(Driver):
    title = "CUDA driver"
    symbols: ClassVar[dict[str, str]] = {function: names[0] for function, names in COMMON_CALLS.items()}

    def _status_name(self, status: int) -> str | None:
        name = ffi.new("const char **")
        return None if self._library.cuGetErrorName(status, name) else str(ffi.string(name[0]).decode())


def _runs(target: GpuTarget, capability: tuple[int, int]) -> bool:
    return capability == target.capability if target.architecture.endswith("a") else capability >= target.capability


class Card(NamedTuple):
    handle: int
    name: str
    capability: tuple[int, int]


def _card(driver: Driver, ordinal: int) -> Card:
    handle, name = driver.get("cuDeviceGet", "int", ordinal), ffi.new("char[]", NAME_BYTES)
    driver.call("cuDeviceGetName", name, NAME_BYTES, handle)
    major = driver.get("cuDeviceGetAttribute", "int", C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
    minor = driver.get("cuDeviceGetAttribute", "int", C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
    return Card(handle, ffi.string(name).decode(errors="replace"), (major, minor))


class CudaDevice(Device):
    """One of the GPUs that the driver shows and that have a target."""

    batch_type = CudaGraph

    def __init__(self, library: Any, target: GpuTarget | None = None, index: int = 0) -> None:
        super().__init__(driver := CudaDriver(library))
        self.driver_version = version = driver.get("cuDriverGetVersion", "int")
        if version < OLDEST_DRIVER:
            raise MxtileError(f"the NVIDIA driver is for CUDA {version // 1000}, and 12 or later is needed")
        driver.call("cuInit", 0)
        cards = [_card(driver, ordinal) for ordinal in range(driver.get("cuDeviceGetCount", "int"))]
        candidates = [target] if target else NVIDIA_TARGETS
        if not (usable := [card for card in cards if any(_runs(one, card.capability) for one in candidates)]):
            found = ", ".join("{} is sm_{}{}".format(card.name, *card.capability) for card in cards)
            raise MxtileError(f"{found or 'there is no NVIDIA GPU'}, and the kernels need {candidates[0].name}")
        self.usable_cards, (self._handle, self.name, capability) = len(usable), usable[index]
        driver.call("cuDeviceGetUuid_v2", uuid := ffi.new("char[]", UUID_BYTES), self._handle)
        self.identity = bytes(ffi.buffer(uuid))
        self.target = [candidate for candidate in candidates if _runs(candidate, capability)][-1]
        self.is_integrated = self.shares_host_memory = bool(self._attribute(C.CU_DEVICE_ATTRIBUTE_INTEGRATED))
        self.reads_host_memory = self.is_integrated and bool(
            self._attribute(C.CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)
        )
        self.overlaps = "OVERLAP" in self.target.features and version >= OLDEST_DRIVER_WITH_OVERLAP
        self.multiprocessors = self._attribute(C.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        self.shared_limit = self._attribute(C.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)

    def _attribute(self, attribute: int) -> int:
        return int(self.driver.get("cuDeviceGetAttribute", "int", attribute, self._handle))

    @cached_property
    def _context(self) -> Any:
        return self.driver.get("cuDevicePrimaryCtxRetain", "void *", self._handle)

    def enter(self) -> None:
        self.driver.call("cuCtxSetCurrent", self._context)

    def _find_kernel(self, module: Any, name: str) -> Any:
        kernel = super()._find_kernel(module, name)
        for attribute, value in (
            (C.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_limit),
            (C.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, ALL_SHARED),
        ):
            self.driver.call("cuFuncSetAttribute", kernel, attribute, value)
        return kernel

    def enqueue(self, stream: Any, launch: Launch, follows_kernel: bool) -> None:
        wanted = {
            C.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: self.overlaps and follows_kernel,
            C.CU_LAUNCH_ATTRIBUTE_COOPERATIVE: launch.together,
        }
        attributes = ffi.new("CUlaunchAttribute[]", [(name, 0, [1]) for name, on in wanted.items() if on])
        config = ffi.new("CUlaunchConfig *", (*launch.shape, launch.shared_bytes, stream, attributes, len(attributes)))
        self.driver.call("cuLaunchKernelEx", config, self._kernel(launch), launch.parameters, ffi.NULL)
