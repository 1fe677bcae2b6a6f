"""One GPU: what it is, and the kernels loaded on it."""

from functools import cached_property
from pathlib import Path
from typing import Any

from mxtile.formats.errors import MxtileError
from mxtile.native.gpu.driver import C, Driver, ffi
from mxtile.native.gpu.targets import TARGETS, GpuTarget, Module, target_for

OLDEST_DRIVER = 12000
OLDEST_DRIVER_WITH_OVERLAP = 12030
"""Before CUDA 12.3, a graph cannot hold kernels that overlap."""
NAME_BYTES = 256
ALL_SHARED = 100
"""The percentage of the L1 cache to use as shared memory. Kernels that differ in it cannot run side by side."""


class Device:
    """The first GPU that the driver shows. Its context and modules last as long as the process."""

    def __init__(self, driver: Driver, target: GpuTarget | None = None) -> None:
        self.driver = driver
        version = driver.get("cuDriverGetVersion", "int")
        if version < OLDEST_DRIVER:
            raise MxtileError(f"the NVIDIA driver is for CUDA {version // 1000}, and 12 or later is needed")
        driver.call("cuInit", 0)
        self._handle = driver.get("cuDeviceGet", "int", 0)
        name = ffi.new("char[]", NAME_BYTES)
        driver.call("cuDeviceGetName", name, NAME_BYTES, self._handle)
        self.name: str = ffi.string(name).decode()
        major = self._attribute(C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = self._attribute(C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self.capability = major, minor
        target = target or target_for(self.capability)
        if target is None or not target.runs_on(self.capability):
            raise MxtileError(f"{self.name} is sm_{major}{minor}, and the kernels need {(target or TARGETS[0]).name}")
        self.target = target
        self.overlaps = target.hopper and version >= OLDEST_DRIVER_WITH_OVERLAP
        self.multiprocessors = self._attribute(C.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        self.shared_limit = self._attribute(C.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self._modules: dict[str, Any] = {}
        self._kernels: dict[tuple[str, str], Any] = {}

    def _attribute(self, attribute: int) -> int:
        return int(self.driver.get("cuDeviceGetAttribute", "int", attribute, self._handle))

    @cached_property
    def _context(self) -> Any:
        return self.driver.get("cuDevicePrimaryCtxRetain", "void *", self._handle)

    @cached_property
    def _folder(self) -> Path:
        return self.target.artifact().get()

    def enter(self) -> None:
        """Makes this the calling thread's GPU."""
        self.driver.call("cuCtxSetCurrent", self._context)

    def free_memory(self) -> tuple[int, int]:
        """Bytes free, and bytes in all."""
        sizes = ffi.new("size_t[2]")
        self.driver.call("cuMemGetInfo_v2", sizes, sizes + 1)
        return sizes[0], sizes[1]

    def kernel(self, module: Module, name: str) -> Any:
        if module.name not in self._modules:
            ptx = ffi.new("char[]", (self._folder / module.file).read_bytes())
            self._modules[module.name] = self.driver.get("cuModuleLoadData", "void *", ptx)
        if (module.name, name) not in self._kernels:
            kernel = self.driver.get("cuModuleGetFunction", "void *", self._modules[module.name], name.encode())
            for attribute, value in (
                (C.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_limit),
                (C.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, ALL_SHARED),
            ):
                self.driver.call("cuFuncSetAttribute", kernel, attribute, value)
            self._kernels[module.name, name] = kernel
        return self._kernels[module.name, name]
