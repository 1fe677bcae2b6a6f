"""NVIDIA GPUs, through the CUDA driver."""

from functools import cached_property
from typing import Any, ClassVar

from mxtile.native.gpu.batches import CudaGraph
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import COMMON_CALLS, C, Driver, ffi
from mxtile.native.gpu.launches import Launch
from mxtile.native.gpu.targets import NVIDIA_TARGETS, GpuTarget
from mxtile.system.errors import MxtileError

OLDEST_DRIVER = 12000
OLDEST_DRIVER_WITH_OVERLAP = 12030
"""Before CUDA 12.3, a graph cannot hold kernels that overlap."""
NAME_BYTES = 256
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


class CudaDevice(Device):
    """The first GPU that the driver shows."""

    batch_type = CudaGraph

    def __init__(self, library: Any, target: GpuTarget | None = None) -> None:
        super().__init__(driver := CudaDriver(library))
        version = driver.get("cuDriverGetVersion", "int")
        if version < OLDEST_DRIVER:
            raise MxtileError(f"the NVIDIA driver is for CUDA {version // 1000}, and 12 or later is needed")
        driver.call("cuInit", 0)
        self._handle = driver.get("cuDeviceGet", "int", 0)
        name = ffi.new("char[]", NAME_BYTES)
        driver.call("cuDeviceGetName", name, NAME_BYTES, self._handle)
        self.name = ffi.string(name).decode(errors="replace")
        major = self._attribute(C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = self._attribute(C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        candidates = [target] if target else NVIDIA_TARGETS
        if not (usable := [candidate for candidate in candidates if _runs(candidate, (major, minor))]):
            raise MxtileError(f"{self.name} is sm_{major}{minor}, and the kernels need {candidates[0].name}")
        self.target = usable[-1]
        self.is_targets_own = self.target.capability == (major, minor)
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
